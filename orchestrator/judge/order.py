"""Gives the tests that skipped or failed a try with the tests that come before them.

Most such tests would end the same way in any order, so the tries are made in rounds of a bounded
size. A further round follows only if the last one changed an outcome.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from cudasan_batch.orchestrator.schedule.order import MAX_PRECEDING, SuiteOrder
from cudasan_batch.workers.model.test import Outcome

from .facts import TestFacts

#: Rounds that change nothing may run this many tests in all, or this share of a larger suite.
MIN_ALLOWANCE = 2_000
_ALLOWED_SHARE = 0.1
#: A process costs as much as this many tests.
_TESTS_PER_START = 20
#: Failures of one cause differ in the values that they quote.
_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d[\d.e+-]*")


def _most_doubtful_first(tests: Mapping[str, TestFacts]) -> list[str]:
    """Take one test of each reason in turn. A reason that thousands share is hardly our doing."""
    by_reason: dict[tuple[Outcome, str], list[str]] = defaultdict(list)
    for test, facts in tests.items():
        observed = facts.counted[-1].observed
        by_reason[observed.outcome, _NUMBER.sub("", observed.reason or "")].append(test)
    turns = itertools.zip_longest(*sorted(by_reason.values(), key=len))
    return [test for turn in turns for test in turn if test is not None]


class InOrderRounds:
    def __init__(self, order: SuiteOrder, suite_size: int) -> None:
        self._order = order
        self._full_allowance = max(MIN_ALLOWANCE, _ALLOWED_SHARE * suite_size)
        self._allowance = self._full_allowance
        #: The tests that wait for the next round.
        self.waiting: list[str] = []

    def on_changed_outcome(self) -> None:
        self._allowance = self._full_allowance

    def next_round(self, tests: Mapping[str, TestFacts]) -> list[list[str]]:
        """Take tests from those that wait, and return them by process."""
        chosen: set[str] = set()
        running: set[str] = set()
        for test in _most_doubtful_first({name: tests[name] for name in self.waiting}):
            if self._allowance <= 0:
                break
            added = {test, *self._order.before(test)} - running
            self._allowance -= len(added)
            running |= added
            chosen.add(test)
        self.waiting = [test for test in self.waiting if test not in chosen]
        processes = self._in_processes(self._order.sorted(chosen))
        self._allowance -= _TESTS_PER_START * len(processes)
        return processes

    def _in_processes(self, tests: Sequence[str]) -> list[list[str]]:
        """Neighbours share a process, which stays short enough to run beside the others."""
        processes: list[list[str]] = []
        running: set[str] = set()
        for test in tests:
            needed = {test, *self._order.before(test)}
            if running.isdisjoint(needed) or len(running | needed) > 4 * MAX_PRECEDING:
                processes.append([])
                running = set()
            processes[-1].append(test)
            running |= needed
        return processes
