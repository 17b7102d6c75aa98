"""The one place that says what a test's facts prove. Sweeps, imports and merges all come here.

1. Whether a test was checked never depends on whether its findings are new, known or suppressed.
   Only a reported device fault explains the crash or the failure that follows it.
2. Evidence only accumulates: a later attempt erases no record, fault or crash.
3. Every test that was asked for gets a verdict, if only `unchecked`.
4. What the sanitizer says of itself is a loss of checking or a remark, and no finding.
5. A test that ended early is no evidence that a defect is fixed.
6. A declared error is no finding of a test that passed, nor is a lack of memory that it handled.
"""

from collections.abc import Sequence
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

HANDLED = "a lack of memory that the test handled"
#: The verdicts of a test whose kernels the sanitizer saw.
EXERCISED = frozenset({Verdict.CLEAN, Verdict.FINDINGS})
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

#: A finding, or the number of an error in the driver's log.
_Error = Finding | int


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
    #: What made those errors expected.
    expected: Sequence[str]
    #: Whether it failed with its pool allocators off, and passed with them on.
    needs_pools: bool

    @property
    def ended_early(self) -> bool:
        observed = self.attempt.observed
        return observed.ended_early or observed.outcome is Outcome.FAILED

    @property
    def fails_run(self) -> bool:
        observed = self.attempt.observed
        return observed.outcome is Outcome.FAILED and not observed.fault

    @property
    def conclusive(self) -> bool:
        return _is_conclusive(self.verdict, complete=self.complete, ended_early=self.ended_early)


def _is_conclusive(verdict: Verdict, *, complete: bool, ended_early: bool) -> bool:
    """Tell whether a result is evidence that a defect which it did not show is not there."""
    return verdict in EXERCISED and complete and not ended_early


def _unsuitable_allocators(attempts: Sequence[Attempt]) -> set[Conditions]:
    """Return the allocators that a test fails under, if it passes under an unusual one."""
    passing = {
        attempt.process.allocator
        for attempt in attempts
        if attempt.counts and attempt.observed.outcome is Outcome.PASSED
    }
    if passing <= {USUAL}:
        return set()
    return {attempt.process.allocator for attempt in attempts} - passing


def own_findings(facts: TestFacts) -> list[AttributedFinding]:
    """Return a test's findings, less the API errors that only our choice of allocator caused."""
    if not facts.findings:
        return []
    unsuitable = _unsuitable_allocators(facts.attempts)

    def is_ours(found: AttributedFinding) -> bool:
        record = found.finding.record
        harmless = record.kind is Kind.API_ERROR and not is_fault(record)
        return harmless and found.allocators <= unsuitable

    return [found for found in facts.findings.values() if not is_ours(found)]


