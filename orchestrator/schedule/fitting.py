"""Which GPUs can take the next batch of some work."""

from collections.abc import Iterable, Sequence

from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.model.attempt import Condition

from .gpus import GpuState, RunningBatch
from .queue import ON_WHOLE_NODE, SuiteQueue
from .tuner import Tuner


def needs_whole_gpus(work: Work) -> bool:
    """Ranks spin while they wait for one another, so a job of several shares no GPU."""
    return work.gpus > 1 or work.ranks > 1 or work.constraints.serial


def needs_whole_node(queue: SuiteQueue) -> bool:
    """Return whether nothing else may run on the node of the queue's next process."""
    return queue.work.constraints.serial or bool(queue.next_conditions & ON_WHOLE_NODE)


def could_use_more_gpus(queue: SuiteQueue, on_node: Sequence[GpuState]) -> bool:
    """Return whether the queue's next process would get more GPUs, had all of a node's joined."""
    joined = len(on_node)
    wants_more = Condition.ALL_GPUS in queue.next_conditions or queue.work.usable_gpus > joined
    return wants_more and joined < on_node[0].worker.gpus_on_host


def is_locked_out(work: Work, running: Iterable[RunningBatch]) -> bool:
    """Return whether a running batch holds a lock that this work needs."""
    needed = set(work.constraints.locks)
    if not needed:
        return False
    held = (batch.queue.work.constraints.locks for batch in running)
    return any(needed.intersection(locks) for locks in held)


def empty_gpus_for(queue: SuiteQueue, on_node: Sequence[GpuState]) -> list[GpuState]:
    """Return as many of a node's empty GPUs as the queue needs, or none if it has too few."""
    work = queue.work
    usable = 1 if any(gpu.worker.gpu.is_slice for gpu in on_node) else work.usable_gpus
    wanted = len(on_node) if needs_whole_node(queue) else min(usable, len(on_node))
    needed = max(work.gpus, wanted)
    empty = [gpu for gpu in on_node if gpu.room(1) > 0]
    if work.gpus > 1:
        empty = [gpu for gpu in empty if not gpu.worker.gpu.is_slice]
    return empty[:needed] if len(empty) >= needed else []


def fits(gpu: GpuState, tuner: Tuner, on_node: Sequence[GpuState]) -> bool:
    """Return whether a GPU has room and memory for one more process of the tuner's suite."""
    if gpu.room(tuner.concurrency) <= 0:
        return False
    batches_on_node = [batch for each in on_node for batch in each.batches.values()]
    return gpu.has_memory_for(tuner.costs.footprint, batches_on_node)
