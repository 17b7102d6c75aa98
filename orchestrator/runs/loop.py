"""The driver's loop: news from the workers goes to the scheduler, and its orders go back."""

import logging
import time
from collections.abc import Mapping

from cudasan_batch.orchestrator.events import (
    BatchStarted,
    FindingSeen,
    Incident,
    Listener,
    SendingFiles,
    TestsDecided,
)
from cudasan_batch.orchestrator.execute.executor import (
    Elastic,
    Executor,
    Joined,
    Left,
    Updated,
    WorkerEvent,
)
from cudasan_batch.orchestrator.execute.listers import Lister, was_rebuilt
from cudasan_batch.orchestrator.execute.turns import Turns
from cudasan_batch.orchestrator.judge.attribution import SearchBudget
from cudasan_batch.orchestrator.judge.facts import TestFacts
from cudasan_batch.orchestrator.judge.tracker import Tracker
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.demand import RecentDemand, demand_of, spare_gpus
from cudasan_batch.orchestrator.schedule.scheduler import Ended, Preempt, Scheduler, Start
from cudasan_batch.workers.node.worker import WorkerUpdate

from .planner import Planner
from .progress import Timekeeper
from .recorder import Recorder
from .stopping import Stop

_log = logging.getLogger(__name__)

_TICK = 0.05

_PROGRESS_SECONDS = _RESIZE_SECONDS = 0.25

#: How long a stop waits for the processes' results and logs.
_STOP_SECONDS = 10


