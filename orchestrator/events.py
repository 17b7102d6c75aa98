"""What a sweep tells its listeners. The store and the progress display are two of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cudasan_batch.orchestrator.judge.facts import AttributedFinding, TestFacts
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.model.attempt import Occurrence
from cudasan_batch.workers.model.gpu import WorkerInfo


@dataclass(frozen=True)
class RunStarted:
    run_id: str


@dataclass(frozen=True)
class SuitesListed:
    """All of them. Tests may have started before."""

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
    """As soon as it is printed. It may yet be attributed to another test than the running one."""

    work: Work
    occurrence: Occurrence


@dataclass(frozen=True)
class TestsDecided:
    work: Work
    tests: Mapping[str, TestFacts]
    #: Those of no single test.
    findings: Sequence[AttributedFinding] = ()


@dataclass(frozen=True)
class GpuActivity:
    worker: WorkerInfo
    #: For each of its processes.
    running: Sequence[Work]


@dataclass(frozen=True)
class Progress:
    #: Tests that have run to an end at least once. It never falls.
    done: int
    #: It grows while suites are being listed.
    total: int
    #: None while there is too little to go on.
    seconds_left: float | None
    gpus: Sequence[GpuActivity]


@dataclass(frozen=True)
class Incident:
    """A GPU was left out or lost, or the store has a damaged run."""

    message: str


@dataclass(frozen=True)
class SendingFiles:
    """To a node that lacks them."""

    host: str
    files: int
    bytes: int


Event = (
    RunStarted
    | SuitesListed
    | BatchStarted
    | FindingSeen
    | TestsDecided
    | Progress
    | Incident
    | SendingFiles
)
Listener = Callable[[Event], None]
