"""A CTest build directory, as groups of tests that may share a process."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import (
    Constraints,
    Expectation,
    Group,
    Program,
    Test,
    numbered,
)

from .base import (
    LISTING_THREADS,
    Capture,
    Framework,
    ListRequest,
    Target,
    may_be_named,
    suite_names,
)
from .command import COMMAND, compile_regex
from .ctest_entries import Entry, read_entries
from .ctest_wrappers import Detect

_FrameworkOf = Callable[[str], Framework]


class _Binaries:
    """Lists each binary once, however many entries run a case of it."""

    def __init__(self, capture: Capture, framework: _FrameworkOf) -> None:
        self._capture, self._framework = capture, framework
        self._listings: dict[str, dict[str, list[Test]] | Unlistable] = {}

    def _cases_of(self, program: Program) -> dict[str, list[Test]]:
        key = repr(program)
        if key not in self._listings:
            try:
                cases: dict[str, list[Test]] = {}
                for test in numbered(
                    self._framework(program.kind).list_tests(program, self._capture)
                ):
                    cases.setdefault(test.own_name, []).append(test)
                self._listings[key] = cases
            except Unlistable as error:
                self._listings[key] = error
        if isinstance(listing := self._listings[key], Unlistable):
            raise listing
        return listing

    def suite_of(self, entry: Entry) -> str:
        return self._framework(entry.program.kind).suite_of_entry(entry.program, entry.name)

    def constraints_of(self, entry: Entry) -> Constraints:
        if self._framework(entry.program.kind).runs_tests_in_parallel:
            return replace(entry.constraints, serial=False)
        return entry.constraints

    def list_ahead(self, entries: Sequence[Entry]) -> None:
        """Lists their binaries side by side, since each may take a second to set up CUDA."""

        def list_one(entry: Entry) -> None:
            with contextlib.suppress(Unlistable):  # `split` raises it again.
                self.split(entry)

        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            list(pool.map(list_one, {each.program.argv[0]: each for each in entries}.values()))

    def split(self, entry: Entry) -> tuple[str, Program, list[Test]]:
        """Its suite, its program without its selection, and the tests that it selects."""
        framework = self._framework(entry.program.kind)
        program = replace(entry.program, expectation=Expectation())
        program, tests = framework.split_entry(program, self._cases_of)
        return framework.suite_of_entry(program, entry.name), program, tests

    def counted(self, group: Group) -> Group:
        """Notes it if the entries that were merged are all that their program lists."""
        listing = self._listings.get(repr(group.program))
        if isinstance(listing, dict) and set().union(*listing.values()) == set(group.tests):
            return replace(group, program=group.program.listing(group.tests))
        return group


def _check_command(program: Program) -> None:
    if not program.argv:
        raise Unlistable("CTest cannot find its executable")
    for pattern in program.expectation.patterns:
        try:
            compile_regex(pattern)
        except re.error as error:
            raise Unlistable(
                f"its regular expression {pattern!r} is not valid: {error.msg}"
            ) from None


def _groups(request: ListRequest, entries: list[Entry], binaries: _Binaries) -> Iterator[Group]:
    """One group for each entry."""
    for entry in entries:
        suite, program, tests = request.suite, entry.program, [Test(entry.name)]
        try:
            if program.kind == COMMAND:
                _check_command(program)
            else:
                suite, program, tests = binaries.split(entry)
        except Unlistable as error:
            tests = [Test(entry.name, broken=str(error))]
        tests = tests or [Test(entry.name, broken="its filter matches no test")]
        if entry.skip:
            tests = [replace(test, skip=entry.skip, broken=None) for test in tests]
        names = {test.name: entry.name for test in tests}
        constraints = binaries.constraints_of(entry)
        directory = request.program.cwd if entry.has_variables or constraints.requires else None
        yield Group(suite, program, tuple(tests), entry.timeout, constraints, names, directory)


def _merged(groups: Iterator[Group], depended_on: set[str]) -> list[Group]:
    alike: dict[tuple[str, str, str], list[Group]] = defaultdict(list)
    #: For each suite and test, how it runs and which of `alike` has it.
    homes: dict[tuple[str, str], tuple[str, str, str]] = {}
    for group in groups:
        entry = next(iter(group.entries.values()))
        how = repr((group.program, group.timeout, group.constraints))
        alone = entry if group.program.kind == COMMAND or entry in depended_on else ""
        for suite in suite_names(group.suite, entry):
            key = suite, how, alone
            held = [homes.get((suite, test.name), key) for test in group.tests]
            # The same case with other arguments or variables is another test. An entry that
            # others wait for must keep a test of its own.
            if all(home[1] == how for home in held) and (not alone or key in held):
                break
        tests = [test for test in group.tests if homes.setdefault((suite, test.name), key) == key]
        alike[key].append(replace(group, suite=suite, tests=tuple(tests)))
    merged = []
    for same in alike.values():
        # A disabled entry must not hide one that runs the same case.
        unique: dict[str, tuple[Test, str]] = {}
        for group in same:
            for test in group.tests:
                if test.name not in unique or not test.skip:
                    unique[test.name] = test, group.entries[test.name]
        entries = {name: entry for name, (_, entry) in unique.items()}
        merged.append(replace(same[0], tests=tuple(t for t, _ in unique.values()), entries=entries))
    return merged


def is_ctest_repeat(argv: Sequence[str]) -> bool:
    return tuple(argv[:3]) == ("ctest", "-V", "-R")


class CTest(Framework):
    """It only lists. Each entry is run by the framework of its own program."""

    names_suites = True

    def __init__(self, detect: Detect, framework: _FrameworkOf) -> None:
        self._detect, self._framework = detect, framework

    def claims(self, path: Path) -> bool:
        return os.path.exists(path / "CTestTestfile.cmake")

    def program_for(self, target: Target) -> Program | None:
        if not target.path.is_dir():
            return None
        return replace(target.program(target.which("ctest")), cwd=str(target.path))

    def list_groups(self, request: ListRequest) -> list[Group]:
        binaries = _Binaries(request.capture, self._framework)
        entries = [
            entry
            for entry in read_entries(request, self._detect)
            if entry.program.kind == COMMAND or may_be_named(binaries.suite_of(entry), request.only)
        ]
        binaries.list_ahead([entry for entry in entries if entry.was_wrapped])
        depended_on = {each for entry in entries for each in entry.constraints.depends}
        merged = _merged(_groups(request, entries, binaries), depended_on)
        return [group for whole in merged for group in binaries.counted(whole).separated()]
