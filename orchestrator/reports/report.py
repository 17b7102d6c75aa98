"""The content of a run's report. Each layout, such as the terminal's or SARIF, only formats it.

A report reads the verdict that its run stored, and never computes one.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.judge.gate import is_excused, outgrown_rules
from cudasan_batch.orchestrator.runs.command_line import relative_command, submit_command
from cudasan_batch.queries.history.changes import Change, TrendPoint, diff, trend
from cudasan_batch.queries.read import runs
from cudasan_batch.queries.read.defects import Defect, seen_defects, unseen_defects, with_findings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow, TestId, Verdict
from cudasan_batch.workers.model.finding import Kind, Severity
from cudasan_batch.workers.model.test import Outcome

from . import sentences
from .coverage import Coverage
from .owners import Owners
from .rule_blocks import settings_in_use

_TREND_RUNS = 60

_OUTCOMES: dict[int | None, str] = {
    Exit.OK: "Passed",
    Exit.FINDINGS: "Failed: findings",
    Exit.UNCHECKED: "Incomplete: not everything was checked",
    Exit.TEST_FAILED: "Failed: tests failed",
}

#: First the kinds that corrupt memory or end the program, then wrong results, then wasted memory.
_MOST_SEVERE_FIRST = (
    Kind.INVALID_ACCESS,
    Kind.MISALIGNED_ACCESS,
    Kind.HARDWARE_EXCEPTION,
    Kind.MALLOC_FREE,
    Kind.STREAM_ORDER,
    Kind.RACE,
    Kind.BARRIER,
    Kind.UNINITIALIZED_READ,
    Kind.API_ERROR,
    Kind.OTHER,
    Kind.LEAK,
    Kind.UNUSED_MEMORY,
)
_KIND_RANKS: dict[str, int] = {kind: rank for rank, kind in enumerate(_MOST_SEVERE_FIRST)}


def _priority(defect: Defect) -> tuple[int, ...]:
    """Return a defect's sort key.

    Suppressed defects come last, and those inside NVIDIA's libraries just before them. Within each
    group, the defects that fail the run come first, and then the most severe kinds.
    """
    return (
        defect.suppressed_by is not None,
        defect.nvidia_library is not None,
        not defect.fails_run,
        _KIND_RANKS.get(defect.kind, _KIND_RANKS[Kind.OTHER]),
        defect.severity != Severity.ERROR,
    )


def _is_new_in_user_code(defect: Defect) -> bool:
    return defect.is_new and not defect.suppressed_by and not defect.nvidia_library


@dataclass(frozen=True)
class ResultGroup:
    """The results of one category of `Report.to_look_at` that share an outcome and a reason."""

    #: "unchecked", "failed", "flaky" or "excused".
    category: str
    outcome: str
    reason: str | None
    rows: Sequence[ResultRow]


def _group_priority(group: ResultGroup) -> tuple[int, ...]:
    """Return a group's sort key.

    Failures, crashes and time-outs come first, and small groups before large ones, so that one
    crash is not lost among 600 tests that never ran. In a tie, a failure comes last.
    """
    return (
        group.outcome not in (Outcome.TIMEOUT, Outcome.CRASHED, Outcome.FAILED),
        len(group.rows),
        group.outcome == Outcome.FAILED,
    )


def _group_results(categories: Mapping[str, Sequence[ResultRow]]) -> list[ResultGroup]:
    alike: dict[tuple[str, str, str | None], list[ResultRow]] = defaultdict(list)
    for category, rows in categories.items():
        for row in rows:
            alike[category, row.outcome, row.reason].append(row)
    groups = [ResultGroup(*key, rows) for key, rows in alike.items()]
    return sorted(groups, key=_group_priority)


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
        return f"{ending} under {', '.join(self.run.tools)}" if self.run.tools else ending

    @cached_property
    def _caveats(self) -> list[str]:
        """What the run left out and, if it passed, all that it passed in spite of."""
        if not self.passed:
            return list(sentences.left_out(self.run))
        return [
            *sentences.left_out(self.run),
            *sentences.passed_over(self.unsuppressed_defects),
            *sentences.still_open(self.unseen_defects),
            *sentences.excused(self.to_look_at["excused"]),
            *sentences.flaky(self.to_look_at["flaky"]),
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
    def warnings(self) -> list[str]:
        """What a reader must know before trusting the verdict."""
        return sentences.warnings(self._store, self.run)

    @property
    def problems(self) -> list[str]:
        """The reasons, other than its results, why the run cannot pass, such as a missing suite."""
        return sentences.problems(self.run)

    @cached_property
    def notes(self) -> list[str]:
        passing = runs.known_failures_that_passed(self._store, self.run.run_id)
        return [*sentences.passing_again(passing), *sentences.notes(self.run)]

    # The defects.

    @cached_property
    def _changes(self) -> list[Change]:
        baseline = self.run.baseline if self._store.has_run(self.run.baseline) else None
        return diff(self._store, self.run, baseline)

    @cached_property
    def defects(self) -> list[Defect]:
        """The defects that the run showed, the most urgent first."""
        # A defect that appears on more lines than its rule accepts is shown as unsuppressed.
        outgrown = outgrown_rules(self.run)
        defects = [
            replace(defect, suppressed_by=None) if defect.fingerprint in outgrown else defect
            for defect in seen_defects(self._store, self.run, self._changes)
        ]
        return sorted(defects, key=_priority)

    @cached_property
    def known_false_reports(self) -> dict[str, str]:
        """The defects that NVIDIA's release notes call false positives: a reason by fingerprint."""
        return runs.known_false_reports(self._store, self.run.run_id)

    @cached_property
    def unsuppressed_defects(self) -> list[Defect]:
        return [defect for defect in self.defects if not defect.suppressed_by]

    @property
    def defects_new_first(self) -> list[Defect]:
        """`defects`, with the new ones in the user's own code ahead of all others."""
        return sorted(self.defects, key=lambda defect: not _is_new_in_user_code(defect))

    @cached_property
    def unseen_defects(self) -> list[Defect]:
        """The earlier defects that the run did not show. Each is fixed or was not checked."""
        return unseen_defects(self._store, self._changes)

    @cached_property
    def failing(self) -> set[str]:
        """The fingerprints of the defects that fail the run."""
        return {defect.fingerprint for defect in self.defects if defect.fails_run}

    def with_findings(self, defects: Sequence[Defect]) -> list[Defect]:
        """Fill in the findings of these defects, with their stacks.

        Stacks are large, so a layout passes only the defects that it shows.
        """
        return with_findings(self._store, defects)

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
    def to_look_at(self) -> dict[str, list[ResultRow]]:
        """The results that need attention for a reason other than a finding, by category.

        "excused" has the failures that do not fail the run. A "flaky" result may be in another
        category too.
        """
        rows = runs.results_to_look_at(self._store, self.run.run_id)
        unexcused = [row for row in rows if not self.excuse_for(row)]
        return {
            "unchecked": [row for row in unexcused if not row.checked],
            "failed": [row for row in unexcused if row.checked and row.fails_run],
            "flaky": [row for row in rows if row.flaky],
            "excused": [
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
        categories = ("unchecked", "failed", "excused")
        rows = (row for category in categories for row in self.to_look_at[category])
        return [row for row in rows if row.own_failure and not row.known_failure]

    @cached_property
    def result_groups(self) -> list[ResultGroup]:
        return _group_results(self.to_look_at)

    def groups_of(self, category: str) -> list[ResultGroup]:
        return [group for group in self.result_groups if group.category == category]

    @cached_property
    def results(self) -> list[ResultRow]:
        return runs.results(self._store, self.run.run_id)

    @cached_property
    def brief_results(self) -> list[runs.BriefResult]:
        """All results, in a form that is much faster to read than `results`."""
        return runs.brief_results(self._store, self.run.run_id)

    @cached_property
    def findings_by_test(self) -> dict[TestId, list[FindingRow]]:
        """The unsuppressed findings, without their stacks."""
        by_test = defaultdict(list)
        outgrown = outgrown_rules(self.run)
        for row in runs.unsuppressed_findings(self._store, self.run.run_id, outgrown):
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
        return sentences.verdict_counts(self._result_counts)

    @property
    def result_totals(self) -> list[str]:
        failed = len(self.to_look_at["failed"])
        return sentences.result_totals(self.run, self._result_counts, failed)

    @property
    def defect_totals(self) -> list[str]:
        return sentences.defect_totals(self.defects, self.unseen_defects)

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
        return trend(self._store, self.run, _TREND_RUNS)

    def settings_path(self) -> Path:
        return settings_in_use(self._store, self.run)

    @property
    def sweep_command(self) -> str | None:
        return submit_command(self.run)

    def runs_that_saw(self, defects: Iterable[Defect]) -> dict[str, RunRow]:
        """Return the runs that first and last saw these defects, by their ids."""
        named = {run_id for defect in defects for run_id in (defect.first_run, defect.last_run)}
        return {run.run_id: run for run in self._store.runs if run.run_id in named}
