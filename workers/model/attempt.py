"""An attempt is one try of one test: how it ended, and under which conditions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from .finding import Finding
from .gpu import WorkerInfo
from .launches import Launches
from .test import Outcome

BAD_OUTCOMES = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})


class Pools(StrEnum):
    """What is done to the memory pools of GPU libraries, inside which an overrun is no error."""

    #: Each library uses its usual allocator without a pool, which is mostly cudaMallocAsync.
    OFF = "off"
    #: Libraries that can do so call cudaMalloc and cudaFree for every buffer.
    UNCACHED = "uncached"
    KEPT = "kept"


class Condition(StrEnum):
    """A way in which a try differs from a usual one."""

    #: Pools are off in the libraries' other way, for a test that fails under the usual way.
    OTHER_ALLOCATOR = "other-allocator"
    POOLS_KEPT = "pools-kept"
    SMALL_PADDING = "small-padding"
    #: A memory fault ends only its kernel.
    PAST_FAULTS = "past-faults"
    HIGHER_HAZARD_CAP = "higher-hazard-cap"
    #: The sanitizer waits for each launch, which lowers its own use of memory.
    SYNCHRONIZED = "synchronized"
    #: The use of memory before its stream-ordered allocation is not reported.
    NO_ALLOCATION_ORDER = "no-allocation-order"
    #: The kernels of PyTorch and of NVIDIA's libraries are checked too.
    LIBRARY_KERNELS = "library-kernels"
    #: Records have host stacks, which a sweep with coverage usually does without.
    HOST_STACKS = "host-stacks"
    NO_LAUNCHES = "no-launches"
    #: Launches are recorded although the sweep has no coverage, if the sanitizer can do that.
    LAUNCHES = "launches"
    #: The tests that come before it in its suite run first, in the same process.
    IN_ORDER = "in-order"
    #: racecheck does not wait for each launch, so kernels can run side by side.
    CONCURRENT_LAUNCHES = "concurrent-launches"
    #: A test does not end with a wait for the GPU, since some kernel of its suite outlives it.
    NO_GPU_WAIT = "no-gpu-wait"
    #: Its Python process is not forked from one that has already imported the GPU libraries.
    NO_FORK = "no-fork"
    #: The sanitizer saves no host stacks, since taking Python's has deadlocked the test's threads.
    NO_HOST_STACKS = "no-host-stacks"
    #: It runs with its pools and with no sanitizer, only to tell whether it fails then too.
    NO_SANITIZER = "no-sanitizer"
    #: It sees all of its node's GPUs, and nothing else runs there.
    ALL_GPUS = "all-gpus"
    #: Nothing else runs on its node.
    EMPTY_NODE = "empty-node"
    #: pytest collects every file of its suite, since its own file was not enough.
    ALL_FILES = "all-files"


Conditions = frozenset[Condition]
USUAL: Conditions = frozenset()
#: The conditions that choose an allocator. A try has at most one of them.
ALLOCATORS: Conditions = frozenset({Condition.OTHER_ALLOCATOR, Condition.POOLS_KEPT})


class Doubt(StrEnum):
    """Why a defect may be hidden in a test, although the sanitizer watched all of it."""

    POOL_PICKED = "pool-picked"
    CONFIGS_LEFT_OUT = "configs-left-out"


@dataclass(slots=True)
class Observation:
    """What happened during one test, or outside all of them.

    The outcome of a test that was interrupted through no fault of its own is `not-run`.
    """

    outcome: Outcome = Outcome.NOT_RUN
    seconds: float = 0.0
    reason: str | None = None
    #: Why the sanitizer may have missed a defect, a device fault aside.
    unchecked_reason: str | None = None
    #: The device fault that killed its CUDA context.
    fault: str | None = None
    #: It counts as passed, but stopped at a failure that was expected.
    ended_early: bool = False
    #: The faults and the failed allocations in the driver's log, by CUDA's numbers for them.
    logged_errors: tuple[int, ...] = ()
    launches: Launches | None = None
    doubts: tuple[Doubt, ...] = ()
    #: It was skipped by a mark, on which no other test has any bearing.
    skipped_by_mark: bool = False
    #: It failed, and its framework ran it again by itself.
    failed_at_first: bool = False
    #: It ended with a wait for the GPU, so all of its kernels have been reported.
    waited_for_gpu: bool = False
    #: An earlier test of its process had a kernel killed, whose results it may have needed.
    follows_fault: bool = False
    #: The signals that killed child processes of it, by names such as SIGSEGV.
    child_signals: tuple[str, ...] = ()
    #: It timed out, and compiling kernels alone took longer than its limit.
    timed_out_compiling: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle by position. A batch sends thousands, and the default is slow with slots."""
        return Observation, (
            self.outcome,
            self.seconds,
            self.reason,
            self.unchecked_reason,
            self.fault,
            self.ended_early,
            self.logged_errors,
            self.launches,
            self.doubts,
            self.skipped_by_mark,
            self.failed_at_first,
            self.waited_for_gpu,
            self.follows_fault,
            self.child_signals,
            self.timed_out_compiling,
        )

    @property
    def troubled(self) -> bool:
        """Whether it ended badly, faulted, or was not watched throughout."""
        return self.outcome in BAD_OUTCOMES or bool(self.unchecked_reason or self.fault)


