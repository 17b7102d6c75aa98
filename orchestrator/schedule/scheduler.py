"""Places work on GPUs. It is told the time and the news, and touches no clock, process or file."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cudasan_batch.orchestrator.plan.work import SuiteKey, Work
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.process.batch import Batch, Ending, ProcessResult
from cudasan_batch.workers.suites.files import files_of

from .batching import Estimate, can_release, estimate, next_batch, parts_worth_making
from .gpus import GpuState, RunningBatch
from .queue import BatchResult, Need, SuiteQueue
from .tuner import Tuner


@dataclass(frozen=True)
class Start:
    worker: int
    batch: Batch


@dataclass(frozen=True)
class Release:
    """The batch is to give up its last `tests`, and run on."""

    worker: int
    batch_id: int
    tests: int


@dataclass(frozen=True)
class Preempt:
    worker: int
    batch_id: int


Order = Start | Release | Preempt

_log = logging.getLogger(__name__)

Ended = list[tuple[RunningBatch, BatchResult]]


class Scheduler:
    def __init__(self, procs_per_gpu: int | None) -> None:
        self._fixed = procs_per_gpu
        #: The unfinished ones, in the order in which they get a GPU.
        self.queues: dict[Work, SuiteQueue] = {}
        self.gpus: dict[int, GpuState] = {}
        self.running: dict[int, RunningBatch] = {}
        #: For each suite, tool, GPU model and fixed number of processes.
        self.tuners: dict[tuple[SuiteKey, str, int | None], Tuner] = {}
        #: Of the suites. The rest are taken to be as large.
        self.share_listed = 1.0
        self._nodes: dict[str, list[GpuState]] = defaultdict(list)
        self._ids = itertools.count(1)

    def add_queues(self, queues: list[SuiteQueue]) -> None:
        ordered = sorted([*self.queues.values(), *queues], key=lambda queue: queue.rank)
        self.queues = {queue.work: queue for queue in ordered}

    def add_gpu(self, id: int, worker: WorkerInfo, node: str, now: float) -> None:
        self.gpus[id] = GpuState(id, worker, node, now, worker.free)
        self._nodes[node].append(self.gpus[id])

    def remove_gpu(self, id: int, death: str | None) -> Ended:
        """`death` is how its worker died, which a test may have caused. None is a retired GPU."""
        gpu, ended = self.gpus.pop(id), []
        self._nodes[gpu.node].remove(gpu)
        for batch in [each for each in gpu.batches.values() if each.gpus[0] is gpu]:
            if death is None:  # How its tests ended there says nothing about them.
                lost = ProcessResult(batch.id, Ending.PREEMPTED)
            else:
                outside = Observation(Outcome.CRASHED, reason=death)
                lost = ProcessResult(batch.id, Ending.LOST, batch.finished, outside)
            ended.append(self._end(batch, lost, None))
        return ended

    def _tuner(self, queue: SuiteQueue, gpu: GpuState) -> Tuner:
        fixed = 1 if gpu.worker.gpu.exclusive else self._fixed
        if (key := (queue.work.key, gpu.worker.gpu.name, fixed)) not in self.tuners:
            self.tuners[key] = Tuner(*key[:2], queue.history, fixed or gpu.many, bool(fixed))
        return self.tuners[key]

    def estimate(self) -> Estimate:
        gpu = next(iter(self.gpus.values()))
        tuners = {queue: self._tuner(queue, gpu) for queue in self.queues.values()}
        return estimate(tuners, self.running.values())

    def on_update(
        self, id: int, update: WorkerUpdate, now: float, logs: Mapping[int, str]
    ) -> Ended:
        gpu = self.gpus[id]
        seconds, gpu.updated, gpu.free = now - gpu.updated, now, update.free or gpu.free
        present = list(gpu.batches.values())
        under_way, weight, tests = sum(bool(each.finished) for each in present), 0.0, 0
        for batch_id, progress in update.progress.items():
            batch = self.running[batch_id]
            weight += batch.follow(progress, seconds, now)
            tests += len(progress.finished)
            if progress.released is not None:
                self._share_out(batch, progress.released)
        if present and (first := present[0]).probe_until:
            if under_way and first.parts is None:
                enough = first.tuner.observe_probe(seconds, weight, tests)
                first.probe_until = now if enough else first.probe_until
        elif len({each.tuner for each in present}) == 1:
            present[0].tuner.observe(len(present), under_way, seconds, weight, tests)
        for result in update.results:
            if result.ending is Ending.OUT_OF_MEMORY:
                batch = self.running[result.batch_id]
                test = next(reversed(result.tests), batch.tests[0])
                for tuner in {each.tuner for each in present}:
                    tuner.out_of_memory(test, len(present))
        return [
            self._end(self.running[r.batch_id], r, logs.get(r.batch_id)) for r in update.results
        ]

    def _share_out(self, batch: RunningBatch, tests: list[str]) -> None:
        if batch.parts:
            batch.queue.add_parts(tests, batch.parts - 1)
        else:
            batch.queue.add(tests, Need.BATCH)
        batch.parts = batch.probe_until = None

    def _end(
        self, batch: RunningBatch, result: ProcessResult, log: str | None
    ) -> tuple[RunningBatch, BatchResult]:
        del self.running[batch.id]
        for gpu in batch.gpus:
            del gpu.batches[batch.id]
        return batch, BatchResult(
            request=batch.request,
            tests=batch.tests,
            process=result,
            worker=batch.gpus[0].worker,
            log=log,
            slowdown=batch.tuner.slowdown(result.crowded),
            parts=batch.parts or 0,
        )

    def assign(self, now: float) -> list[Order]:
        return [*self._end_probes_and_surplus(now), *self._fill(now), *self._take_over(now)]

    def has_spare_room(self, now: float) -> bool:
        """Ask after `assign`. What waits, starts or is being shared out may yet need the room."""
        settled = (each.began is not None and each.parts is None for each in self.running.values())
        return all(settled) and bool(self._open_gpus(now)) and not next(self._ready(), None)

    def _ready(self) -> Iterator[SuiteQueue]:
        for work, queue in self.queues.items():
            if queue.next_need and not any(other in self.queues for other in work.after):
                yield queue

    def _open_gpus(self, now: float) -> list[GpuState]:
        gpus = (gpu for gpu in self.gpus.values() if gpu.room(self._fixed or gpu.many) > 0)
        if self.share_listed < 1:  # Listing may use CUDA, and so take an exclusive GPU from a test.
            gpus = (gpu for gpu in gpus if not gpu.worker.gpu.exclusive)
        return [gpu for gpu in gpus if self._fixed or gpu.can_start(now)]

    def _fill(self, now: float) -> Iterator[Order]:
        """What needs an empty GPU goes first. If it finds none, it waits until the rest is done."""
        if not (gpus := self._open_gpus(now)):
            return
        ready = list(self._ready())
        left = self.estimate() if ready else None
        for queue in sorted(ready, key=lambda queue: not self._wants_empty_gpu(queue, gpus[0])):
            while left and gpus and queue.next_need and (chosen := self._place(queue, gpus)):
                yield self._start(queue, chosen, left, now)
                gpus = self._open_gpus(now)

    def _probe_seconds(self, queue: SuiteQueue, gpu: GpuState) -> float:
        tests, work = len(queue.waiting[Need.BATCH]), queue.work
        usable = tests > 1 and not (queue.requests or gpu.batches or work.isolate)
        return self._tuner(queue, gpu).probe_seconds(tests, queue.weight) if usable else 0

    def _wants_empty_gpu(self, queue: SuiteQueue, gpu: GpuState) -> bool:
        whole = queue.work.gpus > 1 or queue.work.constraints.serial
        return whole or self._tuner(queue, gpu).level == 1 or self._probe_seconds(queue, gpu) > 0

    def _place(self, queue: SuiteQueue, gpus: list[GpuState]) -> list[GpuState]:
        """The GPUs for its next batch, if there are any."""
        work, locks = queue.work, set(queue.work.constraints.locks)
        held = (each.queue.work.constraints.locks for each in self.running.values())
        if locks and not all(map(locks.isdisjoint, held)):
            return []
        node = work.affinity and work.affinity.node
        for gpu in sorted(gpus, key=lambda gpu: len(gpu.batches)):
            if node and node != gpu.node and self._nodes[node]:
                continue
            beside, tuner = self._nodes[gpu.node], self._tuner(queue, gpu)
            if work.gpus > 1 or work.constraints.serial or queue.next_need is Need.EXCLUSIVE:
                wanted = max(work.gpus, len(beside) * work.constraints.serial)
                usable = (each for each in beside if work.gpus < 2 or not each.worker.gpu.is_slice)
                if len(empty := [each for each in usable if each.room(1) > 0]) >= wanted:
                    return empty[:wanted]
            elif gpu.room(tuner.level) > 0:
                on_host = [batch for each in beside for batch in each.batches.values()]
                if gpu.has_memory_for(tuner.costs.footprint, on_host):
                    return [gpu]
        return []

    def _start(self, queue: SuiteQueue, gpus: list[GpuState], left: Estimate, now: float) -> Start:
        work, tuner = queue.work, self._tuner(queue, gpus[0])
        whole = work.gpus > 1 or work.constraints.serial
        if probe := 0 if whole else self._probe_seconds(queue, gpus[0]):
            tuner.probed, request = True, queue.take_last_half()
        else:
            horizon = left.gpu_seconds / self.share_listed / len(self.gpus)
            processes = tuner.level * len(self.gpus)
            request = next_batch(queue, tuner, horizon, left.usual_test_seconds, processes)
        exclusive = whole or bool(probe) or request.need is Need.EXCLUSIVE
        batch = RunningBatch(next(self._ids), queue, request, tuner, gpus, exclusive, now)
        batch.probe_until = now + probe if probe else None
        self.running[batch.id] = batch
        for gpu in gpus:
            gpu.batches[batch.id] = batch
        if work.affinity:
            work.affinity.node = gpus[0].node
        tests = tuple(work.tests[name] for name in request.tests)
        more = tuple(gpu.worker.gpu.uuid for gpu in gpus[1 : work.gpus])
        paths = files_of(work.program, tests) & work.files.keys()
        files = {path: work.files[path] for path in paths}
        checks = work.checks.under(request.conditions)
        return Start(gpus[0].id, Batch(batch.id, work.program, tests, checks, more, files))

    def _take_back(self, batch: RunningBatch, parts: int, why: str) -> Order:
        _log.info("batch %d gives up tests %s", batch.id, why)
        batch.parts, worker = parts, batch.gpus[0].id
        if not can_release(batch):
            return Preempt(worker, batch.id)
        unfinished = len(batch.tests) - len(batch.finished)
        return Release(worker, batch.id, unfinished - (unfinished // parts if parts else 0))

    def _movable(self, batch: RunningBatch) -> bool:
        first_run = batch.request.need is Need.BATCH and not batch.request.on_result
        return first_run and batch.parts is None and len(batch.tests) - len(batch.finished) > 1

    def _end_probes_and_surplus(self, now: float) -> Iterator[Order]:
        for gpu in self.gpus.values():
            for index, batch in enumerate(gpu.batches.values()):
                # One that gave up all of its tests would look as if it could start none.
                if not self._movable(batch) or (can_release(batch) and batch.began is None):
                    continue
                if batch.probe_until and now >= batch.probe_until:
                    yield self._take_back(batch, 0, "since one process has been timed")
                elif batch.tuner.single and index:
                    yield self._take_back(batch, 0, "since one process is faster than many")

    def _take_over(self, now: float) -> Iterator[Order]:
        """With room and nothing to put there, the batch with most to gain is shared out."""
        gpus = self._open_gpus(now)
        if not gpus or any(batch.parts for batch in self.running.values()):
            return
        gains = {
            batch: parts_worth_making(batch, now)
            for batch in self.running.values()
            if self._movable(batch) and not batch.exclusive
        }
        for batch in sorted(gains, key=gains.__getitem__, reverse=True):
            if gains[batch] > 1 and not batch.queue.requests and self._place(batch.queue, gpus):
                room = sum(max(0, gpu.room(batch.tuner.level)) for gpu in gpus)
                yield self._take_back(batch, min(gains[batch], room + 1), "to fill a GPU")
                return
