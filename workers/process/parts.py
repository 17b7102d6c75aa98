"""Splits a long-lived process's result into parts, so that its tests need not wait for its end."""

import time
from collections import deque
from dataclasses import replace

from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.text import TextParser

from .batch import ProcessResult
from .follower import Session

#: A process whose result cannot be split takes no more tests after this many seconds. That bounds
#: what a killed driver loses, and what a fault makes run again.
LONGEST_UNSPLIT_SECONDS = 300


class Parts:
    def __init__(
        self, result: ProcessResult, session: Session, parser: TextParser, checks: Checks
    ) -> None:
        self._result = result
        self._session = session
        self._parser = parser
        self._checks = checks
        self._began = time.monotonic()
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
        # What happened between two tests may be the doing of either.
        all_in_tests = all(each.in_test for each in self._session.occurrences.values())
        return all_in_tests and not (self._result.outside.troubled or self._parser.holds_a_record)

    @property
    def is_overdue(self) -> bool:
        return not self.can_split and time.monotonic() - self._began > LONGEST_UNSPLIT_SECONDS

    def split(self) -> None:
        """Move the tests so far, and their findings, into a part of their own."""
        result = self._result
        part = replace(
            result,
            tests=dict(result.tests),
            outside=replace(result.outside),
            occurrences=list(self._session.occurrences.values()),
            continues=True,
        )
        self.ready.append(part)
        result.tests.clear()
        result.outside.launches = None
        result.is_later_part = True
        self._session.occurrences.clear()
        self._began = time.monotonic()
