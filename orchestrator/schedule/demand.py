"""How many of a cluster's GPUs a sweep asks for. It touches no clock, and knows nothing of Ray."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Self

from .batching import parts_worth_making
from .scheduler import Scheduler

#: Without `--gpus`, a cluster is asked to grow only while each GPU would have this much to do.
#: A cloud takes about as long to start a node.
_WORTH_A_NODE_SECONDS = 120

#: Reruns come and go, so a GPU is given back only when there has been no use for it this long.
_SPARE_SECONDS = 5


@dataclass(frozen=True)
class Demand:
    """The default is for a sweep whose tests are not listed yet."""

    #: The GPUs that the work left could keep busy.
    usable: int = 1
    #: Those of them that are worth a new node.
    worthwhile: int = 1
    #: Whether any further GPU may turn out to be of use.
    open_ended: bool = True

    def joined_with(self, other: Self) -> Self:
        most = max(self.usable, other.usable), max(self.worthwhile, other.worthwhile)
        return type(self)(*most, self.open_ended or other.open_ended)

    def ceiling(self, limit: int | None) -> float:
        """No more GPUs than this are kept."""
        return min(limit or math.inf, math.inf if self.open_ended else self.usable)

    def to_ask_for(self, limit: int | None, at_hand: int, unfit: int) -> int:
        """`at_hand` are the sweep's own GPUs and the free ones.

        Unfit ones count towards growth, or a faulty image would have nodes started without end.
        """
        growth = min(self.usable, limit or self.worthwhile) - unfit
        return int(min(self.ceiling(limit), max(at_hand, growth)))


def demand_of(scheduler: Scheduler, all_listed: bool, now: float) -> Demand:
    usable = sum(bool(gpu.batches) for gpu in scheduler.gpus.values())
    usable += sum(max(0, parts_worth_making(each, now) - 1) for each in scheduler.running.values())
    widest = max((work.gpus for work in scheduler.queues), default=1)
    for work, queue in scheduler.queues.items():
        usable += work.gpus * (len(queue.requests) + sum(map(len, queue.waiting.values())))
    seconds = scheduler.estimate().gpu_seconds if scheduler.gpus else 0
    worthwhile = max(widest, int(seconds / scheduler.share_listed / _WORTH_A_NODE_SECONDS))
    # Ray chooses the nodes, so it takes every GPU at hand to be sure of several on one.
    return Demand(max(1, usable), worthwhile, open_ended=widest > 1 or not all_listed)


class RecentDemand:
    """The highest of the last few seconds."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, Demand]] = deque()

    def after(self, demand: Demand, now: float) -> Demand:
        self._readings.append((now, demand))
        while now - self._readings[0][0] > _SPARE_SECONDS:
            self._readings.popleft()
        for _, earlier in self._readings:
            demand = demand.joined_with(earlier)
        return demand


def spare_gpus(scheduler: Scheduler, ceiling: float) -> list[int]:
    """Idle ones over the ceiling, from the emptiest nodes first, since only those can shut down."""
    gpus = scheduler.gpus.values()
    busy = [gpu.node for gpu in gpus if gpu.batches]
    # What a fixture has set up is on its node alone.
    kept = {work.affinity.node for work in scheduler.queues if work.affinity}
    idle = [gpu for gpu in gpus if not gpu.batches and gpu.node not in kept]
    idle.sort(key=lambda gpu: (busy.count(gpu.node), gpu.node))
    return [gpu.id for gpu in idle[: int(max(0, len(gpus) - ceiling))]]
