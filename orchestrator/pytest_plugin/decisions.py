"""Says how pytest shows each test of a run. It reads the stored verdict, and computes none."""

import gzip
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cudasan_batch.orchestrator.judge.gate import is_unexpectedly_flaky
from cudasan_batch.orchestrator.reports.defect_text import entry_lines
from cudasan_batch.orchestrator.reports.explanation import explain
from cudasan_batch.orchestrator.reports.formatting import printable
from cudasan_batch.orchestrator.reports.report import Report, repeat_command
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.records import ResultRow
from cudasan_batch.workers.model.attempt import BAD_OUTCOMES
from cudasan_batch.workers.model.test import Outcome

from .messages import Decision, Showing

_LOG_LINES = 30
_STARTED = "##cudasan## started "
#: These lines of a log are test events, or the frames of pytest and our plugin in a crash's stack.
_OF_NO_USE = re.compile(r'##cudasan##|^  File ".*(?:/_?pytest/|/pluggy/|/cudasan_pytest|<frozen )')


def as_it_ran(test: str, rows: Sequence[ResultRow]) -> Decision:
    """Show a test that passed or skipped under every tool."""
    row = next((row for row in rows if row.outcome == Outcome.PASSED), rows[0])
    return _decision(test, Showing.AS_IT_RAN, row, row.reason or "")


def _decision(test: str, showing: Showing, row: ResultRow, summary: str, *texts: str) -> Decision:
    text = printable("\n\n".join(filter(None, texts)))
    seconds = row.duration_s or 0.0
    return Decision(test, showing, Outcome(row.outcome), printable(summary), text, seconds)


def _first(rows: Sequence[ResultRow], holds: Callable[[ResultRow], object]) -> ResultRow | None:
    return next(filter(holds, rows), None)


def _why_unchecked(row: ResultRow) -> str:
    return f"unchecked under {row.tool}: {row.reason or row.outcome}"


class Decider:
    def __init__(self, report: Report, store: Path) -> None:
        self._report = report
        self._store = store

    @cached_property
    def _defects(self) -> dict[str | None, list[Defect]]:
        """The defects that fail the run, as each test showed them. None stands for no one test."""
        report = self._report
        failing = [defect for defect in report.defects if defect.fails_run]
        defects = {each.fingerprint: each for each in report.with_owners(failing)}
        # Only these few findings come with their host stacks.
        whole = {row.site: row for each in report.with_findings(failing) for row in each.findings}
        by_test: dict[str | None, dict[str, Defect]] = defaultdict(dict)
        for rows in report.findings_by_test.values():
            for row in rows:
                if defect := defects.get(row.fingerprint):
                    own = replace(defect, findings=[whole.get(row.site, row)])
                    by_test[row.test].setdefault(row.fingerprint, own)
        return {test: list(each.values()) for test, each in by_test.items()}

    def _entries(self, test: str | None) -> Iterator[str]:
        for defect in self._defects.get(test, ()):
            yield "\n".join(text for text, _ in entry_lines(defect, self._report, here=True))

    def has_defects(self, test: str) -> bool:
        return test in self._defects

    def trouble(self) -> str:
        """Return what keeps the run from passing, and belongs to no test."""
        entries = [f"a defect that no single test caused\n{each}" for each in self._entries(None)]
        return printable("\n\n".join([*self._report.problems, *entries]))

    def decide(self, test: str, rows: Sequence[ResultRow]) -> Decision:
        """`rows` has the test's result under each tool, and `test` is pytest's name for it."""
        report = self._report
        unexcused = [row for row in rows if not report.excuse_for(row)]
        unchecked = _first(unexcused, lambda row: not row.checked)
        if self.has_defects(rows[0].test):
            return self._with_defects(test, rows, unchecked)
        if failed := _first(unexcused, lambda row: row.checked and row.fails_run):
            return _decision(test, Showing.AS_IT_RAN, failed, failed.reason or "failed")
        if unchecked:
            why = _why_unchecked(unchecked)
            return _decision(test, Showing.ERROR, unchecked, why, why, *self._details(unchecked))
        flaky = _first(rows, is_unexpectedly_flaky)
        if flaky and report.run.fail_on_flaky:
            return _decision(test, Showing.FAILURE, flaky, f"flaky: {flaky.reason}")
        if accepted := _first(rows, lambda row: row.outcome in BAD_OUTCOMES):
            why = report.excuse_for(accepted) or accepted.reason or accepted.outcome
            return _decision(test, Showing.EXCUSED, accepted, why)
        return as_it_ran(test, rows)

    def _with_defects(
        self, test: str, rows: Sequence[ResultRow], unchecked: ResultRow | None
    ) -> Decision:
        first = self._defects[rows[0].test][0]
        row = _first(rows, lambda row: row.tool == first.tool) or rows[0]
        headline = explain(first.findings[0].finding, first.root).headline
        also = _why_unchecked(unchecked) if unchecked else ""
        return _decision(test, Showing.FAILURE, row, headline, *self._entries(row.test), also)

    def _details(self, row: ResultRow) -> Iterator[str]:
        """Yield the repeat command and the end of the log, which may not outlast pytest."""
        command = repeat_command(row, self._report.run.root, here=True)
        if command:
            yield f"repeat  {command}"
        if row.log and row.outcome in BAD_OUTCOMES:
            log = gzip.decompress((self._store / row.log).read_bytes()).decode(errors="replace")
            _, _, from_last_test = log.rpartition(_STARTED)
            lines = [
                line
                for line in from_last_test.splitlines()[1:]
                if line and not _OF_NO_USE.search(line)
            ]
            yield "\n".join(["The end of its log:", *lines[-_LOG_LINES:]])
