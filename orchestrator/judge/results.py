"""Turns a test's attempts and findings into its result, for sweeps, imports and merges alike.

A test is *checked* if the sanitizer watched it to its end, or to a device fault that it reported.
It is *complete* if it is checked, and nothing suggests that a further defect is hidden.

1. Whether a test was checked never depends on whether its findings are new, known or suppressed.
   A crash or a failure is put down to a finding only if that finding is a device fault.
2. Evidence only accumulates: a later attempt erases no record, fault or crash.
3. Every test that was asked for gets a verdict, if only `unchecked`.
4. A message about the sanitizer itself is not a finding. It may leave the test unchecked.
5. A test that ended early is no evidence that a defect is fixed.
6. In a test that passed, an error is not a finding if an `[[expect]]` rule declares it, or if it
   is an out-of-memory error.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.queries.store.records import FindingRow, ResultRow, Verdict
from cudasan_batch.workers.model.attempt import (
    BAD_OUTCOMES,
    USUAL,
    Attempt,
    Condition,
    Conditions,
    Doubt,
)
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.follow_on import STICKY_ERRORS, is_fault
from cudasan_batch.workers.sanitizer.rules import ExpectedError, is_out_of_memory

from .facts import AttributedFinding, TestFacts
from .gate import EXERCISED
from .reruns import is_without_sanitizer

#: `Result.expected` has this in place of a rule's name, for an out-of-memory error.
HANDLED = "a lack of memory that the test handled"
#: The least severe comes first.
BY_SEVERITY = [Verdict.SKIPPED, Verdict.NO_CUDA, Verdict.CLEAN, Verdict.UNCHECKED, Verdict.FINDINGS]

_NEEDS_POOLS = "it passed only with its pool allocator on, so overruns may be hidden"
_NOT_WAITED_FOR = (
    "it ended only without blocking launches, so a kernel that it never waits for is not checked"
)
_SUSPECTED = "a finding of its batch could not be attributed, and may be its own"
_DOUBTS = {
    Doubt.POOL_PICKED: "a pool allocator was picked after it was turned off, and may hide overruns",
    Doubt.CONFIGS_LEFT_OUT: "some autotune configurations were not launched",
}

#: GoogleTest's convention for the suites whose tests kill a child on purpose.
_DEATH_TEST = re.compile(r"DeathTest\b")

#: A finding, a CUDA error code from the log of NVIDIA's driver, or the signal that killed a child.
_Error = Finding | int | str


@dataclass(slots=True, kw_only=True)
class Result:
    #: The attempt whose outcome, duration and log stand for the test.
    attempt: Attempt
    verdict: Verdict
    checked: bool
    complete: bool
    flaky: bool
    reason: str | None
    #: The findings that are left once the expected errors are set aside.
    findings: Sequence[FindingRow]
    #: The names of the `[[expect]]` rules that matched an error, and `HANDLED` if that applies.
    expected: Sequence[str]
    #: Whether it failed with its pool allocators off, and passed with them on.
    needs_pools: bool
    #: Whether it failed or crashed without the tests before it, and passed after them.
    needs_earlier_tests: bool
    #: Whether it failed or crashed in a try without the sanitizer. None if no such try ended.
    fails_without_sanitizer: bool | None
    #: Whether it failed beside other tests, and passed with nothing else on its node.
    needs_empty_node: bool
    #: Whether a signal killed a child process of it, and nothing says that it was meant to.
    lost_a_child: bool

    @property
    def ended_early(self) -> bool:
        observed = self.attempt.observed
        return observed.ended_early or observed.outcome is Outcome.FAILED

    @property
    def fails_run(self) -> bool:
        """Whether the test failed with no device fault to explain it. Findings play no part."""
        return _failed_without_fault(self.attempt)

    @property
    def conclusive(self) -> bool:
        return _is_conclusive(self.verdict, complete=self.complete, ended_early=self.ended_early)


def _failed_without_fault(attempt: Attempt) -> bool:
    return attempt.observed.outcome is Outcome.FAILED and not attempt.observed.fault


def _failed_out_of_order(attempts: Sequence[Attempt]) -> bool:
    """Tell whether a test failed or crashed in a try that lacked the tests before it."""
    return any(
        attempt.observed.outcome in (Outcome.FAILED, Outcome.CRASHED)
        for attempt in attempts
        if Condition.IN_ORDER not in attempt.process.conditions
    )


def _fails_without_sanitizer(attempts: Sequence[Attempt]) -> bool | None:
    for attempt in filter(is_without_sanitizer, attempts):
        if attempt.observed.outcome in (Outcome.PASSED, Outcome.FAILED, Outcome.CRASHED):
            return attempt.observed.outcome is not Outcome.PASSED
    return None


def _is_conclusive(verdict: Verdict, *, complete: bool, ended_early: bool) -> bool:
    """Tell whether a result can serve as evidence that a defect is fixed."""
    return verdict in EXERCISED and complete and not ended_early


def _unsuitable_allocators(attempts: Sequence[Attempt]) -> set[Conditions]:
    """Return the allocators that are to blame for a test's failures.

    A sweep replaces the pool allocators of GPU libraries, which breaks some tests. If the test
    passed on a retry with another allocator, each allocator that it never passed with is to blame.
    """
    passing = {
        attempt.process.allocator
        for attempt in attempts
        if attempt.counts and attempt.observed.outcome is Outcome.PASSED
    }
    passed_with_another_allocator = any(allocator != USUAL for allocator in passing)
    if not passed_with_another_allocator:
        return set()
    tried = {attempt.process.allocator for attempt in attempts}
    return tried - passing


def own_findings(facts: TestFacts) -> list[AttributedFinding]:
    """Return a test's findings, without the API errors that the sweep's allocator caused."""
    if not facts.findings:
        return []
    unsuitable = _unsuitable_allocators(facts.attempts)

    def is_caused_by_allocator(found: AttributedFinding) -> bool:
        record = found.finding.record
        is_nonfatal_api_error = record.kind is Kind.API_ERROR and not is_fault(record)
        return is_nonfatal_api_error and found.allocators.issubset(unsuitable)

    return [found for found in facts.findings.values() if not is_caused_by_allocator(found)]


def _deciding_attempts(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    """Return the attempts from which a test's outcome is taken.

    That leaves out those that only gathered findings or were withdrawn (`Attempt.counts` is false),
    and the failures that the sweep's allocator caused.
    """
    if len(attempts) == 1:
        return attempts
    unsuitable = _unsuitable_allocators(attempts)

    def failed_from_allocator(attempt: Attempt) -> bool:
        return _failed_without_fault(attempt) and attempt.process.allocator in unsuitable

    return [each for each in attempts if each.counts and not failed_from_allocator(each)]


def _precedence(attempt: Attempt) -> tuple[bool, ...]:
    """Rank an attempt. The one that ranks highest stands for its test.

    The criteria are in order of weight, so a device fault outranks everything, and a skip never
    outranks a failure or a crash.
    """
    outcome = attempt.observed.outcome
    watched = not attempt.unchecked_reason
    return (
        bool(attempt.observed.fault),
        watched and outcome is Outcome.PASSED,
        watched and outcome is Outcome.FAILED,
        outcome in BAD_OUTCOMES,
        watched,
        # A crash outranks a failure, since a framework may report a fatal signal as a failure.
        outcome in (Outcome.CRASHED, Outcome.TIMEOUT),
        outcome is not Outcome.NOT_RUN,
        Condition.POOLS_KEPT not in attempt.process.conditions,
    )


def _representative(attempts: Sequence[Attempt]) -> Attempt:
    """Return the attempt that ranks highest. The latest one wins a tie."""
    if len(attempts) == 1:
        return attempts[0]
    return max(reversed(attempts), key=_precedence)


def _disagreement(attempts: Sequence[Attempt], chosen: Attempt, *, faulted: bool) -> str | None:
    """Describe an attempt whose outcome contradicts the chosen one's, which makes the test flaky.

    `faulted` says that the chosen attempt had a device fault that was not expected.
    """
    outcome = chosen.observed.outcome
    if outcome in BAD_OUTCOMES and not faulted:
        disagreeing = (BAD_OUTCOMES | {Outcome.PASSED}) - {outcome}
    else:
        disagreeing = BAD_OUTCOMES
    for attempt in attempts:
        observed = attempt.observed
        # Two attempts that both faulted agree, even if one then failed and the other crashed.
        both_faulted = faulted and observed.fault
        # So do two whose processes ended badly after the test, as when a global teardown fails.
        passed = observed.outcome is Outcome.PASSED
        ended_alike = passed and attempt.missing and attempt.missing == chosen.unchecked_reason
        if observed.outcome in disagreeing and not (both_faulted or ended_alike):
            detail = observed.reason or observed.unchecked_reason
            return f"another try: {observed.outcome}" + (f" ({detail})" if detail else "")
    return None


@dataclass(frozen=True)
class _Expectations:
    """Tells which of one test's errors are expected."""

    test: str
    attempts: Sequence[Attempt]
    rules: Sequence[ExpectedError]

    def reasons_for(self, error: _Error) -> list[str]:
        """Return the reasons why an error is expected, or an empty list if it is not.

        No error is expected in a test that failed, crashed or timed out on any attempt.
        """
        outcomes = {attempt.observed.outcome for attempt in self.attempts}
        if outcomes & BAD_OUTCOMES:
            return []
        declared = [rule.name for rule in self.rules if rule.covers(self.test, error)]
        # An imported log may not say how its program ended. A rule still applies then, but an
        # out-of-memory error cannot be assumed to have been handled.
        if declared and outcomes & {Outcome.PASSED, Outcome.UNKNOWN}:
            return declared
        ended_early = any(attempt.observed.ended_early for attempt in self.attempts)
        coped = bool(outcomes & {Outcome.PASSED, Outcome.SKIPPED}) and not ended_early
        lacked_memory = isinstance(error, Finding) and is_out_of_memory(error.record)
        return [HANDLED] if coped and lacked_memory else []

    def cover_every_fault(self, reported: Sequence[Finding]) -> bool:
        """Tell whether the cause of each device fault is known, and is expected.

        A cause is one of the faults that the sanitizer `reported`, or a sticky error in the log of
        NVIDIA's driver.
        """
        codes_per_fault = [
            [code for code in attempt.observed.logged_errors if code in STICKY_ERRORS]
            for attempt in self.attempts
            if attempt.observed.fault
        ]
        causes_are_known = bool(reported) or all(codes_per_fault)
        if not causes_are_known:
            return False
        logged_codes = [code for codes in codes_per_fault for code in codes]
        causes: list[_Error] = [*reported, *logged_codes]
        return all(self.reasons_for(cause) for cause in causes)


