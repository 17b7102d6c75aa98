"""Lists the tests of every suite, in parallel."""

import queue
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

from cudasan_batch.workers.frameworks.base import LISTING_THREADS, Capture, ListRequest
from cudasan_batch.workers.frameworks.capabilities import ListsTogether, Trait
from cudasan_batch.workers.frameworks.parts import ListingParts, ListPart, ListsInParts
from cudasan_batch.workers.frameworks.registry import framework, traits
from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.note import Note
from cudasan_batch.workers.model.test import Group, Program, Test, numbered

from .binaries import Binary, KernelFinder
from .collected import collected_groups
from .files import FileState, KnownFiles, Project, files_of, state_with_libraries
from .model import Candidate, Source
from .overlaps import TestOwners
from .search import find
from .tool_arguments import notes_on_added_tests, with_variants
from .wrapper_notes import notes_on_wrappers

#: A test of this name stands for the tests of a suite that could not be listed.
UNLISTED = "(listing)"

#: Adds what a program needs to start on this node. The listing itself never holds those additions.
Prepare = Callable[[Program], Program]


@dataclass(frozen=True)
class Listing:
    """The tests of one candidate, or some of its suites if it is listed in parts."""

    #: The candidate's position among `total` of them.
    index: int
    total: int
    #: The index of its source.
    source: int
    groups: tuple[Group, ...]
    #: Every file that the groups run.
    files: Mapping[str, FileState]
    #: Whether the next listing has more of a suite that several sources share. The two may need
    #: each other's fixtures, so they must be planned together.
    continues: bool = False
    notes: tuple[Note, ...] = ()
    binaries: tuple[Binary, ...] = ()
    #: Its number among the candidate's parts, which does not depend on when it was listed.
    part: int = 0
    #: How much of the candidate has been listed, with this part.
    share: float = 1.0

    @property
    def is_last(self) -> bool:
        """Whether the candidate has no more parts to come."""
        return self.share == 1

    @property
    def unlisted(self) -> bool:
        return any(group.tests and group.tests[0].name == UNLISTED for group in self.groups)


def in_order(listings: Iterable[Listing]) -> list[Listing]:
    """Put listings in an order that does not depend on which was ready first."""
    return sorted(listings, key=lambda listing: (listing.index, listing.part))


def list_suites(
    sources: Sequence[Source],
    inherited: Mapping[str, str],
    capture: Capture,
    prepare: Prepare = lambda program: program,
    known: KnownFiles | None = None,
) -> Iterator[Listing]:
    """Give each listing as soon as it is ready. The call itself raises NotFound."""
    candidates = find(sources, inherited)
    lister = _Lister(
        sources=sources,
        candidates=candidates,
        inherited=inherited,
        capture=capture,
        prepare=prepare,
        known=known or KnownFiles(),
        kernels=KernelFinder(inherited),
    )
    listings = _with_distinct_suite_names(lister.listings(), candidates)
    return _without_repeated_tests(listings, candidates, sources)


