"""What the driver asks of a worker, and what it hears back."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from cudasan_batch.workers.model.attempt import Condition, LibraryUse, Observation, Occurrence
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.gpu import Memory
from cudasan_batch.workers.model.test import Outcome, Program, Test
from cudasan_batch.workers.python.overheads import Overhead
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.suites.files import FileState, LoadedFile


@dataclass(frozen=True)
class Batch:
    id: int
    program: Program
    tests: tuple[Test, ...]
    checks: Checks
    #: GPUs that the driver has reserved for it beside the worker's own.
    more_gpus: tuple[str, ...] = ()
    #: The files that it runs, as they were when its tests were listed.
    files: Mapping[str, FileState] = field(default_factory=dict)
    #: The positions of the tests that run only because later ones may depend on them.
    preceding: frozenset[int] = frozenset()
    #: Whether its process asks for more tests when it has run these.
    is_open_ended: bool = False

    @property
    def runs_past_faults(self) -> bool:
        """Whether a test goes on after a memory fault. Leaks would not show whose they are."""
        spares_process = self.checks.python and not self.checks.reports_at_exit
        return self.checks.runs_past_faults and (self.has_one_test or spares_process)

    @property
    def has_one_test(self) -> bool:
        return len(self.tests) - len(self.preceding) == 1 and not self.is_open_ended


class Ending(Enum):
    #: The program and the sanitizer both ran to their ends.
    NORMAL = auto()
    #: It ended with, or in, the last test that it started.
    STOPPED = auto()
    #: It died, hung, failed or went unchecked outside any test.
    BROKEN = auto()
    #: The driver asked for it to be ended.
    PREEMPTED = auto()
    #: It ran out of memory beside other processes.
    OUT_OF_MEMORY = auto()
    #: It was ended because our own choice of checks or allocator was about to spoil a test.
    WRONG_CONDITIONS = auto()
    #: One of its files is not as it was listed.
    CHANGED = auto()
    #: The worker went away. Only what it had passed on by then is known.
    LOST = auto()


#: After these endings, what the last test did says nothing about it.
CAUSED_BY_THE_SWEEP = frozenset({Ending.OUT_OF_MEMORY, Ending.WRONG_CONDITIONS})


class ForkEnding(Enum):
    """How a forked process ended by itself. The sanitizer has no last line for such a process."""

    USED_CUDA = auto()
    NO_SIGN_OF_CUDA = auto()
    #: It found that it would not behave as after a plain start.
    REFUSED = auto()


def likeness(finding: Finding, test: str | None) -> tuple[object, ...]:
    """Return what a record has both with and without its host stack."""
    record = finding.record
    return test, record.kind, record.subtype, record.device_stack[:1], record.other_access[:1]


@dataclass
class BatchProgress:
    """What has happened in a running batch since the last update."""

    #: Whether its first test has started.
    began: bool = False
    finished: dict[str, Observation] = field(default_factory=dict)
    occurrences: list[Occurrence] = field(default_factory=list)
    #: The tests that it has given up, or None if it was not asked to give up any.
    released: list[str] | None = None
    #: The memory that its processes hold, if that has just been measured.
    held: Memory | None = None
    #: Whether its process has just run out of tests, and waits for more.
    wants_tests: bool = False


@dataclass
class ProcessResult:
    batch_id: int
    ending: Ending
    #: The tests, in the order in which they started.
    tests: dict[str, Observation] = field(default_factory=dict)
    outside: Observation = field(default_factory=lambda: Observation(Outcome.PASSED))
    occurrences: list[Occurrence] = field(default_factory=list)
    used_cuda: bool = True
    #: Whether other processes shared its GPU at any time.
    crowded: bool = False
    hit_hazard_cap: bool = False
    #: Whether it was stopped for printing too many records.
    flooded: bool = False
    recorded_launches: bool = False
    #: Whether its tests went on after a memory fault.
    ran_past_faults: bool = False
    changed_file: str | None = None
    #: The project's libraries and Python modules that it loaded.
    loaded: list[LoadedFile] = field(default_factory=list)
    flags: tuple[str, ...] = ()
    libraries: LibraryUse = field(default_factory=LibraryUse)
    #: With `Ending.WRONG_CONDITIONS`, the condition that its last tests need.
    needs: Condition | None = None
    #: Whether the filters for libraries' kernels may have left out a kernel of the project.
    skipped_own_kernels: bool = False
    #: Whether a fork server started it.
    forked: bool = False
    #: Whether it was forked, and nothing shows if it used CUDA. Only a plain start can tell.
    cuda_is_in_doubt: bool = False
    #: How often each record was printed, by its `likeness`. Those that a rule silences count too.
    printed: Counter[object] = field(default_factory=Counter)
    #: A long-lived process gives its result in parts. Each but the last one continues.
    continues: bool = False
    is_later_part: bool = False
    #: What the sanitizer said too late about the earlier parts, which casts doubt on them.
    late_loss: str | None = None
    seconds: float = 0.0
    #: The shares of those seconds that the start-up hook has timed.
    overheads: list[Overhead] = field(default_factory=list)
    log: bytes = b""
