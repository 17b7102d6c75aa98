"""Chooses the concurrency of one suite and tool on one GPU model: many processes, or one.

Each rule names its measurement, which docs/performance.md gives in full. Too few processes make a
host-bound suite up to 12 times slower, and too many make a launch-bound suite up to 1.7 times
slower, so the tuner chooses many when in doubt. No concurrency in between was over 1.2 times as
fast as the better of the two, under racecheck.

A test's weight is its seconds in earlier runs, or 1 if its suite has no history. A speed is the
weight that is finished in a second. A probe is a batch that has a GPU to itself, so that the speed
of one process can be measured.
"""

import logging
from dataclasses import dataclass

from cudasan_batch.orchestrator.plan.timings import (
    MIN_STARTUP,
    SuiteHistory,
    last_comparison,
    last_memory_limit,
)
from cudasan_batch.orchestrator.plan.work import SuiteKey
from cudasan_batch.queries.store.records import TuningRow
from cudasan_batch.workers.model.gpu import Memory

_log = logging.getLogger(__name__)

#: One process is chosen only if it is this many times as fast as many.
_CLEARLY_FASTER = 1.25

#: CuPy's tests take 0.13 s at the median and 2.2 s at the 99th percentile, so a sample of a few
#: tests tells nothing.
_SAMPLE_SECONDS = 1.0
_SAMPLE_TESTS = 30

#: Each process has a test under way that is not counted, so each must also finish several.
_SAMPLE_TESTS_PER_PROCESS = 10

#: The speed of many is sampled only while this share of the processes have finished a test.
_SHARE_UNDER_WAY = 0.75

#: A host-bound suite stands still during a probe, so a probe gets only this share of its time.
_PROBE_SHARE = 0.05

#: Without history, a test is taken to cost at least this. A launch-bound one takes 1 ms among many.
_SHORTEST_TEST_SECONDS = 0.002

#: The choice of one process is reviewed after this many start-up times, or after this many times
#: the longest test if that is later.
_REVIEW_STARTUPS = 12
_REVIEW_LONGEST_TESTS = 3

#: This is roughly what a CUDA context needs under the sanitizer, with its program.
_DEFAULT_FOOTPRINT_BYTES = 2**30

#: Each new reading of GPU memory has this share in the running mean.
_MEMORY_SMOOTHING = 0.1

#: The start-up time is a running mean of about this many starts.
_STARTS_AVERAGED = 5

#: History counts for as much as measurements that took this many start-up times.
_HISTORY_STARTUPS = 10


class Costs:
    """Running estimates of the time and memory that one of a suite's processes takes."""

    def __init__(self, stored: TuningRow | None) -> None:
        self.startup = MIN_STARTUP
        self.footprint = Memory(_DEFAULT_FOOTPRINT_BYTES, _DEFAULT_FOOTPRINT_BYTES)
        if stored:
            self.startup = max(MIN_STARTUP, stored.startup_s or 0)
            self.footprint = Memory(
                gpu=stored.gpu_bytes or _DEFAULT_FOOTPRINT_BYTES,
                host=stored.host_bytes or _DEFAULT_FOOTPRINT_BYTES,
            )
        self._starts = 0
        self._peak_host_bytes = 0.0
        self.restart(None)

    def restart(self, expected_seconds_per_weight: float | None) -> None:
        """Forget the measured speed, because the concurrency has changed."""
        self._expected_seconds_per_weight = expected_seconds_per_weight
        self._seconds = 0.0
        self._weight = 0.0

    @property
    def seconds_per_weight(self) -> float | None:
        if self._expected_seconds_per_weight:
            history_seconds = _HISTORY_STARTUPS * self.startup
            history_weight = history_seconds / self._expected_seconds_per_weight
            return (self._seconds + history_seconds) / (self._weight + history_weight)
        if self._seconds and self._weight:
            return self._seconds / self._weight
        return None

    def add_progress(self, process_seconds: float, weight: float) -> None:
        self._seconds += process_seconds
        self._weight += weight

    def add_startup(self, seconds: float) -> None:
        """Record how long a process took to reach its first test."""
        self._starts += 1
        difference = max(seconds, MIN_STARTUP) - self.startup
        self.startup += difference / min(self._starts, _STARTS_AVERAGED)

    def add_memory(self, held: Memory) -> None:
        """Keep the mean of a process's GPU memory, and the peak of its host memory.

        Most of Liger-Kernel's tests need little and a few need most of the GPU. Running out there
        costs one process, while on the host the kernel may kill anything.
        """
        mean_gpu_bytes = self.footprint.gpu + _MEMORY_SMOOTHING * (held.gpu - self.footprint.gpu)
        self._peak_host_bytes = max(self._peak_host_bytes, held.host)
        self.footprint = Memory(gpu=mean_gpu_bytes, host=self._peak_host_bytes)


@dataclass
class _Sample:
    seconds: float = 0
    weight: float = 0
    tests: int = 0

    def add(self, seconds: float, weight: float, tests: int) -> None:
        self.seconds += seconds
        self.weight += weight
        self.tests += tests

    def speed(self, min_tests: int = 0) -> float | None:
        """Return None while the sample is too small to tell."""
        if self.seconds < _SAMPLE_SECONDS or self.tests < max(_SAMPLE_TESTS, min_tests):
            return None
        return self.weight / self.seconds


