"""How much work a new batch gets, and when a running one should give some back."""

from .lanes import Lane
from .slots import Flight
from .tuner import Tuner

#: Results are stored when their process ends, so this also bounds what a crash can lose.
_LONGEST_SECONDS = 120
#: In process starts: a shorter sweep is shared out in one round, or in two if that pays.
_SHORT_SWEEP, _TWO_ROUNDS = 30, 6
#: In process starts: the shortest batch.
_SHORTEST = 3


def _longest(tuner: Tuner) -> float:
    return max(_LONGEST_SECONDS, 60 * tuner.startup)


def _ends_unevenly(tuner: Tuner) -> bool:
    """Whether its processes start together, and a late one runs no faster once it is alone."""
    return tuner.timed and tuner.speedup(tuner.best) > 0.7 * tuner.best


def batch_weight(lane: Lane, tuner: Tuner, gpus: int, horizon: float) -> float:
    """`horizon` is the seconds that all remaining work would take, evenly shared."""
    if tuner.speed is None:
        # Nothing is known yet, so be bold: a recall takes back what turns out to be too much.
        shares = gpus * tuner.level * (1 if tuner.fixed or not tuner.measurable else 2)
        return lane.weight / shares
    pace = tuner.speed / tuner.best
    if tuner.searching:
        # Leave some of the suite for the processes that may yet be added.
        seconds = min(horizon, tuner.weight / tuner.speed if tuner.measurable else horizon) / 4
    elif gpus * tuner.best == 1:
        seconds = horizon
    elif horizon >= _SHORT_SWEEP * tuner.startup:
        seconds = horizon / 2
    elif horizon >= _TWO_ROUNDS * tuner.startup and _ends_unevenly(tuner):
        seconds = 0.8 * horizon
    else:
        seconds = horizon
    weight = pace * min(max(seconds, _SHORTEST * tuner.startup), _longest(tuner))
    # A remainder that is worth less than a start comes along.
    return lane.pending_weight if lane.pending_weight < weight + pace * tuner.startup else weight


def worth_recalling(
    flight: Flight, now: float, horizon: float, processes: int, idle: bool, surplus: bool
) -> bool:
    """Whether stopping it to share out its rest would shorten the sweep.

    `idle` says that a GPU has room and nothing to run, and `surplus` that this one runs more
    processes than is good, as it does after a trial that failed.
    """
    tuner, waiting = flight.tuner, len(flight.job.ask.tests) - flight.ended
    if not tuner.speed or waiting < 3:
        return False
    left = flight.weight_left * tuner.best / tuner.speed
    # A process that is stopped prints no leaks, so what it has done would be done again.
    lost = now - flight.began - tuner.startup if flight.job.lane.checks.reports_at_exit else 0
    if surplus:
        return left > lost / 2 + tuner.startup
    # A trial of more processes has nothing to run, as when a small suite proves to be a long one.
    starved = idle and tuner.level > tuner.best and processes == tuner.best == 1
    if starved and tuner.measurable and left > max(2 * lost, _SHORT_SWEEP * tuner.startup):
        return True
    if left > 4 * _longest(tuner) and lost < _longest(tuner) / 10:
        return True
    # No number of processes shortens the longest test that would run again, or is running.
    longest = max(flight.longest_silence if lost else 0, now - flight.heard)
    shared = max(horizon + lost / processes, longest, left / waiting)
    shared = max(shared, (_SHORTEST + 1) * tuner.startup)  # Or the same batch would be made again.
    return left - shared - tuner.startup > max(tuner.startup, horizon * (0.2 if idle else 1))