def _unexpected_signal(
    attempt: Attempt, expectations: _Expectations, expected: Collection[str]
) -> str | None:
    """Return a signal that killed a child of the test, unless that was to be expected.

    A child may well die of an error that a rule declares, such as a device assert.
    """
    observed = attempt.observed
    if not (observed.child_signals and attempt.process.used_cuda):
        return None
    is_meant_to_die = observed.ended_early or _DEATH_TEST.search(expectations.test)
    if is_meant_to_die or (observed.fault and expected):
        return None
    unexpected = (name for name in observed.child_signals if not expectations.reasons_for(name))
    return next(unexpected, None)


def _verdict(
    attempt: Attempt, findings: Sequence[FindingRow], *, checked: bool, suspected: bool
) -> Verdict:
    if any(not row.suppressed_by for row in findings):
        return Verdict.FINDINGS
    # Suppressed or suspected findings come second, so that they cannot hide an unchecked test.
    if not checked:
        return Verdict.UNCHECKED
    if findings or suspected:
        return Verdict.FINDINGS
    if attempt.observed.outcome is Outcome.SKIPPED:
        return Verdict.SKIPPED
    return Verdict.CLEAN if attempt.process.used_cuda else Verdict.NO_CUDA


def _doubt(attempt: Attempt, *, needs_pools: bool, suspected: bool) -> str | None:
    """Return why a defect may be hidden in a test that the sanitizer watched to its end."""
    if needs_pools:
        return _NEEDS_POOLS
    if suspected:
        return _SUSPECTED
    if Condition.CONCURRENT_LAUNCHES in attempt.process.conditions:
        return _NOT_WAITED_FOR
    doubts = attempt.observed.doubts
    return _DOUBTS[doubts[0]] if doubts else None


