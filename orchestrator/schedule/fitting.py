"""Which GPUs can take the next batch of some work."""

from collections.abc import Iterable, Sequence

from cudasan_batch.orchestrator.plan.work import Work

from .gpus import GpuState, RunningBatch
from .tuner import Tuner


def needs_whole_gpus(work: Work) -> bool:
    return work.gpus > 1 or work.constraints.serial


def is_locked_out(work: Work, running: Iterable[RunningBatch]) -> bool:
    """Return whether a running batch holds a lock that this work needs."""
    needed = set(work.constraints.locks)
    if not needed:
        return False
    held = (batch.queue.work.constraints.locks for batch in running)
    return any(needed.intersection(locks) for locks in held)


def empty_gpus_for(work: Work, on_node: Sequence[GpuState]) -> list[GpuState]:
    """Return as many of a node's empty GPUs as the work needs, or none if it has too few."""
    needed = max(work.gpus, len(on_node)) if work.constraints.serial else work.gpus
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
