"""What a suite's tests and processes cost, going by earlier runs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from cudasan_batch.queries.read.timings import last_results, recent_tunings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import TuningRow

from .work import SuiteKey, Work

#: A measured level is trusted for this many runs: a week of nights. Then the suite starts high.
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
    #: Newest first, for all GPU models.
    tunings: list[TuningRow] = field(default_factory=list)


def load_history(store: Store, keys: Collection[SuiteKey]) -> dict[SuiteKey, SuiteHistory]:
    histories: dict[SuiteKey, SuiteHistory] = defaultdict(SuiteHistory)
    for last in last_results(store, {suite for suite, _ in keys}, {tool for _, tool in keys}):
        history = histories[last.suite, last.tool]
        history.seconds[last.test] = last.solo_s
        if last.had_findings:
            history.had_findings.add(last.test)
        if last.ended_its_process:
            history.ended_process.add(last.test)
    for tuning in recent_tunings(store, TRUSTED_RUNS):
        histories[tuning.suite, tuning.tool].tunings.append(tuning)
    return {key: histories[key] for key in keys}


@dataclass(frozen=True)
class Rate:
    #: Seconds of a whole GPU for each second that a test took in history.
    gpu_seconds: float = 1
    #: Until a process reaches its first test.
    startup: float = MIN_STARTUP

    @property
    def start_cost(self) -> float:
        return self.startup / STARTS_AT_ONCE

    def cost(self, work: Work, seconds: float) -> float:
        """A test that has a process to itself was timed with its start."""
        if work.gpus > 1 or work.constraints.serial:
            return max(seconds, self.startup) * work.gpus
        return max(seconds * self.gpu_seconds, self.start_cost * work.isolate)


def rate_of(tunings: Sequence[TuningRow]) -> Rate:
    """Return a suite's rate on the GPU model that it last ran on. `tunings` are newest first."""
    if not tunings:
        return Rate()
    last = tunings[0]
    same_model = [each for each in tunings if each.gpu_name == last.gpu_name]
    startup = max(MIN_STARTUP, last.startup_s or 0)
    compared = next((each for each in same_model if len(each.procs) > 1), None)
    if compared and compared.procs[0] == 1:
        return Rate(startup=startup)
    many = max(last.procs)
    slowdown = max(1, many / compared.speedup[0]) if compared else 1
    memory_limit = next((each.memory_limit for each in same_model if each.memory_limit), many)
    return Rate(slowdown / min(many, memory_limit), startup)