def settle(
    test: str,
    attempts: Sequence[Attempt],
    findings: Sequence[FindingRow] = (),
    rules: Sequence[ExpectedError] = (),
    *,
    suspected: bool = False,
) -> Result:
    """Turn a test's attempts and findings into its result.

    At least one attempt must have `counts` set. `suspected` says that the test's batch had a
    finding that could not be attributed, and that may be this test's.
    """
    all_attempts = attempts
    attempts = _deciding_attempts(attempts)
    chosen = _representative(attempts)
    observed = chosen.observed

    expectations = _Expectations(test, attempts, rules)
    expected: set[str] = set()
    unexpected: list[FindingRow] = []
    for row in findings:
        reasons = expectations.reasons_for(row.finding)
        expected.update(reasons)
        if not reasons:
            unexpected.append(row)
    for attempt in attempts:
        for code in attempt.observed.logged_errors:
            expected.update(expectations.reasons_for(code))
        for signal_name in attempt.observed.child_signals:
            expected.update(expectations.reasons_for(signal_name))

    unexpected_fault = None
    if observed.fault:
        reported = [row.finding for row in findings if is_fault(row.finding.record)]
        if not expectations.cover_every_fault(reported):
            unexpected_fault = f"a device fault ended the checks: {observed.fault}"

    # An unexpected fault always leaves the test incomplete. If no finding reports the fault, the
    # test is unchecked too, or else nothing would keep the run from passing.
    why_unchecked = chosen.unchecked_reason
    if unexpected_fault and not any(is_fault(row.finding.record) for row in unexpected):
        why_unchecked = why_unchecked or unexpected_fault

    passed = observed.outcome is Outcome.PASSED and not observed.fault
    needs_pools = passed and Condition.POOLS_KEPT in chosen.process.conditions
    passed_in_order = passed and Condition.IN_ORDER in chosen.process.conditions
    needs_earlier_tests = passed_in_order and _failed_out_of_order(all_attempts)
    doubt = _doubt(chosen, needs_pools=needs_pools, suspected=suspected)
    killed_by = _unexpected_signal(chosen, expectations, expected)
    lost_a_child = bool(killed_by) and not (why_unchecked or unexpected_fault)
    if lost_a_child:
        death = f"a child process died of {killed_by}, and may have left kernels unchecked"
        doubt = f"{observed.reason}; {death}" if observed.reason else death
    why_incomplete = why_unchecked or unexpected_fault or doubt

    reason = why_incomplete or observed.reason
    disagreement = _disagreement(attempts, chosen, faulted=bool(unexpected_fault))
    if disagreement:
        reason = f"{reason}; {disagreement}" if reason else disagreement

    return Result(
        attempt=chosen,
        verdict=_verdict(chosen, unexpected, checked=not why_unchecked, suspected=suspected),
        checked=not why_unchecked,
        complete=not why_incomplete,
        flaky=bool(disagreement),
        reason=reason,
        findings=unexpected,
        expected=sorted(expected),
        needs_pools=needs_pools,
        needs_earlier_tests=needs_earlier_tests and not disagreement,
        fails_without_sanitizer=_fails_without_sanitizer(all_attempts),
        needs_empty_node=passed and Condition.EMPTY_NODE in chosen.process.conditions,
        lost_a_child=lost_a_child,
    )


