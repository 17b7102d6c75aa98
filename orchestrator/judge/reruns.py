"""The one place that decides whether a test runs again, how, and which tries that outdates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.schedule.queue import Need
from cudasan_batch.workers.model.attempt import NO_PROCESS, USUAL, Attempt, Condition, Conditions
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Outcome

from .facts import TestFacts
from .whole_node import outdated_by

#: Times that a test's process may be cut short by others before the test gets one to itself.
_MAX_RECHECKS = 3

_POOLS_KEPT: Conditions = frozenset({Condition.POOLS_KEPT})
_OTHER_ALLOCATOR: Conditions = frozenset({Condition.OTHER_ALLOCATOR})

#: A test may end in these ways for want of what an earlier test prepares.
_UNPREPARED = frozenset({Outcome.SKIPPED, Outcome.FAILED, Outcome.CRASHED})


@dataclass(frozen=True)
class NextTry:
    need: Need
    conditions: Conditions = USUAL
    #: Whether it only tells if a record also comes without our allocator.
    is_control: bool = False
    #: A condition that this try gets, and every later one too.
    lasting: Condition | None = None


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

    CUDA's own handles for sharing memory between processes, for one, need plain cudaMalloc.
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


def _may_have_been_slowed(attempt: Attempt) -> bool:
    """Tell whether a try timed out on a shared GPU, which slows some tests up to 25 times."""
    observed = attempt.observed
    timed_out = observed.outcome is Outcome.TIMEOUT and not observed.timed_out_compiling
    return timed_out and attempt.process.crowded


def _after_time_out(last: Attempt, *, can_unblock: bool) -> NextTry | None:
    if last.observed.timed_out_compiling:
        return None
    if _may_have_been_slowed(last):
        return NextTry(Need.EXCLUSIVE)
    if can_unblock and Condition.CONCURRENT_LAUNCHES not in last.process.conditions:
        return NextTry(Need.EXCLUSIVE, lasting=Condition.CONCURRENT_LAUNCHES)
    return None


def _after_trouble(
    facts: TestFacts, troubled: Sequence[Attempt], *, retries_time_outs: bool, can_unblock: bool
) -> NextTry | None:
    last = troubled[-1]
    if last.observed.outcome is Outcome.TIMEOUT:
        return _after_time_out(last, can_unblock=can_unblock) if retries_time_outs else None
    if last.process.flooded and last.observed.unchecked_reason:
        return None
    if all(each.missing for each in troubled):
        return NextTry(Need.ALONE)
    failed = last.observed.outcome is Outcome.FAILED and not last.unchecked_reason
    explained_by_findings = failed and bool(facts.findings)
    return None if len(troubled) > 1 or explained_by_findings else NextTry(Need.ALONE)


def _for_evidence(
    facts: TestFacts, *, retries_time_outs: bool, can_unblock: bool
) -> NextTry | None:
    if facts.awaits_control:
        return NextTry(Need.ALONE, _POOLS_KEPT, is_control=True)
    attempts = facts.counted
    for attempt in reversed(attempts):
        if attempt.process.allocator != _POOLS_KEPT:
            continue
        if retries_time_outs and _may_have_been_slowed(attempt):
            return NextTry(Need.EXCLUSIVE, _POOLS_KEPT)
        return _after_keeping_pools(facts, attempt)
    if any(_is_final(attempt) for attempt in attempts):
        return None
    if attempts and all(_may_need_its_pool(attempt) for attempt in attempts):
        return NextTry(Need.ALONE) if len(attempts) == 1 else NextTry(Need.ALONE, _POOLS_KEPT)
    if facts.ran_past_faults and not attempts:
        return NextTry(Need.ALONE)  # It has a fault of its own, which could strike the next test.
    if not attempts and any(each.observed.follows_fault for each in facts.attempts):
        return NextTry(Need.ALONE)
    troubled = [attempt for attempt in attempts if attempt.observed.troubled]
    if not troubled:
        return _after_interruptions(attempts)
    return _after_trouble(
        facts, troubled, retries_time_outs=retries_time_outs, can_unblock=can_unblock
    )


def _ran_by_itself(attempt: Attempt) -> bool:
    in_order = Condition.IN_ORDER in attempt.process.conditions
    return attempt.process.alone and not (in_order or is_without_sanitizer(attempt))


def may_be_unprepared(attempt: Attempt) -> bool:
    """Tell whether a try may have ended as it did because earlier tests had not run."""
    observed = attempt.observed
    explained = observed.fault or observed.skipped_by_mark or attempt.process.flooded
    return observed.outcome in _UNPREPARED and not explained


def _can_run_by_itself(attempts: Sequence[Attempt]) -> bool:
    by_itself = (each.observed for each in attempts if _ran_by_itself(each))
    return any(each.outcome is Outcome.PASSED or each.fault for each in by_itself)


def _for_order(facts: TestFacts) -> NextTry | None:
    """Find out whether a test skipped or failed only because we split its suite."""
    attempts = facts.counted
    unprepared = [each for each in attempts if may_be_unprepared(each)]
    if not unprepared or facts.order_is_ruled_out or _can_run_by_itself(facts.attempts):
        return None
    only_skipped = all(each.observed.outcome is Outcome.SKIPPED for each in unprepared)
    got_further = any(_is_final(each) and not may_be_unprepared(each) for each in attempts)
    if only_skipped and got_further:
        return None
    if any(Condition.IN_ORDER in each.process.conditions for each in attempts):
        return None
    if got_further and not any(map(_ran_by_itself, facts.attempts)):
        return NextTry(Need.ALONE)  # A pass there shows it to be flaky.
    return NextTry(Need.RECHECK, lasting=Condition.IN_ORDER)


def _may_have_failed_for_its_fork(facts: TestFacts) -> bool:
    """Tell whether a test failed in each forked process, and passed without the sanitizer.

    The try without the sanitizer had a plain start, so either difference may be the cause.
    """
    unsanitized = (each.observed for each in facts.attempts if is_without_sanitizer(each))
    if not any(each.outcome is Outcome.PASSED for each in unsanitized):
        return False
    if any(Condition.NO_FORK in each.process.conditions for each in facts.attempts):
        return False
    attempts = facts.counted
    return bool(attempts) and all(
        each.process.forked and _failed_by_itself(each) for each in attempts
    )


def passed_at_once(facts: TestFacts) -> bool:
    """Tell whether a test is one of the many that no rule here can bear on."""
    if len(facts.attempts) != 1 or facts.findings or facts.awaits_control:
        return False
    (only,) = facts.attempts
    return only.counts and only.observed.outcome is Outcome.PASSED and _is_final(only)


def next_try(
    facts: TestFacts, *, retries_time_outs: bool = True, can_unblock: bool = False
) -> NextTry | None:
    """Return how a test must run next, or None if another try would tell nothing more."""
    wanted = _for_evidence(facts, retries_time_outs=retries_time_outs, can_unblock=can_unblock)
    if not wanted and _may_have_failed_for_its_fork(facts):
        wanted = NextTry(Need.ALONE, lasting=Condition.NO_FORK)
    if wanted and facts.times_out_of_memory > 1:
        return replace(wanted, need=Need.EXCLUSIVE)
    return wanted or _for_order(facts)


def is_worth_a_try_without_sanitizer(facts: TestFacts) -> bool:
    """Tell whether it would help to know if a test also fails without the sanitizer.

    A memory fault explains a failure by itself. The sanitizer may be why the hardware raised an
    exception, since it makes a kernel need more registers and more stack.
    """
    if any(map(is_without_sanitizer, facts.attempts)):
        return False
    if any(each.finding.record.kind is Kind.HARDWARE_EXCEPTION for each in facts.findings.values()):
        return True
    return bool(facts.counted) and all(map(_failed_by_itself, facts.counted))


def _failed_by_itself(attempt: Attempt) -> bool:
    observed = attempt.observed
    explained = observed.fault or attempt.process.flooded or attempt.process is NO_PROCESS
    return observed.outcome in (Outcome.FAILED, Outcome.CRASHED) and not explained


def is_without_sanitizer(attempt: Attempt) -> bool:
    return Condition.NO_SANITIZER in attempt.process.conditions


def _lacked_earlier_tests(attempts: Sequence[Attempt], latest: Attempt) -> list[Attempt]:
    in_order = Condition.IN_ORDER in latest.process.conditions
    outcome = latest.observed.outcome
    if not in_order or outcome in (Outcome.SKIPPED, Outcome.NOT_RUN):
        return []
    got_further = not may_be_unprepared(latest) and not _can_run_by_itself(attempts)
    return [
        each
        for each in attempts
        if may_be_unprepared(each) and Condition.IN_ORDER not in each.process.conditions
        if got_further or each.observed.outcome is Outcome.SKIPPED
    ]


def _was_held_up(attempt: Attempt, latest: Attempt) -> bool:
    """Tell whether a try timed out under a condition that the latest one ended without."""
    timed_out = attempt.observed.outcome is Outcome.TIMEOUT and not attempt.observed.fault
    ended = latest.counts and latest.observed.outcome in (Outcome.PASSED, Outcome.FAILED)
    crowded = attempt.process.crowded and not latest.process.crowded
    added = latest.process.conditions - attempt.process.conditions
    return timed_out and ended and (crowded or Condition.CONCURRENT_LAUNCHES in added)


def add_try(facts: TestFacts, latest: Attempt) -> bool:
    """Add a try, and take the say from those that it shows the sweep itself to have spoiled.

    Returns whether that shows the test to depend on earlier tests.
    """
    if not facts.attempts:
        facts.attempts.append(latest)
        return False
    earlier = facts.counted
    unprepared = _lacked_earlier_tests(earlier, latest)
    held_up = [each for each in earlier if _was_held_up(each, latest)]
    passed = latest.counts and latest.observed.outcome is Outcome.PASSED
    needs_plain_start = passed and _may_have_failed_for_its_fork(facts)
    forked = earlier if needs_plain_start else []
    for attempt in unprepared + held_up + forked + outdated_by(latest, earlier):
        attempt.counts = False
    facts.attempts.append(latest)
    return bool(unprepared)
