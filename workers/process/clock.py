"""The time limits of one process."""

import time
from collections.abc import Callable
from enum import Enum, auto

from cudasan_batch.workers.sanitizer.checks import NATIVE_LIMIT_FACTOR, Checks

#: A try past a fault is ended after this many seconds without a new record. A kernel whose
#: faulting access is skipped may never end, as in a compare-and-swap loop.
QUIET_SECONDS_PAST_A_FAULT = 10

#: A kernel that outlives its test by this long may be meant to, as one that serves a fixture is.
_LONGEST_GPU_WAIT_SECONDS = 60


class Overdue(Enum):
    """What has taken too long."""

    #: A test, or the time between two tests.
    STRETCH = auto()
    #: The same, and compiling kernels alone has taken longer than the limit.
    COMPILING = auto()
    GPU_WAIT = auto()
    NEXT_RECORD = auto()


class Clock:
    """Times one stretch after another. A stretch is a test, or the time between two tests."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._last_new_record = 0.0
        #: The runner sets this. It returns the seconds that were spent compiling since a moment.
        self.compiling_since: Callable[[float], float] = lambda moment: 0
        self.begin_stretch(is_test=False)

    def begin_stretch(self, *, is_test: bool) -> None:
        self.limit = self._checks.timeout
        if not is_test:
            self.limit = max(self.limit, self._checks.min_timeout_outside_tests)
        self._gpu_wait_began: float | None = None
        self.restart()

    def restart(self) -> None:
        """Keep the time that the process has waited for us from counting against it."""
        self._began = time.monotonic()
        self._is_paused = False

    def pause(self) -> None:
        self._is_paused = True

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def in_gpu_wait(self) -> bool:
        return self._gpu_wait_began is not None

    def on_gpu_wait(self, *, begins: bool) -> None:
        self._gpu_wait_began = time.monotonic() if begins else None

    def on_native_limit(self, seconds: float) -> None:
        if not self._checks.timeout_is_firm:
            self.limit = max(self.limit, NATIVE_LIMIT_FACTOR * seconds)

    def on_new_record(self) -> None:
        self._last_new_record = time.monotonic()

    def _overdue_stretch(self, now: float) -> Overdue | None:
        """Compiling kernels does not count, up to the limit again. Only a cold cache needs it."""
        if now - self._began <= self.limit:
            return None
        compiling = self.compiling_since(self._began)
        if now - self._began - min(compiling, self.limit) <= self.limit:
            return None
        return Overdue.COMPILING if compiling > self.limit else Overdue.STRETCH

    def overdue(self, *, is_past_fault: bool) -> Overdue | None:
        now = time.monotonic()
        if self._is_paused:
            return None
        if self._gpu_wait_began is not None:
            longest = min(self.limit, _LONGEST_GPU_WAIT_SECONDS)
            return Overdue.GPU_WAIT if now - self._gpu_wait_began > longest else None
        overdue = self._overdue_stretch(now)
        if overdue:
            return overdue
        if is_past_fault and now - self._last_new_record > QUIET_SECONDS_PAST_A_FAULT:
            return Overdue.NEXT_RECORD
        return None