class Tuner:
    def __init__(
        self, key: SuiteKey, gpu_name: str, history: SuiteHistory, many: int, fixed: bool
    ) -> None:
        """`many` is the concurrency that the cores allow, or the one that the user has `fixed`."""
        self._suite, self._tool = key
        self._gpu_name = gpu_name
        self._many = many
        self.fixed = fixed
        self._has_timings = bool(history.seconds)
        self._longest_test = max(history.seconds.values(), default=0)
        stored = [] if fixed else [each for each in history.tunings if each.gpu_name == gpu_name]

        #: Whether one process has proved faster than many.
        self.one_is_faster = False
        #: The speed of many processes over that of one, once they have been compared.
        self._speedup: float | None = None
        comparison = last_comparison(stored)
        if comparison and self._has_timings:
            self.one_is_faster = comparison.single
            self._speedup = comparison.speedup
        self._compared_in_this_run = False
        self.probed = False
        self._sample = _Sample()
        self._speed_of_one: float | None = None
        # Weights are the seconds of a process that is alone, so history's speedup is a speed too.
        self._speed_of_many = self._speedup

        self._stored_memory_limit = last_memory_limit(stored) or many
        #: The limit on concurrency that each test has set by running out of memory.
        self._memory_limits: dict[str, int] = {}
        self.costs = Costs(stored[0] if stored else None)
        self._restart_costs()

    @property
    def concurrency(self) -> int:
        """The number of processes to run at once on one GPU."""
        if self.one_is_faster:
            return 1
        return min(self._many, self._stored_memory_limit, *self._memory_limits.values())

    def slowdown(self, crowded: bool) -> float:
        """Return how many times as long a test takes beside others, or 1 if that is not known."""
        if crowded and self._speedup:
            return max(1, self._many / self._speedup)
        return 1

    def _restart_costs(self) -> None:
        expected = self.slowdown(crowded=not self.one_is_faster) if self._has_timings else None
        self.costs.restart(expected)

    def probe_seconds(self, tests: int, weight: float) -> float:
        """Return how long a probe may take, or 0 if the tests that are left are not worth one."""
        if self.fixed or self.probed or self._speedup or self.concurrency == 1:
            return 0
        if self._has_timings:
            suite_seconds = weight / self._many
            sample_seconds = max(_SAMPLE_SECONDS, _SAMPLE_TESTS * weight / tests)
        else:
            suite_seconds = tests * _SHORTEST_TEST_SECONDS
            sample_seconds = _SAMPLE_SECONDS
        allowed = _PROBE_SHARE * suite_seconds
        return allowed if self.costs.startup + sample_seconds <= allowed else 0

    def observe_probe(self, seconds: float, weight: float, tests: int) -> bool:
        """Record a probe's progress, and return whether the probe can end."""
        self._sample.add(seconds, weight, tests)
        speed = self._sample.speed()
        if not speed:
            return False
        self._speed_of_one = speed
        self._sample = _Sample()
        return True

    def observe(
        self, present: int, under_way: int, seconds: float, weight: float, tests: int
    ) -> None:
        """Record the progress of a GPU that runs only this suite.

        The GPU has `present` processes, of which `under_way` have finished a test.
        """
        if self.one_is_faster and present == 1:
            self._sample.add(seconds, weight, tests)
            self._review_single()
            return
        if self._speedup or not self._speed_of_one:
            return
        if under_way < max(2, _SHARE_UNDER_WAY * present):
            return
        self._sample.add(seconds, weight, tests)
        speed = self._sample.speed(min_tests=_SAMPLE_TESTS_PER_PROCESS * present)
        if speed:
            self._speed_of_many = speed
            one_is_faster = self._speed_of_one > _CLEARLY_FASTER * speed
            self._choose(self._speed_of_one, single=one_is_faster)

    def _review_single(self) -> None:
        """Go back to many processes if one has become slower than many were.

        The tests that were compared may not have been typical, or a test may hang.
        """
        period = max(
            _REVIEW_STARTUPS * self.costs.startup, _REVIEW_LONGEST_TESTS * self._longest_test
        )
        if self._sample.seconds <= period:
            return
        speed = self._sample.weight / self._sample.seconds
        self._sample = _Sample()
        if self._speed_of_many and speed < self._speed_of_many:
            # Even if a test hung, one process is no slower than each of many.
            self._choose(max(speed, self._speed_of_many / self._many), single=False)

    def _choose(self, speed_of_one: float, *, single: bool) -> None:
        self._speedup = (self._speed_of_many or 0) / speed_of_one
        self.one_is_faster = single
        self._compared_in_this_run = True
        self._sample = _Sample()
        self._restart_costs()
        self._log_concurrency(f"many processes are {self._speedup:.2f} times as fast as one")

    def out_of_memory(self, test: str, processes: int) -> None:
        """Halve the concurrency: on Liger-Kernel, 14 processes ran out of memory again and again.

        If the same test runs out again, the concurrency was not to blame, and its limit is lifted.
        """
        if test in self._memory_limits:
            del self._memory_limits[test]
        else:
            self._memory_limits[test] = max(2, processes // 2)
        self._log_concurrency("memory ran out")

    def _log_concurrency(self, cause: str) -> None:
        message = "%s under %s: %s, so the concurrency is %d"
        _log.info(message, self._suite, self._tool, cause, self.concurrency)

    def row(self) -> TuningRow:
        """Return what later runs need to know. The chosen concurrency comes first in `procs`."""
        procs = [self.concurrency]
        speedups = []
        if self._compared_in_this_run and self._speedup:
            procs = [1, self._many]
            speedups = [1.0, self._speedup]
            if not self.one_is_faster:
                procs.reverse()
                speedups.reverse()
        return TuningRow(
            suite=self._suite,
            tool=self._tool,
            gpu_name=self._gpu_name,
            procs=procs,
            speedup=speedups,
            startup_s=self.costs.startup,
            gpu_bytes=self.costs.footprint.gpu,
            host_bytes=self.costs.footprint.host,
            memory_limit=min(self._memory_limits.values(), default=None),
        )
