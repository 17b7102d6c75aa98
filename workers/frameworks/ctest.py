"""A CTest build directory, as groups of tests that may share a process."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Expectation, Group, Program, Test, numbered

from .base import Capture, Framework, ListRequest, Target, may_be_named, suite_names
from .capabilities import NamesEntrySuites, SplitsEntries, Trait, traits_of
from .ctest_entries import Entry, read_entries
from .ctest_wrappers import Detect
from .parts import ListingParts

_FrameworkOf = Callable[[str], Framework]

_REPEAT = ("ctest", "-V", "-R")

#: gtest_discover_tests and catch_discover_tests state these. The tests' events say the same.
_FRAMEWORKS_OWN_SKIPS = (Expectation(skip_patterns=(r"\[  SKIPPED \]",)), Expectation(skip_code=4))


class CTest(Framework):
    """This framework only lists. Each entry is run by the framework of its own program."""

    names_suites = True

    def __init__(self, detect: Detect, framework_of: _FrameworkOf) -> None:
        self._detect = detect
        self._framework_of = framework_of

    def claims(self, path: Path) -> bool:
        return os.path.exists(path / "CTestTestfile.cmake")

    def program_for(self, target: Target) -> Program | None:
        if not target.path.is_dir():
            return None
        return replace(target.program(target.which("ctest")), cwd=str(target.path))

    def list_parts(self, request: ListRequest) -> ListingParts:
        binaries = _TestBinaries(request.capture, self._framework_of)
        entries = [
            entry
            for entry in read_entries(request, self._detect)
            if entry.is_plain_command or may_be_named(binaries.suite_of(entry), request.only)
        ]
        return _Directory(entries, request, binaries).parts()


def ctest_repeat(entries: Iterable[str]) -> list[str]:
    """Return the command that runs these entries, from their build directory."""
    escaped = [re.sub(r"[][\\.*+?^$()|]", r"\\\g<0>", entry) for entry in entries]
    return [*_REPEAT, f"^({'|'.join(escaped)})$"]


def is_ctest_repeat(argv: Sequence[str]) -> bool:
    return tuple(argv[: len(_REPEAT)]) == _REPEAT


class _TestBinaries:
    """Lists each test binary once, however many entries run a case of it."""

    def __init__(self, capture: Capture, framework_of: _FrameworkOf) -> None:
        self._capture = capture
        self._framework_of = framework_of
        #: The keys are the `repr` of each program.
        self._listings: dict[str, dict[str, list[Test]] | Unlistable] = {}

    def suite_of(self, entry: Entry) -> str:
        return self._suite_name(entry.program, entry.name)

    def runs_tests_in_parallel(self, entry: Entry) -> bool:
        return Trait.RUNS_TESTS_IN_PARALLEL in traits_of(self._framework_of(entry.program.kind))

    def selected_by(self, entry: Entry) -> Group:
        """Return the tests that an entry selects, with its program less that selection."""
        framework = self._framework_of(entry.program.kind)
        program = entry.program
        if program.expectation in _FRAMEWORKS_OWN_SKIPS:
            program = replace(program, expectation=Expectation())
        if isinstance(framework, SplitsEntries):
            program, tests = framework.split_entry(program, self._cases_of)
        else:
            tests = [test for tests in self._cases_of(program).values() for test in tests]
        return Group(self._suite_name(program, entry.name), program, tuple(tests))

    def with_count(self, group: Group) -> Group:
        """Set `Program.listed` if the group has every test that its program lists."""
        listing = self._listings.get(repr(group.program))
        if not isinstance(listing, dict):
            return group
        listed = {test for tests in listing.values() for test in tests}
        if listed != set(group.tests):
            return group
        return replace(group, program=group.program.listing(group.tests))

    def _suite_name(self, program: Program, entry: str) -> str:
        framework = self._framework_of(program.kind)
        if isinstance(framework, NamesEntrySuites):
            return framework.suite_of_entry(program, entry)
        return Path(program.argv[0]).name

    def _cases_of(self, program: Program) -> dict[str, list[Test]]:
        key = repr(program)
        if key not in self._listings:
            self._listings[key] = self._list(program)
        listing = self._listings[key]
        if isinstance(listing, Unlistable):
            raise listing
        return listing

    def _list(self, program: Program) -> dict[str, list[Test]] | Unlistable:
        try:
            tests = self._framework_of(program.kind).list_tests(program, self._capture)
        except Unlistable as error:
            return error
        cases: dict[str, list[Test]] = {}
        for test in numbered(tests):
            cases.setdefault(test.own_name, []).append(test)
        return cases


class _Directory:
    """Gives a binary's groups early if no other entry has a bearing on them."""

    def __init__(self, entries: list[Entry], request: ListRequest, binaries: _TestBinaries) -> None:
        self._entries = entries
        self._request = request
        self._binaries = binaries
        self._depended_on = {name for entry in entries for name in entry.constraints.depends}
        #: The stem of each entry's suite, unless its binary proves to be unlistable.
        self._stems = [
            _stem(request.suite if entry.is_plain_command else binaries.suite_of(entry))
            for entry in entries
        ]
        # A secret is masked only in the listing that has its entry.
        self._has_secrets = _have_own_secrets(entries, request.program)
        self._stems_given_early: set[str] = set()

    def parts(self) -> ListingParts:
        by_stem: dict[str, list[Entry]] = defaultdict(list)
        for stem, entry in zip(self._stems, self._entries, strict=True):
            by_stem[stem].append(entry)
        early = [partial(self._early, stem, entries) for stem, entries in by_stem.items()]
        return ListingParts(early=early, rest=self._rest)

    def _early(self, stem: str, entries: Sequence[Entry]) -> list[Group]:
        """List these entries. If they must wait, `_rest` finds their binaries already listed."""
        groups = self._groups(entries)
        # Any binary that cannot be listed adds a test to the directory's own suite.
        directory = _stem(self._request.suite)
        in_directory_suite = any(_stem(group.suite) == directory for group in groups)
        if in_directory_suite or self._has_secrets or any(map(self._is_ordered, entries)):
            return []
        self._stems_given_early.add(stem)
        return groups

    def _is_ordered(self, entry: Entry) -> bool:
        """Tell whether an entry must run before or after another."""
        own = entry.constraints
        return bool(own.fixtures or own.depends) or entry.name in self._depended_on

    def _rest(self) -> list[Group]:
        pairs = zip(self._stems, self._entries, strict=True)
        return self._groups([entry for stem, entry in pairs if stem not in self._stems_given_early])

    def _groups(self, entries: Sequence[Entry]) -> list[Group]:
        merger = _Merger()
        for entry in entries:
            group = _group_of(entry, self._request, self._binaries)
            stands_alone = entry.is_plain_command or entry.name in self._depended_on
            merger.add(entry.name, group, stands_alone=stands_alone)
        merged = [self._binaries.with_count(group) for group in merger.groups()]
        return [part for group in merged for part in group.separated()]


