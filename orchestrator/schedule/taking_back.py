"""Orders that take unfinished tests away from running batches, so that they can run elsewhere."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from .batching import can_release
from .gpus import GpuState, RunningBatch
from .orders import Order, Preempt, Release

_log = logging.getLogger(__name__)

#: A long-lived process is given tests for about this long, so one test alone should take less.
_LONG_TEST_SECONDS = 5


def can_give_up_tests(batch: RunningBatch) -> bool:
    return batch.has_first_tries and batch.split_into is None and batch.unfinished > 1


def _take_last(batch: RunningBatch, count: int, why: str, *, parts: int = 0) -> Order:
    """A batch that cannot release tests is ended, and so gives up all of them."""
    _log.info("batch %d gives up tests %s", batch.id, why)
    batch.split_into = parts
    worker = batch.gpus[0].id
    return Release(worker, batch.id, count) if can_release(batch) else Preempt(worker, batch.id)


def split(batch: RunningBatch, parts: int, why: str) -> Order:
    """Divide a batch's unfinished tests among that many batches."""
    kept = batch.unfinished // parts
    return _take_last(batch, batch.unfinished - kept, why, parts=parts)


def half_of_longest(lenders: Sequence[RunningBatch]) -> Iterator[Order]:
    """Get tests for a long-lived process that has run out of them."""
    begun = [each for each in lenders if each.began is not None]
    if begun and all(each.split_into is None for each in lenders):
        longest = max(begun, key=lambda each: each.weight_left)
        yield split(longest, 2, "for a process that waits")


def from_probes_and_surplus(gpus: Iterable[GpuState], now: float) -> Iterator[Order]:
    """Empty each probe whose time is up, and the processes beyond one where one is fastest."""
    for gpu in gpus:
        for position, batch in enumerate(gpu.batches.values()):
            if not can_give_up_tests(batch):
                continue
            if can_release(batch) and batch.began is None:
                continue  # If it gave up all of its tests, it would seem unable to start any.
            if batch.probe_until and now >= batch.probe_until:
                yield _take_last(batch, batch.unfinished, "since one process has been timed")
            elif batch.tuner.one_is_faster and position > 0:
                yield _take_last(batch, batch.unfinished, "since one process is faster than many")


def held_up(running: Collection[RunningBatch], now: float) -> Iterator[Order]:
    """Hand the tests that wait behind a long test to the suite's other long-lived processes.

    One of those tests may be long too, and would otherwise start last. The other cases of the long
    test's function stay, since that test may be compiling their kernel.
    """
    takers = [batch for batch in running if batch.takes_more_tests]
    takers_by_queue = Counter(batch.queue for batch in takers)
    for batch in takers:
        is_in_a_long_test = batch.seconds_in_test(now) > _LONG_TEST_SECONDS
        if is_in_a_long_test and can_give_up_tests(batch) and takers_by_queue[batch.queue] > 1:
            unfinished = batch.tests[-batch.unfinished :]
            functions = [batch.queue.function_of_test(test) for test in unfinished]
            after_its_last_case = functions[::-1].index(functions[0])
            if after_its_last_case:
                yield _take_last(batch, after_its_last_case, "that wait behind a long one")
