"""What a sweep tells its listeners. The store and the progress display are two of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cudasan_batch.orchestrator.judge.facts import AttributedFinding, TestFacts
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.queries.store.records import FindingRow, ResultRow
from cudasan_batch.workers.model.attempt import Occurrence
from cudasan_batch.workers.model.gpu import WorkerInfo


@dataclass(frozen=True)
class RunStarted:
    run_id: str


@dataclass(frozen=True)
class SuitesListed:
    """The last suite has been listed. Tests may have started before."""

    tests: int
    tools: Sequence[str]
    #: Whether a budget may end before they have all run.
    at_most: bool = False


@dataclass(frozen=True)
class BatchStarted:
    batch_id: int
    work: Work
    tests: Sequence[str]
    worker: WorkerInfo


@dataclass(frozen=True)
class FindingSeen:
    """A record was printed. It may yet be attributed to another test than the running one."""

    work: Work
    occurrence: Occurrence


@dataclass(frozen=True)
class TestsDecided:
    """Some tests will not run again."""

    work: Work
    tests: Mapping[str, TestFacts]
    #: The findings that belong to no single test.
    findings: Sequence[AttributedFinding] = ()


@dataclass(frozen=True)
class ResultsStored:
    """The final rows of some tests that have been decided are in the journal."""

    results: Sequence[ResultRow]
    findings: Sequence[FindingRow]


@dataclass(frozen=True)
class GpuActivity:
    worker: WorkerInfo
    #: The work that each of the GPU's processes is running.
    running: Sequence[Work]


@dataclass(frozen=True)
class Progress:
    #: How many tests have run to an end at least once. The number never falls.
    done: int
    #: The total grows while suites are listed, and as a budget takes on tests.
    total: int
    #: This is None until the forecast has proved steady.
    seconds_left: float | None
    gpus: Sequence[GpuActivity]


@dataclass(frozen=True)
class Incident:
    """A GPU was left out or lost, or the store has a damaged run."""

    message: str


@dataclass(frozen=True)
class SendingFiles:
    """Some of the suites' files are being sent to a node that lacks them."""

    host: str
    files: int
    bytes: int


Event = (
    RunStarted
    | SuitesListed
    | BatchStarted
    | FindingSeen
    | TestsDecided
    | ResultsStored
    | Progress
    | Incident
    | SendingFiles
)
Listener = Callable[[Event], None]
