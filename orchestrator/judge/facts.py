"""What is known of each test until its result is settled. Attempts and findings only accumulate."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cudasan_batch.orchestrator.schedule.queue import BatchResult
from cudasan_batch.queries.store.records import Attribution
from cudasan_batch.workers.model.attempt import (
    Attempt,
    Condition,
    Conditions,
    Observation,
    Occurrence,
    ProcessInfo,
)
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import Ending, ProcessResult
from cudasan_batch.workers.sanitizer.checks import Checks

#: After these endings, a test that had a process to itself answers for all that happened in it.
_OWN_ENDINGS = (Ending.NORMAL, Ending.STOPPED, Ending.BROKEN)
_LAST_KERNELS = "its process was ended before its last kernels could be reported"
_CUDA_IN_DOUBT = "its forked process gave no sign of having used CUDA"
_OWN_KERNELS_SKIPPED = "the filters for libraries' kernels may have left out one of the project's"


@dataclass(frozen=True)
class AttributedFinding:
    finding: Finding
    count: int
    attribution: Attribution
    #: The process that printed it. A saved log has none.
    batch: BatchResult | None = None
    #: It comes once in every process, whichever tests that runs.
    per_process: bool = False
    #: The allocator of each try in which it came.
    allocators: frozenset[Conditions] = frozenset()


def _merged(first: AttributedFinding, later: AttributedFinding) -> AttributedFinding:
    """Return the better evidence of two for one site, with what only the other has."""
    kept = first
    if first.batch is later.batch:
        kept = replace(first, count=first.count + later.count)
    elif later.attribution is Attribution.CONFIRMED and first.attribution is not later.attribution:
        kept = later
    finding = kept.finding
    if not finding.record.host_stack:  # With coverage, the run for its stack may have failed.
        with_stacks = [each.finding for each in (first, later) if each.finding.record.host_stack]
        finding = with_stacks[0] if with_stacks else finding
    finding = finding.or_better_explained(first.finding).or_better_explained(later.finding)
    finding = finding.with_ranks_of(first.finding).with_ranks_of(later.finding)
    always_after_a_fault = first.finding.after_fault and later.finding.after_fault
    if finding.after_fault and not always_after_a_fault:
        finding = replace(finding, after_fault=None)
    return replace(kept, finding=finding, allocators=first.allocators | later.allocators)


@dataclass(slots=True)
class TestFacts:
    attempts: list[Attempt] = field(default_factory=list)
    #: They are keyed by fingerprint, file and line.
    findings: dict[object, AttributedFinding] = field(default_factory=dict)
    #: Fingerprints that were printed during it, and have been shown to be another test's.
    cleared: frozenset[str] = frozenset()
    #: A finding of its batch may be its own, and could not be attributed.
    suspected: bool = False
    #: Its process printed records that cannot be told apart until they have their host stacks.
    awaits_host_stacks: bool = False
    #: It used memory before its allocation, and has not yet been tried with its own allocator.
    awaits_control: bool = False
    times_out_of_memory: int = 0
    workers_lost: int = 0
    ran_past_faults: bool = False
    #: It skipped or failed although the tests that come before it had run in its process.
    order_is_ruled_out: bool = False
    #: These two become the columns of the same names in its result.
    tried_gpus: int | None = None
    fails_alone: bool | None = None

    @property
    def counted(self) -> list[Attempt]:
        """The attempts that have a say in its outcome."""
        return [attempt for attempt in self.attempts if attempt.counts]

    @property
    def has_evidence(self) -> bool:
        """Whether anything speaks against the test, so that no run may leave it out."""
        troubled = any(attempt.observed.troubled for attempt in self.counted)
        return troubled or bool(self.findings) or self.suspected or self.awaits_host_stacks

    def add(self, occurrence: Occurrence, attribution: Attribution, batch: BatchResult) -> None:
        found = AttributedFinding(
            finding=occurrence.finding,
            count=occurrence.count,
            attribution=attribution,
            batch=batch,
            allocators=frozenset({batch.info.allocator}),
        )
        site = occurrence.finding.site
        first = self.findings.get(site)
        self.findings[site] = _merged(first, found) if first else found

    def withdraw(self, process: ProcessInfo) -> None:
        """Take the say from its try in this process, which something else has spoiled."""
        for attempt in self.attempts:
            if attempt.process is process:
                attempt.counts = False


def _trouble_outside(outside: Observation) -> str | None:
    fault = outside.fault and f"a device fault outside any test ended the checks: {outside.fault}"
    return outside.unchecked_reason or outside.reason or fault


def _observed_alone(test: str, process: ProcessResult) -> Observation:
    """With a process to itself, a test answers for everything that happened in it."""
    outside = process.outside
    observed = replace(process.tests.get(test, Observation()))
    takes_fault = bool(outside.fault and process.tests)
    if takes_fault:
        observed.fault = observed.fault or outside.fault
    if not takes_fault or outside.outcome is Outcome.TIMEOUT:
        observed.unchecked_reason = observed.unchecked_reason or _trouble_outside(outside)
    if outside.outcome is not Outcome.PASSED:
        observed.outcome = outside.outcome
    return observed


def _missing_in(process: ProcessResult, ran: list[str], checks: Checks) -> dict[str, str | None]:
    """Return what the end of a shared process left unchecked, for each test that it bears on."""
    ending = process.ending
    if ending is Ending.NORMAL:
        return {}
    if ending is Ending.BROKEN:
        return dict.fromkeys(ran, _trouble_outside(process.outside))
    if ending is Ending.LOST:
        return dict.fromkeys(ran, f"its worker was lost: {process.outside.reason}")
    if checks.reports_at_exit:
        return dict.fromkeys(ran, "only the leak check is missing: its process was ended early")
    if checks.blocks_launches:
        return {}
    # A kernel that its test does not wait for is reported at the next test's first wait.
    last = ran[-2:] if ending is Ending.STOPPED else ran[-1:]
    unreported = [test for test in last if not process.tests[test].waited_for_gpu]
    return dict.fromkeys(unreported, _LAST_KERNELS)


def _has_a_say(attempt: Attempt, is_control: bool) -> bool:
    conditions = attempt.process.conditions
    faulted = bool(attempt.observed.fault)
    if Condition.NO_SANITIZER in conditions:
        return False
    if Condition.NO_LAUNCHES in conditions:
        return False  # It only fetched the host stacks of another try.
    if Condition.PAST_FAULTS in conditions:
        return not faulted  # How a test ends after its kernel was killed says nothing about it.
    if is_control:
        return faulted
    if Condition.OTHER_ALLOCATOR in conditions:  # The test has passed with its own allocator.
        passed = attempt.observed.outcome is Outcome.PASSED and not attempt.unchecked_reason
        return faulted or passed
    return True


def attempts_in(result: BatchResult, checks: Checks) -> Iterator[tuple[str, Attempt]]:
    """Yield the tries that one process made, each with its test."""
    process = result.process
    missing: dict[str, str | None] = {}
    if result.is_alone and process.ending in _OWN_ENDINGS:
        test = result.tests[0]
        ran = {test: _observed_alone(test, process)}
    else:
        ran = {
            test: observed
            for test, observed in process.tests.items()
            if observed.outcome is not Outcome.NOT_RUN or observed.fault
        }
        missing = _missing_in(process, list(ran), checks)
    if process.skipped_own_kernels:
        missing = dict.fromkeys(ran, _OWN_KERNELS_SKIPPED)
    if process.cuda_is_in_doubt:
        missing = dict.fromkeys(ran, _CUDA_IN_DOUBT)
    is_usual = not (result.request.conditions or result.request.is_control)
    for test, observed in ran.items():
        attempt = Attempt(observed, result.info)
        if not observed.fault:
            attempt.missing = missing.get(test)
        if test in process.tests and observed.outcome is not Outcome.NOT_RUN:
            attempt.solo_seconds = result.solo_seconds(test)
        attempt.counts = is_usual or _has_a_say(attempt, result.request.is_control)
        if observed.failed_at_first:
            failure = Observation(Outcome.FAILED, reason="its framework ran it again")
            yield test, replace(attempt, observed=failure, solo_seconds=None)
        yield test, attempt
