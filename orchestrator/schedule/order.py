"""The tests that a test may depend on, because they run before it when nothing splits its suite."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.test import Outcome, Test
from cudasan_batch.workers.process.batch import Ending, ProcessResult

#: At most this many tests run before one that may depend on them. Further into a suite, they are
#: the first tests of its file, which tend to prepare things, and the nearest ones.
MAX_PRECEDING = 200


class SuiteOrder:
    """Its tables are made on first use, since most suites never need them."""

    def __init__(self, work: Work) -> None:
        self._listed = work.runnable or list(work.tests.values())
        #: The tests that would end a process before it got to the tests after them.
        self._unfit: set[str] = set()
        #: For each test that has skipped, failed or crashed: whether it has only ever skipped.
        self._only_skipped: dict[str, bool] = {}

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {test.name: position for position, test in enumerate(self._listed)}

    @cached_property
    def _names_by_file(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for test in self._listed:
            names[test.file].append(test.name)
        return names

    @cached_property
    def _with_dependency_marks(self) -> list[str]:
        return [test.name for test in self._listed if test.has_dependency_mark]

    def test(self, name: str) -> Test:
        return self._listed[self._positions[name]]

    def sorted(self, tests: Iterable[str]) -> list[str]:
        return sorted(tests, key=self._positions.__getitem__)

    def sorted_within_files(self, tests: Sequence[str]) -> Sequence[str]:
        """Give the tests of each file their own order, and leave the files where they are."""
        if not self._listed[0].file:
            return tests  # A test program keeps its own order, however its tests are named.
        by_file = defaultdict(list)
        for name in reversed(self.sorted(tests)):
            by_file[self.test(name).file].append(name)
        return [by_file[self.test(name).file].pop() for name in tests]

    def leave_out(self, test: str) -> None:
        """Never again run this test for the sake of later ones."""
        self._unfit.add(test)

    def note_ending(self, test: str, *, skipped: bool) -> None:
        self._only_skipped[test] = skipped and self._only_skipped.get(test, True)

    def before(self, test: str) -> list[str]:
        position = self._positions[test]
        # A large suite has many honest skips, and each would run all of its first files again.
        is_ordinary_skip = self._only_skipped.get(test) and len(self._listed) > MAX_PRECEDING
        if position <= MAX_PRECEDING and not is_ordinary_skip:
            names = [each.name for each in self._listed[:position]]
        else:
            names = self._first_and_nearest(self._names_by_file[self.test(test).file], position)
            if self.test(test).has_dependency_mark:
                marked = self._first_and_nearest(self._with_dependency_marks, position)
                names = self.sorted({*names, *marked})
        return [name for name in names if name not in self._unfit]

    def _first_and_nearest(self, names: list[str], position: int) -> list[str]:
        count = bisect_left(names, position, key=self._positions.__getitem__)
        half = MAX_PRECEDING // 2
        return names[: min(half, count)] + names[max(half, count - half) : count]

    def before_any(self, tests: Sequence[str]) -> frozenset[str]:
        """Return the other tests that have to run with these."""
        return frozenset(name for test in tests for name in self.before(test)).difference(tests)


def without_preceding(process: ProcessResult, preceding: frozenset[str]) -> ProcessResult:
    """Take out the tests that ran only for the sake of others. They have tries of their own."""
    if not preceding:
        return process
    ending = process.ending
    if ending is Ending.STOPPED and next(reversed(process.tests), None) in preceding:
        ending = Ending.PREEMPTED  # That is no fault of the tests that were asked for.
    tests = {test: observed for test, observed in process.tests.items() if test not in preceding}
    return replace(process, ending=ending, tests=tests)


def hindering(process: ProcessResult, preceding: frozenset[str]) -> list[str]:
    """Return the tests that ran for the sake of others, and faulted or cut their process short."""
    was_cut_short = process.ending in (Ending.STOPPED, Ending.BROKEN)

    def hinders(observed: Observation) -> bool:
        ended_badly = observed.troubled or observed.outcome is Outcome.NOT_RUN
        return bool(observed.fault) or (was_cut_short and ended_badly)

    return [test for test, each in process.tests.items() if test in preceding and hinders(each)]
