"""What is known of each test until it is decided. Attempts and findings only accumulate."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cudasan_batch.orchestrator.schedule.queue import BatchResult
from cudasan_batch.queries.store.records import Attribution, ResultRow
from cudasan_batch.workers.model.attempt import BAD_OUTCOMES, Observation, Occurrence
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import Ending
from cudasan_batch.workers.sanitizer.checks import Checks


@dataclass(slots=True)
class Attempt:
    """One run of one test."""

    observed: Observation
    #: None if it comes from a log, or from before a `resume`.
    batch: BatchResult | None = None
    #: What the end of its process left unchecked, through no fault of the test.
    missing: str | None = None
    used_cuda: bool = True

    @property
    def with_pools(self) -> bool:
        return bool(self.batch and self.batch.with_pools)

    @property
    def unchecked_reason(self) -> str | None:
        observed = self.observed
        crashed = observed.outcome is Outcome.CRASHED and not observed.fault
        return observed.unchecked_reason or (observed.reason if crashed else None) or self.missing


@dataclass(frozen=True)
class AttributedFinding:
    finding: Finding
    count: int
    attribution: Attribution
    batch: BatchResult | None = None
    #: It comes once in every process, whichever tests that runs.
    per_process: bool = False


@dataclass(slots=True)
class TestState:
    attempts: list[Attempt] = field(default_factory=list)
    #: By fingerprint, file and line.
    findings: dict[object, AttributedFinding] = field(default_factory=dict)
    #: Fingerprints that were printed during it, and have been shown to be another's.
    cleared: frozenset[str] = frozenset()
    #: A finding of its batch may be its own, and could not be attributed.
    suspected: bool = False
    times_out_of_memory: int = 0
    workers_lost: int = 0
    ran_past_faults: bool = False

    def add(self, occurrence: Occurrence, attribution: Attribution, batch: BatchResult) -> None:
        found = AttributedFinding(occurrence.finding, occurrence.count, attribution, batch)
        kept = first = self.findings.get(occurrence.finding.site, found)
        if first is not found and first.batch is batch:
            kept = replace(first, count=first.count + found.count)
        elif attribution is Attribution.CONFIRMED and first.attribution is not attribution:
            kept = found
        if not kept.finding.record.host_stack:  # With coverage, the run for it may have failed.
            fuller = (each.finding for each in (first, found) if each.finding.record.host_stack)
            kept = replace(kept, finding=next(fuller, kept.finding))
        if kept.finding.after_fault and not (
            first.finding.after_fault and found.finding.after_fault
        ):
            kept = replace(kept, finding=replace(kept.finding, after_fault=None))
        self.findings[occurrence.finding.site] = kept


def attempts_before_resume(row: ResultRow) -> list[Attempt]:
    """A provisional result counts against its test. Only a later try can make the test checked."""
    outcome, missing = Outcome(row.outcome), row.reason or "it was not finished"
    fault = "seen before the run was resumed" if row.faulted else None
    tries = [Observation(outcome, reason=row.reason, fault=fault)]
    if row.flaky:
        other = Outcome.PASSED if outcome in BAD_OUTCOMES and not fault else Outcome.FAILED
        tries.insert(0, Observation(other, reason=row.reason))
    return [Attempt(each, missing=missing) for each in tries]


def _trouble(outside: Observation) -> str | None:
    fault = outside.fault and f"a device fault outside any test ended the checks: {outside.fault}"
    return outside.unchecked_reason or outside.reason or fault


def _alone(result: BatchResult) -> Attempt:
    """With a process to itself, a test answers for everything that happened in it."""
    process, outside = result.process, result.process.outside
    observed = replace(process.tests.get(result.tests[0], Observation()))
    observed.fault = observed.fault or (outside.fault if process.tests else None)
    if not (outside.fault and process.tests) or outside.outcome is Outcome.TIMEOUT:
        observed.unchecked_reason = observed.unchecked_reason or _trouble(outside)
    if outside.outcome is not Outcome.PASSED:
        observed.outcome = outside.outcome
    return Attempt(observed, result, used_cuda=process.used_cuda)


def attempts_in(result: BatchResult, checks: Checks) -> Iterator[tuple[str, Attempt]]:
    process, ending = result.process, result.process.ending
    if len(result.tests) == 1 and ending in (Ending.NORMAL, Ending.STOPPED, Ending.BROKEN):
        yield result.tests[0], _alone(result)
        return
    ran = {
        t: each
        for t, each in process.tests.items()
        if each.outcome is not Outcome.NOT_RUN or each.fault
    }
    missing, lacking = None, list(ran)
    if ending is Ending.BROKEN:
        missing = _trouble(process.outside)
    elif ending is Ending.LOST:
        missing = f"its worker was lost: {process.outside.reason}"
    elif ending is not Ending.NORMAL and checks.reports_at_exit:
        missing = "only the leak check is missing: its process was ended early"
    elif ending is not Ending.NORMAL and not checks.blocks_launches:
        missing = "its process was ended before its last kernels could be reported"
        # A kernel that its test does not wait for is reported at the next test's first wait.
        lacking = lacking[-1 - (ending is Ending.STOPPED) :]
    incomplete = set(lacking if missing else ())
    for test, observed in ran.items():
        lacks = missing if test in incomplete and not observed.fault else None
        yield test, Attempt(observed, result, lacks, process.used_cuda)
