"""Decides how many of a cluster's GPUs a sweep asks for, and which it gives back."""

import math
from collections import Counter, deque
from dataclasses import dataclass

from cudasan_batch.workers.model.attempt import Condition

from .batching import parts_worth_making
from .queue import SuiteQueue
from .scheduler import Scheduler

#: Without `--gpus`, a cluster is asked to grow only while each GPU would have this much to do.
#: A cloud takes about as long to start a node.
_WORTH_A_NODE_SECONDS = 120

#: Reruns come and go, so a GPU is given back only when there has been no use for it this long.
_SPARE_SECONDS = 5


@dataclass(frozen=True)
class Demand:
    """The GPUs that a sweep could use. The defaults suit a sweep whose tests are not listed yet."""

    #: How many GPUs the remaining work could keep busy.
    usable: int = 1
    #: How many GPUs have enough work to be worth starting a node for.
    worthwhile: int = 1
    #: Whether any further GPU may turn out to be of use.
    open_ended: bool = True

    def ceiling(self, limit: int | None) -> float:
        """Return the largest number of GPUs to keep. `limit` is the value of `--gpus`."""
        allowed = limit or math.inf
        return allowed if self.open_ended else min(allowed, self.usable)

    def to_ask_for(self, limit: int | None, at_hand: int, unfit: int) -> int:
        """Return how many GPUs to request. `at_hand` counts the sweep's own and the free ones."""
        # Unfit GPUs count towards growth, or a faulty image would have nodes started without end.
        with_growth = min(self.usable, limit or self.worthwhile) - unfit
        return int(min(self.ceiling(limit), max(at_hand, with_growth)))


def _gpus_per_process(scheduler: Scheduler, queue: SuiteQueue) -> int:
    """Return how many GPUs the queue's next process could use."""
    largest_node = max((gpu.worker.gpus_on_host for gpu in scheduler.gpus.values()), default=1)
    if Condition.ALL_GPUS in queue.next_conditions:
        return largest_node
    return max(queue.work.gpus, min(queue.work.usable_gpus, largest_node))


def _usable_gpus(scheduler: Scheduler, now: float) -> int:
    busy = sum(1 for gpu in scheduler.gpus.values() if gpu.batches)
    for_splitting = sum(
        max(0, parts_worth_making(batch, now) - 1) for batch in scheduler.running.values()
    )
    for_waiting = 0
    for queue in scheduler.queues.values():
        waiting_tests = sum(len(tests) for tests in queue.waiting.values())
        for_waiting += _gpus_per_process(scheduler, queue) * (len(queue.requests) + waiting_tests)
    return busy + for_splitting + for_waiting


def demand_of(scheduler: Scheduler, all_listed: bool, now: float) -> Demand:
    queues = scheduler.queues.values()
    most_gpus_per_test = max((_gpus_per_process(scheduler, queue) for queue in queues), default=1)
    listed_seconds = scheduler.estimate().gpu_seconds if scheduler.gpus else 0
    total_seconds = listed_seconds / scheduler.share_listed
    return Demand(
        usable=max(1, _usable_gpus(scheduler, now)),
        worthwhile=max(most_gpus_per_test, int(total_seconds / _WORTH_A_NODE_SECONDS)),
        # Ray chooses the nodes, so it takes every GPU at hand to be sure of several on one node.
        open_ended=most_gpus_per_test > 1 or not all_listed,
    )


class RecentDemand:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, Demand]] = deque()

    def after(self, demand: Demand, now: float) -> Demand:
        """Record a reading, and return the highest demand of the last few seconds."""
        self._readings.append((now, demand))
        while now - self._readings[0][0] > _SPARE_SECONDS:
            self._readings.popleft()
        recent = [reading for _, reading in self._readings]
        return Demand(
            usable=max(each.usable for each in recent),
            worthwhile=max(each.worthwhile for each in recent),
            open_ended=any(each.open_ended for each in recent),
        )


def spare_gpus(scheduler: Scheduler, ceiling: float) -> list[int]:
    """Return the ids of the idle GPUs that are over the ceiling.

    Those of the emptiest nodes go first, since only an empty node can shut down.
    """
    gpus = scheduler.gpus.values()
    busy_by_node = Counter(gpu.node for gpu in gpus if gpu.batches)
    # What a fixture has set up exists on its node alone.
    fixture_nodes = {work.affinity.node for work in scheduler.queues if work.affinity}
    idle = [gpu for gpu in gpus if not gpu.batches and gpu.node not in fixture_nodes]
    idle.sort(key=lambda gpu: (busy_by_node[gpu.node], gpu.node))
    surplus = int(max(0, len(gpus) - ceiling))
    return [gpu.id for gpu in idle[:surplus]]
