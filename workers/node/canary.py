"""A planted defect for each tool, which must be reported before a GPU's results count."""

import sys
import threading
import time
from collections.abc import Collection
from pathlib import Path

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

_PLANTED = {
    "memcheck": ("Demo.WritesPastTheEnd", Kind.INVALID_ACCESS),
    "racecheck": ("Demo.ReversesWithoutABarrier", Kind.RACE),
    "initcheck": ("Demo.ReadsWhatNobodyWrote", Kind.UNINITIALIZED_READ),
    "synccheck": ("Demo.WaitsAtTwoBarriers", Kind.BARRIER),
}


#: Results wait on the canary, so one that stalls is soon tried again, and then given longer.
CANARY_TIMEOUTS = (10, 120)


def run_canary(
    tool: str, sanitizer: Sanitizer, gpu: str, processes: Processes, timeout: float
) -> ProcessResult:
    # Canaries start together, and need not contend for the driver's cache of compiled PTX.
    program = Program("gtest", PROBE_COMMAND, "/", {"CUDA_CACHE_DISABLE": "1"})
    checks = Checks(tool, timeout, min_timeout_outside_tests=timeout)
    batch = Batch(-1, program, (Test(_PLANTED[tool][0]),), checks)
    monitor = OutputMonitor(batch, Secrets(processes.environment))
    monitor.result.crowded = True  # Batches may start while it runs.
    return run_batch(batch, monitor, sanitizer, [gpu], processes)


def canary_failure(tool: str, result: ProcessResult) -> str | None:
    if any(each.finding.record.kind is _PLANTED[tool][1] for each in result.occurrences):
        return None
    observed = [*result.tests.values(), result.outside]
    causes = filter(None, (each.unchecked_reason or each.reason for each in observed))
    cause = "".join(f" ({cause})" for cause in causes)
    return f"the canary failed: {tool} did not report a planted defect{cause}"


_MEMORY_WAIT_SECONDS = 0.5


class CanaryCheck:
    """For one GPU and one tool. A GPU that has gone bad makes tests fail or skip."""

    def __init__(
        self, tool: str, sanitizer: Sanitizer, gpu: str, processes: Processes, vacancy: ExclusiveGpu
    ) -> None:
        self._tool, self._sanitizer, self._gpu, self._processes = tool, sanitizer, gpu, processes
        self._vacancy = vacancy
        #: When the last canary that passed was started.
        self.passed_at = -1.0
        self._failure: str | None = None
        self._failures_seen = 0
        self._lock = threading.Lock()

    def before(self) -> None:
        """Returns once a process may start, on a GPU whose canary cannot run beside that one."""
        self.since(0.0 if self._vacancy.wait() else time.monotonic())

    def after(self, result: ProcessResult, began: float) -> None:
        """Returns once this result of a process, started at `began`, may count."""
        self.since(began if not self._vacancy.wait() or self._casts_doubt(result) else 0.0)

    def _casts_doubt(self, result: ProcessResult) -> bool:
        outcomes: Collection[Outcome] = [each.outcome for each in result.tests.values()]
        own_ending = result.ending in (Ending.NORMAL, Ending.STOPPED, Ending.BROKEN)
        if result.occurrences or not own_ending:
            return False
        if outcomes and all(outcome is Outcome.SKIPPED for outcome in outcomes):
            return True
        if Outcome.PASSED in outcomes and result.ending is not Ending.BROKEN:
            return False
        # Skips could pass for a green run, and failures cannot. So only the 1st, 2nd, 4th, 8th...
        # failure has the GPU checked, and a suite of failing tests does not pay twice for each.
        self._failures_seen += 1
        return self._failures_seen.bit_count() == 1

    def since(self, moment: float) -> None:
        """Returns once a canary that began after then has passed. Raises GpuError if none does."""
        with self._lock:
            timeouts = list(CANARY_TIMEOUTS)
            while self.passed_at < moment and not self._failure:
                began, alone = time.monotonic(), not self._processes.groups
                result = run_canary(
                    self._tool, self._sanitizer, self._gpu, self._processes, timeouts[0]
                )
                self._vacancy.wait()
                if not (failure := canary_failure(self._tool, result)):
                    self.passed_at = began
                elif result.ending is Ending.OUT_OF_MEMORY and not alone:
                    time.sleep(_MEMORY_WAIT_SECONDS)
                else:
                    del timeouts[0]
                    self._failure = None if timeouts else self._vacancy.explain(failure)
        if self._failure:
            raise GpuError(self._failure)
