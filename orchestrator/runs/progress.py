"""How far a sweep has got, and where its time has gone."""

import time
from collections import defaultdict
from collections.abc import Iterable

from cudasan_batch.orchestrator.events import GpuActivity, Progress
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.gpus import GpuState
from cudasan_batch.orchestrator.schedule.queue import BatchResult, Need
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.queries.store.records import TimeSpent
from cudasan_batch.workers.process.batch import ProcessResult
from cudasan_batch.workers.python.overheads import Activity

#: A forecast is checked at most this often, and less often as the sweep goes on.
_CHECK_SECONDS = 5

_TESTS = "tests"
_RERUNS = "reruns"
#: The parts of the processes' time, in the order in which they are stored and shown.
_PROCESS_PARTS = (*Activity, _TESTS, _RERUNS)


class Forecast:
    """Shows a time left only while it falls as time passes, since real suites are uneven."""

    def __init__(self, now: float) -> None:
        self._began = now
        self._last_check = now
        self._left_at_last_check: float | None = None
        self._believable = False

    def if_believable(self, left: float, now: float) -> float | None:
        passed = now - self._last_check
        interval = max(_CHECK_SECONDS, (now - self._began) / 10)
        if passed > interval:
            if self._left_at_last_check is not None:
                expected = self._left_at_last_check - passed
                self._believable = abs(left - expected) < passed / 3
            self._left_at_last_check = left
            self._last_check = now
        return left if self._believable else None


def seconds_by_part(process: ProcessResult) -> dict[str, float]:
    """Divide a process's seconds into parts that add up to them."""
    in_tests = min(process.seconds, sum(each.seconds for each in process.tests.values()))
    parts: dict[str, float] = defaultdict(float)
    parts[_TESTS] = in_tests
    parts[Activity.STARTS_AND_EXITS] = process.seconds - in_tests
    for overhead in process.overheads:
        source = _TESTS if overhead.in_test else Activity.STARTS_AND_EXITS
        # A child in the background may have worked for longer than the tests lasted.
        seconds = min(overhead.seconds, parts[source])
        parts[source] -= seconds
        parts[overhead.activity] += seconds
    return parts


def cores_without_a_process(gpus: Iterable[GpuState]) -> float:
    """Count the idle cores that belong to the GPUs which this sweep may use just now."""
    return sum(
        max(0, gpu.worker.cores / gpu.worker.gpus_on_host - len(gpu.batches))
        for gpu in gpus
        if gpu.is_our_turn
    )


class Timekeeper:
    """Measures a sweep's progress, and adds up where its time goes."""

    def __init__(self) -> None:
        self._created = time.monotonic()
        self._forecast = Forecast(self._created)
        self._first_process_started: float | None = None
        self._loop_ended: float | None = None
        #: The tests of unfinished work that have ended at least once. A rerun adds nothing.
        self._ended_once: dict[Work, set[str]] = defaultdict(set)
        #: The seconds of all processes together, by what they were spent on.
        self._process_seconds: dict[str, float] = defaultdict(float)
        self._idle_core_seconds = 0.0
        self._cores_last_counted = self._created

    def on_process_started(self) -> None:
        if self._first_process_started is None:
            self._first_process_started = time.monotonic()
            self._cores_last_counted = self._first_process_started

    def on_tests_ended(self, work: Work, tests: Iterable[str]) -> None:
        self._ended_once[work].update(tests)

    def on_process_ended(self, result: BatchResult) -> None:
        process = result.process
        if not process.seconds:
            return
        is_rerun = result.request.on_result is not None or result.request.need is not Need.BATCH
        if is_rerun:
            self._process_seconds[_RERUNS] += process.seconds
            return
        for part, seconds in seconds_by_part(process).items():
            self._process_seconds[part] += seconds

    def on_loop_ended(self) -> None:
        self._loop_ended = time.monotonic()

    def progress(self, scheduler: Scheduler, total: int, *, all_listed: bool) -> Progress:
        self._count_idle_cores(scheduler)
        unfinished = scheduler.queues
        for finished in self._ended_once.keys() - unfinished.keys():
            del self._ended_once[finished]
        waiting = sum(len(work.tests) - len(self._ended_once[work]) for work in unfinished)
        seconds_left = self._seconds_left(scheduler) if all_listed else None
        gpus = [
            GpuActivity(gpu.worker, [batch.queue.work for batch in gpu.batches.values()])
            for gpu in scheduler.gpus.values()
        ]
        return Progress(done=total - waiting, total=total, seconds_left=seconds_left, gpus=gpus)

    def _count_idle_cores(self, scheduler: Scheduler) -> None:
        if self._first_process_started is None:
            return
        now = time.monotonic()
        idle_cores = cores_without_a_process(scheduler.gpus.values())
        self._idle_core_seconds += idle_cores * (now - self._cores_last_counted)
        self._cores_last_counted = now

    def _seconds_left(self, scheduler: Scheduler) -> float | None:
        if not scheduler.gpus:
            return None
        seconds = scheduler.estimate().gpu_seconds / len(scheduler.gpus)
        return self._forecast.if_believable(seconds, time.monotonic())

    def timing(self) -> list[TimeSpent] | None:
        """Return where the time has gone, or None if no process was started."""
        if self._first_process_started is None or self._loop_ended is None:
            return None
        in_processes = self._process_seconds
        parts = {
            "start-up": self._first_process_started - self._created,
            "sweep": self._loop_ended - self._first_process_started,
            "shutdown": time.monotonic() - self._loop_ended,
            **{str(part): in_processes[part] for part in _PROCESS_PARTS if part in in_processes},
            "idle cores": self._idle_core_seconds,
        }
        return [TimeSpent(part=part, seconds=seconds) for part, seconds in parts.items()]
