"""What the loop needs of whatever runs its workers. An `id` is one worker's, and so one GPU's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cudasan_batch.orchestrator.events import SendingFiles
from cudasan_batch.orchestrator.schedule.demand import Demand
from cudasan_batch.orchestrator.schedule.scheduler import Order, Preempt, Release, Start
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.suites.model import Source


@dataclass(frozen=True)
class Joined:
    id: int
    name: str
    node: str
    worker: WorkerInfo


@dataclass(frozen=True)
class Updated:
    id: int
    update: WorkerUpdate


@dataclass(frozen=True)
class Left:
    id: int
    name: str
    cause: str
    #: Otherwise it was found unfit, and is not replaced.
    died: bool


WorkerEvent = Joined | Updated | Left | SendingFiles


class Executor(Protocol):
    @property
    def expecting(self) -> bool:
        """Whether a worker has been asked for that has not joined yet."""

    @property
    def supplying(self) -> bool:
        """Whether a node is getting the suites."""

    @property
    def can_grow(self) -> bool:
        """Whether GPUs that do not exist yet could still join."""

    def listen(self, timeout: float) -> list[WorkerEvent]:
        """Returns as soon as something has happened, or after `timeout` seconds."""

    def send(self, order: Order) -> None: ...

    def list_suites(self, id: int, sources: Sequence[Source]) -> None:
        """The listings come in that worker's updates."""

    def retire(self, id: int) -> None:
        """Ends its processes. Nothing more is heard from it."""

    def close(self) -> None: ...


@runtime_checkable
class Elastic(Protocol):
    """An executor whose GPUs are a cluster's, where other jobs could use them."""

    def want(self, demand: Demand) -> float:
        """Asks for GPUs, or withdraws requests. Returns how many are worth keeping."""

    def give_back(self, id: int) -> None:
        """An idle worker ends, and frees its GPU. Nothing more is heard from it."""


def worker_call(order: Order) -> tuple[str, *tuple[object, ...]]:
    """The `Worker` method that carries out an order, and its arguments."""
    match order:
        case Start(_, batch):
            return "start", batch
        case Release(_, batch_id, tests):
            return "release", batch_id, tests
        case Preempt(_, batch_id):
            return "preempt", batch_id