@dataclass(frozen=True, kw_only=True)
class _Lister:
    sources: Sequence[Source]
    candidates: Sequence[Candidate]
    inherited: Mapping[str, str]
    capture: Capture
    prepare: Prepare
    known: KnownFiles
    kernels: KernelFinder

    def listings(self) -> Iterator[Listing]:
        """Yield the listings of all candidates, in the order in which they finish."""
        pool = ThreadPoolExecutor(LISTING_THREADS)
        finished: queue.SimpleQueue[Listing | Future[list[int]]] = queue.SimpleQueue()
        bundles = self._bundles()
        running = 0
        try:
            while bundles or running:
                for bundle in bundles:
                    job = pool.submit(self._list_bundle, bundle, finished.put)
                    job.add_done_callback(finished.put)
                running += len(bundles)
                bundles = []
                item = finished.get()
                if isinstance(item, Listing):
                    yield item
                else:
                    running -= 1
                    bundles = [[index] for index in item.result()]
        finally:
            # A caller that stops early ends the listing processes itself, and must not wait.
            pool.shutdown(wait=False, cancel_futures=True)

    def _bundles(self) -> list[list[int]]:
        """Divide the indices of the candidates into sets that one process can list."""
        by_kind: dict[str, list[int]] = defaultdict(list)
        for index, found in enumerate(self.candidates):
            by_kind[found.program.kind].append(index)
        is_collected = any(source.collect for source in self.sources)
        bundles = []
        for kind, indices in by_kind.items():
            adapter = framework(kind)
            if isinstance(adapter, ListsTogether) and not is_collected:
                programs = [self.candidates[index].program for index in indices]
                for positions in adapter.bundles(programs):
                    bundles.append([indices[position] for position in positions])
            else:
                bundles += [[index] for index in indices]
        return sorted(bundles)

    def _list_bundle(self, bundle: Sequence[int], give: Callable[[Listing], None]) -> list[int]:
        """Give these candidates' listings, and return those that have to be listed alone."""
        first = self.candidates[bundle[0]]
        adapter = framework(first.program.kind)
        if len(bundle) == 1 or not isinstance(adapter, ListsTogether):
            for listing in self._listings_of(bundle[0]):
                give(listing)
            return []
        programs = [self.candidates[index].program for index in bundle]
        listed = adapter.list_together(programs, self._capture_for(first))
        left = []
        for index, tests in zip(bundle, listed, strict=True):
            if tests is None:
                left.append(index)
                continue
            for listing in self._listings_of(index, tests):
                give(listing)
        return left

    def _capture_for(self, found: Candidate) -> Capture:
        """Return a `Capture` that runs no command twice, since a listing may start CUDA."""
        outputs: dict[str, tuple[int, str, str]] = {}

        def capture(program: Program) -> tuple[int, str, str]:
            key = repr((program.launcher, program.argv, program.cwd, program.env))
            if key not in outputs:
                outputs[key] = self.capture(self.prepare(replace(program, source=found.source)))
            return outputs[key]

        return capture

    def _listings_of(
        self, index: int, known_tests: Sequence[Test] | None = None
    ) -> Iterator[Listing]:
        """Yield a candidate's early parts, if it has any, and then its last listing."""
        found = self.candidates[index]
        source = self.sources[found.source]
        request = self._request_for(found)
        last_part = 0
        has_tests = False
        try:
            if source.collect:
                collected = collected_groups(found, self.candidates, source.collect())
                parts = ListingParts(rest=lambda: collected)
            else:
                parts = _parts_of(request, known_tests)
            last_part = len(parts.early)
            for listing in self._early_listings(index, request, parts.early):
                has_tests = True
                yield listing
            groups = parts.rest()
            has_tests = has_tests or any(group.tests for group in groups)
            # A directory that is only searched for some names need not have any of them.
            may_be_empty = source.collect or (source.only and _names_suites(found))
            if not (has_tests or may_be_empty):
                raise Unlistable("it lists no tests")
            groups = with_variants(groups, request, source.tool_args)
        except Unlistable as error:
            groups = [Group(found.name, found.program, (Test(UNLISTED, broken=str(error)),))]
        yield self._listing(index, last_part, groups)

    def _request_for(self, found: Candidate) -> ListRequest:
        source = self.sources[found.source]
        return ListRequest(
            suite=found.name,
            program=found.program,
            capture=self._capture_for(found),
            environment=self.inherited,
            labels=source.labels,
            exclude_labels=source.exclude_labels,
            only=source.only,
        )

    def _early_listings(
        self, index: int, request: ListRequest, early: Sequence[ListPart]
    ) -> Iterator[Listing]:
        """List parts side by side, since each may take a second to start CUDA."""
        tool_args = self.sources[self.candidates[index].source].tool_args

        def list_part(part: int) -> Listing | None:
            groups = with_variants(early[part](), request, tool_args)
            return self._listing(index, part, groups) if groups else None

        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            jobs = [pool.submit(list_part, part) for part in range(len(early))]
            for done, job in enumerate(as_completed(jobs), 1):
                if listing := job.result():
                    yield replace(listing, share=done / (len(early) + 1))

    def _listing(self, index: int, part: int, groups: Sequence[Group]) -> Listing:
        found = self.candidates[index]
        source = self.sources[found.source]
        groups = [
            replace(group, program=replace(group.program, source=found.source)) for group in groups
        ]
        listing = Listing(
            index=index,
            total=len(self.candidates),
            source=found.source,
            groups=tuple(groups),
            files=self._files(groups, source),
            notes=tuple(_notes(groups, source)),
            part=part,
        )
        if source.libraries is None or listing.unlisted:
            return listing
        prepared = [replace(group, program=self.prepare(group.program)) for group in groups]
        binaries = self.kernels.binaries_of(prepared, source.root, source.libraries)
        return replace(listing, binaries=binaries)

    def _files(self, groups: Sequence[Group], source: Source) -> dict[str, FileState]:
        programs = {
            path: group.program for group in groups for path in files_of(group.program, group.tests)
        }
        project = Project.at(source.root)

        def state_of(path: str) -> FileState:
            return state_with_libraries(path, programs[path], self.inherited, project, self.known)

        paths = sorted(programs)
        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            return dict(zip(paths, pool.map(state_of, paths), strict=True))


