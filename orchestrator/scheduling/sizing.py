"""How much work a new batch gets, and when a running one should give some back."""

from .lanes import Lane
from .slots import Flight
from .tuner import SMALL_SUITE, Tuner

#: Results are stored when their process ends, so this also bounds what a crash can lose.
_LONGEST_SECONDS = 120
#: In process starts: a sweep shorter than this is shared out in one round.
_ONE_ROUND = 30


def _longest(tuner: Tuner) -> float:
    return max(_LONGEST_SECONDS, 60 * tuner.startup)


def batch_weight(lane: Lane, tuner: Tuner, gpus: int, horizon: float) -> float:
    """`horizon` is the seconds that all remaining work would take, evenly shared."""
    if tuner.speed is None:
        # Nothing is known yet, so be bold: `overlong` takes back what turns out to be too much.
        shares = gpus * tuner.level * (1 if tuner.fixed or len(lane.tests) <= SMALL_SUITE else 2)
        return lane.weight / shares
    pace = tuner.speed / tuner.best
    if tuner.searching:
        seconds = horizon / 4  # Leave work for the processes that may yet be added.
    elif horizon < _ONE_ROUND * tuner.startup:
        seconds = horizon
    else:
        seconds = horizon / 2
    weight = pace * min(max(seconds, 3 * tuner.startup), _longest(tuner))
    # A remainder that is worth less than a start comes along.
    return lane.pending_weight if lane.pending_weight < weight + pace * tuner.startup else weight


def overlong(flight: Flight, horizon: float, processes: int, idle: bool, redone: bool) -> bool:
    """Whether stopping it to share out its rest would shorten the sweep.

    `redone` says that the tests it has ended would run again, for want of a leak check.
    """
    tuner = flight.tuner
    if not tuner.speed or len(flight.job.ask.tests) - flight.ended < 3:
        return False
    pace = tuner.speed / tuner.best
    left, lost = flight.weight_left / pace, flight.ended_weight / pace if redone else 0
    if left > 4 * _longest(tuner) and lost < _longest(tuner) / 10:
        return True
    shared = max(
        horizon + lost / processes, (left + lost) / (len(flight.job.ask.tests) - flight.ended)
    )
    return left - shared - tuner.startup > max(tuner.startup, horizon * (0.2 if idle else 1))