def _with_a_say(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    """Return the attempts that count, less the failures that our choice of allocator caused."""
    if len(attempts) == 1:
        return attempts
    unsuitable = _unsuitable_allocators(attempts)

    def failed_because_of_us(attempt: Attempt) -> bool:
        failed = attempt.observed.outcome is Outcome.FAILED and not attempt.observed.fault
        return failed and attempt.process.allocator in unsuitable

    return [each for each in attempts if each.counts and not failed_because_of_us(each)]


def _precedence(attempt: Attempt) -> tuple[bool, ...]:
    """A fault outweighs all else. A skip does not make up for a failure or a crash."""
    outcome = attempt.observed.outcome
    watched = not attempt.unchecked_reason
    return (
        bool(attempt.observed.fault),
        watched and outcome is Outcome.PASSED,
        watched and outcome is Outcome.FAILED,
        outcome in BAD_OUTCOMES,
        watched,
        # A framework that catches a signal reports a failure, and only then does its process die.
        outcome in (Outcome.CRASHED, Outcome.TIMEOUT),
        outcome is not Outcome.NOT_RUN,
        Condition.POOLS_KEPT not in attempt.process.conditions,
    )


def _disagreement(attempts: Sequence[Attempt], chosen: Attempt, *, faulted: bool) -> str | None:
    """Describe a try that ended otherwise than the chosen one, which makes the test flaky."""
    outcome = chosen.observed.outcome
    disagreeing = BAD_OUTCOMES
    if outcome in BAD_OUTCOMES and not faulted:
        disagreeing = (BAD_OUTCOMES | {Outcome.PASSED}) - {outcome}
    for attempt in attempts:
        observed = attempt.observed
        # A fault explains how its own try ended, and not how a try without a fault did.
        explained = faulted and observed.fault
        if observed.outcome in disagreeing and not explained:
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
        """Return why an error is expected. Nothing is, of a test that went wrong on any try."""
        outcomes = {attempt.observed.outcome for attempt in self.attempts}
        if outcomes & BAD_OUTCOMES:
            return []
        declared = [rule.name for rule in self.rules if rule.covers(self.test, error)]
        # A log of a whole program does not tell how that ended. Only a rule can speak for it.
        if declared and outcomes & {Outcome.PASSED, Outcome.UNKNOWN}:
            return declared
        ended_early = any(attempt.observed.ended_early for attempt in self.attempts)
        coped = bool(outcomes & {Outcome.PASSED, Outcome.SKIPPED}) and not ended_early
        lacked_memory = isinstance(error, Finding) and is_out_of_memory(error.record)
        return [HANDLED] if coped and lacked_memory else []

    def cover_every_fault(self, reported: Sequence[Finding]) -> bool:
        """Tell whether the cause of each device fault is known, and is expected."""
        logged = [
            [code for code in attempt.observed.logged_errors if code in STICKY_ERRORS]
            for attempt in self.attempts
            if attempt.observed.fault
        ]
        if not (reported or all(logged)):
            return False
        causes: list[_Error] = [*reported, *(code for codes in logged for code in codes)]
        return all(self.reasons_for(cause) for cause in causes)


def _verdict(
    attempt: Attempt, findings: Sequence[FindingRow], *, checked: bool, suspected: bool
) -> Verdict:
    if any(not row.suppressed_by for row in findings):
        return Verdict.FINDINGS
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
    """Turn a test's facts into its result. At least one of the attempts must count."""
    attempts = _with_a_say(attempts)
    chosen = attempts[0] if len(attempts) == 1 else max(reversed(attempts), key=_precedence)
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

    fault = None
    if observed.fault:
        reported = [row.finding for row in findings if is_fault(row.finding.record)]
        if not expectations.cover_every_fault(reported):
            fault = f"a device fault ended the checks: {observed.fault}"

    # A fault that the sanitizer reported is a finding. Any other hides what the test did next.
    why_unchecked = chosen.unchecked_reason
    if fault and not any(is_fault(row.finding.record) for row in unexpected):
        why_unchecked = why_unchecked or fault

    passed = observed.outcome is Outcome.PASSED and not observed.fault
    needs_pools = passed and Condition.POOLS_KEPT in chosen.process.conditions
    doubt = _doubt(chosen, needs_pools=needs_pools, suspected=suspected)
    why_incomplete = why_unchecked or fault or doubt

    reason = why_incomplete or observed.reason
    disagreement = _disagreement(attempts, chosen, faulted=bool(fault))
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
    )


def most_severe(rows: Sequence[ResultRow]) -> ResultRow:
    """Join the results that several jobs or logs have for one test.

    They are not tries of one another, so none makes up for another.
    """
    if len(rows) == 1:
        return rows[0]

    def severity(row: ResultRow) -> tuple[bool, bool, int]:
        return not row.checked, bool(row.fails_run), BY_SEVERITY.index(row.verdict)

    worst = max(rows, key=severity)
    verdict = max((row.verdict for row in rows), key=BY_SEVERITY.index)
    complete = all(row.complete for row in rows)
    ended_early = any(row.ended_early for row in rows)
    # History follows a defect on the GPU model that showed it.
    with_findings = next((row for row in rows if row.verdict == Verdict.FINDINGS), worst)
    # One job's accepted failure must not excuse what went wrong in another.
    troubled = [row for row in rows if row.fails_run or not row.checked] or [worst]
    return replace(
        worst,
        own_failure=all(row.own_failure for row in troubled),
        known_failure=worst.known_failure if all(row.known_failure for row in troubled) else None,
        verdict=verdict,
        complete=complete,
        ended_early=ended_early,
        conclusive=_is_conclusive(verdict, complete=complete, ended_early=ended_early),
        faulted=not worst.fails_run and any(row.faulted for row in rows),
        fails_run=any(row.fails_run for row in rows),
        flaky=any(row.flaky for row in rows),
        gpu_name=with_findings.gpu_name,
        reason=worst.reason or next((row.reason for row in rows if row.reason), None),
        expected=sorted({name for row in rows for name in row.expected or ()}) or None,
    )