class Loop:
    def __init__(
        self, intake: Planner, scheduler: Scheduler, recorder: Recorder, emit: Listener, stop: Stop
    ) -> None:
        self._intake, self._scheduler, self._recorder = intake, scheduler, recorder
        self._emit, self._stop = emit, stop
        self.accounts = Timekeeper()
        #: Each GPU that was left out or lost, and why.
        self.incidents: list[str] = []
        self._trackers: dict[Work, Tracker] = {}
        self._budget = SearchBudget()
        self._names: dict[int, str] = {}
        self._reported = self._resized = 0.0
        self._demand = RecentDemand()

    def undecided(self, work: Work) -> Mapping[str, TestFacts]:
        """What is known of its tests that have run and have no final result."""
        return self._trackers[work].undecided() if work in self._trackers else {}

    def run(
        self, executor: Executor, lister: Lister, turns: Turns, gpu_wait: float, cluster: bool
    ) -> str | None:
        """Returns why work is left, if any is."""
        self._executor, self._lister, self._cluster = executor, lister, cluster
        scheduler, busy = self._scheduler, time.monotonic()
        elastic = executor if cluster and isinstance(executor, Elastic) else None
        try:
            while not self._stop.reason:
                self._listen()
                if self._stop.reason:  # Most stops come during that wait.
                    break
                self._admit_work()
                waiting = turns.apply(scheduler)
                self._give_orders()
                if elastic:
                    self._resize(elastic)
                self._store()
                if self._intake.complete and not scheduler.queues:
                    return None
                if lister.busy or scheduler.running or waiting or executor.supplying:
                    busy = time.monotonic()
                elif time.monotonic() - busy > gpu_wait or not self._may_improve():
                    return self._why_stuck(time.monotonic() - busy)
            self._end_processes()
            return self._stop.reason
        finally:
            self.accounts.ended = time.monotonic()

    def _end_processes(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        while self._scheduler.running and time.monotonic() < deadline:
            for batch in self._scheduler.running.values():  # An order may overtake its start.
                self._executor.send(Preempt(batch.gpus[0].id, batch.id))
            self._listen()
            self._store()
        for id in list(self._scheduler.gpus):
            self._on_ended(self._scheduler.remove_gpu(id, "it did not answer when the run stopped"))
        self._store()

    def _may_improve(self) -> bool:
        return self._executor.expecting or (self._executor.can_grow and not self.incidents)

    def _why_stuck(self, waited: float) -> str:
        if self._scheduler.gpus and self._scheduler.queues:
            work = max(self._scheduler.queues, key=lambda each: each.gpus)
            if work.gpus > 1:
                return f"{work.suite} needs {work.gpus} GPUs, and no node has that many"
            return f"the tests of {work.suite} wait for one another"
        if self.incidents:
            return f"no GPU is left: {self.incidents[-1]}"
        return f"no GPU: Ray granted none in {waited:.0f} s"

    def _admit_work(self) -> None:
        queues = self._intake.take(self._lister)
        for queue in queues:
            tracker = self._trackers[queue.work] = Tracker(queue, self._budget)
            tracker.search.per_process |= self._recorder.process_leaks[queue.work.suite]
        if queues:
            self._scheduler.add_queues(queues)
        self._scheduler.share_listed = self._intake.share_listed

    def _give_orders(self) -> None:
        for order in self._scheduler.assign(now := time.monotonic()):
            self._executor.send(order)
            if isinstance(order, Start):
                self.accounts.began = self.accounts.began or time.monotonic()
                batch = self._scheduler.running[order.batch.id]
                work, tests = batch.queue.work, batch.request.tests
                said = "batch %d: %d tests of %s under %s on %s, at level %d"
                where = self._names[order.worker], 1 if batch.exclusive else batch.tuner.level
                _log.info(said, batch.id, len(tests), *work.key, *where)
                self._emit(BatchStarted(batch.id, work, tests, batch.gpus[0].worker))
        if feed := self._intake.feed:
            feed.spare_room = self._scheduler.has_spare_room(now)

    def _resize(self, executor: Elastic) -> None:
        if (now := time.monotonic()) - self._resized < _RESIZE_SECONDS:
            return
        self._resized, scheduler = now, self._scheduler
        demand = self._demand.after(demand_of(scheduler, self._intake.complete, now), now)
        for id in spare_gpus(scheduler, executor.want(demand)):
            _log.info("%s is given back, since no work is left for it", self._names[id])
            scheduler.remove_gpu(id, None)
            executor.give_back(id)

    def _store(self) -> None:
        self._recorder.flush()
        if time.monotonic() - self._reported > _PROGRESS_SECONDS and self._intake.plan.size:
            self._reported, intake = time.monotonic(), self._intake
            self._emit(self.accounts.progress(self._scheduler, intake.plan.size, intake.complete))

    def _listen(self) -> None:
        for event in self._executor.listen(_TICK):
            self._handle(event)

    def _handle(self, event: WorkerEvent) -> None:
        fault = self._lister.on_event(event)
        match event:
            case Joined(id, name, node, worker):
                self._names[id] = name
                self._scheduler.add_gpu(id, worker, node, time.monotonic())
            case SendingFiles():
                self._emit(event)
            case Left(id, name, cause, died):
                self.incidents.append(
                    f"{name} {'lost its worker' if died else 'is left out'}: {cause}"
                )
                self._emit(Incident(self.incidents[-1]))
                if id in self._scheduler.gpus:
                    self._on_ended(self._scheduler.remove_gpu(id, cause if died else None))
            case Updated(id, update) if id in self._scheduler.gpus:
                if fault := fault or self._wrong_file(update):
                    self._executor.retire(id)
                    self._handle(Left(id, self._names[id], fault, died=False))
                else:
                    self._on_update(id, update)

    def _wrong_file(self, update: WorkerUpdate) -> str | None:
        """A file that differs on one node is that node's fault, unless it has been rebuilt."""
        for result in update.results if self._cluster else []:
            files = self._scheduler.running[result.batch_id].queue.work.files
            if (path := result.changed_file) and not was_rebuilt(path, files):
                return f"{path} has other content there, or is missing"
        return None

    def _on_update(self, id: int, update: WorkerUpdate) -> None:
        for batch_id, progress in update.progress.items():
            work = self._scheduler.running[batch_id].queue.work
            self.accounts.ended_once[work].update(progress.finished)
            for occurrence in progress.occurrences:
                self._emit(FindingSeen(work, occurrence))
        logs = {
            each.batch_id: self._recorder.add_log(each.log) for each in update.results if each.log
        }
        self._on_ended(self._scheduler.on_update(id, update, time.monotonic(), logs))

    def _on_ended(self, ended: Ended) -> None:
        for batch, result in ended:
            process = result.process
            said = "batch %d ended %s after %d tests and %.1f s"
            _log.info(said, batch.id, process.ending.name, len(process.tests), process.seconds)
            self.accounts.add_process(batch, result)
            tracker = self._trackers[work := batch.queue.work]
            tracker.on_result(result)
            self._pass_on(work)
            self._recorder.store_troubled(work, tracker.troubled_in(process))

    def _pass_on(self, work: Work) -> None:
        """Announces what has been decided, and lets go of work that is finished."""
        tracker = self._trackers[work]
        tests, findings = tracker.take_decided()
        if tests or findings:
            self.accounts.ended_once[work].update(tests)
            self._emit(TestsDecided(work, tests, findings))
        if tracker.queue.undecided:
            return
        del self._trackers[work], self._scheduler.queues[work]
        for other in [] if tracker.queue.passed else list(self._trackers):
            if work in other.needs and other in self._trackers:
                setup = next(iter(work.tests))
                self._trackers[other].abandon(f"the fixture's setup {setup} did not pass")
                self._pass_on(other)
