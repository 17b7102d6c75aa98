"""Makes one result of those of a job's ranks. A test's result is the worst of its ranks'."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.workers.model.attempt import Observation, Occurrence
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.launches import Launches
from cudasan_batch.workers.model.test import Outcome

from .batch import Ending, ProcessResult
from .follower import mark_unchecked

#: The least bad comes first. A test that only some ranks take part in has passed.
_OUTCOMES = [
    Outcome.SKIPPED,
    Outcome.PASSED,
    Outcome.NOT_RUN,
    Outcome.UNKNOWN,
    Outcome.FAILED,
    Outcome.TIMEOUT,
    Outcome.CRASHED,
]
#: The last of these that any rank has is the job's. What the sweep has caused explains the rest.
_ENDINGS = [
    Ending.NORMAL,
    Ending.PREEMPTED,
    Ending.STOPPED,
    Ending.BROKEN,
    Ending.WRONG_CONDITIONS,
    Ending.OUT_OF_MEMORY,
]
_FOUND_AT_EXIT = (Kind.LEAK, Kind.UNUSED_MEMORY)


@dataclass(frozen=True)
class RankResult:
    #: None if its launcher does not tell.
    number: int | None
    process: ProcessResult

    @property
    def name(self) -> str:
        return "a rank" if self.number is None else f"rank {self.number}"


def _first(values: Iterable[str | None]) -> str | None:
    return next(filter(None, values), None)


def _all_launches(observed: Iterable[Observation]) -> Launches | None:
    launches: Launches = {}
    for each in observed:
        for symbol, launched in (each.launches or {}).items():
            launches[symbol] = launches[symbol] + launched if symbol in launches else launched
    return launches or None


def _named(rank: str, observed: Observation) -> Observation:
    return replace(
        observed,
        reason=observed.reason and f"{rank}: {observed.reason}",
        unchecked_reason=observed.unchecked_reason and f"{rank}: {observed.unchecked_reason}",
    )


def worst_of(ranks: Sequence[tuple[str, Observation]]) -> Observation:
    """Return what happened during one test, given what happened on each named rank."""
    observed = [_named(rank, each) for rank, each in ranks]
    rank, _ = max(ranks, key=lambda each: _OUTCOMES.index(each[1].outcome))
    worst = max(observed, key=lambda each: _OUTCOMES.index(each.outcome))
    reason = worst.reason
    if worst.outcome is Outcome.FAILED:
        reason = reason or f"{rank} failed"
    return Observation(
        outcome=worst.outcome,
        seconds=max(each.seconds for each in observed),
        reason=reason,
        unchecked_reason=_first(each.unchecked_reason for each in [worst, *observed]),
        fault=_first(each.fault for each in observed),
        ended_early=any(each.ended_early for each in observed),
        logged_errors=tuple(sorted({code for each in observed for code in each.logged_errors})),
        launches=_all_launches(observed),
        skipped_by_mark=all(each.skipped_by_mark for each in observed),
        failed_at_first=any(each.failed_at_first for each in observed),
        waited_for_gpu=all(each.waited_for_gpu for each in observed),
        follows_fault=any(each.follows_fault for each in observed),
        child_signals=tuple(sorted({name for each in observed for name in each.child_signals})),
    )


def _of_test(test: str, ranks: Sequence[RankResult], ending: Ending) -> Observation:
    by_rank = [(rank.name, rank.process.tests.get(test) or Observation()) for rank in ranks]
    merged = worst_of(by_rank)
    unfinished = _first(rank for rank, each in by_rank if each.outcome is Outcome.NOT_RUN)
    if not unfinished:
        return merged
    if merged.fault:  # The fault explains why the ranks went no further.
        if merged.outcome is Outcome.NOT_RUN and ending is Ending.STOPPED:
            merged.outcome = Outcome.FAILED
            merged.reason = f"{unfinished} was stopped after the fault"
    elif merged.troubled or ending is Ending.NORMAL:
        if merged.outcome is Outcome.NOT_RUN:
            merged.outcome = Outcome.CRASHED
        lacking = f"{unfinished} did not run it to its end"
        mark_unchecked(merged, f"{merged.reason}; {lacking}" if merged.reason else lacking)
    return merged


def with_rank(occurrence: Occurrence, number: int | None) -> Occurrence:
    ranks = () if number is None else (number,)
    return replace(occurrence, finding=replace(occurrence.finding, ranks=ranks))


def _occurrences(ranks: Sequence[RankResult], tests: Mapping[str, object]) -> list[Occurrence]:
    """Return one occurrence for each that several ranks have in the same test."""
    merged: dict[object, Occurrence] = {}
    for rank in ranks:
        for each in rank.process.occurrences:
            if each.test is not None and each.test not in tests:
                continue  # Its test runs again.
            own = with_rank(each, rank.number)
            first = merged.setdefault((own.test, own.suspects, own.finding.site), own)
            if first is not own:
                first.count += own.count
                first.finding = first.finding.with_ranks_of(own.finding)
    return list(merged.values())


def merge_into(result: ProcessResult, ranks: Sequence[RankResult], tests_kept: int | None) -> None:
    """Fill in a job's result. Only each rank's first `tests_kept` tests count, if that is given."""
    processes = [rank.process for rank in ranks]
    result.ending = max((each.ending for each in processes), key=_ENDINGS.index)
    if result.ending is Ending.PREEMPTED and tests_kept is not None:
        result.ending = Ending.STOPPED if tests_kept else Ending.BROKEN
    longest_first = sorted(processes, key=lambda each: -len(each.tests))
    tests = dict.fromkeys(test for each in longest_first for test in list(each.tests)[:tests_kept])
    result.tests = {test: _of_test(test, ranks, result.ending) for test in tests}
    result.outside = worst_of([(rank.name, rank.process.outside) for rank in ranks])
    result.occurrences = _occurrences(ranks, tests)
    if any(test not in tests for each in processes for test in each.tests):
        # What came at exit may be the doing of the tests that do not count.
        result.ending = max(result.ending, Ending.STOPPED, key=_ENDINGS.index)
        result.occurrences = [
            each for each in result.occurrences if each.finding.record.kind not in _FOUND_AT_EXIT
        ]
    result.used_cuda = any(each.used_cuda for each in processes)
    result.hit_hazard_cap = any(each.hit_hazard_cap for each in processes)
    result.flooded = any(each.flooded for each in processes)
    result.needs = next((each.needs for each in processes if each.needs), None)
    for each in processes:
        result.printed.update(each.printed)
