"""How many processes one GPU model runs for one suite and tool: many, or one.

Each rule names its measurement, which docs/performance.md gives in full. Too few processes cost up
to 12 times (host-bound) and too many up to 1.7 times (launch-bound), so every doubt means many. No
level in between was over 1.2 times as fast as the better of those two (racecheck).
"""

import logging
from dataclasses import dataclass

from cudasan_batch.orchestrator.plan.timings import MIN_STARTUP, SuiteHistory
from cudasan_batch.orchestrator.plan.work import SuiteKey
from cudasan_batch.queries.store.records import TuningRow
from cudasan_batch.workers.model.gpu import Memory

_log = logging.getLogger(__name__)

#: One process must be this much faster than many. Launch-bound is 1.7 times as fast.
_CLEARLY = 1.25

#: A sample. CuPy's tests take 0.13 s at the median and 2.2 s at the 99th percentile, so a few tell
#: nothing. Each process has a test under way that is not counted, so each must also end several.
_SECONDS, _TESTS, _TESTS_EACH = 1.0, 30, 10

#: The share of a suite's time that a probe may take, in which a host-bound suite stands still.
_PROBE_SHARE = 0.05

#: The least that a test is taken to cost without history: launch-bound takes 1 ms among many.
_SHORTEST_TEST = 0.002

#: One process is held to the speed of many over this many starts, or longest tests, at a time.
_REVIEW_STARTS, _REVIEW_TESTS = 12, 3

#: Until a process has been seen: a CUDA context under the sanitizer and its program, roughly.
_FIRST_FOOTPRINT = 2**30

#: The share of each new reading in a running mean.
_SMOOTHING = 0.1


@dataclass
class _Sample:
    seconds: float = 0
    weight: float = 0
    tests: int = 0

    def add(self, seconds: float, weight: float, tests: int) -> None:
        self.seconds += seconds
        self.weight += weight
        self.tests += tests

    def speed(self, tests: int) -> float | None:
        enough = self.seconds >= _SECONDS and self.tests >= max(_TESTS, tests)
        return self.weight / self.seconds if enough else None


