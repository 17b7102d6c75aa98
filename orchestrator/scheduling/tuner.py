"""Learns how many processes one GPU should run for one suite and tool, from measured progress.

A test weighs what it took alone last time, or 1 if the suite has no history. The search climbs the
rungs while each is faster than the one before, and is repeated when the speed drifts and at
long intervals. A small suite climbs one rung a run instead.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean

from .night_trial import NightTrial, plan_trial
from .samples import Sample
from .tunings import DEFAULT_STARTUP, Tuning, renewed

RUNGS = (1, 3, 7, 13, 25)
#: A suite of up to this many tests is not measured, unless it has enough and they are long.
_SMALL_SUITE, ENOUGH_TESTS, LONG_SECONDS = 64, 16, 30
#: In process starts: a shorter suite is not worth a trial that takes a whole run.
_NIGHT_STARTS = 6
_WINDOW_SECONDS = 0.6
#: The tests in a measurement, with history and without, unless that is over 1% of the suite.
_WINDOW_TESTS = {True: 60, False: 400}
#: A measurement with a larger standard error goes on, for up to this share of the suite.
_NOISY, _NOISY_SHARE = 0.22, 0.04
#: A verdict that fewer standard errors would overturn is measured again, until trials have had that
#: same share, or these few tests.
_CLEAR, _FEW_TESTS = 3, 10
#: More processes must be this much faster to be kept, and this much to overturn a comparison.
_WORTHWHILE, _CONVINCING = 1.1, 1.25
#: Fewer processes that keep this share of the speed are no clear loss.
_FLAT = 0.8
#: A short suite resumes a climb only if its processes keep this share of their speed alone.
_PROMISING = 0.6
#: A speed this many times above or below the known one starts a new search.
_DRIFT = 1.5
#: The neighbouring rungs are tried again after this many times the length of a trial.
_REST = 40


def _normalised(speeds: dict[int, float]) -> dict[int, float]:
    """Over the speed of one process. None runs faster for having company."""
    return {level: min(level, each / speeds[1]) for level, each in speeds.items()}


@dataclass(eq=False)
class Tuner:
    #: The most processes that the cores allow.
    limit: int
    #: The suite's number of tests.
    size: int
    #: Set by `--procs-per-gpu N`.
    fixed: int | None = None
    prior: Tuning | None = None
    #: Whether weights are seconds.
    timed: bool = False
    #: The suite's.
    weight: float = 0

    def __post_init__(self) -> None:
        prior = self.prior or Tuning({1: 1.0})
        self.startup = prior.startup
        self._rungs = [rung for rung in RUNGS if rung <= self.limit]
        if 1.5 * self._rungs[-1] <= self.limit < RUNGS[-1]:
            self._rungs.append(self.limit)
        self.best = self.fixed or max(rung for rung in self._rungs if rung <= prior.best)
        #: Changes with the level, so that a test which straddles two is measured in neither.
        self.epoch = 0
        #: The longest that a process has gone without ending a test, and then ended one.
        self.longest_silence = 0.0
        #: Seconds alone for each second of weight, in the tests that the last verdict rested on.
        self.scale = 1.0
        self._speedup = dict(prior.speedup)
        self._trial: int | None = None
        self._untried: list[int] = []
        #: Of a trial that is being repeated, with a measurement at the best level in between.
        self._gains: list[float] = []
        self._score: float | None = None
        self._at_best, self._at_level, self._near_level = Sample(), Sample(), Sample()
        self._rest, self._rested = 0.0, 0.0
        self._searched = self.compared and not (prior.doubtful or self.climbing)
        self._trusted = set() if prior.doubtful else set(prior.speedup)
        self._starts = self._tests_on_trial = 0
        self._judged = False
        self.night_trial: NightTrial | None = None
        long = self.timed and self.weight / self.speedup(self.best) > _NIGHT_STARTS * self.startup
        if long and not self.fixed:
            self.night_trial = plan_trial(prior, self.best, self._rungs, self.size)
        if trial := self.night_trial:
            self._speedup[trial.level] = self.speedup(trial.level)
            self.best, self._searched = trial.level, True

    @property
    def level(self) -> int:
        """How many processes to run now."""
        return self._trial or self.best

    @property
    def searching(self) -> bool:
        return self._trial is not None or not (self._searched or self.fixed)

    @property
    def climbing(self) -> bool:
        """Whether the rung above the best has yet to be tried, and may repay its trial."""
        speedup = self.speedup(self.best)
        worthwhile = speedup > _PROMISING * self.best or self.weight / speedup > LONG_SECONDS
        return worthwhile and max(self._speedup) == self.best < self._rungs[-1]

    @property
    def measurable(self) -> bool:
        speed = 1 if self.timed else self.speed
        long = bool(speed and self.weight / speed > LONG_SECONDS)
        return self.size > _SMALL_SUITE or (self.size >= ENOUGH_TESTS and long)

    @property
    def unknown(self) -> bool:
        """Whether it is large enough to measure, and has yet to be."""
        return self.searching and not self.compared and self.measurable

    @property
    def compared(self) -> bool:
        return len(self._speedup) > 1

    @property
    def speed(self) -> float | None:
        """Weight per second, on one GPU at the best known level."""
        seen = self._at_best
        if self.timed:
            return self._score or self.speedup(self.best)
        return seen.weight / seen.seconds if seen.tests and seen.seconds else None

    def is_at_level(self, processes: int) -> bool:
        return 0.7 * self.level <= processes <= self.level

    def speedup(self, processes: float) -> float:
        points = sorted(self._speedup.items())
        for (low, slow), (high, fast) in pairwise(points):
            if low <= processes <= high:
                return slow + (fast - slow) * (processes - low) / (high - low)
        return points[-1][1] if processes > 1 else 1.0

    def slowdown(self, processes: float) -> float:
        """How many times as long a test takes among that many processes."""
        return processes / self.speedup(processes)

    def tuning(self) -> Tuning | None:
        if self.fixed:
            return None
        best, curve, trial = self.best, self._speedup, self.night_trial
        if trial and not trial.gpu_seconds:
            return self.prior
        if trial:
            speed = trial.weight / trial.gpu_seconds
            needed = _WORTHWHILE if trial.level > trial.incumbent else 1
            best = (
                trial.level if speed > needed * self.speedup(trial.incumbent) else trial.incumbent
            )
            curve = _normalised({**curve, trial.level: speed})
        speedup = {best: self.speedup(best), **curve}
        if (trial or self._judged) and self.prior and speedup == self.prior.speedup:
            speedup = renewed(speedup)
        return Tuning(speedup, self.startup)

    def started(self, seconds: float) -> None:
        """A process took this long to get going. Crowding or a long first test adds to it."""
        self._starts += 1
        first = self._starts == 1 and not self.prior
        share = 1.0 if first else 0.5 if seconds < self.startup else 0.05
        seconds = seconds if first else min(seconds, 2 * self.startup)
        self.startup += share * (max(seconds, 0.05) - self.startup)

    def ended(self, overhead: float) -> None:
        """A process spent this long outside its tests. A long first test may have hidden that."""
        if self.startup > 2 * (overhead := max(overhead, DEFAULT_STARTUP)):
            self.startup = overhead

    def observe(
        self, active: int, present: int, sample: Sample, time_left: float, gpus: int
    ) -> None:
        """Of the processes `present` on one of `gpus` GPUs, `active` made this sample."""
        level = self.level
        self._rested += sample.seconds / gpus
        if self.night_trial or active > level or (level > self.best and active <= self.best):
            return
        if not self._trial:
            self._at_best.add(Sample(sample.seconds, sample.weight, sample.tests))
        if present > level:
            return
        self._near_level.add(sample)
        if self.is_at_level(active):
            self._at_level.add(sample, steady_only=True)
        seconds = _WINDOW_SECONDS * (1 if self.searching else 5)
        tests = max(2 * level + 1, min(self.size / 100, _WINDOW_TESTS[self.timed]))
        if self._at_level.spans(seconds, tests):
            window = self._at_level
        elif self._near_level.spans(10 * seconds + 5 * self.startup * gpus, 2 * tests):
            window = self._near_level  # Memory, or short batches, keep the level out of reach.
        else:
            return
        score, error = window.score(self.timed)
        if error > _NOISY and window.tests < _NOISY_SHARE * self.size:
            return
        self._at_level, self._near_level = Sample(), Sample()
        if self._trial:
            self._tests_on_trial += window.tests
            self._judge_trial(self._trial, score, error)
        else:
            self._review(window, score)
        interlude = self._trial and self._gains
        self._trial = self._next_trial() if time_left > 5 * self.startup and not interlude else None
        self.epoch += self.level != level

    def _review(self, window: Sample, score: float) -> None:
        known = self._score or (self.speedup(self.best) if self.timed and self.compared else None)
        drifted = known is not None and not 1 / _DRIFT < score / known < _DRIFT
        # Uneven tests look like drift, so it cannot start search after search.
        rest = max(self._rest, _REST * (2 * self.startup + self.longest_silence)) / (
            4 if drifted else 1
        )
        # In a suite of few tests, a trial would be a large part of every run.
        again = self._rested > rest and (drifted or self.size > _REST * _FEW_TESTS)
        due = not self._searched or again or (drifted and not self._score)
        self._score = score if drifted or known is None else (known + score) / 2
        if drifted:
            self._at_best = window
        if due and not self.fixed and not self._untried:
            self._untried = [1, -1]
        self._searched = True

    def _next_trial(self) -> int | None:
        while self._untried:
            index = self._rungs.index(self.best) + self._untried[0]
            if 0 <= index < len(self._rungs) and self._rungs[index] != self.best:
                self._rested = 0
                return self._rungs[index]
            del self._untried[0]
        return None

    def _judge_trial(self, trial: int, score: float, error: float) -> None:
        assert self._score
        self._gains.append(score / self._score)
        gain = geometric_mean(self._gains)
        needed = _CONVINCING if trial in self._trusted else _WORTHWHILE
        if trial < self.best:
            needed /= _WORTHWHILE
        # Processes that have hardly slowed one another so far are evidence too.
        likely = gain > needed and 1 < self.best < trial and self.slowdown(self.best) < 1 / _FLAT
        errors = _CLEAR / 2 if likely else _CLEAR
        unclear = abs(math.log(gain / needed)) < errors * error / math.sqrt(len(self._gains))
        if unclear and self._tests_on_trial < max(_NOISY_SHARE * self.size, _FEW_TESTS):
            return
        self._gains.clear()
        self._judged = True
        self._trusted |= {trial, self.best}
        self._rest, self._rested = _REST * self._rested, 0
        self._speedup[trial] = self.speedup(self.best) * gain
        self._speedup = _normalised(self._speedup)
        if gain > needed:
            self.best, self._untried, self._score = trial, self._untried[:1], score
            self._at_best.seconds /= gain
        elif 1 < trial < self.best and gain > _FLAT:
            # The curve can be flat at the top and still peak at the bottom.
            self._untried = [-self._rungs.index(self.best)]
        else:
            del self._untried[0]
        self.scale = self.speedup(self.best) / self._score
