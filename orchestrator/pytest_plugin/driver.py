"""The process that runs the sweep for `pytest --cudasan`. Its argument is its connection.

While pytest imports the tests, it starts its workers, their canaries and their fork servers.
"""

import gc
import os
import sys
import threading
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.api import RunResult, run_resolved
from cudasan_batch.orchestrator.errors import Exit, UsageError
from cudasan_batch.orchestrator.reports.formatting import printable
from cudasan_batch.orchestrator.reports.report import Report
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ResultRow, Verdict
from cudasan_batch.workers.model.errors import NotFound, OptionError
from cudasan_batch.workers.model.note import NoteKind
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Group, Outcome
from cudasan_batch.workers.suites.masking import as_listed
from cudasan_batch.workers.suites.model import Collection

from .decisions import Decider, as_it_ran
from .messages import Decision, End, Refusal, Remark, Selection, Showing, Start
from .request import likely_batches, projects_store, result_counts, settings_for

_OTHER_TOOLS = "its suite is only for other tools"


def _is_plain(row: ResultRow) -> bool:
    """Tell whether nothing that the verdict decides can change how pytest shows a result."""
    ended_well = row.outcome in (Outcome.PASSED, Outcome.SKIPPED)
    return ended_well and bool(row.checked) and row.verdict != Verdict.FINDINGS and not row.flaky


class _Sweep:
    def __init__(self, connection: Connection, start: Start) -> None:
        self._connection = connection
        self._selection: Future[Selection] = Future()
        self._stop = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

        self._start = start
        self._is_stored = projects_store() is not None
        self._settings = settings_for(start, self._collection)
        #: The groups that have had a result, by their id().
        self._groups: dict[int, Group] = {}
        #: pytest's name for each test, by its name in the store, where secrets are masked.
        self._names: dict[str, str] = {}
        #: Each test's final results so far.
        self._rows: dict[str, list[ResultRow]] = defaultdict(list)
        self._announced: set[str] = set()
        self._failures: set[str | None] = set()
        self._has_begun = False

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            selection = self._connection.recv()
            if selection:
                self._selection.set_result(selection)
                self._connection.recv()
        if self._selection.done():
            self._stop.set()
        else:  # This makes the sweep discard its run.
            self._selection.set_exception(NotFound("pytest ended before it had tests to run"))

    def _collection(self) -> Collection:
        return self._selection.result().collection

    @cached_property
    def _result_counts(self) -> Counter[str]:
        return result_counts(self._settings, self._collection())

    def _send(self, message: list[Decision] | Remark) -> None:
        with suppress(OSError):  # pytest is gone, and `_listen` is stopping the sweep.
            self._connection.send(message)

    def _remark(self, text: str) -> None:
        self._send(Remark(printable(self._settings.secrets.mask(text))))

    def _name_of(self, stored: str) -> str:
        return self._names.get(stored, stored)

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.Incident(message):
                self._remark(message)
            case events.BatchStarted():
                self._has_begun = True
            case events.TestsDecided(work) if id(work.group) not in self._groups:
                self._learn_names(work.group)
            case events.ResultsStored():
                self._announce_plain_tests(event)
                self._count_failures(event)

    def _learn_names(self, group: Group) -> None:
        self._groups[id(group)] = group
        for test in group.tests:
            for stored in (test.name, self._settings.secrets.mask(test.name)):
                self._names[stored] = as_listed(test).name

    def _announce_plain_tests(self, event: events.ResultsStored) -> None:
        """Let pytest show its progress. Every other test has to wait for the verdict."""
        decisions = []
        for row in event.results:
            test = self._name_of(row.test)
            rows = self._rows[test]
            rows.append(row)
            if len(rows) == self._result_counts[test] and all(map(_is_plain, rows)):
                decisions.append(as_it_ran(test, rows))
                self._announced.add(test)
        if decisions:
            self._send(decisions)

    def _count_failures(self, event: events.ResultsStored) -> None:
        """Stop for `-x`. Only what no baseline can excuse counts."""
        fail_on = self._settings.fail_on
        for row in event.results:
            may_be_excused = row.own_failure and (row.known_failure or fail_on == "new")
            if (row.fails_run or not row.checked) and not may_be_excused:
                self._failures.add(row.test)
        for finding in event.findings:
            if fail_on == "any" and not (finding.suppressed_by or finding.is_process_leak):
                self._failures.add(finding.test)
        if 0 < self._selection.result().max_failures <= len(self._failures - {None}):
            self._stop.set()

    def run(self) -> End | Refusal:
        guess = partial(likely_batches, self._start)
        result = run_resolved(self._settings, self._on_event, self._stop, guess)
        store = Store(result.store, self._remark, refresh=False)
        report = Report(store, store.run(result.run_id))
        notes = report.run.remarks or ()
        obstacles = [note.detail or "" for note in notes if note.kind == NoteKind.STOPPED]
        if obstacles and not (self._has_begun or self._stop.is_set()):
            return Refusal("; ".join(obstacles))
        return self._end(result, report)

    def _end(self, result: RunResult, report: Report) -> End:
        decider = Decider(report, result.store)
        rows_by_test = defaultdict(list)
        for row in report.results:
            rows_by_test[self._name_of(row.test)].append(row)
        was_stopped = result.exit_code is Exit.INTERRUPTED
        decisions = []
        for test, rows in rows_by_test.items():
            if was_stopped and not decider.has_defects(rows[0].test):
                rows = self._troubled_before_the_stop(test)
            if rows and test not in self._announced:
                decisions.append(decider.decide(test, rows))
        decisions += [
            Decision(test.name, Showing.AS_IT_RAN, Outcome.SKIPPED, _OTHER_TOOLS)
            for test in self._collection().tests
            if not self._result_counts[test.name]
        ]
        run = f" (run {result.run_id})" if self._is_stored else ""
        lines = [*report.top_notes, *report.totals, report.headline + run]
        passed = not result.exit_code
        return End(decisions, passed, decider.trouble(), [printable(line) for line in lines])

    def _troubled_before_the_stop(self, test: str) -> list[ResultRow]:
        """Return a test's final results that went wrong. What the stop left undone is no error."""
        return [row for row in self._rows.get(test, ()) if row.fails_run or not row.checked]


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    last_message: End | Refusal
    try:
        last_message = _Sweep(connection, connection.recv()).run()
    except (UsageError, StoreError, NotFound, OptionError) as error:
        last_message = Refusal(printable(Secrets(os.environ).mask(str(error))))
    with suppress(OSError):
        connection.send(last_message)
    gc.freeze()  # pytest waits for this process, and a last collection of garbage is slow.


if __name__ == "__main__":
    main()
