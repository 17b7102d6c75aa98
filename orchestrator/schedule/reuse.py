"""When a long-lived process gets more tests, when it ends, and when another is worth starting."""

from collections.abc import Sequence

from .gpus import RunningBatch
from .queue import Need, SuiteQueue
from .tuner import Tuner

#: A process has grown if it holds this many times the memory that it began with.
_GROWTH = 1.5


def _has_grown_too_large(batch: RunningBatch) -> bool:
    """Tell whether a new process would free memory, of which less is left than this one holds."""
    first = batch.first_held or batch.held
    free = batch.gpus[0].free
    too_large_on_gpu = batch.held.gpu > max(free.gpu, _GROWTH * first.gpu)
    return too_large_on_gpu or batch.held.host > max(free.host, _GROWTH * first.host)


def _room_beside(batch: RunningBatch) -> int:
    """Return how many more processes its GPU takes. Those that are ending do not count."""
    gpu = batch.gpus[0]
    ending = sum(each.is_ending for each in gpu.batches.values())
    return gpu.room(batch.tuner.concurrency) + ending


def _keeps_out_a_rerun(batch: RunningBatch, of_its_queue: Sequence[RunningBatch]) -> bool:
    """One process makes room for reruns, so that they do not all come at the end."""
    requests = batch.queue.requests
    if not requests or requests[0].need is Need.EXCLUSIVE or _room_beside(batch) > 0:
        return False
    return len(of_its_queue) > 1 and all(each.takes_more_tests for each in of_its_queue)


def must_end(batch: RunningBatch, of_its_queue: Sequence[RunningBatch]) -> bool:
    """Tell whether a waiting process has to give up its place, even if tests are left for it."""
    is_our_turn = all(gpu.is_our_turn for gpu in batch.gpus)
    if batch.changed_file or not is_our_turn or _room_beside(batch) < 0:
        return True
    return _has_grown_too_large(batch) or _keeps_out_a_rerun(batch, of_its_queue)


def could_share_with(waiting: RunningBatch, other: RunningBatch) -> bool:
    """Tell whether another process of its queue has first tries that the waiting one could take."""
    is_alike = other.request.conditions == waiting.request.conditions
    return is_alike and other.has_first_tries and other.unfinished > 1


def _is_in_a_long_test(batch: RunningBatch, now: float) -> bool:
    """A test that has run for longer than a start takes is likely to run that long again."""
    return batch.seconds_in_test(now) > batch.tuner.costs.startup


def is_worth_a_start(
    queue: SuiteQueue, tuner: Tuner, of_queue: Sequence[RunningBatch], now: float
) -> bool:
    """Tell whether a new process would be ready before the running ones have taken every test."""
    conditions = queue.conditions_to_share
    takers = sum(
        each.takes_more_tests and each.request.conditions == conditions
        for each in of_queue
        if not _is_in_a_long_test(each, now)
    )
    seconds_per_weight = tuner.costs.seconds_per_weight
    if queue.requests or not (takers and seconds_per_weight):
        return True
    weight_left = queue.weight + sum(each.weight_left for each in of_queue)
    return weight_left * seconds_per_weight / takers > tuner.costs.startup
