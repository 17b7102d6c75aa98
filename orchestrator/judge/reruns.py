"""The one place that decides whether a test runs again, and how."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudasan_batch.orchestrator.schedule.queue import Need
from cudasan_batch.workers.model.attempt import USUAL, Attempt, Condition, Conditions
from cudasan_batch.workers.model.test import Outcome

from .facts import TestFacts

#: Times that a test's process may be cut short by others before the test gets one to itself.
_MAX_RECHECKS = 3

_POOLS_KEPT: Conditions = frozenset({Condition.POOLS_KEPT})
_OTHER_ALLOCATOR: Conditions = frozenset({Condition.OTHER_ALLOCATOR})


@dataclass(frozen=True)
class NextTry:
    need: Need
    conditions: Conditions = USUAL
    #: Whether it only tells if a record also comes without our allocator.
    is_control: bool = False


def _is_final(attempt: Attempt) -> bool:
    """Tell whether it ended well and was checked in full, or ended after a device fault."""
    observed = attempt.observed
    if observed.fault:
        return observed.outcome is not Outcome.NOT_RUN and not observed.unchecked_reason
    return not (observed.troubled or attempt.missing)


def _may_need_its_pool(attempt: Attempt) -> bool:
    """Tell whether it merely failed, in a process in which we had turned a pool off."""
    observed = attempt.observed
    merely_failed = not (observed.fault or observed.unchecked_reason)
    failed = observed.outcome is Outcome.FAILED and merely_failed
    return failed and bool(attempt.process.libraries.pools_off)


def _after_keeping_pools(facts: TestFacts, kept: Attempt) -> NextTry | None:
    """A test that passes only with its pool may still be checked in full under another allocator.

    Sharing a tensor between processes, for one, fails under cudaMallocAsync alone.
    """
    passed = kept.observed.outcome is Outcome.PASSED and not kept.observed.troubled
    has_other = any(each.process.libraries.has_other_allocator for each in facts.counted)
    tried = any(each.process.allocator == _OTHER_ALLOCATOR for each in facts.attempts)
    return NextTry(Need.ALONE, _OTHER_ALLOCATOR) if passed and has_other and not tried else None


def _after_interruptions(attempts: Sequence[Attempt]) -> NextTry:
    """Nothing speaks against the test, but other tests have cut each of its processes short."""
    if not attempts:
        return NextTry(Need.BATCH)
    return NextTry(Need.RECHECK if len(attempts) <= _MAX_RECHECKS else Need.ALONE)


def _after_trouble(
    facts: TestFacts, troubled: Sequence[Attempt], *, retries_time_outs: bool
) -> NextTry | None:
    last = troubled[-1]
    if last.observed.outcome is Outcome.TIMEOUT:
        # Contention slows a launch-bound test up to 25 times, so only a time-out alone is sure.
        return NextTry(Need.EXCLUSIVE) if last.process.crowded and retries_time_outs else None
    if last.process.flooded and last.observed.unchecked_reason:
        return None
    if all(each.missing for each in troubled):
        return NextTry(Need.ALONE)
    failed = last.observed.outcome is Outcome.FAILED and not last.unchecked_reason
    explained_by_findings = failed and bool(facts.findings)
    return None if len(troubled) > 1 or explained_by_findings else NextTry(Need.ALONE)


def _for_evidence(facts: TestFacts, *, retries_time_outs: bool) -> NextTry | None:
    if facts.awaits_control:
        return NextTry(Need.ALONE, _POOLS_KEPT, is_control=True)
    attempts = facts.counted
    for attempt in attempts:
        if attempt.process.allocator == _POOLS_KEPT:
            return _after_keeping_pools(facts, attempt)
    if any(_is_final(attempt) for attempt in attempts):
        return None
    if attempts and all(_may_need_its_pool(attempt) for attempt in attempts):
        return NextTry(Need.ALONE) if len(attempts) == 1 else NextTry(Need.ALONE, _POOLS_KEPT)
    if facts.ran_past_faults and not attempts:
        return NextTry(Need.ALONE)  # It has a fault of its own, which could strike the next test.
    troubled = [attempt for attempt in attempts if attempt.observed.troubled]
    if not troubled:
        return _after_interruptions(attempts)
    return _after_trouble(facts, troubled, retries_time_outs=retries_time_outs)


def next_try(facts: TestFacts, *, retries_time_outs: bool = True) -> NextTry | None:
    """Return how a test must run next, or None if another try would tell nothing more."""
    wanted = _for_evidence(facts, retries_time_outs=retries_time_outs)
    if wanted and facts.times_out_of_memory > 1:
        return NextTry(Need.EXCLUSIVE, wanted.conditions, wanted.is_control)
    return wanted
