"""What every report says about one run. It reads what the verdict stored, and decides nothing."""

from dataclasses import dataclass
from functools import cached_property

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.history import changes as history
from cudasan_batch.queries.history.changes import Change, Status
from cudasan_batch.queries.read import runs as run_contents
from cudasan_batch.queries.read.runs import RunDefect
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ResultRow, RunRow

from .conditions import left_out, passed_over
from .coverage import Coverage
from .gravity import gravest_first
from .notes import run_notes
from .totals import defect_lines, result_lines
from .warnings import run_warnings

_HEADLINES: dict[int | None, str] = {
    Exit.OK: "Passed",
    Exit.FINDINGS: "Failed: findings",
    Exit.UNCHECKED: "Incomplete: not everything was checked",
    Exit.TEST_FAILED: "Failed: tests failed",
}


@dataclass
class Overview:
    store: Store
    run: RunRow

    @property
    def passed(self) -> bool:
        return self.run.exit_code == Exit.OK

    @property
    def outcome(self) -> str:
        if self.run.status == "running":
            return "Running"
        return _HEADLINES.get(self.run.exit_code, "Interrupted")

    @property
    def conditions(self) -> list[str]:
        """What the outcome does not vouch for."""
        accepted = passed_over(self.run, self.active_defects, self.statuses) if self.passed else []
        return [*left_out(self.run), *accepted]

    @property
    def headline(self) -> str:
        """The outcome. A pass never stands without its conditions."""
        if self.passed and self.conditions:
            return f"{self.outcome}, but {', and '.join(self.conditions)}"
        return self.outcome

    @cached_property
    def changes(self) -> list[Change]:
        baseline = self.run.baseline if self.store.has_run(self.run.baseline) else None
        return history.diff(self.store, self.run, baseline)

    @cached_property
    def statuses(self) -> dict[str, Status]:
        return {change.fingerprint: change.status for change in self.changes}

    @property
    def no_longer_seen(self) -> list[Change]:
        return [each for each in self.changes if each.status in (Status.FIXED, Status.NOT_CHECKED)]

    @cached_property
    def _found(self) -> list[RunDefect]:
        """The new ones first."""
        rank = {fingerprint: index for index, fingerprint in enumerate(self.statuses)}
        found = run_contents.defects(self.store, self.run.run_id)
        return sorted(found, key=lambda defect: rank[defect.fingerprint])

    @cached_property
    def defects(self) -> list[RunDefect]:
        return gravest_first(self._found, self.failing)

    @cached_property
    def active_defects(self) -> list[RunDefect]:
        return [defect for defect in self.defects if not defect.suppressed_by]

    def is_new(self, defect: RunDefect) -> bool:
        return self.statuses[defect.fingerprint] in (Status.NEW, Status.REOPENED)

    @property
    def new_first(self) -> list[RunDefect]:
        """`defects`, with the user's own new ones ahead of all others."""
        return sorted(
            self.defects,
            key=lambda d: bool(d.suppressed_by or d.nvidia_library or not self.is_new(d)),
        )

    @cached_property
    def failing(self) -> set[str]:
        """The fingerprints that failed the gate.

        An earlier release's run has only its exit code to go by, and a live or dead run not even
        that. There, unless the code rules it out, every defect counts.
        """
        code = self.run.exit_code
        if self.run.failing is not None and code is not None:
            return set(self.run.failing)
        if code in (Exit.OK, Exit.UNCHECKED, Exit.TEST_FAILED):
            return set()
        active = [each for each in self._found if not each.suppressed_by]
        defects = {each.fingerprint for each in active if not each.is_process_leak}
        if code == Exit.FINDINGS and not defects:
            return {each.fingerprint for each in active}
        return defects

    def test_failed(self, row: ResultRow) -> bool:
        # Earlier releases let any finding explain a failure, so their runs could pass with one.
        return row.outcome == "failed" and not row.faulted and not self.passed

    @cached_property
    def _troubles(self) -> list[ResultRow]:
        return run_contents.troubles(self.store, self.run.run_id)

    @property
    def unchecked(self) -> list[ResultRow]:
        return [row for row in self._troubles if not row.checked]

    @property
    def flaky(self) -> list[ResultRow]:
        return [row for row in self._troubles if row.flaky]

    @property
    def troubles(self) -> dict[str, list[ResultRow]]:
        failed = [row for row in self._troubles if row.checked and self.test_failed(row)]
        return {"unchecked": self.unchecked, "failed": failed, "flaky": self.flaky}

    @property
    def trouble_sections(self) -> dict[str, list[ResultRow]]:
        return {f"{name.capitalize()} tests": rows for name, rows in self.troubles.items()}

    @property
    def problems(self) -> list[str]:
        problems = list(self.run.problems or [])
        if self.run.status == "interrupted" and self.run.source == "sweep":
            problems.append(f"unfinished: `cudasan-batch resume {self.run.run_id}` runs the rest")
        return problems

    @cached_property
    def warnings(self) -> list[str]:
        return run_warnings(self.store, self.run)

    @property
    def notes(self) -> list[str]:
        return run_notes(self.run)

    @cached_property
    def result_counts(self) -> list[run_contents.ResultCount]:
        return run_contents.result_counts(self.store, self.run.run_id)

    @property
    def result_totals(self) -> list[str]:
        return list(result_lines(self.run, self.result_counts, len(self.troubles["failed"])))

    @property
    def defect_totals(self) -> list[str]:
        return list(defect_lines(self.defects, self.statuses, self.no_longer_seen))

    @cached_property
    def coverage(self) -> Coverage | None:
        found = Coverage(self.store, self.run)
        return found if self.run.coverage and found.published else None

    @property
    def totals(self) -> list[str]:
        kernels = self.coverage.totals if self.coverage else []
        return [*self.result_totals, *self.defect_totals, *kernels]
