"""How far a sweep has got, and where its time has gone."""

import time
from collections import defaultdict

from cudasan_batch.orchestrator.events import GpuActivity, Progress
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.gpus import RunningBatch
from cudasan_batch.orchestrator.schedule.queue import BatchResult, Need
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.queries.store.records import TimeSpent

_CHECK_SECONDS = 5


class Forecast:
    """Real suites are uneven, so a time left is shown only while it falls as time passes."""

    def __init__(self, now: float) -> None:
        self._began = self._checked = now
        self._left: float | None = None
        self._believable = False

    def if_believable(self, left: float, now: float) -> float | None:
        passed = now - self._checked
        if passed > max(_CHECK_SECONDS, (now - self._began) / 10):
            self._believable = (
                self._left is not None and abs(self._left - left - passed) < passed / 3
            )
            self._left, self._checked = left, now
        return left if self._believable else None


class Timekeeper:
    def __init__(self) -> None:
        self._created = time.monotonic()
        self._forecast = Forecast(self._created)
        #: When the first process was started, and when the last result came.
        self.began: float | None = None
        self.ended: float | None = None
        #: Tests that have ended once, for the work that is unfinished. A rerun adds nothing.
        self.ended_once: dict[Work, set[str]] = defaultdict(set)
        self._in_processes: dict[str, float] = defaultdict(float)

    def add_process(self, batch: RunningBatch, result: BatchResult) -> None:
        process, request = result.process, batch.request
        if not process.seconds:
            return
        if request.on_result or request.need is not Need.BATCH:
            self._in_processes["reruns"] += process.seconds
        else:
            in_tests = sum(each.seconds for each in process.tests.values())
            self._in_processes["tests"] += in_tests
            self._in_processes["process starts and exits"] += max(0, process.seconds - in_tests)

    def progress(self, scheduler: Scheduler, total: int, all_listed: bool) -> Progress:
        queues, left = scheduler.queues, None
        self.ended_once = defaultdict(
            set, {w: t for w, t in self.ended_once.items() if w in queues}
        )
        waiting = sum(len(work.tests) - len(self.ended_once[work]) for work in queues)
        if all_listed and scheduler.gpus:
            seconds = scheduler.estimate().gpu_seconds / len(scheduler.gpus)
            left = self._forecast.if_believable(seconds, time.monotonic())
        gpus = [
            GpuActivity(gpu.worker, [batch.queue.work for batch in gpu.batches.values()])
            for gpu in scheduler.gpus.values()
        ]
        return Progress(total - waiting, total, left, gpus)

    def timing(self) -> list[TimeSpent] | None:
        if not (self.began and self.ended):
            return None
        parts = {
            "start-up": self.began - self._created,
            "sweep": self.ended - self.began,
            "shutdown": time.monotonic() - self.ended,
            **self._in_processes,
        }
        return [TimeSpent(part=part, seconds=seconds) for part, seconds in parts.items()]
