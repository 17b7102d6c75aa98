"""A planted defect for each tool, which must be reported before a GPU's results count."""

import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from cudasan_batch.workers.model.errors import GpuError
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Outcome, Program, Test
from cudasan_batch.workers.process.batch import Batch, Ending, ProcessResult
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.process.monitor import OutputMonitor
from cudasan_batch.workers.process.runner import run_batch
from cudasan_batch.workers.sanitizer import probe
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import Sanitizer

from .gpus import ExclusiveGpu

_PROBE = Path(probe.__file__).with_name("program.py")

PROBE_COMMAND = (sys.executable, "-I", "-S", str(_PROBE))


class _Planted(NamedTuple):
    test: str
    kind: Kind


_PLANTED = {
    "memcheck": _Planted("Demo.WritesPastTheEnd", Kind.INVALID_ACCESS),
    "racecheck": _Planted("Demo.ReversesWithoutABarrier", Kind.RACE),
    "initcheck": _Planted("Demo.ReadsWhatNobodyWrote", Kind.UNINITIALIZED_READ),
    "synccheck": _Planted("Demo.WaitsAtTwoBarriers", Kind.BARRIER),
}

#: Results wait on the canary, so one that stalls is soon tried again, and then given longer.
CANARY_TIMEOUTS = (10, 120)

_MEMORY_WAIT_SECONDS = 0.5


def run_canary(
    tool: str, sanitizer: Sanitizer, gpu: str, processes: Processes, timeout: float
) -> ProcessResult:
    # Canaries start together, and need not contend for the driver's cache of compiled PTX.
    program = Program("gtest", PROBE_COMMAND, "/", {"CUDA_CACHE_DISABLE": "1"})
    checks = Checks(tool, timeout, min_timeout_outside_tests=timeout)
    batch = Batch(-1, program, (Test(_PLANTED[tool].test),), checks)
    monitor = OutputMonitor(batch, Secrets(processes.environment))
    monitor.result.crowded = True  # Batches may start while it runs.
    (result,) = run_batch(batch, monitor, sanitizer, [gpu], processes)
    return result


def canary_failure(tool: str, result: ProcessResult) -> str | None:
    """Say why a canary failed, or return None if its defect was reported."""
    if any(each.finding.record.kind is _PLANTED[tool].kind for each in result.occurrences):
        return None
    failure = f"the canary failed: {tool} did not report a planted defect"
    for observed in [*result.tests.values(), result.outside]:
        cause = observed.unchecked_reason or observed.reason
        if cause:
            failure += f" ({cause})"
    return failure


class CanaryCheck:
    """Runs one tool's canary on one GPU: once at first, and again after a doubtful result.

    A GPU that has gone bad makes tests fail or skip. Each method that waits for a canary raises
    GpuError if that canary fails.
    """

    def __init__(
        self,
        tool: str,
        sanitizer: Sanitizer,
        gpu: str,
        processes: Processes,
        exclusive: ExclusiveGpu,
        *,
        has_passed: bool,
    ) -> None:
        self._tool = tool
        self._sanitizer = sanitizer
        self._gpu = gpu
        self._processes = processes
        self._exclusive = exclusive
        #: When the last canary that passed was started. It is 0 for one before this worker's time.
        self._passed_at: float | None = 0.0 if has_passed else None
        self._failure: str | None = None
        self._failed_batches = 0
        self._lock = threading.Lock()

    def has_passed(self) -> bool:
        return self._passed_at is not None and not self._failure

    def require_pass(self, since: float = 0.0) -> None:
        """Wait until a canary has passed that started no earlier than `since`."""
        with self._lock:
            is_due = self._passed_at is None or self._passed_at < since
            if is_due and not self._failure:
                self._failure = self._run_canaries()
        if self._failure:
            raise GpuError(self._failure)

    def before(self) -> None:
        """Wait until a process may start, where the canary cannot run beside that process."""
        if self._exclusive.wait():
            self.require_pass()
        else:
            self.require_pass(since=time.monotonic())

    def after(self, result: ProcessResult, began: float) -> None:
        """Wait until the result of a process that started at `began` may count."""
        gpu_is_free = self._exclusive.wait()
        if gpu_is_free and not self._casts_doubt(result):
            self.require_pass()
        else:
            self.require_pass(since=began)

    def _casts_doubt(self, result: ProcessResult) -> bool:
        outcomes = {each.outcome for each in result.tests.values()}
        own_ending = result.ending in (Ending.NORMAL, Ending.STOPPED, Ending.BROKEN)
        if result.occurrences or not own_ending:
            return False
        if outcomes == {Outcome.SKIPPED}:
            return True
        if Outcome.PASSED in outcomes and result.ending is not Ending.BROKEN:
            return False
        # Skips could pass for a green run, and failures cannot. So only the 1st, 2nd, 4th, 8th...
        # failure has the GPU checked, and a suite of failing tests does not pay twice for each.
        self._failed_batches += 1
        return self._failed_batches.bit_count() == 1

    def _run_canaries(self) -> str | None:
        """Try the canary with each time-out until it passes. Return why the last try failed."""
        failure = None
        for timeout in CANARY_TIMEOUTS:
            began, result = self._run_when_memory_allows(timeout)
            failure = canary_failure(self._tool, result)
            if not failure:
                self._passed_at = began
                return None
        return failure and self._exclusive.explain(failure)

    def _run_when_memory_allows(self, timeout: float) -> tuple[float, ProcessResult]:
        """Repeat the canary while our processes leave it no memory. Return its start and result."""
        while True:
            began = time.monotonic()
            alone = not self._processes.groups
            result = run_canary(self._tool, self._sanitizer, self._gpu, self._processes, timeout)
            self._exclusive.wait()
            lacked_memory = result.ending is Ending.OUT_OF_MEMORY and not alone
            if not (lacked_memory and canary_failure(self._tool, result)):
                return began, result
            time.sleep(_MEMORY_WAIT_SECONDS)