def most_severe(rows: Sequence[ResultRow]) -> ResultRow:
    """Join the results that several jobs or logs have for one test.

    These are not retries, so a pass in one job does not cancel a failure in another.
    """
    if len(rows) == 1:
        return rows[0]

    def severity(row: ResultRow) -> tuple[bool, bool, int]:
        return not row.checked, bool(row.fails_run), BY_SEVERITY.index(row.verdict)

    worst = max(rows, key=severity)
    verdict = max((row.verdict for row in rows), key=BY_SEVERITY.index)
    complete = all(row.complete for row in rows)
    ended_early = any(row.ended_early for row in rows)
    # Keep the GPU model that showed the defect, since only that model can show it to be fixed.
    first_with_findings = next((row for row in rows if row.verdict == Verdict.FINDINGS), worst)
    # One job's accepted failure must not excuse what went wrong in another.
    troubled = [row for row in rows if row.fails_run or not row.checked] or [worst]
    all_known = all(row.known_failure for row in troubled)
    all_alike = all(row.outcome == worst.outcome for row in troubled)
    return replace(
        worst,
        own_failure=all(row.own_failure for row in troubled) and (all_known or all_alike),
        known_failure=worst.known_failure if all_known else None,
        verdict=verdict,
        complete=complete,
        ended_early=ended_early,
        conclusive=_is_conclusive(verdict, complete=complete, ended_early=ended_early),
        faulted=not worst.fails_run and any(row.faulted for row in rows),
        fails_run=any(row.fails_run for row in rows),
        flaky=any(row.flaky for row in rows),
        gpu_name=first_with_findings.gpu_name,
        reason=worst.reason or next((row.reason for row in rows if row.reason), None),
        expected=sorted({name for row in rows for name in row.expected or ()}) or None,
    )
