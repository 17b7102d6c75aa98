"""What is running on each GPU, and whether more fits."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from cudasan_batch.orchestrator.plan.timings import MIN_STARTUP, STARTS_AT_ONCE
from cudasan_batch.workers.model.attempt import Condition, Observation
from cudasan_batch.workers.model.gpu import Memory, WorkerInfo
from cudasan_batch.workers.process.batch import BatchProgress

from .queue import Need, RunRequest, SuiteQueue
from .tuner import Tuner

#: No higher concurrency has been measured on one GPU.
_MAX_CONCURRENCY = 24

#: One core in this many is left for the driver and the workers.
_CORES_PER_SPARE_CORE = 16


def concurrency_for(cores: int) -> int:
    """Return how many processes a GPU's cores allow. A waiting CUDA process spins on one."""
    spare_cores = cores // _CORES_PER_SPARE_CORE
    return max(1, min(_MAX_CONCURRENCY, cores - spare_cores))


@dataclass(eq=False)
class RunningBatch:
    id: int
    queue: SuiteQueue
    request: RunRequest
    tuner: Tuner
    #: The worker of the first GPU runs the process.
    gpus: Sequence["GpuState"]
    exclusive: bool
    launched: float
    #: When it must end, if it is a probe.
    probe_until: float | None = None
    #: When its first test started.
    began: float | None = None
    #: When each of its last two finished tests ended.
    last_ends: deque[float] = field(default_factory=lambda: deque(maxlen=2))
    finished: dict[str, Observation] = field(default_factory=dict)
    held: Memory = field(default_factory=Memory)
    #: While it is giving up tests: how many batches it is split into, or 0 if they are requeued.
    split_into: int | None = None
    #: Whether its process has run all of its tests, and waits for more.
    wants_tests: bool = False
    #: Whether its process has been told that no more tests will come.
    is_ending: bool = False
    #: How many tests have finished, with those that earlier parts of its result have taken away.
    tests_run: int = 0
    #: The tests of the parts of its result that have come.
    earlier_tests: set[str] = field(default_factory=set)
    #: The memory that its process held when it first asked for more tests.
    first_held: Memory | None = None
    #: A file that has changed while its process ran, which spoils all of its later results too.
    changed_file: str | None = None
    #: Whether other processes have run on its node while it did.
    shared_node: bool = False

    def __post_init__(self) -> None:
        self.tests = list(self.request.tests)
        self.weight = self.queue.weigh(self.tests)
        self.weight_left = self.weight

    @property
    def unfinished(self) -> int:
        return len(self.tests) - len(self.finished)

    @property
    def has_first_tries(self) -> bool:
        """Whether its tests could run in any other process just as well."""
        request = self.request
        return request.need is Need.BATCH and not (request.on_result or request.preceding)

    @property
    def takes_more_tests(self) -> bool:
        return self.request.is_open_ended and not self.is_ending

    def seconds_in_test(self, now: float) -> float:
        """Return for how long its current test has run, or 0 if none has started."""
        since = self.last_ends[-1] if self.last_ends else self.began
        return 0 if since is None else now - since

    @property
    def visible_gpus(self) -> Sequence["GpuState"]:
        """The GPUs that its process is given. It may hold others only to keep them empty."""
        is_whole = not any(gpu.worker.gpu.is_slice for gpu in self.gpus)
        if is_whole and Condition.ALL_GPUS in self.request.conditions:
            return self.gpus
        work = self.queue.work
        return self.gpus[: work.usable_gpus if is_whole else work.gpus]

    def extend(self, tests: Sequence[str]) -> None:
        """Answer its process's wish for more tests. With none, that process ends."""
        weight = self.queue.weigh(tests)
        self.tests += tests
        self.weight += weight
        self.weight_left += weight
        self.wants_tests = False
        self.is_ending = not tests

    def remove_part(self, tests: Collection[str]) -> None:
        """Forget the tests whose results have come while its process goes on."""
        self.tests = [test for test in self.tests if test not in tests]
        self.earlier_tests.update(tests)
        for test in tests:
            self.finished.pop(test, None)

    def follow(self, progress: BatchProgress, seconds: float, now: float) -> float:
        """Record what the batch did in the last `seconds`, and return the weight it finished."""
        costs = self.tuner.costs
        weight = self.queue.weigh(progress.finished)
        if not self.probe_until:
            self._measure_speed(progress, seconds, weight)
        if progress.began and self.began is None:
            self.began = now
            costs.add_startup(now - self.launched)
        if progress.held:
            self.held = progress.held
            if self.tests_run:
                costs.add_memory(progress.held)
        self.last_ends.extend(now for _ in progress.finished)
        self.finished |= progress.finished
        self.tests_run += len(progress.finished)
        self.wants_tests |= progress.wants_tests
        if self.wants_tests and self.first_held is None and self.held != Memory():
            self.first_held = self.held
        self.weight_left -= weight
        if progress.released:
            self._drop_last(progress.released)
        return weight

    def _measure_speed(self, progress: BatchProgress, seconds: float, weight: float) -> None:
        if self.tests_run or (len(self.tests) == 1 and not self.request.is_open_ended):
            self.tuner.costs.add_progress(seconds, weight)
            return
        # The first test also pays for CUDA's start, which only a batch of one test should count.
        later_tests = list(progress.finished)[1:]
        later_seconds = sum(progress.finished[test].seconds for test in later_tests)
        self.tuner.costs.add_progress(later_seconds, self.queue.weigh(later_tests))

    def _drop_last(self, tests: Sequence[str]) -> None:
        weight = self.queue.weigh(tests)
        self.weight -= weight
        self.weight_left -= weight
        del self.tests[-len(tests) :]

    @property
    def expected_growth(self) -> Memory:
        """The memory that its process has yet to take before it is of the usual size."""
        usual = self.tuner.costs.footprint
        return Memory(
            gpu=max(0, usual.gpu - self.held.gpu), host=max(0, usual.host - self.held.host)
        )


@dataclass(eq=False)
class GpuState:
    id: int
    worker: WorkerInfo
    #: The node's id. Two nodes may have the same host name.
    node: str
    updated: float
    free: Memory
    batches: dict[int, RunningBatch] = field(default_factory=dict)
    #: False while it is another sweep's turn on this GPU.
    is_our_turn: bool = True

    @property
    def max_concurrency(self) -> int:
        return concurrency_for(self.worker.cores // self.worker.gpus_on_host)

    def room(self, concurrency: int) -> int:
        """Return how many more processes fit. The lowest concurrency among them holds for all."""
        if not self.is_our_turn:
            return 0
        limits = [
            1 if batch.exclusive else batch.tuner.concurrency for batch in self.batches.values()
        ]
        return min([concurrency, *limits]) - len(self.batches)

    def can_start(self, now: float) -> bool:
        starting = [
            batch
            for batch in self.batches.values()
            if now - batch.launched < MIN_STARTUP and not batch.tests_run
        ]
        return len(starting) < STARTS_AT_ONCE

    def has_memory_for(self, needed: Memory, on_host: Sequence[RunningBatch]) -> bool:
        """Return whether another process fits. The first on a GPU or a host always does."""
        gpu_growth = sum(batch.expected_growth.gpu for batch in self.batches.values())
        host_growth = sum(batch.expected_growth.host for batch in on_host)
        fits_gpu = not self.batches or gpu_growth + needed.gpu <= self.free.gpu
        fits_host = not on_host or host_growth + needed.host <= self.free.host
        return fits_gpu and fits_host