def _parts_of(request: ListRequest, known_tests: Sequence[Test] | None) -> ListingParts:
    if not request.program.argv:
        raise Unlistable("it holds no tests")
    if known_tests is not None:
        return ListingParts(rest=lambda: request.groups(numbered(known_tests)))
    adapter = framework(request.program.kind)
    if isinstance(adapter, ListsInParts):
        return adapter.list_parts(request)
    return ListingParts(rest=lambda: adapter.list_groups(request))


def _notes(groups: Sequence[Group], source: Source) -> Iterator[Note]:
    yield from notes_on_added_tests(groups)
    is_meant_as_one_test = source.kind and Trait.IS_ONE_TEST in traits(source.kind)
    if not is_meant_as_one_test and not source.only:
        yield from notes_on_wrappers(groups)


def _names_suites(found: Candidate) -> bool:
    return Trait.NAMES_SUITES in traits(found.program.kind)


def _with_distinct_suite_names(
    listings: Iterable[Listing], candidates: Sequence[Candidate]
) -> Iterator[Listing]:
    """Let the first candidate that uses a suite's name keep it, whichever is listed first.

    A build directory names its suites after its binaries, so later candidates wait for all of them.
    """
    names_unknown = {index for index, found in enumerate(candidates) if _names_suites(found)}
    first_users = {
        found.name: index for index, found in enumerate(candidates) if index not in names_unknown
    }

    def renamed(group: Group, candidate_name: str) -> Group:
        if candidates[first_users[group.suite]].name == candidate_name:
            return group
        return replace(group, suite=f"{candidate_name}/{group.suite}")

    waiting: list[Listing] = []
    for new in listings:
        if new.is_last:
            names_unknown.discard(new.index)
        for group in new.groups:
            first_users[group.suite] = min(new.index, first_users.get(group.suite, new.index))
        waiting.append(new)
        first_unknown = min(names_unknown, default=len(candidates))
        ready = [listing for listing in waiting if listing.index <= first_unknown]
        waiting = [listing for listing in waiting if listing.index > first_unknown]
        for listing in ready:
            name = candidates[listing.index].name
            yield replace(listing, groups=tuple(renamed(group, name) for group in listing.groups))


def _without_repeated_tests(
    listings: Iterable[Listing], candidates: Sequence[Candidate], sources: Sequence[Source]
) -> Iterator[Listing]:
    """Hold back the listings of one suite until all are there, and then divide its tests."""
    expected = Counter(found.name for found in candidates)
    arrived: dict[str, list[Listing]] = defaultdict(list)
    for listing in listings:
        name = candidates[listing.index].name
        if expected[name] == 1:
            yield listing
            continue
        arrived[name].append(listing)
        if listing.is_last and sum(each.is_last for each in arrived[name]) == expected[name]:
            yield from _divided(arrived.pop(name), sources)


def _divided(listings: Sequence[Listing], sources: Sequence[Source]) -> Iterator[Listing]:
    ordered = in_order(listings)
    owners = TestOwners()
    for listing in ordered:
        tools = sources[listing.source].tools
        groups = [part for group in listing.groups for part in owners.take(group, tools)]
        yield replace(listing, groups=tuple(groups), continues=listing is not ordered[-1])
