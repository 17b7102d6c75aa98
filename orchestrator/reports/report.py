"""The content of a run's report. Each layout, such as the terminal's or SARIF, only formats it.

A report reads the verdict that its run stored, and never computes one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.judge.gate import is_excused, is_unexpectedly_flaky, outgrown_rules
from cudasan_batch.orchestrator.runs.command_line import relative_command, submit_command
from cudasan_batch.queries.history.branches import base_runs
from cudasan_batch.queries.history.changes import Change, Status, TrendPoint, diff, trend
from cudasan_batch.queries.read import runs
from cudasan_batch.queries.read.defects import (
    Defect,
    seen_defects,
    source_frames,
    unseen_defects,
    with_findings,
)
from cudasan_batch.queries.read.returns import Return, last_returns
from cudasan_batch.queries.read.skips import Skips, skips
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow, TestId, Verdict
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Outcome

from . import notes, sentences
from .coverage import Coverage
from .notes import Topic
from .order import Group, Order, in_order
from .owners import Owners
from .result_groups import Category, ResultGroup, group_results
from .rule_blocks import settings_in_use
from .top_notes import top_notes
from .totals import defect_totals, result_totals, verdict_counts

#: Later defects come without their host stacks and records, so that a file stays small.
DETAILED_DEFECTS = 2000
_RECENT_RUNS = 60

_OUTCOMES: dict[int | None, str] = {
    Exit.OK: "Passed",
    Exit.FINDINGS: "Failed: findings",
    Exit.UNCHECKED: "Failed: not everything was checked",
    Exit.TEST_FAILED: "Failed: tests failed",
}


def repeat_command(
    what: Defect | FindingRow | ResultRow, root: str | None, *, here: bool = False
) -> str | None:
    """Return the command that repeats a defect, a finding or a result, from a checkout's root.

    With `here`, the command may name a program by its path on this machine.
    """
    if what.invocation is None:
        return None
    kind = None if isinstance(what, ResultRow) else what.kind
    return relative_command(what.invocation, root, kind, here=here)


def verify_command(defect: Defect, last_run: RunRow) -> str | None:
    """Return the command that checks a fix. The demo and an import do not tell how tests run."""
    can_run = defect.invocation or last_run.submitted
    return f"cudasan-batch verify {defect.fingerprint}" if can_run else None


class Report:
    """One run's verdict, defects and results. Each is read from the store when first needed."""

    def __init__(self, store: Store, run: RunRow) -> None:
        self._store = store
        self.run = run

    # The verdict.

    @property
    def passed(self) -> bool:
        return self.run.exit_code == Exit.OK

    @property
    def is_running(self) -> bool:
        return self.run.status == "running"

    @property
    def outcome(self) -> str:
        """How the run ended, and under which tools."""
        ending = "Running" if self.is_running else _OUTCOMES.get(self.run.exit_code, "Interrupted")
        tools = self.run.tools or ()
        named = [tool for tool in tools if tool in self._failing_tools] or tools
        return f"{ending} under {', '.join(named)}" if named else ending

    @cached_property
    def _failing_tools(self) -> set[str]:
        """The tools whose results gave the run its exit code. A problem is of no single tool."""
        if self.run.exit_code == Exit.FINDINGS:
            return {tool for defect in self.defects if defect.fails_run for tool in defect.tools}
        if self.run.exit_code == Exit.UNCHECKED and not self.run.problem_notes:
            return {row.tool for row in self.to_look_at[Category.UNCHECKED]}
        if self.run.exit_code == Exit.TEST_FAILED:
            flaky = self.to_look_at[Category.FLAKY] if self.run.fail_on_flaky else []
            failed = [*self.to_look_at[Category.FAILED], *filter(is_unexpectedly_flaky, flaky)]
            return {row.tool for row in failed}
        return set()

    @cached_property
    def _caveats(self) -> list[str]:
        """What the run left out and, if it passed, all that it passed in spite of."""
        if not self.passed:
            return list(sentences.left_out(self.run))
        return [
            *sentences.left_out(self.run),
            *sentences.passed_over(self.unsuppressed_defects),
            *sentences.still_open(self.unseen_defects),
            *sentences.excused(self.to_look_at[Category.EXCUSED]),
            *sentences.flaky(self.to_look_at[Category.FLAKY]),
            *sentences.needed_earlier_tests(self.run),
        ]

    @property
    def checked_less(self) -> list[str]:
        """The ways in which the run checked less than its baseline."""
        return sentences.less_checking(self.run)

    @property
    def conditions(self) -> list[str]:
        """All caveats to the outcome, as phrases that can follow "Passed, but"."""
        return [*self.checked_less, *self._caveats]

    @property
    def headline(self) -> str:
        """The outcome in one line.

        A pass is followed by all of `conditions`, and any other outcome only by `checked_less`.
        """
        if self.passed and self.conditions:
            return f"{self.outcome}, but {', and '.join(self.conditions)}"
        return ", and ".join([self.outcome, *self.checked_less])

    @cached_property
    def top_notes(self) -> list[str]:
        """What a reader must know before trusting the verdict."""
        return top_notes(self._store, self.run)

    @property
    def problems(self) -> list[str]:
        """The reasons, other than its results, why the run cannot pass, such as a missing suite."""
        return sentences.problems(self.run)

    @property
    def obstacles(self) -> list[str]:
        """The run's problems, and for a run that is still going, a sentence that says so."""
        return [*self.problems, sentences.UNFINISHED] if self.is_running else self.problems

    @property
    def reasons(self) -> list[str]:
        """Why the run did not pass. The list is empty exactly when it did."""
        if self.passed:
            return []
        numbers = {category: len(rows) for category, rows in self.to_look_at.items()}
        numbers[Category.FLAKY] = sum(map(is_unexpectedly_flaky, self.to_look_at[Category.FLAKY]))
        reasons = sentences.failure_reasons(self.run, len(self.failing), numbers)
        return list(reasons) or [self.outcome]

    def _notes_on(self, topics: Iterable[Topic]) -> list[str]:
        passing = runs.known_failures_that_passed(self._store, self.run.run_id)
        return [*notes.passing_again(passing), *notes.notes(self.run, set(topics))]

    @property
    def notes(self) -> list[str]:
        return self._notes_on(Topic)

    @property
    def notes_that_matter(self) -> list[str]:
        """The notes, without those on pools, leaks and time that explain nothing in this run."""
        outcomes = {group.outcome for group in self.result_groups}
        was_cut_short = self.run.status == "interrupted" or bool(self.run.left_out)
        matters = {
            Topic.POOLS: not outcomes.isdisjoint({Outcome.FAILED, Outcome.CRASHED}),
            Topic.LEAKS: any(change.kind == Kind.LEAK for change in self._changes),
            Topic.TIME: was_cut_short or Outcome.TIMEOUT in outcomes,
        }
        return self._notes_on(topic for topic in Topic if matters[topic])

    # The defects.

    @cached_property
    def _changes(self) -> list[Change]:
        baseline = self.run.baseline if self._store.has_run(self.run.baseline) else None
        return diff(self._store, self.run, baseline)

    @cached_property
    def order(self) -> Order:
        # A defect that appears on more lines than its rule accepts is shown as unsuppressed.
        outgrown = outgrown_rules(self.run)
        defects = [
            replace(defect, suppressed_by=None) if defect.fingerprint in outgrown else defect
            for defect in seen_defects(self._store, self.run, self._changes)
        ]
        return in_order(defects, partial(source_frames, self._store))

    @property
    def defects(self) -> Sequence[Defect]:
        """The defects that the run showed, in the order in which to fix them."""
        return self.order.defects

    def group_of(self, defect: Defect) -> Group | None:
        """Return the defects that may have the same cause as this one, if there are any."""
        return self.order.groups.get(defect.fingerprint)

    @cached_property
    def known_false_reports(self) -> dict[str, str]:
        """The defects that NVIDIA's release notes call false positives: a reason by fingerprint."""
        return runs.known_false_reports(self._store, self.run.run_id)

    @cached_property
    def unsuppressed_defects(self) -> list[Defect]:
        return [defect for defect in self.defects if not defect.suppressed_by]

    @cached_property
    def unseen_defects(self) -> list[Defect]:
        """The earlier defects that the run did not show. Each is fixed or was not checked."""
        return unseen_defects(self._store, self._changes)

    @cached_property
    def failing(self) -> set[str]:
        """The fingerprints of the defects that fail the run."""
        return {defect.fingerprint for defect in self.defects if defect.fails_run}

    def with_findings(self, defects: Sequence[Defect], *, whole: bool = True) -> list[Defect]:
        """Fill in the findings of these defects. Only `whole` ones have host stacks and records.

        Findings are large, so a layout passes only the defects that it shows.
        """
        return with_findings(self._store, defects, whole=whole)

    def in_detail(self, defects: Sequence[Defect]) -> list[Defect]:
        """Fill in the owners and the findings of a whole list, for a file that has every defect."""
        defects = self.with_owners(defects)
        return [
            *self.with_findings(defects[:DETAILED_DEFECTS]),
            *self.with_findings(defects[DETAILED_DEFECTS:], whole=False),
        ]

    def verify_command(self, defect: Defect) -> str | None:
        return verify_command(defect, self.last_run_of(defect))

    def returns(self, defects: Sequence[Defect]) -> dict[str, Return]:
        """Return the last return of each of these defects that came back in a recent run."""
        if not defects:
            return {}
        history = [*base_runs(self._store, self.run)[-_RECENT_RUNS:], self.run]
        found = last_returns(self._store, history, defects)
        for defect in defects:
            last = found.get(defect.fingerprint)
            # A defect also reopens without a pause, when the rule that suppressed it ends.
            if defect.status is Status.REOPENED and not (last and last.run is self.run):
                found[defect.fingerprint] = Return(self.run, commits=None)
        return found

    def last_run_of(self, defect: Defect) -> RunRow:
        """Return the run whose findings describe the defect."""
        return self._runs[defect.last_run] if defect.is_unseen else self.run

    def first_run_of(self, defect: Defect) -> RunRow:
        return self._runs.get(defect.first_run, self.run)

    @cached_property
    def _runs(self) -> dict[str, RunRow]:
        return {run.run_id: run for run in self._store.runs_and_damaged}

    def with_owners(self, defects: Sequence[Defect]) -> list[Defect]:
        """Fill in the owner, the issue and the bisection of the defects that a layout shows."""
        return self._owners.assign(defects)

    @cached_property
    def _owners(self) -> Owners:
        return Owners(self._store, self.run)

    @property
    def owner_problems(self) -> list[str]:
        """Why owners, issues or bisections may be missing."""
        return self._owners.problems

    # The results.

    @cached_property
    def to_look_at(self) -> dict[Category, list[ResultRow]]:
        """The results that need attention for a reason other than a finding, by category."""
        rows = runs.results_to_look_at(self._store, self.run.run_id)
        unexcused = [row for row in rows if not self.excuse_for(row)]
        return {
            Category.UNCHECKED: [row for row in unexcused if not row.checked],
            Category.FAILED: [row for row in unexcused if row.checked and row.fails_run],
            Category.FLAKY: [row for row in rows if row.flaky],
            Category.EXCUSED: [
                replace(row, reason=self.excuse_for(row)) for row in rows if self.excuse_for(row)
            ],
        }

    @cached_property
    def _failed_before(self) -> set[int]:
        return set(self.run.failed_before or ())

    def excuse_for(self, row: ResultRow) -> str | None:
        """Say how a test went wrong and why the run may pass anyway. None if it is not excused."""
        if not is_excused(row, self._failed_before):
            return None
        why = f"known failure: {row.known_failure}" if row.known_failure else "as in the baseline"
        return f"{row.reason or row.outcome} ({why})"

    @property
    def failures_without_a_rule(self) -> list[ResultRow]:
        """The failures that have no `known_failure` in the settings, and that one would excuse."""
        categories = (Category.UNCHECKED, Category.FAILED, Category.EXCUSED)
        rows = (row for category in categories for row in self.to_look_at[category])
        return [row for row in rows if row.own_failure and not row.known_failure]

    @cached_property
    def result_groups(self) -> list[ResultGroup]:
        return group_results(self.to_look_at)

    def groups_of(self, category: Category) -> list[ResultGroup]:
        return [group for group in self.result_groups if group.category == category]

    @cached_property
    def skips(self) -> list[Skips]:
        """The skipped tests by their reason, the most common first."""
        if Verdict.SKIPPED not in self.verdict_counts:
            return []
        return skips(self._store, self.run.run_id)

    @cached_property
    def results(self) -> list[ResultRow]:
        return runs.results(self._store, self.run.run_id)

    @cached_property
    def brief_results(self) -> list[runs.BriefResult]:
        """All results, in a form that is much faster to read than `results`."""
        return runs.brief_results(self._store, self.run.run_id)

    @cached_property
    def findings_by_test(self) -> dict[TestId, list[FindingRow]]:
        """The unsuppressed findings in the order of `defects`, without their host stacks."""
        by_test = defaultdict(list)
        outgrown = outgrown_rules(self.run)
        rows = runs.unsuppressed_findings(self._store, self.run.run_id, outgrown)
        positions = {defect.fingerprint: position for position, defect in enumerate(self.defects)}
        for row in sorted(rows, key=lambda row: positions[row.fingerprint]):
            by_test[row.id].append(row)
        return dict(by_test)

    def log_location(self, log: str) -> str:
        return self._store.where(log)

    # The totals.

    @cached_property
    def _result_counts(self) -> list[runs.ResultCount]:
        return runs.result_counts(self._store, self.run.run_id)

    @property
    def verdict_counts(self) -> dict[Verdict, int]:
        return verdict_counts(self._result_counts)

    @property
    def result_totals(self) -> list[str]:
        failed = len(self.to_look_at[Category.FAILED])
        return result_totals(self.run, self._result_counts, failed)

    @property
    def defect_totals(self) -> list[str]:
        return defect_totals(self.defects, self.unseen_defects)

    @cached_property
    def coverage(self) -> Coverage | None:
        coverage = Coverage(self._store, self.run)
        return coverage if self.run.coverage and coverage.is_published else None

    @property
    def totals(self) -> list[str]:
        kernel_totals = self.coverage.totals if self.coverage else []
        return [*self.result_totals, *self.defect_totals, *kernel_totals]

    # What was checked, and where.

    @cached_property
    def commits(self) -> str | None:
        """A line that names the run's commit, or the range of commits since the previous run."""
        return sentences.commits(self._store, self.run)

    @cached_property
    def platforms(self) -> list[str]:
        return runs.platforms(self._store, self.run.run_id)

    @cached_property
    def trend(self) -> list[TrendPoint]:
        return trend(self._store, self.run, _RECENT_RUNS)

    def settings_path(self) -> Path:
        return settings_in_use(self._store, self.run)

    @property
    def sweep_command(self) -> str | None:
        return submit_command(self.run)
