"""Stores what a sweep finds and decides, as it happens."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.events import Event, FindingSeen, TestsDecided
from cudasan_batch.orchestrator.judge.facts import (
    Attempt,
    AttributedFinding,
    TestState,
    attempts_before_resume,
)
from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.judge.results import judge
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.settings.rules import Suppressions
from cudasan_batch.queries.store.records import Attribution, FindingRow, ResultRow, TestId
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.flags import filters_dropped

from .command_line import absolute_command
from .repeat import invocation_of
from .rows import LaunchRows, finding_row, folded, result_row

_UNATTRIBUTED = "the run stopped before it could be tried again, or its findings attributed"

_WAITING = "it was waiting to be tried again, or for its findings to be attributed"


class Recorder:
    """Each finding is stored provisionally when it is printed, so nothing later can lose it."""

    def __init__(self, writer: RunWriter, suppressions: Suppressions) -> None:
        self._writer, self._suppressions = writer, suppressions
        self.tally = Tally()
        self.notes: set[Note] = set()
        #: The tests that have their final result.
        self.done: set[TestId] = set()
        self._batch_sites: set[object] = set()
        #: Of each suite, how often each of its processes' own leaks comes.
        self.process_leaks: dict[str, dict[str, int]] = defaultdict(dict)
        self._results: list[ResultRow] = []
        self._findings: list[FindingRow] = []
        self._printed: dict[TestId, dict[object, FindingRow]] = defaultdict(dict)
        self._newly_printed: list[FindingRow] = []
        self._launches = LaunchRows()
        *final, (results, findings) = writer.rows()
        for rows in final:
            self._count(*rows)
        self._earlier = {r.id: r for r in results if r.outcome != Outcome.NOT_RUN or r.faulted}
        for row in findings:
            self._printed[row.id][row.site] = row

    def __call__(self, event: Event) -> None:
        if isinstance(event, FindingSeen) and not event.work.unrecorded:
            occurrence, test = event.occurrence, event.occurrence.in_test
            attribution = Attribution.STREAM if test else Attribution.BATCH
            found = AttributedFinding(occurrence.finding, occurrence.count, attribution)
            row = self._finding(event.work, test, found)
            if self._printed[row.id].setdefault(row.site, row) is row:
                self._newly_printed.append(row)
        elif isinstance(event, TestsDecided) and not event.work.unrecorded:
            for row in (self._finding(event.work, None, found) for found in event.findings):
                if row.site not in self._batch_sites:
                    self._batch_sites.add(row.site)
                    self._findings.append(row)
            for test, state in event.tests.items():
                result, findings, attempt = self._rows(event.work, test, state)
                if event.work.checks.coverage and attempt.batch:
                    self._add_launches(result, attempt.observed, attempt.batch.process.outside)
                self._printed.pop(result.id, None)
                self._results.append(result)
                self._findings += findings

    def _add_launches(self, result: ResultRow, observed: Observation, outside: Observation) -> None:
        """Those from outside the tests go with the first test of their process."""
        self._launches.add_test(result, observed.launches)
        launches, outside.launches = outside.launches, None
        self._launches.add_outside(result.tool, result.suite, launches, not outside.troubled)

    def add_log(self, gzipped: bytes) -> str:
        return self._writer.add_log(gzipped)

    def flush(self) -> None:
        """Stores what has come since the last call. The final rows go whole or not at all."""
        if self._newly_printed:
            self._writer.add([], self._newly_printed, final=False)
        if self._results or self._findings:
            rows: dict[str, Sequence[object]] = {
                "results": self._results,
                "findings": self._findings,
            }
            self._writer.add_rows({**rows, **self._launches.take()})
            self._count(self._results, self._findings)
        self._newly_printed, self._results, self._findings = [], [], []

    def store_unfinished(
        self, work: Work, tests: Mapping[str, TestState], why: str, every: bool = True
    ) -> None:
        """A provisional result for each test of this work that has no final one.

        Without `every`, a test against which there is nothing is left out of the run.
        """
        results, findings = [], []
        for test in work.tests:
            id, state = (work.tool, work.suite, test), tests.get(test) or TestState()
            if id in self.done or (id in self._earlier and not state.attempts):
                continue
            troubled = any(each.observed.troubled for each in state.attempts)
            if not (every or troubled or state.findings or state.suspected or id in self._printed):
                continue
            attempts = state.attempts or [Attempt(Observation(unchecked_reason=why))]
            state = replace(state, attempts=attempts)
            result, own = self._provisional(work, test, state, _UNATTRIBUTED)
            results.append(result)
            findings += own
        self._writer.add(results, findings, final=False)

    def store_troubled(self, work: Work, tests: Mapping[str, TestState]) -> None:
        """Their crashes and faults must outlast a driver that is killed before their next try."""
        tried = {test: state for test, state in tests.items() if state.attempts}
        if tried and not work.unrecorded:
            results = [self._provisional(work, *each, _WAITING)[0] for each in tried.items()]
            self._writer.add(results, [], final=False)

    def _provisional(
        self, work: Work, test: str, state: TestState, why: str
    ) -> tuple[ResultRow, list[FindingRow]]:
        attempts = [replace(each, missing=each.missing or why) for each in state.attempts]
        return self._rows(work, test, replace(state, attempts=attempts))[:2]

    def _count(self, results: list[ResultRow], findings: list[FindingRow]) -> None:
        self.tally.add(results, findings)
        self.done.update(row.id for row in results)
        if any(row.needs_pools for row in results):
            self.notes.add(Note(NoteKind.POOLS_NEEDED))
        for row in findings:
            if row.test is None:
                self._batch_sites.add(row.site)
            if row.is_process_leak:
                self.process_leaks[row.suite][row.fingerprint] = row.occurrences

    def _finding(self, work: Work, test: str | None, found: AttributedFinding) -> FindingRow:
        row = finding_row(work.tool, work.suite, test, found, self._suppressions)
        row.invocation = invocation_of(work, test, found.batch)
        row.command = absolute_command(row.invocation) if row.invocation else None
        return row

    def _unattributed(self, id: TestId, state: TestState) -> Iterable[FindingRow]:
        """What was printed during the test by a process that no search got to look at."""
        attributed = state.cleared | {each.finding.fingerprint for each in state.findings.values()}
        printed = self._printed.get(id, {}).values()
        return (row for row in printed if row.fingerprint not in attributed)

    def _rows(
        self, work: Work, test: str, state: TestState
    ) -> tuple[ResultRow, list[FindingRow], Attempt]:
        id, attempts, findings = (work.tool, work.suite, test), state.attempts, []
        if state.findings or id in self._printed:
            findings = folded(self._finding(work, test, each) for each in state.findings.values())
            findings += self._unattributed(id, state)
        if earlier := self._earlier.get(id):
            attempts = [*attempts_before_resume(earlier), *attempts]
        parsed = {each.finding.fingerprint: each.finding for each in state.findings.values()}
        judgement = judge(test, attempts, findings, parsed, work.checks.expected, state.suspected)
        row = result_row(work.tool, work.suite, test, judgement)
        flags = judgement.attempt.batch.process.flags if judgement.attempt.batch else ()
        if flags and filters_dropped(work.checks, flags):
            self.notes.add(Note(NoteKind.FILTERS_DROPPED))
        if not row.complete or row.flaky or row.outcome == Outcome.FAILED:
            row.invocation = invocation_of(work, test, judgement.attempt.batch)
            row.command = absolute_command(row.invocation) if row.invocation else None
        return row, judgement.findings, judgement.attempt
