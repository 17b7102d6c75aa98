"""How far a sweep has got, and where its time has gone."""

import time
from collections import defaultdict
from collections.abc import Iterable

from cudasan_batch.orchestrator.events import GpuActivity, Progress
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import BatchResult, Need
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.queries.store.records import TimeSpent

#: A forecast is checked at most this often, and less often as the sweep goes on.
_CHECK_SECONDS = 5


class Forecast:
    """Real suites are uneven, so a time left is shown only while it falls as time passes."""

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


class Timekeeper:
    def __init__(self) -> None:
        self._created = time.monotonic()
        self._forecast = Forecast(self._created)
        self._first_process_started: float | None = None
        self._loop_ended: float | None = None
        #: The tests of unfinished work that have ended at least once. A rerun adds nothing.
        self._ended_once: dict[Work, set[str]] = defaultdict(set)
        #: The seconds of all processes together, by what they were spent on.
        self._process_seconds: dict[str, float] = defaultdict(float)

    def on_process_started(self) -> None:
        if self._first_process_started is None:
            self._first_process_started = time.monotonic()

    def on_tests_ended(self, work: Work, tests: Iterable[str]) -> None:
        self._ended_once[work].update(tests)

    def on_process_ended(self, result: BatchResult) -> None:
        process = result.process
        if not process.seconds:
            return
        is_rerun = result.request.on_result is not None or result.request.need is not Need.BATCH
        if is_rerun:
            self._process_seconds["reruns"] += process.seconds
            return
        in_tests = sum(each.seconds for each in process.tests.values())
        self._process_seconds["tests"] += in_tests
        self._process_seconds["process starts and exits"] += max(0, process.seconds - in_tests)

    def on_loop_ended(self) -> None:
        self._loop_ended = time.monotonic()

    def progress(self, scheduler: Scheduler, total: int, *, all_listed: bool) -> Progress:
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

    def _seconds_left(self, scheduler: Scheduler) -> float | None:
        if not scheduler.gpus:
            return None
        seconds = scheduler.estimate().gpu_seconds / len(scheduler.gpus)
        return self._forecast.if_believable(seconds, time.monotonic())

    def timing(self) -> list[TimeSpent] | None:
        """Return where the time has gone, or None if no process was started."""
        if self._first_process_started is None or self._loop_ended is None:
            return None
        seconds_by_part = {
            "start-up": self._first_process_started - self._created,
            "sweep": self._loop_ended - self._first_process_started,
            "shutdown": time.monotonic() - self._loop_ended,
            **self._process_seconds,
        }
        return [TimeSpent(part=part, seconds=seconds) for part, seconds in seconds_by_part.items()]
