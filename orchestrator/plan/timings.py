"""Estimates what a suite's tests and processes cost, going by earlier runs.

A cost is in seconds of a whole GPU. A test that shares its GPU with others costs less than the
time that it takes.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from cudasan_batch.queries.read.timings import LastResult, recent_results, recent_tunings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import TuningRow

from .work import SuiteKey, Work

#: A measured concurrency is trusted for this many runs, which is a week of nights. After that the
#: suite starts with many processes again.
TRUSTED_RUNS = 7

#: No sanitized CUDA process started in under 0.6 s on an H100, and most took a little longer.
MIN_STARTUP = 0.8

#: A GPU admits 4 to 5 process starts a second, whether 4 or 24 are tried at once.
STARTS_AT_ONCE = 4


@dataclass
class SuiteHistory:
    #: Each test's seconds, with the GPU to itself as far as that could be told.
    seconds: dict[str, float] = field(default_factory=dict)
    had_findings: set[str] = field(default_factory=set)
    #: Tests that faulted, crashed or hung, which would cost the tests before them another run.
    ended_process: set[str] = field(default_factory=set)
    #: The tunings of all GPU models, newest first.
    tunings: list[TuningRow] = field(default_factory=list)
    #: Tests that ran once they were given all of a node's GPUs.
    needed_all_gpus: set[str] = field(default_factory=set)
    #: For each test that skipped even then: how many GPUs it had, and its reason.
    skipped_with_gpus: dict[str, tuple[int, str | None]] = field(default_factory=dict)
    #: Tests that failed with nothing else on their node.
    failed_alone: set[str] = field(default_factory=set)

    def add(
        self,
        test: str,
        seconds: float | None,
        *,
        had_findings: bool | None,
        ended_process: bool | None,
    ) -> None:
        if seconds is not None:
            self.seconds[test] = seconds
        if had_findings:
            self.had_findings.add(test)
        if ended_process:
            self.ended_process.add(test)

    def add_tries_on_whole_node(self, last: LastResult) -> None:
        if last.fails_alone:
            self.failed_alone.add(last.test)
        if last.tried_gpus and last.skipped:
            self.skipped_with_gpus[last.test] = (last.tried_gpus, last.skip_reason)
        elif last.tried_gpus:
            self.needed_all_gpus.add(last.test)


def load_tunings(store: Store) -> defaultdict[SuiteKey, list[TuningRow]]:
    """Return the tunings that are still trusted, newest first."""
    tunings: defaultdict[SuiteKey, list[TuningRow]] = defaultdict(list)
    for tuning in recent_tunings(store, TRUSTED_RUNS):
        tunings[tuning.suite, tuning.tool].append(tuning)
    return tunings


def load_history(store: Store, keys: Collection[SuiteKey]) -> dict[SuiteKey, SuiteHistory]:
    tunings = load_tunings(store)
    histories = {key: SuiteHistory(tunings=tunings[key]) for key in keys}
    suites_by_tool = defaultdict(list)
    for suite, tool in keys:
        suites_by_tool[tool].append(suite)
    for tool, suites in suites_by_tool.items():
        for last in recent_results(store, suites, tool):
            histories[last.suite, tool].add(
                last.test,
                last.seconds,
                had_findings=last.had_findings,
                ended_process=last.ended_process,
            )
            if last.tried_gpus or last.fails_alone:
                histories[last.suite, tool].add_tries_on_whole_node(last)
    return histories


@dataclass(frozen=True)
class Comparison:
    """What a run found when it timed one process against many."""

    #: Whether it chose one process.
    single: bool
    #: The speed of many processes over that of one.
    speedup: float


def last_comparison(tunings: Sequence[TuningRow]) -> Comparison | None:
    """Return the newest comparison among the tunings of one GPU model."""
    for tuning in tunings:
        if len(tuning.procs) > 1:
            speedups = dict(zip(tuning.procs, tuning.speedup, strict=True))
            return Comparison(single=tuning.procs[0] == 1, speedup=speedups[max(speedups)])
    return None


def last_memory_limit(tunings: Sequence[TuningRow]) -> int | None:
    """Return the newest limit that running out of memory has put on the concurrency."""
    return next((tuning.memory_limit for tuning in tunings if tuning.memory_limit), None)


def _gpu_share(tunings: Sequence[TuningRow]) -> float:
    """Return the seconds of a whole GPU that each second of a test costs, on one GPU model."""
    comparison = last_comparison(tunings)
    if comparison and comparison.single:
        return 1
    many = max(tunings[0].procs)
    slowdown = max(1, many / comparison.speedup) if comparison else 1
    concurrency = min(many, last_memory_limit(tunings) or many)
    return slowdown / concurrency


@dataclass(frozen=True)
class SuiteEstimate:
    #: The mean seconds of its tests, or None if none has been timed.
    usual_seconds: float | None
    #: The seconds of a whole GPU that each second of a test costs.
    gpu_share: float = 1
    #: The seconds until a process reaches its first test.
    startup: float = MIN_STARTUP

    @property
    def start_cost(self) -> float:
        return self.startup / STARTS_AT_ONCE

    def test_seconds(self, last_seconds: float | None) -> float | None:
        """Return how long a test will take. A new test takes what is usual in its suite."""
        return self.usual_seconds if last_seconds is None else last_seconds

    def test_cost(self, work: Work, seconds: float) -> float:
        # A test that has a process to itself was timed with its start, so that is not added.
        if work.gpus > 1 or work.ranks > 1 or work.constraints.serial:
            return max(seconds, self.startup) * work.gpus
        cost = seconds * self.gpu_share
        return max(cost, self.start_cost) if work.isolate else cost

    def work_cost(self, work: Work, history: SuiteHistory) -> float | None:
        """Return the cost of all the tests of `work`, with the start of their process."""
        if self.usual_seconds is None:
            return None
        seconds = (self.test_seconds(history.seconds.get(test)) or 0 for test in work.tests)
        cost = sum(self.test_cost(work, each) for each in seconds)
        if work.isolate or len(work.tests) == 1:
            return max(cost, self.start_cost)
        return cost + self.start_cost


def estimate_suite(seconds: Collection[float], tunings: Sequence[TuningRow]) -> SuiteEstimate:
    """Estimate a suite on the GPU model that it last ran on.

    `seconds` are the last times of its tests, and `tunings` are newest first.
    """
    usual_seconds = statistics.fmean(seconds) if seconds else None
    if not tunings:
        return SuiteEstimate(usual_seconds)
    last = tunings[0]
    same_model = [each for each in tunings if each.gpu_name == last.gpu_name]
    return SuiteEstimate(
        usual_seconds,
        gpu_share=_gpu_share(same_model),
        startup=max(MIN_STARTUP, last.startup_s or 0),
    )
