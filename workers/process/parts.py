"""Splits a long-lived process's result into parts, so that its tests need not wait for its end."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.text import TextParser

from .batch import ProcessResult
from .findings import without_consequences
from .follower import Session

#: A process whose result cannot be split takes no more tests after this many seconds. That bounds
#: what a killed driver loses, and what a fault makes run again.
LONGEST_UNSPLIT_SECONDS = 300

#: A process in which this many tests in a row have failed may have been spoiled by an earlier one.
_MAX_FAILURES_IN_A_ROW = 3


class ResultParts:
    def __init__(
        self, result: ProcessResult, session: Session, parser: TextParser, checks: Checks
    ) -> None:
        self._result = result
        self._session = session
        self._parser = parser
        self._checks = checks
        self._began = time.monotonic()
        self._failures_in_a_row = 0
        #: The worker sets this. It tells whether the GPU's results count by now.
        self.gpu_is_trusted: Callable[[], bool] = lambda: False
        #: The parts that are complete, for the runner to pass on.
        self.ready: deque[ProcessResult] = deque()

    @property
    def can_split(self) -> bool:
        """Whether nothing that the process does later can bear on its tests so far.

        A wait for the GPU also shows that the process uses CUDA, which the sanitizer says at exit.
        """
        last_test = next(reversed(self._result.tests.values()), None)
        if not (last_test and last_test.waited_for_gpu) or self._checks.reports_at_exit:
            return False
        # Without a pass, a canary must check the GPU, which this process may leave no room for.
        has_pass = any(each.outcome is Outcome.PASSED for each in self._result.tests.values())
        if not (has_pass and self.gpu_is_trusted()):
            return False
        # What happened between two tests may be the doing of either.
        all_in_tests = all(each.in_test for each in self._session.occurrences.values())
        return all_in_tests and not (self._result.outside.troubled or self._parser.holds_a_record)

    def on_test_ended(self, *, failed: bool) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if failed else 0

    @property
    def may_go_on(self) -> bool:
        """Whether the process is fit to take more tests."""
        last_test = next(reversed(self._result.tests.values()), None)
        if not last_test or last_test.unchecked_reason or self._result.outside.troubled:
            return False
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            return False
        return self.can_split or time.monotonic() - self._began <= LONGEST_UNSPLIT_SECONDS

    def split(self) -> None:
        """Move the tests so far, and their findings, into a part of their own."""
        result = self._result
        part = replace(
            result,
            tests=dict(result.tests),
            outside=replace(result.outside),
            occurrences=without_consequences(self._session, was_killed=False),
            continues=True,
        )
        self.ready.append(part)
        result.tests.clear()
        result.overheads = []
        result.outside.launches = None
        result.is_later_part = True
        self._session.occurrences.clear()
        self._began = time.monotonic()
