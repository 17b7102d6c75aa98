"""The one place that says what a test's evidence proves, and what a run's exit code is.

Sweeps and imports both come here. The gate and the reports only read what it has stored.

1. Whether a test was checked never depends on whether its findings are new, known or suppressed.
   Only a reported device fault explains the crash or the failure that follows it.
2. Evidence only accumulates: a later attempt erases no record, fault or crash.
3. Every test that was asked for gets a verdict, if only `unchecked`.
4. What the sanitizer says of itself is a loss of checking or a remark, and no finding.
5. A test that ended early is no evidence that a defect is fixed.
6. An error that was declared, or a lack of memory, is no finding of a test that passed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.store.records import FindingRow, Verdict
from cudasan_batch.workers.model.attempt import BAD_OUTCOMES
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.follow_on import STICKY_ERRORS, is_fault
from cudasan_batch.workers.sanitizer.rules import ExpectedError, is_out_of_memory

from .facts import Attempt

HANDLED = "a lack of memory that the test handled"

_POOLED = "it passed only with its pool allocator on, so overruns may be hidden"

_SUSPECTED = "a finding of its batch could not be attributed, and may be its own"


@dataclass(slots=True)
class Judgement:
    #: The attempt whose outcome, duration and log stand for the test.
    attempt: Attempt
    verdict: Verdict
    checked: bool
    complete: bool
    flaky: bool
    reason: str | None
    #: Those that are left once the expected errors are set aside.
    findings: list[FindingRow]
    #: What made those errors expected.
    expected: list[str]
    #: Whether it failed with its pool allocators off, and passed with them on.
    needs_pools: bool


def _weight(attempt: Attempt) -> tuple[bool, ...]:
    """A fault outweighs all else. A skip does not make up for a failure or a crash."""
    outcome, watched = attempt.observed.outcome, not attempt.unchecked_reason
    return (
        bool(attempt.observed.fault),
        watched and outcome is Outcome.PASSED,
        watched and outcome is Outcome.FAILED,
        outcome in BAD_OUTCOMES,
        watched,
        outcome is not Outcome.NOT_RUN,
        not attempt.with_pools,
    )


def _other_ending(attempts: Sequence[Attempt], chosen: Attempt, faulted: bool) -> str | None:
    """A fault explains how its own try ended, and not how a try without a fault did."""
    outcome, endings = chosen.observed.outcome, BAD_OUTCOMES
    if outcome in BAD_OUTCOMES and not faulted:
        endings = (endings | {Outcome.PASSED}) - {outcome}
    for observed in (each.observed for each in attempts):
        if observed.outcome in endings and not (faulted and observed.fault):
            detail = observed.reason or observed.unchecked_reason
            return f"another try: {observed.outcome}" + (f" ({detail})" if detail else "")
    return None


def _excuses(
    test: str, attempts: Sequence[Attempt], evidence: Finding | int, rules: Sequence[ExpectedError]
) -> list[str]:
    """Why this error is expected. A test that went wrong on any try has no excuse."""
    observed = [each.observed for each in attempts]
    outcomes = {each.outcome for each in observed}
    # A log of a whole program does not tell how that ended. Only a rule can speak for it.
    if outcomes & BAD_OUTCOMES or not outcomes & {Outcome.PASSED, Outcome.UNKNOWN}:
        return []
    if declared := [rule.name for rule in rules if rule.covers(test, evidence)]:
        return declared
    passed = Outcome.PASSED in outcomes and not any(each.ended_early for each in observed)
    short = isinstance(evidence, Finding) and is_out_of_memory(evidence.record)
    return [HANDLED] if passed and short else []


def _fault_causes(attempts: Sequence[Attempt], reported: list[Finding]) -> list[Finding | int]:
    """Every error behind the test's device faults, or none if one fault's is not known."""
    logged = [
        [code for code in each.observed.logged_errors if code in STICKY_ERRORS]
        for each in attempts
        if each.observed.fault
    ]
    known = reported or all(logged)
    return [*reported, *(code for codes in logged for code in codes)] if known else []


def judge(
    test: str,
    attempts: Sequence[Attempt],
    findings: Sequence[FindingRow],
    parsed: Mapping[str, Finding],
    rules: Sequence[ExpectedError] = (),
    suspected: bool = False,
) -> Judgement:
    """`parsed` has the findings by fingerprint, except those that no search got to look at."""
    attempt = max(reversed(attempts), key=_weight) if len(attempts) > 1 else attempts[0]
    observed = attempt.observed
    logged = (code for each in attempts for code in each.observed.logged_errors)
    errors: list[Finding | int] = [*parsed.values(), *logged]
    excuses = {each: _excuses(test, attempts, each, rules) for each in errors}
    excused = {fingerprint for fingerprint, each in parsed.items() if excuses[each]}
    left = [row for row in findings if row.fingerprint not in excused]
    reported = [each for each in parsed.values() if is_fault(each.record)]
    causes = _fault_causes(attempts, reported)
    fault = observed.fault and f"a device fault ended the checks: {observed.fault}"
    if causes and all(excuses[each] for each in causes):
        fault = None
    explained = any(not excuses[each] for each in reported)
    unchecked = attempt.unchecked_reason or (None if explained else fault)
    if any(not finding.suppressed_by for finding in left):
        verdict = Verdict.FINDINGS
    elif unchecked:
        verdict = Verdict.UNCHECKED
    elif left or suspected:
        verdict = Verdict.FINDINGS
    elif observed.outcome is Outcome.SKIPPED:
        verdict = Verdict.SKIPPED
    else:
        verdict = Verdict.CLEAN if attempt.used_cuda else Verdict.NO_CUDA
    needs_pools = attempt.with_pools and observed.outcome is Outcome.PASSED and not observed.fault
    doubt = _POOLED if needs_pools else _SUSPECTED if suspected else None
    incomplete = unchecked or fault or doubt
    switch_failed = {Outcome.FAILED} if needs_pools else set()
    tries = [each for each in attempts if each.observed.outcome not in switch_failed]
    other = _other_ending(tries, attempt, bool(fault))
    reason = "; ".join(filter(None, [incomplete or observed.reason, other])) or None
    expected = sorted({name for names in excuses.values() for name in names})
    answers = not unchecked, not incomplete, bool(other)
    return Judgement(attempt, verdict, *answers, reason, left, expected, needs_pools)


def exit_code(
    *, interrupted: bool, failing: Collection[str], unchecked: bool, tests_failed: bool
) -> Exit:
    """`failing` are the fingerprints that fail the gate."""
    rules = [
        (interrupted, Exit.INTERRUPTED),
        (failing, Exit.FINDINGS),
        (unchecked, Exit.UNCHECKED),
        (tests_failed, Exit.TEST_FAILED),
    ]
    return next((code for applies, code in rules if applies), Exit.OK)
