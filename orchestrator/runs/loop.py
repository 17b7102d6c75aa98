"""The driver's loop: it passes the workers' events to the scheduler, and sends out its orders."""

import logging
import time
from dataclasses import dataclass, field

from cudasan_batch.orchestrator.events import (
    BatchStarted,
    FindingSeen,
    Incident,
    Listener,
    SendingFiles,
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
from cudasan_batch.orchestrator.schedule.demand import RecentDemand, demand_of, spare_gpus
from cudasan_batch.orchestrator.schedule.orders import EndForkServers, Start
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.process.batch import Ending
from cudasan_batch.workers.python.hook.cudasan_installed import package_directory_of
from cudasan_batch.workers.suites.files import with_libraries

from .planner import Planner
from .progress import Timekeeper
from .recorder import Recorder
from .stopping import Stop
from .trackers import Trackers

_log = logging.getLogger(__name__)

#: The longest that one pass of the loop waits for an event.
_TICK_SECONDS = 0.05

#: How often progress is reported, and a cluster is told how many GPUs are wanted.
_PROGRESS_SECONDS = 0.25
_RESIZE_SECONDS = 0.25

#: How long a sweep that is stopping waits for the results and logs of its processes.
_STOP_SECONDS = 10

#: How long a process that could use more of a node's GPUs waits for their workers to join.
_JOINING_SECONDS = 30


@dataclass(frozen=True)
class EarlyEnd:
    """Why a sweep ended with tests still to run."""

    reason: str
    #: Whether `--budget` ran out. The run then counts as finished. Otherwise it can be resumed.
    budget_spent: bool = False


def _stopped_by(stop: Stop) -> EarlyEnd | None:
    reason = stop.reason
    return EarlyEnd(reason, budget_spent=stop.budget_spent) if reason else None


@dataclass(frozen=True, kw_only=True)
class SweepState:
    """The parts of a sweep that exist before its workers start, and after they have ended."""

    #: Turns the suites into queues of tests, as their listings arrive.
    planner: Planner
    #: Decides which tests share a process, on which GPU, and when.
    scheduler: Scheduler
    #: Decide, when a process ends, which of its tests have a result and which must run again.
    trackers: Trackers
    #: Writes results, findings and logs to the store.
    recorder: Recorder
    #: Measures progress, and where the time goes.
    timekeeper: Timekeeper
    #: Tells whether a signal, the caller or a time limit has asked the sweep to stop.
    stop: Stop
    emit: Listener
    #: A sentence for each GPU that was left out or lost.
    incidents: list[str] = field(default_factory=list)


class Loop:
    """Runs a sweep's tests on its workers. Each worker has one GPU, so an `id` stands for both.

    `turns` shares the GPUs with other sweeps on this machine. `gpu_wait` is how many seconds an
    idle loop waits for a GPU to join.
    """

    def __init__(
        self,
        state: SweepState,
        executor: Executor,
        lister: Lister,
        turns: Turns,
        *,
        gpu_wait: float,
        on_cluster: bool,
    ) -> None:
        self._planner = state.planner
        self._scheduler = state.scheduler
        self._trackers = state.trackers
        self._recorder = state.recorder
        self._timekeeper = state.timekeeper
        self._stop = state.stop
        self._emit = state.emit
        self._incidents = state.incidents
        self._executor = executor
        self._lister = lister
        self._turns = turns
        self._gpu_wait = gpu_wait
        self._on_cluster = on_cluster
        self._elastic = executor if on_cluster and isinstance(executor, Elastic) else None
        self._gpu_names: dict[int, str] = {}
        self._with_fork_servers: set[int] = set()
        self._recent_demand = RecentDemand()
        self._last_busy = time.monotonic()
        self._all_had_joined = time.monotonic()
        self._last_progress = 0.0
        self._last_resize = 0.0

    def run(self) -> EarlyEnd | None:
        """Return None once every test has a result, or the reason why the sweep ended earlier."""
        try:
            return self._run()
        finally:
            self._timekeeper.on_loop_ended()

    def _run(self) -> EarlyEnd | None:
        while not self._stop.reason:
            self._handle_events()
            if self._stop.reason:  # Most stops come while we wait for events.
                break
            self._queue_new_work()
            waits_for_other_sweep = self._turns.apply(self._scheduler)
            self._send_orders()
            self._resize_cluster()
            self._store_and_report()
            all_tests_have_results = self._planner.all_listed and not self._scheduler.queues
            if all_tests_have_results:
                self._end_fork_servers()
                return None
            if waits_for_other_sweep or self._is_busy():
                self._last_busy = time.monotonic()
            elif not (self._is_worth_waiting() or self._skip_work_for_larger_nodes()):
                return EarlyEnd(self._why_stuck())
        self._end_processes()
        self._end_fork_servers()
        return _stopped_by(self._stop)

    # What the workers tell us.

    def _handle_events(self) -> None:
        for event in self._executor.listen(_TICK_SECONDS):
            self._handle(event)

    def _handle(self, event: WorkerEvent) -> None:
        # The lister sees every event. It objects if a node's suites differ from the others'.
        unfit_because = self._lister.on_event(event)
        match event:
            case Joined(id, name, node, worker):
                self._gpu_names[id] = name
                self._scheduler.add_gpu(id, worker, node, time.monotonic())
            case SendingFiles():
                self._emit(event)
            case Left():
                self._on_left(event)
            case Updated(id, update) if id in self._scheduler.gpus:
                self._mark_rebuilt_files(update)
                unfit_because = unfit_because or self._wrong_file_in(update)
                if unfit_because:
                    self._leave_out(id, unfit_because)
                else:
                    self._on_update(id, update)

    def _on_left(self, event: Left) -> None:
        what_happened = "lost its worker" if event.died else "is left out"
        incident = f"{event.name} {what_happened}: {event.cause}"
        self._incidents.append(incident)
        self._emit(Incident(incident))
        if event.id in self._scheduler.gpus:
            cause_of_death = event.cause if event.died else None
            ended = self._scheduler.remove_gpu(event.id, death=cause_of_death)
            self._trackers.on_ended(ended)

    def _leave_out(self, id: int, cause: str) -> None:
        self._executor.retire(id)
        self._handle(Left(id, self._gpu_names[id], cause, died=False))

    def _mark_rebuilt_files(self, update: WorkerUpdate) -> None:
        """Mark each process that loaded a different build of a file than earlier processes did."""
        for result in update.results:
            if result.changed_file:
                continue
            loaded = result.loaded
            if self._on_cluster:  # Each node installs its own packages, and may build them too.
                loaded = [file for file in loaded if not package_directory_of(file.path)]
            rebuilt = self._planner.add_loaded(loaded)
            if rebuilt:
                result.ending = Ending.CHANGED
                result.changed_file = rebuilt

    def _wrong_file_in(self, update: WorkerUpdate) -> str | None:
        """Describe a file of which the worker's node has a different version than the driver.

        A file that has changed on the driver's machine too was rebuilt, and the node is not to
        blame for it.
        """
        if not self._on_cluster:
            return None
        for result in update.results:
            path = result.changed_file
            if not path:
                continue
            suite_files = with_libraries(self._scheduler.work_of(result.batch_id).files)
            if not was_rebuilt(path, self._planner.build.files | suite_files):
                return f"{path} has other content there, or is missing"
        return None

    def _on_update(self, id: int, update: WorkerUpdate) -> None:
        self._with_fork_servers.discard(id)
        if update.has_fork_servers:
            self._with_fork_servers.add(id)
        for message in update.late_losses:
            self._recorder.store_late_loss(self._gpu_names[id], message)
        for batch_id, progress in update.progress.items():
            work = self._scheduler.work_of(batch_id)
            self._timekeeper.on_tests_ended(work, progress.finished)
            for occurrence in progress.occurrences:
                self._emit(FindingSeen(work, occurrence))
        logs = {}
        for position, result in enumerate(update.results):
            if result.log:
                logs[position] = self._recorder.add_log(result.log)
        ended = self._scheduler.on_update(id, update, time.monotonic(), logs)
        self._trackers.on_ended(ended)

    # What we tell the workers, the store and the listeners.

    def _queue_new_work(self) -> None:
        queues = self._planner.take(self._lister)
        if queues:
            self._trackers.add(queues)
        self._scheduler.set_share_listed(self._planner.share_listed)

    def _send_orders(self) -> None:
        now = time.monotonic()
        self._scheduler.set_expects_gpus(expects=self._gpus_are_joining(now))
        for order in self._scheduler.assign(now):
            self._executor.send(order)
            if isinstance(order, Start):
                self._announce_start(order)
        # Under `--budget`, tests are queued a few at a time, and spare room is a cue for more.
        if self._planner.chosen:
            self._planner.chosen.spare_room = self._scheduler.has_spare_room(now)

    def _gpus_are_joining(self, now: float) -> bool:
        """On a busy cluster, a GPU that has been asked for may never come."""
        if self._executor.largest_node < 2 or not self._executor.expecting:
            self._all_had_joined = now
            return False
        return now - self._all_had_joined < min(_JOINING_SECONDS, self._gpu_wait / 2)

    def _announce_start(self, order: Start) -> None:
        self._timekeeper.on_process_started()
        batch = self._scheduler.running[order.batch.id]
        work = batch.queue.work
        tests = batch.request.tests
        concurrency = 1 if batch.exclusive else batch.tuner.concurrency
        _log.info(
            "batch %d: %d tests of %s under %s on %s, at level %d",
            batch.id,
            len(tests),
            work.suite,
            work.tool,
            self._gpu_names[order.worker],
            concurrency,
        )
        self._emit(BatchStarted(batch.id, work, tests, batch.gpus[0].worker))

    def _resize_cluster(self) -> None:
        """Ask a cluster for the GPUs that the work could use, and give back the others."""
        now = time.monotonic()
        if not self._elastic or now - self._last_resize < _RESIZE_SECONDS:
            return
        self._last_resize = now
        demand = demand_of(self._scheduler, self._planner.all_listed, now)
        recent_peak = self._recent_demand.after(demand, now)
        gpus_to_keep = self._elastic.want(recent_peak)
        for id in spare_gpus(self._scheduler, gpus_to_keep):
            _log.info("%s is given back, since no work is left for it", self._gpu_names[id])
            self._scheduler.remove_gpu(id, death=None)
            self._elastic.give_back(id)

    def _store_and_report(self) -> None:
        self._recorder.flush()
        now = time.monotonic()
        total = self._planner.plan.size
        if total and now - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = now
            all_listed = self._planner.all_listed
            self._emit(self._timekeeper.progress(self._scheduler, total, all_listed=all_listed))

    def _end_fork_servers(self) -> None:
        """Wait for their sanitizers' summaries, which may tell of records that were lost."""
        deadline = time.monotonic() + _STOP_SECONDS
        for id in self._with_fork_servers & self._scheduler.gpus.keys():
            self._executor.send(EndForkServers(id))
        while self._with_fork_servers & self._scheduler.gpus.keys() and time.monotonic() < deadline:
            self._handle_events()

    # How the loop ends with work left.

    def _is_busy(self) -> bool:
        return self._lister.busy or bool(self._scheduler.running) or self._executor.sending_suites

    def _idle_seconds(self) -> float:
        return time.monotonic() - self._last_busy

    def _is_worth_waiting(self) -> bool:
        """Return whether a GPU may yet join in time."""
        if self._idle_seconds() > self._gpu_wait:
            return False
        if self._executor.expecting:  # A worker has been requested, and has not joined yet.
            return True
        return self._executor.can_grow and not self._incidents

    def _skip_work_for_larger_nodes(self) -> bool:
        """Skip the tests that need more GPUs than any node has, and tell whether there were any."""
        if not self._scheduler.gpus or self._incidents:
            return False
        largest = self._executor.largest_node
        too_wide = [work for work in self._scheduler.queues if work.gpus > largest]
        for work in too_wide:
            reason = f"it needs {work.gpus} GPUs, and the sweep has {largest} on a node"
            self._trackers.skip(work, reason)
        return bool(too_wide)

    def _why_stuck(self) -> str:
        if self._scheduler.gpus and self._scheduler.queues:
            widest = max(self._scheduler.queues, key=lambda work: work.gpus)
            if widest.gpus > 1:
                return f"{widest.suite} needs {widest.gpus} GPUs of one node, and did not get them"
            return f"the tests of {widest.suite} wait for one another"
        if self._incidents:
            return f"no GPU is left: {self._incidents[-1]}"
        waited = f"{self._idle_seconds():.0f} s"
        if not self._on_cluster:
            return f"no GPU: no worker started in {waited}: run `cudasan-batch doctor`"
        return f"no GPU: Ray granted none in {waited}: see `ray status`, or raise gpu_wait"

    def _end_processes(self) -> None:
        """End every process, and keep what each has found so far."""
        deadline = time.monotonic() + _STOP_SECONDS
        while self._scheduler.running and time.monotonic() < deadline:
            # Repeat the orders, since one may reach its worker before the batch has started there.
            for order in self._scheduler.orders_to_stop():
                self._executor.send(order)
            self._handle_events()
            self._store_and_report()
        for id in list(self._scheduler.gpus):
            lost = self._scheduler.remove_gpu(id, death="it did not answer when the run stopped")
            self._trackers.on_ended(lost)
        self._store_and_report()
