"""Lists the tests of every suite, in parallel."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from cudasan_batch.workers.frameworks.arguments import binary_holds
from cudasan_batch.workers.frameworks.base import LISTING_THREADS, Capture, ListRequest
from cudasan_batch.workers.frameworks.command import COMMAND
from cudasan_batch.workers.frameworks.ctest_entries import is_one_test
from cudasan_batch.workers.frameworks.registry import detect, framework
from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Group, Program, Test, Variant, numbered

from .files import FileState, KnownFiles, Project, files_of, state_with_libraries
from .inventory import Binary, KernelFinder
from .model import Candidate, Source
from .overlaps import Claims
from .search import find


def _is_test_binary(path: str) -> bool:
    return os.path.isfile(path) and binary_holds(path, b"ELF") and detect([path]) != COMMAND


def _binary_behind(group: Group) -> str | None:
    """A test binary among a command's arguments, as in `run.sh BINARY` or `-DTEST=BINARY`."""
    program = group.program
    if program.kind != COMMAND or is_one_test(program.expectation, group.constraints):
        return None
    if all(test.skip or test.broken for test in group.tests):
        return None
    words = (part for word in program.argv[1:] for part in (word, *re.split(r"[=;]", word)))
    paths = (os.path.normpath(os.path.join(program.cwd, word)) for word in words)
    return next((p for p in paths if _is_test_binary(p)), None)


def on_wrappers(groups: Sequence[Group]) -> Iterator[Note]:
    wrapped = [(group, binary) for group in groups if (binary := _binary_behind(group))]
    if not wrapped:
        return
    (group, binary), others = wrapped[0], len(wrapped) - 1
    more = f" (and {others} more of {group.suite})" if others else ""
    entry = group.tests[0].name
    path = json.dumps(binary, ensure_ascii=False)
    yield Note(NoteKind.UNKNOWN_WRAPPER, entry + more, detail=path)
    if detect([binary]) == "gtest" and binary.endswith(group.program.argv[-1].lstrip(".")):
        yield Note(NoteKind.WRAPPER_MAY_PASS_ARGUMENTS, entry, detail="gtest")


def on_added_tests(groups: Sequence[Group]) -> Iterator[Note]:
    """A CTest entry selects from its binary, so there the other cases are no surprise."""
    known = {test.own_name for group in groups for test in group.tests}
    for group in groups[:1]:
        for tool, variant in group.variants.items():
            if not group.entries and (added := variant.names - known):
                yield Note(NoteKind.ARGUMENTS_ADD_TESTS, group.suite, [min(added)], detail=tool)


def _takes_arguments(group: Group) -> bool:
    """Of a CTest directory's entries, only test binaries do: a script would not know them."""
    if all(test.broken for test in group.tests):
        return False
    program = group.program
    return not group.entries or COMMAND not in (program.kind, detect(program.argv[:1]))


def _variant(request: ListRequest, group: Group, args: tuple[str, ...]) -> Variant:
    program = replace(group.program, argv=(*group.program.argv, *args))
    try:
        groups = framework(program.kind).list_groups(replace(request, program=program))
    except Unlistable as error:
        return Variant(args, broken=Secrets(request.environment, program.env).mask(str(error)))
    return Variant(args, frozenset(test.own_name for each in groups for test in each.tests))


def with_variants(
    groups: Sequence[Group], request: ListRequest, tool_args: Mapping[str, tuple[str, ...]]
) -> list[Group]:
    if not tool_args:
        return list(groups)
    programs = {repr(group.program): group for group in groups if _takes_arguments(group)}
    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        jobs = {
            (program, args): pool.submit(_variant, request, group, args)
            for program, group in programs.items()
            for args in set(tool_args.values())
        }
    variants = {
        program: {tool: jobs[program, args].result() for tool, args in tool_args.items()}
        for program in programs
    }
    return [replace(group, variants=variants.get(repr(group.program), {})) for group in groups]


#: Stands for the tests of a suite that could not be listed.
UNLISTED = "(listing)"

#: Adds what a program needs to start on this node, and what its listing must not hold.
Prepare = Callable[[Program], Program]


@dataclass(frozen=True)
class Listing:
    """The tests of one candidate."""

    #: The candidate's position among `total` of them.
    index: int
    total: int
    #: The index of its source.
    source: int
    groups: tuple[Group, ...]
    #: Every file that the groups run.
    files: Mapping[str, FileState]
    #: Whether the next listing is another source's share of the same suite. They may need each
    #: other's fixtures, so they are to be planned together.
    continues: bool = False
    notes: tuple[Note, ...] = ()
    binaries: tuple[Binary, ...] = ()

    @property
    def unlisted(self) -> bool:
        return any(test.name == UNLISTED for group in self.groups for test in group.tests[:1])


