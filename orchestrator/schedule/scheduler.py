"""Places work on GPUs. It is told the time and the news, and touches no clock, process or file."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from cudasan_batch.orchestrator.plan.work import SuiteKey, Work
from cudasan_batch.queries.store.records import TuningRow
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.process.batch import Ending, ProcessResult

from .batching import WorkLeft, estimate, more_tests, next_batch, parts_worth_making
from .fitting import (
    could_use_more_gpus,
    empty_gpus_for,
    fits,
    is_locked_out,
    needs_whole_gpus,
    needs_whole_node,
)
from .gpus import GpuState, RunningBatch
from .order import hindering, without_preceding
from .orders import Extend, Order, Preempt, Start, batch_of
from .queue import BatchResult, Need, SuiteQueue
from .reuse import could_share_with, is_worth_a_start, must_end
from .taking_back import can_give_up_tests, from_probes_and_surplus, half_of_longest, held_up, split
from .tuner import Tuner

#: Batches, each with the result of its process or with a part of that result.
Ended = list[tuple[RunningBatch, BatchResult]]


class Scheduler:
    """Its properties are for reading. It changes only through its methods."""

    def __init__(self, procs_per_gpu: int | None) -> None:
        self._fixed_level = procs_per_gpu
        self._queues: dict[Work, SuiteQueue] = {}
        self._gpus: dict[int, GpuState] = {}
        self._gpus_by_node: dict[str, list[GpuState]] = defaultdict(list)
        self._running: dict[int, RunningBatch] = {}
        #: There is one for each suite, tool, GPU model and fixed number of processes.
        self._tuners: dict[tuple[SuiteKey, str, int | None], Tuner] = {}
        self._share_listed = 1.0
        self._expects_gpus = False
        self._batch_ids = itertools.count(1)

    # What it can be asked.

    @property
    def queues(self) -> Mapping[Work, SuiteQueue]:
        """The unfinished work, in the order in which it gets a GPU."""
        return MappingProxyType(self._queues)

    @property
    def gpus(self) -> Mapping[int, GpuState]:
        return MappingProxyType(self._gpus)

    @property
    def running(self) -> Mapping[int, RunningBatch]:
        return MappingProxyType(self._running)

    @property
    def share_listed(self) -> float:
        """The share of the suites that has been listed. The others are taken to be as large."""
        return self._share_listed

    def work_of(self, batch_id: int) -> Work:
        return self._running[batch_id].queue.work

    def tunings(self) -> list[TuningRow]:
        return [tuner.row() for tuner in self._tuners.values()]

    def estimate(self) -> WorkLeft:
        any_gpu = next(iter(self._gpus.values()))
        tuners = {queue: self._tuner(queue, any_gpu) for queue in self._queues.values()}
        return estimate(tuners, self._running.values())

    def has_spare_room(self, now: float) -> bool:
        """Return whether the GPUs have room that no queued test will use. Ask after `assign`."""
        for batch in self._running.values():
            # A batch that is starting, or being split, may yet need the room.
            if batch.began is None or batch.split_into is not None:
                return False
        return bool(self._open_gpus(now)) and next(self._ready_queues(), None) is None

    # What it is told.

    def add_queues(self, queues: Sequence[SuiteQueue]) -> None:
        ordered = sorted([*self._queues.values(), *queues], key=lambda queue: queue.rank)
        self._queues = {queue.work: queue for queue in ordered}

    def remove_queue(self, work: Work) -> None:
        """Forget work whose tests are all decided, so that what comes after it may start."""
        del self._queues[work]

    def set_share_listed(self, share: float) -> None:
        self._share_listed = share

    def set_expects_gpus(self, *, expects: bool) -> None:
        """While workers are still joining, work that could use their GPUs waits for them."""
        self._expects_gpus = expects

    def add_gpu(self, id: int, worker: WorkerInfo, node: str, now: float) -> None:
        gpu = GpuState(id, worker, node, now, worker.free)
        self._gpus[id] = gpu
        self._gpus_by_node[node].append(gpu)

    def set_unavailable(self, uuids: Collection[str]) -> None:
        """Start nothing on these GPUs, until a later call leaves them out."""
        for gpu in self._gpus.values():
            gpu.is_our_turn = gpu.worker.gpu.uuid not in uuids

    def remove_gpu(self, id: int, death: str | None) -> Ended:
        """Remove a GPU, and end the batches that its worker ran.

        `death` says how the worker died, which a test may have caused. It is None if the GPU was
        only retired, and then the end of its tests says nothing about them.
        """
        gpu = self._gpus.pop(id)
        self._gpus_by_node[gpu.node].remove(gpu)
        own_batches = [batch for batch in gpu.batches.values() if batch.gpus[0] is gpu]
        ended = []
        for batch in own_batches:
            if death is None:
                result = ProcessResult(batch.id, Ending.PREEMPTED)
            else:
                outside = Observation(Outcome.CRASHED, reason=death)
                result = ProcessResult(batch.id, Ending.LOST, batch.finished, outside)
            ended.append(self._take_result(result, log=None))
        return ended

    def on_update(
        self, id: int, update: WorkerUpdate, now: float, logs: Mapping[int, str]
    ) -> Ended:
        """Take in what a GPU's worker reports. `logs` has each result's log, by its position."""
        gpu = self._gpus[id]
        self._follow_progress(gpu, update, now)
        gpu.updated = now
        gpu.free = update.free or gpu.free
        for result in update.results:
            if result.ending is Ending.OUT_OF_MEMORY:
                self._on_out_of_memory(gpu, result)
        return [
            self._take_result(result, logs.get(position))
            for position, result in enumerate(update.results)
        ]

    def _follow_progress(self, gpu: GpuState, update: WorkerUpdate, now: float) -> None:
        """Bring the GPU's batches up to date, and tell their tuner how fast they went."""
        seconds = now - gpu.updated
        batches = list(gpu.batches.values())
        under_way = sum(1 for batch in batches if batch.tests_run)
        weight_done = 0.0
        tests_done = 0
        for batch_id, progress in update.progress.items():
            batch = self._running[batch_id]
            weight_done += batch.follow(progress, seconds, now)
            tests_done += len(progress.finished)
            if progress.released is not None:
                self._requeue_released(batch, progress.released)
        if not batches:
            return
        first = batches[0]
        if first.probe_until:
            is_being_timed = under_way and first.split_into is None
            if is_being_timed and first.tuner.observe_probe(seconds, weight_done, tests_done):
                first.probe_until = now  # The probe has seen enough.
        elif all(batch.tuner is first.tuner for batch in batches):
            first.tuner.observe(len(batches), under_way, seconds, weight_done, tests_done)

    def _requeue_released(self, batch: RunningBatch, tests: list[str]) -> None:
        if batch.split_into and not batch.queue.reuses_processes:
            # The batch itself is the first part.
            batch.queue.add_parts(tests, batch.split_into - 1)
        else:
            batch.queue.add(tests, Need.BATCH)
        batch.split_into = None
        batch.probe_until = None

    def _on_out_of_memory(self, gpu: GpuState, result: ProcessResult) -> None:
        first_test = self._running[result.batch_id].tests[0]
        last_started = next(reversed(result.tests), first_test)
        for tuner in {batch.tuner for batch in gpu.batches.values()}:
            tuner.out_of_memory(last_started, len(gpu.batches))

    def _take_result(
        self, result: ProcessResult, log: str | None
    ) -> tuple[RunningBatch, BatchResult]:
        batch = self._running[result.batch_id]
        batch.changed_file = batch.changed_file or result.changed_file
        if batch.changed_file:
            result = replace(result, ending=Ending.CHANGED, changed_file=batch.changed_file)
        tests = batch.tests
        if result.continues:
            tests = list(result.tests)
            batch.remove_part(result.tests)
        else:
            del self._running[batch.id]
            for gpu in batch.gpus:
                del gpu.batches[batch.id]
        preceding = batch.request.preceding
        for test in hindering(result, preceding):
            batch.queue.order.leave_out(test)
        return batch, BatchResult(
            request=batch.request,
            tests=tests,
            process=without_preceding(result, preceding),
            worker=batch.gpus[0].worker,
            log=log,
            slowdown=batch.tuner.slowdown(result.crowded),
            earlier_tests=batch.earlier_tests,
            shared_node=batch.shared_node,
            gpus=len(batch.visible_gpus),
            split_into=0 if result.continues else batch.split_into or 0,
        )

    # What it orders.

    def assign(self, now: float) -> list[Order]:
        return [
            *from_probes_and_surplus(self._gpus.values(), now),
            *held_up(self._running.values(), now),
            *self._answer_waiting_processes(),
            *self._start_batches(now),
            *self._split_a_long_batch(now),
        ]

    def orders_to_stop(self) -> list[Preempt]:
        return [Preempt(batch.gpus[0].id, batch.id) for batch in self._running.values()]

    def _tuner(self, queue: SuiteQueue, gpu: GpuState) -> Tuner:
        fixed_level = 1 if gpu.worker.gpu.exclusive else self._fixed_level
        gpu_name = gpu.worker.gpu.name
        key = (queue.work.key, gpu_name, fixed_level)
        if key not in self._tuners:
            level = fixed_level or gpu.max_concurrency
            is_fixed = bool(fixed_level)
            self._tuners[key] = Tuner(queue.work.key, gpu_name, queue.history, level, is_fixed)
        return self._tuners[key]

    def _ready_queues(self) -> Iterator[SuiteQueue]:
        """Yield the queues that have a test waiting, and wait for no other work."""
        for work, queue in self._queues.items():
            if queue.next_need and not any(earlier in self._queues for earlier in work.after):
                yield queue

    def _open_gpus(self, now: float) -> list[GpuState]:
        return [gpu for gpu in self._gpus.values() if self._is_open(gpu, now)]

    def _is_open(self, gpu: GpuState, now: float) -> bool:
        """Return whether some process could start on this GPU now."""
        if gpu.room(self._fixed_level or gpu.max_concurrency) <= 0:
            return False
        if gpu.worker.gpu.exclusive and self._share_listed < 1:
            return False  # Listing may use CUDA, and so take the GPU from a test.
        return bool(self._fixed_level) or gpu.can_start(now)

    def _batches_of(self, queue: SuiteQueue) -> list[RunningBatch]:
        return [batch for batch in self._running.values() if batch.queue is queue]

    def _answer_waiting_processes(self) -> Iterator[Order]:
        for batch in self._running.values():
            if batch.wants_tests and batch.split_into is None:
                yield from self._answer(batch)

    def _answer(self, batch: RunningBatch) -> Iterator[Order]:
        """Give a waiting process more tests, or get it some of another's, or else end it."""
        queue = batch.queue
        of_its_queue = self._batches_of(queue)
        tests: Sequence[str] = ()
        if not must_end(batch, of_its_queue):
            lenders = [each for each in of_its_queue if could_share_with(batch, each)]
            if queue.conditions_to_share == batch.request.conditions:
                processes = batch.tuner.concurrency * len(self._gpus)
                usual_seconds = self.estimate().usual_test_seconds
                tests = more_tests(queue, batch.tuner, usual_seconds, processes).tests
            elif lenders and not self._has_work_for_a_place():
                yield from half_of_longest(lenders)
                return
        batch.extend(tests)
        yield Extend(batch.gpus[0].id, batch_of(batch, tests))

    def _has_work_for_a_place(self) -> bool:
        """Tell whether a test waits that could start beside the running processes."""
        return any(queue.next_need is not Need.EXCLUSIVE for queue in self._ready_queues())

    def _start_batches(self, now: float) -> Iterator[Order]:
        open_gpus = self._open_gpus(now)
        ready = list(self._ready_queues()) if open_gpus else []
        if not ready:
            return
        work_left = self.estimate()
        # What needs an empty GPU goes first. If it finds none, it waits until the rest is done.
        any_gpu = open_gpus[0]
        ready.sort(key=lambda queue: not self._wants_empty_gpu(queue, any_gpu))
        for queue in ready:
            while open_gpus and queue.next_need:
                gpus = self._gpus_for(queue, queue.next_need, open_gpus)
                if not (gpus and self._is_worth_a_start(queue, gpus[0], now)):
                    break
                batch = self._add_batch(queue, gpus, work_left, now)
                yield Start(gpus[0].id, batch_of(batch, batch.request.tests))
                open_gpus = self._open_gpus(now)

    def _is_worth_a_start(self, queue: SuiteQueue, gpu: GpuState, now: float) -> bool:
        if not queue.reuses_processes:
            return True
        return is_worth_a_start(queue, self._tuner(queue, gpu), self._batches_of(queue), now)

    def _probe_seconds(self, queue: SuiteQueue, gpu: GpuState) -> float:
        """Return for how long to time one process alone on this GPU, or 0 not to."""
        waiting = len(queue.waiting[Need.BATCH])
        if waiting < 2 or queue.requests or gpu.batches or queue.work.isolate:
            return 0
        return self._tuner(queue, gpu).probe_seconds(waiting, queue.weight)

    def _wants_empty_gpu(self, queue: SuiteQueue, gpu: GpuState) -> bool:
        if needs_whole_gpus(queue.work):
            return True
        return self._tuner(queue, gpu).concurrency == 1 or self._probe_seconds(queue, gpu) > 0

    def _gpus_for(self, queue: SuiteQueue, need: Need, open_gpus: list[GpuState]) -> list[GpuState]:
        """Return the GPUs for a batch of the queue, or none if it has to wait."""
        work = queue.work
        if is_locked_out(work, self._running.values()):
            return []
        fixture_node = work.affinity.node if work.affinity else None
        if fixture_node and self._gpus_by_node[fixture_node]:
            open_gpus = [gpu for gpu in open_gpus if gpu.node == fixture_node]
        for gpu in sorted(open_gpus, key=lambda gpu: len(gpu.batches)):
            tuner = self._tuner(queue, gpu)
            on_node = self._gpus_by_node[gpu.node]
            if self._expects_gpus and could_use_more_gpus(queue, on_node):
                continue
            if needs_whole_gpus(work) or needs_whole_node(queue) or need is Need.EXCLUSIVE:
                empty = empty_gpus_for(queue, on_node)
                if empty:
                    return empty
            elif fits(gpu, tuner, on_node):
                return [gpu]
        return []

    def _add_batch(
        self, queue: SuiteQueue, gpus: list[GpuState], work_left: WorkLeft, now: float
    ) -> RunningBatch:
        """Take the queue's next tests, and count them as running on these GPUs."""
        work = queue.work
        tuner = self._tuner(queue, gpus[0])
        takes_whole_gpus = needs_whole_gpus(work) or needs_whole_node(queue)
        probe_seconds = 0 if takes_whole_gpus else self._probe_seconds(queue, gpus[0])
        if probe_seconds:
            tuner.probed = True
            request = queue.take_last_half()
        else:
            horizon = work_left.gpu_seconds / self._share_listed / len(self._gpus)
            processes = tuner.concurrency * len(self._gpus)
            if takes_whole_gpus:  # Few such processes run at a time, so each gets more to do.
                side_by_side = len(self._gpus) // len(gpus)
                horizon *= processes / side_by_side
                processes = side_by_side
            request = next_batch(queue, tuner, horizon, work_left.usual_test_seconds, processes)
        batch = RunningBatch(
            id=next(self._batch_ids),
            queue=queue,
            request=request,
            tuner=tuner,
            gpus=gpus,
            exclusive=takes_whole_gpus or bool(probe_seconds) or request.need is Need.EXCLUSIVE,
            launched=now,
            probe_until=now + probe_seconds if probe_seconds else None,
        )
        self._running[batch.id] = batch
        for gpu in self._gpus_by_node[gpus[0].node]:
            for other in gpu.batches.values():
                other.shared_node = True
                batch.shared_node = True
        for gpu in gpus:
            gpu.batches[batch.id] = batch
        if work.affinity:
            work.affinity.node = gpus[0].node
        return batch

    def _split_a_long_batch(self, now: float) -> Iterator[Order]:
        """If there is room and nothing to put there, split the batch that gains most by that."""
        open_gpus = self._open_gpus(now)
        already_splitting = any(batch.split_into for batch in self._running.values())
        if already_splitting or not open_gpus:
            return
        useful_parts = {
            batch: parts_worth_making(batch, now)
            for batch in self._running.values()
            if can_give_up_tests(batch) and not batch.exclusive
        }
        for batch in sorted(useful_parts, key=lambda batch: -useful_parts[batch]):
            is_worth_splitting = useful_parts[batch] > 1 and not batch.queue.requests
            if is_worth_splitting and self._gpus_for(batch.queue, Need.BATCH, open_gpus):
                room = sum(max(0, gpu.room(batch.tuner.concurrency)) for gpu in open_gpus)
                parts = min(useful_parts[batch], room + 1)
                yield split(batch, parts, "to fill a GPU")
                return
