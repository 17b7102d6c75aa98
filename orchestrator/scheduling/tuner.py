"""Learns how many processes one GPU should run for one suite and tool, from measured progress.

Speed is the weight of the tests that end per second. A test weighs what it took alone last time,
or 1 if the suite has no history.
"""

from dataclasses import dataclass, field
from itertools import pairwise

RUNGS = (1, 3, 7, 13, 25)
DEFAULT_STARTUP = 0.8
_WINDOW = 0.6
#: More processes must be this much faster to be kept.
_WORTHWHILE = 1.1
#: A speed this many times above or below the known one starts a new search.
_DRIFT = 1.5
#: In process starts: the wait before the neighbouring rungs are tried again, which then doubles.
_FIRST_REST, _LONGEST_REST = 60, 2_000


@dataclass(frozen=True)
class Tuning:
    """What one run leaves for the next."""

    #: Speed at each number of processes over speed at one, with the best first.
    speedup: dict[int, float]
    startup: float = DEFAULT_STARTUP
    gpu_bytes: float = 0
    host_bytes: float = 0


@dataclass
class _Window:
    seconds: float = 0
    weight: float = 0
    tests: int = 0

    def add(self, seconds: float, weight: float, tests: int) -> None:
        self.seconds += seconds
        self.weight += weight
        self.tests += tests

    def spans(self, seconds: float, tests: int) -> bool:
        return self.seconds >= seconds and self.tests >= tests


@dataclass
class Tuner:
    #: The most processes that the cores allow.
    limit: int
    #: Set by `--procs-per-gpu N`.
    fixed: int | None = None
    prior: Tuning | None = None
    #: Whether weights are seconds.
    timed: bool = False
    _speeds: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        prior = self.prior or Tuning({1: 1.0})
        self.startup, self.gpu_bytes, self.host_bytes = (
            prior.startup,
            prior.gpu_bytes,
            prior.host_bytes,
        )
        self._rungs = sorted({min(rung, self.limit) for rung in RUNGS})
        remembered = next(iter(prior.speedup))
        self.best = self.fixed or max(rung for rung in self._rungs if rung <= remembered)
        self._speedup = dict(prior.speedup)
        self._trial: int | None = None
        self._untried: list[int] = []
        self._at_level, self._near_level = _Window(), _Window()
        self._rest, self._rested = _FIRST_REST, 0.0
        self._searched = self.prior is not None
        self._starts = 0

    @property
    def level(self) -> int:
        """How many processes to run now."""
        return self._trial or self.best

    @property
    def searching(self) -> bool:
        return self._trial is not None or not (self._searched or self.fixed)

    @property
    def informed(self) -> bool:
        return bool(self.prior or self._speeds)

    @property
    def speed(self) -> float | None:
        """Of one GPU at the best known level."""
        if self.best in self._speeds:
            return self._speeds[self.best]
        if self.timed:
            return self.speedup(self.best)
        window = self._near_level
        return window.weight / window.seconds if window.tests and window.seconds else None

    def speedup(self, processes: float) -> float:
        points = sorted(self._speedup.items())
        for (low, slow), (high, fast) in pairwise(points):
            if low <= processes <= high:
                return slow + (fast - slow) * (processes - low) / (high - low)
        return points[-1][1] if processes > 1 else 1.0

    def tuning(self) -> Tuning | None:
        if self.fixed or not self.informed:
            return None
        speedup = {self.best: self.speedup(self.best), **self._speedup}
        return Tuning(speedup, self.startup, self.gpu_bytes, self.host_bytes)

    def started(self, seconds: float) -> None:
        """A process took this long to get going. Crowding only ever adds to it."""
        self._starts += 1
        first = self._starts == 1 and not self.prior
        share = 1.0 if first else 0.5 if seconds < self.startup else 0.05
        self.startup += share * (max(seconds, 0.05) - self.startup)

    def observe(
        self, active: int, seconds: float, weight: float, tests: int, time_left: float
    ) -> None:
        """With `active` processes in their tests on one GPU, these tests ended in this time."""
        level = self.level
        self._rested += seconds
        if active > level or (level > self.best and active <= self.best):
            return
        self._near_level.add(seconds, weight, tests)
        if active >= 0.7 * level:
            self._at_level.add(seconds, weight, tests)
        span = _WINDOW if self.searching else 5 * _WINDOW
        if self._at_level.spans(span, 2 * level + 1):
            window = self._at_level
        elif self._near_level.spans(10 * span + 5 * self.startup, 4 * level):
            window = self._near_level  # Memory, or short batches, keep the level out of reach.
        else:
            return
        self._at_level, self._near_level = _Window(), _Window()
        if window.weight > 0:
            self._measured(window.weight / window.seconds, time_left)

    def _measured(self, speed: float, time_left: float) -> None:
        if self._trial:
            self._judge_trial(self._trial, speed)
        else:
            known = self._speeds.get(self.best) or (self.speed if self.prior else None)
            drifted = known is not None and not 1 / _DRIFT < speed / known < _DRIFT
            # Uneven tests look like drift, so it cannot start search after search.
            rest = self._rest * self.startup / (8 if drifted else 1)
            due = not self._searched or self._rested > rest or (drifted and not self._speeds)
            self._speeds[self.best] = speed if due or known is None else (known + speed) / 2
            if due and not self.fixed:
                self._untried = [1, -1]
                self._rest = min(2 * self._rest, _LONGEST_REST) if self._searched else self._rest
            self._searched = True
        self._trial = None
        while self._untried and not self._trial and time_left > 5 * self.startup:
            index = self._rungs.index(self.best) + self._untried[0]
            if 0 <= index < len(self._rungs):
                self._trial, self._rested = self._rungs[index], 0
            else:
                del self._untried[0]

    def _judge_trial(self, trial: int, speed: float) -> None:
        gain = speed / self._speeds[self.best]
        self._speeds[trial], self._speedup[trial] = speed, self.speedup(self.best) * gain
        self._speedup = {level: each / self._speedup[1] for level, each in self._speedup.items()}
        if gain > (_WORTHWHILE if trial > self.best else 1.0):
            self.best, self._untried = trial, self._untried[:1]
        else:
            del self._untried[0]