def _have_own_secrets(entries: Sequence[Entry], directory: Program) -> bool:
    words = {word for entry in entries for word in entry.program.argv}
    secrets = Secrets(*(entry.program.env for entry in entries), texts=words)
    return not set(secrets.values) <= set(Secrets(directory.env).values)


def _stem(suite: str) -> str:
    """Return what the names SUITE and SUITE[ENTRY] share. Only such suites can clash."""
    return suite.partition("[")[0]


def _tests_of(entry: Entry, directory_suite: str, binaries: _TestBinaries) -> Group:
    """Return an entry's tests. If they cannot be listed, one broken test stands for them."""
    try:
        if not entry.program.argv:
            raise Unlistable("CTest cannot find its executable")
        if entry.broken:
            raise Unlistable(entry.broken)
        if entry.is_plain_command:
            return Group(directory_suite, entry.program, (Test(entry.name),))
        group = binaries.selected_by(entry)
    except Unlistable as error:
        return Group(directory_suite, entry.program, (Test(entry.name, broken=str(error)),))
    if not group.tests:
        return replace(group, tests=(Test(entry.name, broken="its filter matches no test"),))
    return group


def _group_of(entry: Entry, request: ListRequest, binaries: _TestBinaries) -> Group:
    """Return an entry's tests, with all that its properties say about them."""
    group = _tests_of(entry, request.suite, binaries)
    tests = group.tests
    if entry.skip:
        tests = tuple(replace(test, skip=entry.skip, broken=None) for test in tests)
    elif entry.is_disabled:
        tests = tuple(test.as_disabled() for test in tests)
    constraints = entry.constraints
    if binaries.runs_tests_in_parallel(entry):
        constraints = replace(constraints, serial=False)
    needs_ctest = entry.has_variables or constraints.requires
    return replace(
        group,
        tests=tests,
        timeout=entry.timeout,
        constraints=constraints,
        entries={test.name: entry.name for test in tests},
        ctest_directory=request.program.cwd if needs_ctest else None,
    )


@dataclass(frozen=True)
class _GroupKey:
    """Entries that have the same key become one group."""

    suite: str
    #: The program, time-out and constraints, as text.
    setup: str
    #: The entry's name, if no other entry may join it.
    lone_entry: str | None


class _Merger:
    """Joins the entries that run one program in the same way, and keeps test names unique."""

    def __init__(self) -> None:
        self._members: dict[_GroupKey, list[Group]] = defaultdict(list)
        #: The group that has each test, by the names of the suite and the test.
        self._owners: dict[tuple[str, str], _GroupKey] = {}

    def add(self, entry: str, group: Group, *, stands_alone: bool) -> None:
        setup = repr((group.program, group.timeout, group.constraints))
        lone_entry = entry if stands_alone else None
        keys = (_GroupKey(suite, setup, lone_entry) for suite in suite_names(group.suite, entry))
        key = next(key for key in keys if self._fits(key, group.tests))
        for test in group.tests:
            self._owners.setdefault((key.suite, test.name), key)
        owned = tuple(test for test in group.tests if self._owners[key.suite, test.name] == key)
        self._members[key].append(replace(group, suite=key.suite, tests=owned))

    def _fits(self, key: _GroupKey, tests: Sequence[Test]) -> bool:
        """Tell whether these tests can go into the suite that the key names."""
        owners = [self._owners.get((key.suite, test.name), key) for test in tests]
        # The same case with other arguments or variables is another test, and needs another name.
        if any(owner.setup != key.setup for owner in owners):
            return False
        # An entry that others wait for must keep at least one test of its own.
        return not key.lone_entry or key in owners

    def groups(self) -> list[Group]:
        return [_joined(members) for members in self._members.values()]


def _joined(groups: Sequence[Group]) -> Group:
    tests: dict[str, Test] = {}
    entries: dict[str, str] = {}
    for group in groups:
        for test in group.tests:
            # A disabled entry must not hide another that runs the same case.
            if test.name not in tests or not test.skip:
                tests[test.name] = test
                entries[test.name] = group.entries[test.name]
    return replace(groups[0], tests=tuple(tests.values()), entries=entries)
