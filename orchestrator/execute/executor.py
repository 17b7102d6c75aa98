"""What the loop needs from whatever runs its workers.

Each worker has one GPU, so an `id` stands for both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cudasan_batch.orchestrator.events import SendingFiles
from cudasan_batch.orchestrator.schedule.demand import Demand
from cudasan_batch.orchestrator.schedule.orders import (
    EndForkServers,
    Extend,
    Order,
    Preempt,
    Release,
    Start,
)
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.suites.model import Source

#: No worker is started again once this many in a row have died before joining.
MAX_START_FAILURES = 10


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
    #: A worker that died is replaced. One that was found unfit is not.
    died: bool


WorkerEvent = Joined | Updated | Left | SendingFiles


class Executor(Protocol):
    @property
    def expecting(self) -> bool:
        """Whether a worker has been asked for that has not joined yet."""

    @property
    def sending_suites(self) -> bool:
        """Whether the suites are being sent to a node."""

    @property
    def can_grow(self) -> bool:
        """Whether GPUs that do not exist yet could still join."""

    @property
    def largest_node(self) -> int:
        """The most GPUs that any node has had, even if other jobs hold them."""

    def listen(self, timeout: float) -> list[WorkerEvent]:
        """Return as soon as something has happened, or after `timeout` seconds."""

    def send(self, order: Order) -> None: ...

    def list_suites(self, id: int, sources: Sequence[Source]) -> None:
        """Have a worker list the suites. The listings come in its updates."""

    def retire(self, id: int) -> None:
        """End a worker's processes. Nothing more is heard from that worker."""

    def close(self) -> None: ...


@runtime_checkable
class Elastic(Protocol):
    """An executor whose GPUs are a cluster's, where other jobs could use them."""

    def want(self, demand: Demand) -> float:
        """Ask for GPUs or withdraw requests, and return how many GPUs are worth keeping."""

    def give_back(self, id: int) -> None:
        """End an idle worker and free its GPU. Nothing more is heard from that worker."""


def worker_call(order: Order) -> tuple[str, *tuple[object, ...]]:
    """Return the name of the `Worker` method that carries out an order, and its arguments."""
    match order:
        case Start(_, batch):
            return "start", batch
        case Extend(_, batch):
            return "extend", batch
        case Release(_, batch_id, tests):
            return "release", batch_id, tests
        case Preempt(_, batch_id):
            return "preempt", batch_id
        case EndForkServers():
            return ("end_fork_servers",)