@dataclass(slots=True)
class Occurrence:
    """A finding as one process printed it, `count` times."""

    finding: Finding
    #: The test that was running.
    test: str | None
    #: The tests whose body is on the finding's host stack.
    suspects: tuple[str, ...] = ()
    count: int = 1

    @property
    def in_test(self) -> str | None:
        """The test that was running, unless the host stack names another."""
        if self.suspects and self.test not in self.suspects:
            return None
        return self.test


@dataclass(frozen=True, kw_only=True)
class LibraryUse:
    """What a process was given on behalf of the GPU libraries that it used."""

    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    #: Whether some of the variables are for our start-up hook.
    needs_hook: bool = False
    #: The libraries whose pools the sweep turned off.
    pools_off: tuple[str, ...] = ()
    #: Whether one of those has a second way to run without its pool.
    has_other_allocator: bool = False
    #: The libraries that the start-up hook left alone, because it does not know their version.
    unrecognised: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class ProcessInfo:
    """The process in which a try ran. An imported log or a resumed run knows only a part."""

    conditions: Conditions = USUAL
    #: Whether it was given only one test.
    alone: bool = False
    #: Whether other processes shared its GPU at any time.
    crowded: bool = False
    #: Whether other processes ran on any GPU of its node at any time.
    shared_node: bool = False
    #: How many GPUs it saw.
    gpus: int = 1
    used_cuda: bool = True
    #: Whether it was stopped for printing too many records.
    flooded: bool = False
    recorded_launches: bool = False
    #: Whether a fork server started it.
    forked: bool = False
    host: str | None = None
    gpu_uuid: str | None = None
    worker: WorkerInfo | None = None
    #: The sanitizer's flags that say what is checked.
    flags: tuple[str, ...] = ()
    libraries: LibraryUse = field(default_factory=LibraryUse)
    #: The path of its log within the store.
    log: str | None = None
    outside: Observation = field(default_factory=lambda: Observation(Outcome.PASSED))

    @property
    def allocator(self) -> Conditions:
        return self.conditions & ALLOCATORS


#: It stands for the process of a test that never ran.
NO_PROCESS = ProcessInfo()


@dataclass(slots=True)
class Attempt:
    observed: Observation
    process: ProcessInfo = NO_PROCESS
    #: What the end of its process left unchecked, through no fault of the test.
    missing: str | None = None
    #: Whether it has a say in the test's outcome. If not, it can only add findings.
    counts: bool = True
    #: How long it would have taken with the GPU to itself. None if it did not run to an end.
    solo_seconds: float | None = None

    @property
    def unchecked_reason(self) -> str | None:
        """Why the sanitizer may have missed a defect. A device fault explains a crash."""
        observed = self.observed
        if observed.unchecked_reason:
            return observed.unchecked_reason
        if observed.outcome is Outcome.CRASHED and not observed.fault:
            return observed.reason or self.missing
        return self.missing
