"""How much work is left, how much a new batch gets, and when a running batch should be split."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cudasan_batch.workers.frameworks.registry import takes_tokens

from .gpus import RunningBatch
from .queue import Need, RunRequest, SuiteQueue
from .tuner import Tuner

#: A batch runs for at least this many times its start-up time. One process ran 1,000 tests in the
#: time that a GPU admits 5 starts.
_SHORTEST_STARTUPS = 2

#: A batch that has a process of its own runs for at most this long. Its results are final when that
#: process ends, so this also bounds what a killed driver loses.
_LONGEST_SECONDS = 120

#: A batch may always run for this many times its start-up time. A sweep that is no longer than
#: that has a single round of batches.
_LONGEST_STARTUPS = 30

#: A long-lived process takes tests for about this long at a time. Their results come when it takes
#: the next ones, and only then can their reruns begin.
_PART_SECONDS = 5

#: A sweep of one process has no room for reruns meanwhile, and no other process to balance.
_PART_SECONDS_ALONE = 60

#: This limits a batch until its suite's speed is known. Tests take from 0.5 ms (Thrust) to
#: seconds (CuPy).
_MAX_UNMEASURED_TESTS = 500


@dataclass(frozen=True)
class WorkLeft:
    """The work that is left."""

    gpu_seconds: float
    #: What a test is taken to cost if the speed of its suite is not known.
    usual_test_seconds: float


def estimate(tuners: Mapping[SuiteQueue, Tuner], running: Iterable[RunningBatch]) -> WorkLeft:
    weight_left = {queue: queue.weight for queue in tuners}
    for batch in running:
        weight_left[batch.queue] += batch.weight_left
    # In a suite without history each test weighs 1, so these are the seconds of one test.
    test_seconds = [
        tuner.costs.seconds_per_weight
        for queue, tuner in tuners.items()
        if tuner.costs.seconds_per_weight and not queue.history.seconds
    ]
    usual_test_seconds = statistics.fmean(test_seconds or [1])
    gpu_seconds = 0.0
    for queue, tuner in tuners.items():
        seconds_per_weight = tuner.costs.seconds_per_weight or usual_test_seconds
        gpu_seconds += weight_left[queue] * seconds_per_weight / tuner.concurrency
    return WorkLeft(gpu_seconds, usual_test_seconds)


def more_tests(
    queue: SuiteQueue, tuner: Tuner, usual_test_seconds: float, processes: int
) -> RunRequest:
    """Take the next few tests for a long-lived process, for which another batch costs nothing."""
    even_share = math.ceil(len(queue.waiting[Need.BATCH]) / processes)
    seconds = _PART_SECONDS if processes > 1 else _PART_SECONDS_ALONE
    seconds_per_weight = tuner.costs.seconds_per_weight or usual_test_seconds
    return queue.take_functions(seconds / seconds_per_weight, most=even_share)


def next_batch(
    queue: SuiteQueue, tuner: Tuner, horizon: float, usual_test_seconds: float, processes: int
) -> RunRequest:
    """Take a batch from the queue. All remaining work, evenly shared, takes `horizon` seconds."""
    if queue.conditions_to_share is not None and not queue.requests:
        return more_tests(queue, tuner, usual_test_seconds, processes)
    seconds_per_weight = tuner.costs.seconds_per_weight
    if seconds_per_weight is None:
        return queue.take(math.ceil(horizon / usual_test_seconds), _MAX_UNMEASURED_TESTS)
    startup = tuner.costs.startup
    seconds = horizon
    if processes > 1 and horizon > _LONGEST_STARTUPS * startup:
        # Shrinking batches end together. CuPy's equal ones took from 11 to 50 s.
        seconds = horizon / 2
    shortest = _SHORTEST_STARTUPS * startup
    longest = max(_LONGEST_SECONDS, _LONGEST_STARTUPS * startup)
    seconds = min(max(seconds, shortest), longest)
    if queue.weight * seconds_per_weight < seconds + startup:
        # What would be left is not worth starting another process for.
        return queue.take(math.inf)
    return queue.take(seconds / seconds_per_weight)


def can_release(batch: RunningBatch) -> bool:
    """Return whether a batch can give up tests and run on. Any other must be ended to do so."""
    return takes_tokens(batch.queue.work.program)


def _seconds_left(batch: RunningBatch, elapsed: float) -> float:
    """Go by the batch's own speed so far, with its suite's speed counting as one more test."""
    mean_weight = batch.weight / (batch.tests_run + batch.unfinished)
    mean_seconds = (batch.tuner.costs.seconds_per_weight or 0) * mean_weight
    weight_done = batch.weight - batch.weight_left
    return batch.weight_left * (elapsed + mean_seconds) / (weight_done + mean_weight)


def _checked_until(batch: RunningBatch, began: float) -> float:
    """Return the time up to which a batch's work would be kept if its process were ended now."""
    checks = batch.queue.work.checks
    if checks.reports_at_exit:  # A process that is ended prints no leaks.
        return began
    # Unless launches block, the last test's kernels may not have been reported yet.
    tests_back = 1 if checks.blocks_launches else 2
    return batch.last_ends[-tests_back] if len(batch.last_ends) >= tests_back else began


def parts_worth_making(batch: RunningBatch, now: float) -> int:
    """Return how many batches the unfinished tests of a running batch are worth splitting into.

    Each new batch must pay for its start, and for the work that the split loses. Of CuPy's first
    batches, one had 155 tests and took 11 s, and one had 31 and took over 78 s.
    """
    unfinished = batch.unfinished
    if batch.began is None or unfinished < 2:
        return 1
    seconds_left = _seconds_left(batch, elapsed=now - batch.began)
    seconds_lost = 0 if can_release(batch) else now - _checked_until(batch, batch.began)
    return min(unfinished, int(seconds_left / (batch.tuner.costs.startup + seconds_lost)))
