"""Stores what a sweep finds and decides, as it happens."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.events import (
    Event,
    FindingSeen,
    Listener,
    ResultsStored,
    TestsDecided,
)
from cudasan_batch.orchestrator.judge.facts import AttributedFinding, TestFacts
from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.judge.results import Result, own_findings, settle
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import BatchResult
from cudasan_batch.orchestrator.settings.rules import Suppressions
from cudasan_batch.queries.store.records import FindingRow, ResultRow, TestId
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.attempt import Attempt, Observation, ProcessInfo
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.note import Note
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.checks import Checks

from .command_line import absolute_command
from .repeat import invocation_of
from .result_notes import ResultNotes
from .rows import LaunchRows, as_printed, attempt_of, finding_row, folded, result_row, tries_of

_UNATTRIBUTED = "the run stopped before it could be tried again, or its findings attributed"
_WAITING = "it was waiting to be tried again, or for its findings to be attributed"


def _earlier_attempts(provisional: Sequence[ResultRow]) -> dict[TestId, list[Attempt]]:
    """Return the tries that tests made before the run was resumed."""
    earlier = {}
    for row in provisional:
        made = [each for each in row.tries or () if each.outcome != Outcome.NOT_RUN or each.fault]
        if any(each.counts for each in made):
            earlier[row.id] = [attempt_of(each) for each in made]
    return earlier


class Recorder:
    """Listens to a sweep's events, and writes its results and findings to the store.

    Each finding is stored provisionally when it is printed, so nothing later can lose it.
    """

    def __init__(
        self,
        writer: RunWriter,
        suppressions: Suppressions,
        announce: Listener,
        why_set_aside: Callable[[Finding], str | None] | None,
    ) -> None:
        """Under `--vary`, `why_set_aside` suppresses findings as a rule would."""
        self._why_set_aside = why_set_aside
        self._writer = writer
        self._announce = announce
        self._suppressions = suppressions
        self.tally = Tally()
        self._notes = ResultNotes(writer.run.remarks or ())
        self._stored_notes = self._notes.notes
        #: The tests that have their final result.
        self.done: set[TestId] = set()
        #: For each suite, how often each of its processes' own leaks comes.
        self.process_leaks: dict[str, dict[str, int]] = defaultdict(dict)
        self._batch_sites: set[object] = set()
        #: The provisional findings of each test, by their sites.
        self._printed: dict[TestId, dict[object, FindingRow]] = defaultdict(dict)
        # The rows that wait for the next `flush`.
        self._results: list[ResultRow] = []
        self._findings: list[FindingRow] = []
        self._newly_printed: list[FindingRow] = []
        self._launches = LaunchRows()

        *final, (provisional_results, provisional_findings) = writer.rows()
        for results, findings in final:
            self._count(results, findings)
        self._earlier = _earlier_attempts(provisional_results)
        for row in provisional_findings:
            self._printed[row.id][row.site] = row

    @property
    def notes(self) -> list[Note]:
        return self._notes.notes

    def __call__(self, event: Event) -> None:
        if isinstance(event, FindingSeen) and not event.work.unrecorded:
            self._on_finding(event)
        elif isinstance(event, TestsDecided) and not event.work.unrecorded:
            self._on_decided(event)

    def _on_finding(self, event: FindingSeen) -> None:
        occurrence = event.occurrence
        test = occurrence.in_test
        row = self._finding_row(event.work, test, as_printed(occurrence, test))
        stored = self._printed[row.id].get(row.site)
        if stored is None or (row.host_stack and not stored.host_stack):
            self._printed[row.id][row.site] = row
            self._newly_printed.append(row)

    def add_commands(self, work: Work, result: BatchResult) -> None:
        """Say how to repeat what a process printed, in case the run stops before attributing it."""
        for occurrence in result.process.occurrences:
            id = (work.tool, work.suite, occurrence.in_test)
            site = (id, occurrence.finding.fingerprint, occurrence.finding.line)
            printed = self._printed.get(id, {}).get(site)
            if printed and not printed.invocation:
                row = replace(printed, log=result.log)
                _add_invocation(row, work, result.info)
                self._printed[id][site] = row
                self._newly_printed.append(row)

    def _on_decided(self, event: TestsDecided) -> None:
        work = event.work
        for found in event.findings:
            row = self._finding_row(work, None, found)
            if row.site not in self._batch_sites:
                self._batch_sites.add(row.site)
                self._findings.append(row)
        for test, facts in event.tests.items():
            result, result_row = self._settle(work, test, facts)
            if result.attempt.process.recorded_launches:
                self._add_launches(result_row, result.attempt)
            self._printed.pop(result_row.id, None)
            self._results.append(result_row)
            self._findings += result.findings

    def _add_launches(self, row: ResultRow, attempt: Attempt) -> None:
        """Add a test's launches. Those from outside any test go with its process's first test."""
        self._launches.add_test(row, attempt.observed.launches)
        outside = attempt.process.outside
        self._launches.add_outside(
            row.tool, row.suite, outside.launches, checked=not outside.troubled
        )
        outside.launches = None

    def store_late_loss(self, where: str, message: str) -> None:
        """Keep the run from passing, since final results cannot be taken back."""
        self._notes.add_late_loss(where, message)
        self._store_notes()

    def add_log(self, gzipped: bytes) -> str:
        return self._writer.add_log(gzipped)

    def flush(self) -> None:
        """Store what has come since the last call. The final rows go whole or not at all."""
        if self._newly_printed:
            self._writer.add([], self._newly_printed, final=False)
        if self._results or self._findings:
            self._store_notes()
            launches = self._launches.take()
            self._writer.add_rows(
                {"results": self._results, "findings": self._findings, **launches}
            )
            self._count(self._results, self._findings)
            self._announce(ResultsStored(self._results, self._findings))
        self._newly_printed = []
        self._results = []
        self._findings = []

    def _store_notes(self) -> None:
        """Store the notes at once, since a resumed run must still have those of its start."""
        if self.notes != self._stored_notes:
            self._stored_notes = self.notes
            self._writer.update(self._writer.run.with_remarks(self.notes))

    def store_unfinished(
        self, work: Work, tests: Mapping[str, TestFacts], why: str, *, stores_every_test: bool
    ) -> None:
        """Store a provisional result for each test of this work that has no final one.

        Without `stores_every_test`, a test that has shown nothing wrong is left out of the run.
        """
        results: list[ResultRow] = []
        findings: list[FindingRow] = []
        for test in work.tests:
            id = (work.tool, work.suite, test)
            facts = tests.get(test) or TestFacts()
            if id in self.done or (id in self._earlier and not facts.counted):
                continue
            if not (stores_every_test or facts.has_evidence or id in self._printed):
                continue
            if not facts.counted:
                not_run = Attempt(Observation(unchecked_reason=why))
                facts = replace(facts, attempts=[*facts.attempts, not_run])
            result, row = self._settle(work, test, _unfinished(facts, _UNATTRIBUTED))
            results.append(row)
            findings += result.findings
        self._writer.add(results, findings, final=False)

    def store_troubled(self, work: Work, tests: Mapping[str, TestFacts]) -> None:
        """Store the tries of tests that wait for a rerun, in case the driver is killed first."""
        if work.unrecorded:
            return
        rows = []
        for test, facts in tests.items():
            if facts.counted:
                _, row = self._settle(work, test, _unfinished(facts, _WAITING))
                rows.append(row)
        if rows:
            self._writer.add(rows, [], final=False)

    def _count(self, results: Sequence[ResultRow], findings: Sequence[FindingRow]) -> None:
        self.tally.add(results, findings)
        self.done.update(row.id for row in results)
        for row in findings:
            if row.test is None:
                self._batch_sites.add(row.site)
            if row.is_process_leak:
                self.process_leaks[row.suite][row.fingerprint] = row.occurrences

    def _finding_row(self, work: Work, test: str | None, found: AttributedFinding) -> FindingRow:
        row = finding_row(work.tool, work.suite, test, found, self._suppressions)
        if self._why_set_aside:
            row.suppressed_by = row.suppressed_by or self._why_set_aside(found.finding)
        if found.batch:
            _add_invocation(row, work, found.batch.info)
        return row

    def _findings_of(self, work: Work, test: str, facts: TestFacts) -> Iterator[FindingRow]:
        yield from folded(self._finding_row(work, test, each) for each in own_findings(facts))
        # These were printed during the test by a process that no search got to look at.
        attributed = facts.cleared | {each.finding.fingerprint for each in facts.findings.values()}
        printed = self._printed.get((work.tool, work.suite, test), {})
        yield from (row for row in printed.values() if row.fingerprint not in attributed)

    def _settle(self, work: Work, test: str, facts: TestFacts) -> tuple[Result, ResultRow]:
        id = (work.tool, work.suite, test)
        attempts = [*self._earlier.get(id, ()), *facts.attempts]
        has_findings = facts.findings or id in self._printed
        findings = list(self._findings_of(work, test, facts)) if has_findings else ()
        result = settle(test, attempts, findings, work.checks.expected, suspected=facts.suspected)
        for found in result.findings:
            if found.kind == Kind.HARDWARE_EXCEPTION:
                found.fails_without_sanitizer = result.fails_without_sanitizer
        self._notes.add(work, test, result)
        row = result_row(work.tool, work.suite, test, result)
        row.tries = tries_of(attempts)
        row.skip_accepted = work.skip_accepted
        row.known_failure = work.known_failure
        row.tried_gpus = facts.tried_gpus
        row.fails_alone = facts.fails_alone
        row.pools_kept = _pools_kept(work, result.attempt.process)
        if not row.complete or row.flaky or row.outcome == Outcome.FAILED:
            _add_invocation(row, work, result.attempt.process)
        return result, row


def _pools_kept(work: Work, process: ProcessInfo) -> bool:
    """Tell whether the settings, or a library of an unknown version, left a pool in the way."""
    left_on = work.checks.keep_pools or bool(process.libraries.unrecognised)
    return left_on and Checks(work.tool).turns_pools_off


def _unfinished(facts: TestFacts, why: str) -> TestFacts:
    """Return facts whose tries count against the test. Only a later try can make it checked."""
    attempts = [replace(each, missing=each.missing or why) for each in facts.attempts]
    return replace(facts, attempts=attempts)


def _add_invocation(row: FindingRow | ResultRow, work: Work, process: ProcessInfo) -> None:
    variation = row.variation if isinstance(row, FindingRow) else None
    row.invocation = invocation_of(work, row.test, process, variation)
    row.command = absolute_command(row.invocation) if row.invocation else None
