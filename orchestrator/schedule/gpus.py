"""What is running on each GPU, and whether more fits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cudasan_batch.orchestrator.plan.timings import MIN_STARTUP, STARTS_AT_ONCE
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.gpu import Memory, WorkerInfo
from cudasan_batch.workers.process.batch import BatchProgress

from .queue import RunRequest, SuiteQueue
from .tuner import Tuner

#: The most processes that have been tried on one GPU.
_MOST_PROCESSES = 24


@dataclass(eq=False)
class RunningBatch:
    id: int
    queue: SuiteQueue
    request: RunRequest
    tuner: Tuner
    #: The first is its worker's.
    gpus: Sequence["GpuState"]
    exclusive: bool
    launched: float
    #: If it is timing one process, when it must end.
    probe_until: float | None = None
    #: When its first test started, and when each of the last two ended.
    began: float | None = None
    last_ends: tuple[float, ...] = ()
    finished: dict[str, Observation] = field(default_factory=dict)
    held: Memory = field(default_factory=Memory)
    #: While tests are being taken back from it, into how many parts they go. 0 is the queue.
    parts: int | None = None

    def __post_init__(self) -> None:
        self.tests = list(self.request.tests)
        self.weight = self.weight_left = self.queue.weigh(self.tests)

    def follow(self, progress: BatchProgress, seconds: float, now: float) -> float:
        """Returns the weight that it finished in these seconds."""
        weight, costs = self.queue.weigh(progress.finished), self.tuner.costs
        # A first test also pays for CUDA's start, which only a batch of one test should count.
        if (self.finished or len(self.tests) == 1) and not self.probe_until:
            costs.add(seconds, weight)
        elif not self.probe_until and (others := list(progress.finished)[1:]):
            costs.add(sum(progress.finished[t].seconds for t in others), self.queue.weigh(others))
        if progress.began and self.began is None:
            self.began = now
            costs.started(now - self.launched)
        if progress.finished:
            self.last_ends = (*self.last_ends, *[now] * min(2, len(progress.finished)))[-2:]
        if progress.held and self.finished:
            costs.hold(progress.held)
        self.finished |= progress.finished
        self.held = progress.held or self.held
        released = progress.released or []
        self.weight_left -= weight + self.queue.weigh(released)
        self.weight -= self.queue.weigh(released)
        del self.tests[len(self.tests) - len(released) :]
        return weight


@dataclass(eq=False)
class GpuState:
    id: int
    worker: WorkerInfo
    #: Tells nodes apart, which a host name may not.
    node: str
    updated: float
    free: Memory
    batches: dict[int, RunningBatch] = field(default_factory=dict)
    #: Otherwise it is another sweep's turn.
    ours: bool = True

    @property
    def many(self) -> int:
        """A waiting CUDA process spins, so each needs a core. One core in 16 is left for us."""
        cores = self.worker.cores // self.worker.gpus_on_host
        return max(1, min(_MOST_PROCESSES, cores - cores // 16))

    def room(self, level: int) -> int:
        """The lowest level among its processes holds for all of them."""
        levels = (1 if each.exclusive else each.tuner.level for each in self.batches.values())
        return min([level, *levels]) - len(self.batches) if self.ours else 0

    def can_start(self, now: float) -> bool:
        young = (each for each in self.batches.values() if now - each.launched < MIN_STARTUP)
        return sum(not each.finished for each in young) < STARTS_AT_ONCE

    def has_memory_for(self, needed: Memory, on_host: Sequence[RunningBatch]) -> bool:
        """Processes that have not yet grown to their usual size are counted at that size."""
        gpu = sum(max(0, b.tuner.costs.footprint.gpu - b.held.gpu) for b in self.batches.values())
        host = sum(max(0, b.tuner.costs.footprint.host - b.held.host) for b in on_host)
        fits_gpu = not self.batches or gpu + needed.gpu <= self.free.gpu
        return fits_gpu and (not on_host or host + needed.host <= self.free.host)
