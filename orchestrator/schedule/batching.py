"""How much work is left, how much a new batch gets, and when a running one should give some up."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cudasan_batch.workers.frameworks.registry import framework

from .gpus import RunningBatch
from .queue import RunRequest, SuiteQueue
from .tuner import Tuner


@dataclass(frozen=True)
class Estimate:
    gpu_seconds: float
    #: Seconds for each test of a suite whose own throughput is not known.
    usual_test_seconds: float


def estimate(tuners: Mapping[SuiteQueue, Tuner], running: Iterable[RunningBatch]) -> Estimate:
    left = {queue: queue.weight for queue in tuners}
    for batch in running:
        left[batch.queue] += batch.weight_left
    unit_seconds = {queue: tuner.costs.seconds_per_weight for queue, tuner in tuners.items()}
    counted = [unit for queue, unit in unit_seconds.items() if unit and not queue.history.seconds]
    usual = statistics.fmean(counted or [1])
    return Estimate(
        sum(left[q] * (unit_seconds[q] or usual) / tuners[q].level for q in tuners), usual
    )


#: Results are final when their process ends, so this also bounds what a killed driver loses.
_LONGEST_SECONDS = 120

#: In starts. One process ran 1,000 tests in the time that a GPU admits 5 starts, so a batch is
#: never much shorter than a start, and a sweep as short as the longest batch has a single round.
_SHORTEST, _LONGEST = 2, 30

#: Until a suite's throughput is known. Tests take from 0.5 ms (Thrust) to seconds (CuPy).
_MOST_UNMEASURED = 500


def next_batch(
    queue: SuiteQueue, tuner: Tuner, horizon: float, usual_test_seconds: float, processes: int
) -> RunRequest:
    """`horizon` is the seconds that all remaining work would take, evenly shared."""
    unit, startup = tuner.costs.seconds_per_weight, tuner.costs.startup
    if unit is None:
        return queue.take(math.ceil(horizon / usual_test_seconds), _MOST_UNMEASURED)
    # Shrinking batches end together. CuPy's equal ones took from 11 to 50 s.
    seconds = horizon / 2 if processes > 1 and horizon > _LONGEST * startup else horizon
    seconds = min(max(seconds, _SHORTEST * startup), max(_LONGEST_SECONDS, _LONGEST * startup))
    # A remainder that is worth less than a start comes along.
    return queue.take(math.inf if queue.weight * unit < seconds + startup else seconds / unit)


def can_release(batch: RunningBatch) -> bool:
    """Whether it can give up tests and run on. Any other must be ended to do so."""
    return framework(batch.queue.work.program.kind).takes_tokens


def parts_worth_making(batch: RunningBatch, now: float) -> int:
    """Into how many parts its rest could go, with each paying for its start and for what is lost.

    Of CuPy's first batches, one had 155 tests and took 11 s, and one had 31 and took over 78 s.
    """
    unfinished = len(batch.tests) - len(batch.finished)
    if batch.began is None or unfinished < 2:
        return 1
    # Its own throughput, with the suite's counting as one more test.
    costs, mean = batch.tuner.costs, batch.weight / len(batch.tests)
    elapsed = now - batch.began + (costs.seconds_per_weight or 0) * mean
    left = batch.weight_left * elapsed / (batch.weight - batch.weight_left + mean)
    checks, lost = batch.queue.work.checks, 0.0
    if not can_release(batch):
        # A process that is ended prints no leaks, and may not yet have reported its last kernel.
        kept = (batch.began, batch.began, *batch.last_ends)[-1 if checks.blocks_launches else -2]
        lost = now - (batch.began if checks.reports_at_exit else kept)
    return min(unfinished, int(left / (costs.startup + lost)))