class Tuner:
    """A test's weight is its seconds in history, or 1 if the suite has none."""

    def __init__(
        self, key: SuiteKey, gpu_name: str, history: SuiteHistory, many: int, fixed: bool
    ) -> None:
        """`many` is what the cores allow, or what the user has `fixed`."""
        self._key, self._gpu_name, self._many, self.fixed = key, gpu_name, many, fixed
        self._timed, self._longest = bool(history.seconds), max(history.seconds.values(), default=0)
        stored = [each for each in history.tunings if each.gpu_name == gpu_name and not fixed]
        #: The speed of many processes over that of one, once they have been compared.
        self._speedup: float | None = None
        self._compared_now = False
        #: Whether one process has proved faster than many.
        self.single = False
        if self._timed and (last := next((t for t in stored if len(t.procs) > 1), None)):
            self.single = last.procs[0] == 1
            self._speedup = max(zip(last.procs, last.speedup, strict=True))[1]
        self._speed_of_one: float | None = None
        self._speed_of_many = self._speedup
        self._sample, self.probed = _Sample(), False
        self._stored_limit = next((t.memory_limit for t in stored if t.memory_limit), many)
        #: The level that each test's running out of memory has set.
        self._memory_limits: dict[str, int] = {}
        self.costs = Costs(stored[0] if stored else None)
        self._restart_costs()

    @property
    def level(self) -> int:
        limits = self._many, self._stored_limit, *self._memory_limits.values()
        return 1 if self.single else min(limits)

    def slowdown(self, crowded: bool) -> float:
        """How many times as long a test takes beside others, if that has been measured."""
        return max(1, self._many / self._speedup) if crowded and self._speedup else 1

    def _restart_costs(self) -> None:
        self.costs.restart(self.slowdown(not self.single) if self._timed else None)

    def probe_seconds(self, tests: int, weight: float) -> float:
        """How long one process may have a GPU to itself, to be timed. 0 if it is not worth it."""
        if self.fixed or self.probed or self._speedup or self.level == 1:
            return 0
        whole = weight / self._many if self._timed else tests * _SHORTEST_TEST
        needed = self.costs.startup + max(_SECONDS, _TESTS * weight / tests * self._timed)
        return _PROBE_SHARE * whole if needed <= _PROBE_SHARE * whole else 0

    def observe_probe(self, seconds: float, weight: float, tests: int) -> bool:
        """Returns whether the probe has shown enough."""
        self._sample.add(seconds, weight, tests)
        if speed := self._sample.speed(0):
            self._speed_of_one, self._sample = speed, _Sample()
        return bool(speed)

    def observe(
        self, present: int, under_way: int, seconds: float, weight: float, tests: int
    ) -> None:
        """Progress on a GPU that has `present` processes, all of them this suite's."""
        if self.single and present == 1:
            self._review(seconds, weight, tests)
        elif self._speed_of_one and not self._speedup and under_way >= max(2, 0.75 * present):
            self._sample.add(seconds, weight, tests)
            if speed := self._sample.speed(_TESTS_EACH * present):
                self._speed_of_many = speed
                self._choose(self._speed_of_one, self._speed_of_one > _CLEARLY * speed)

    def _review(self, seconds: float, weight: float, tests: int) -> None:
        """The tests that were compared may not be typical. A hang ends up here too."""
        sample = self._sample
        sample.add(seconds, weight, tests)
        if sample.seconds > max(_REVIEW_STARTS * self.costs.startup, _REVIEW_TESTS * self._longest):
            self._sample = _Sample()
            if (speed := sample.weight / sample.seconds) < (many := self._speed_of_many or 0):
                self._choose(max(speed, many / self._many), single=False)

    def _choose(self, speed_of_one: float, single: bool) -> None:
        self._speedup = (self._speed_of_many or 0) / speed_of_one
        self.single, self._compared_now, self._sample = single, True, _Sample()
        self._restart_costs()
        said = "%s under %s: many processes are %.2f times as fast as one, so the level is %d"
        _log.info(said, *self._key, self._speedup, self.level)

    def out_of_memory(self, test: str, processes: int) -> None:
        """On Liger-Kernel 14 processes ran out of memory again and again, so the level halves.

        If the same test runs out again, the level was not to blame, and is given back.
        """
        if self._memory_limits.pop(test, None) is None:
            self._memory_limits[test] = max(2, processes // 2)
        _log.info("%s under %s: memory ran out, so the level is %d", *self._key, self.level)

    def row(self) -> TuningRow:
        procs, speedup = [self.level], []
        if self._compared_now and self._speedup:
            step = 1 if self.single else -1
            procs, speedup = [1, self._many][::step], [1.0, self._speedup][::step]
        return TuningRow(
            suite=self._key[0],
            tool=self._key[1],
            gpu_name=self._gpu_name,
            procs=procs,
            speedup=speedup,
            startup_s=self.costs.startup,
            gpu_bytes=self.costs.footprint.gpu,
            host_bytes=self.costs.footprint.host,
            memory_limit=min(self._memory_limits.values(), default=None),
        )


class Costs:
    def __init__(self, stored: TuningRow | None) -> None:
        self.startup = max(MIN_STARTUP, (stored and stored.startup_s) or 0)
        gpu, host = (stored.gpu_bytes, stored.host_bytes) if stored else (None, None)
        self.footprint = Memory(gpu or _FIRST_FOOTPRINT, host or _FIRST_FOOTPRINT)
        self._starts, self._held_on_host = 0, 0.0
        self.restart(None)

    def restart(self, expected: float | None) -> None:
        """The level has changed, and with it the seconds that a unit of weight takes."""
        self._expected, self._seconds, self._weight = expected, 0.0, 0.0

    @property
    def seconds_per_weight(self) -> float | None:
        if self._expected:  # Until the measurements outweigh it, history counts as a few starts.
            prior = 10 * self.startup
            return (self._seconds + prior) / (self._weight + prior / self._expected)
        return self._seconds / self._weight if self._weight and self._seconds else None

    def add(self, process_seconds: float, weight: float) -> None:
        self._seconds += process_seconds
        self._weight += weight

    def started(self, seconds: float) -> None:
        """A process took this long to reach its first test."""
        self._starts += 1
        self.startup += (max(seconds, MIN_STARTUP) - self.startup) / min(self._starts, 5)

    def hold(self, held: Memory) -> None:
        """On the GPU the mean counts, and on the host the peak.

        Most of Liger-Kernel's tests need little and a few need most of the GPU. Running out there
        costs one process, while on the host the kernel may kill anything.
        """
        gpu = self.footprint.gpu + _SMOOTHING * (held.gpu - self.footprint.gpu)
        self._held_on_host = max(self._held_on_host, held.host)
        self.footprint = Memory(gpu, self._held_on_host)