@dataclass(frozen=True)
class _Lister:
    sources: Sequence[Source]
    candidates: Sequence[Candidate]
    base: Mapping[str, str]
    capture: Capture
    inventory: KernelFinder
    prepare: Prepare
    known: KnownFiles

    def _capture_for(self, found: Candidate) -> Capture:
        """Runs no command twice. A listing may start CUDA, and each tool may ask for one."""
        outputs: dict[str, tuple[int, str, str]] = {}

        def capture(program: Program) -> tuple[int, str, str]:
            if (key := repr((program.argv, program.cwd, program.env))) not in outputs:
                outputs[key] = self.capture(self.prepare(replace(program, source=found.source)))
            return outputs[key]

        return capture

    def bundles(self) -> list[list[int]]:
        """The candidates that one process can list."""
        kinds: dict[str, list[int]] = defaultdict(list)
        for index, found in enumerate(self.candidates):
            kinds[found.program.kind].append(index)
        return sorted(
            [indices[position] for position in bundle]
            for kind, indices in kinds.items()
            for bundle in framework(kind).bundles(
                [self.candidates[index].program for index in indices]
            )
        )

    def list_bundle(self, bundle: list[int]) -> dict[int, Listing | None]:
        """None is for a candidate that has to be listed alone after all."""
        if len(bundle) == 1:
            return {bundle[0]: self._listing(bundle[0], None)}
        programs = [self.candidates[index].program for index in bundle]
        capture = self._capture_for(self.candidates[bundle[0]])
        listed = framework(programs[0].kind).list_together(programs, capture)
        return {
            index: None if tests is None else self._listing(index, tests)
            for index, tests in zip(bundle, listed, strict=True)
        }

    def _groups(self, found: Candidate, tests: list[Test] | None) -> list[Group]:
        program, source = found.program, self.sources[found.source]
        if not program.argv:
            raise Unlistable("it holds no tests")
        request = ListRequest(
            found.name,
            program,
            self._capture_for(found),
            self.base,
            source.labels,
            source.exclude_labels,
            source.only,
        )
        if tests is None:
            groups = framework(program.kind).list_groups(request)
        else:
            groups = request.groups(numbered(tests))
        searched = source.only and framework(program.kind).names_suites
        if not (searched or any(group.tests for group in groups)):
            raise Unlistable("it lists no tests")
        return with_variants(groups, request, source.tool_args)

    def _files(self, groups: Sequence[Group], source: Source) -> dict[str, FileState]:
        programs = {path: g.program for g in groups for path in files_of(g.program, g.tests)}
        paths, project = sorted(programs), Project.at(source.root)

        def state(path: str) -> FileState:
            return state_with_libraries(path, programs[path], self.base, project, self.known)

        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            return dict(zip(paths, pool.map(state, paths), strict=True))

    def _listing(self, index: int, tests: list[Test] | None) -> Listing:
        found = self.candidates[index]
        try:
            groups = self._groups(found, tests)
        except Unlistable as error:
            groups = [Group(found.name, found.program, (Test(UNLISTED, broken=str(error)),))]
        groups = [replace(g, program=replace(g.program, source=found.source)) for g in groups]
        source = self.sources[found.source]
        files, notes = self._files(groups, source), tuple(on_added_tests(groups))
        if source.kind != COMMAND and not source.only:
            notes += tuple(on_wrappers(groups))
        new = Listing(index, len(self.candidates), found.source, tuple(groups), files, notes=notes)
        if source.libraries is None or new.unlisted:
            return new
        groups = [replace(group, program=self.prepare(group.program)) for group in groups]
        return replace(new, binaries=self.inventory.of(groups, source.root, source.libraries))


def _as_listed(lister: _Lister) -> Iterator[Listing]:
    pool = ThreadPoolExecutor(LISTING_THREADS)
    try:
        running = {pool.submit(lister.list_bundle, bundle) for bundle in lister.bundles()}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            listed = {index: each for future in done for index, each in future.result().items()}
            running |= {pool.submit(lister.list_bundle, [i]) for i in listed if not listed[i]}
            yield from filter(None, listed.values())
    finally:
        # A caller that stops early ends the listing processes itself, and must not wait for them.
        pool.shutdown(wait=False, cancel_futures=True)


def _named(listings: Iterable[Listing], candidates: Sequence[Candidate]) -> Iterator[Listing]:
    """The first candidate to use a suite's name keeps it, whichever was listed first.

    A build directory names its suites after its binaries, so later candidates wait for it.
    """
    unknown = {
        i for i, found in enumerate(candidates) if framework(found.program.kind).names_suites
    }
    owners = {found.name: i for i, found in enumerate(candidates) if i not in unknown}
    waiting: list[Listing] = []
    for new in listings:
        unknown.discard(new.index)
        for group in new.groups:
            owners[group.suite] = min(new.index, owners.get(group.suite, new.index))
        first_unknown = min(unknown, default=len(candidates))
        waiting.append(new)
        ready = [each for each in waiting if each.index < first_unknown]
        waiting = [each for each in waiting if each.index > first_unknown]
        for listing in ready:
            prefix = candidates[listing.index].name
            groups = (
                group
                if candidates[owners[group.suite]].name == prefix
                else replace(group, suite=f"{prefix}/{group.suite}")
                for group in listing.groups
            )
            yield replace(listing, groups=tuple(groups))


def _shared_out(listings: Iterable[Listing], lister: _Lister) -> Iterator[Listing]:
    """The listings of one suite come together, once its tests are shared out among them."""
    expected = Counter(found.name for found in lister.candidates)
    arrived: dict[str, list[Listing]] = defaultdict(list)
    for new in listings:
        name = lister.candidates[new.index].name
        if expected[name] == 1:
            yield new
            continue
        arrived[name].append(new)
        if len(arrived[name]) == expected[name]:
            claims, same = Claims(), sorted(arrived.pop(name), key=lambda each: each.index)
            for listing in same:
                tools = lister.sources[listing.source].tools
                groups = [part for group in listing.groups for part in claims.claim(group, tools)]
                yield replace(listing, groups=tuple(groups), continues=listing is not same[-1])


def list_suites(
    sources: Sequence[Source],
    base: Mapping[str, str],
    capture: Capture,
    prepare: Prepare = lambda program: program,
    known: KnownFiles | None = None,
) -> Iterator[Listing]:
    """Each candidate's listing, as soon as it is ready. The call itself raises NotFound."""
    candidates, known = find(sources, base), known or KnownFiles()
    lister = _Lister(sources, candidates, base, capture, KernelFinder(base), prepare, known)
    return _shared_out(_named(_as_listed(lister), lister.candidates), lister)
