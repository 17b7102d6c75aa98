"""A trial that lasts a whole run, for a suite with too few tests to compare two levels in one."""

from collections.abc import Sequence
from dataclasses import dataclass

from .tunings import Tuning

#: With this many tests for each process, a trial fits inside a run.
_TESTS_EACH = 15


@dataclass
class NightTrial:
    """Compares the GPU's time that tests take tonight with what history says they take alone."""

    level: int
    #: The level to go back to.
    incumbent: int
    weight: float = 0
    gpu_seconds: float = 0


def plan_trial(prior: Tuning, best: int, rungs: Sequence[int], tests: int) -> NightTrial | None:
    """The next rung of an unfinished climb, or a neighbour of a choice that is in doubt."""
    levels = [rung for rung in rungs if best < min(rung, tests)]
    if prior.doubtful:
        levels += [rung for rung in reversed(rungs) if rung < best]
    due = prior.calibrated and (prior.doubtful or best == max(prior.speedup))
    small = bool(levels) and tests < _TESTS_EACH * levels[0]
    return NightTrial(levels[0], best) if due and small else None
