"""The defects of one run, and the findings that describe them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import starmap
from typing import Any

from cudasan_batch.queries.history.changes import Change, DefectRow, Status
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import Attribution, FindingRow, RunRow
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.invocation import Invocation

from .bisections import Bisection

_UNSEEN = (Status.FIXED, Status.NOT_CHECKED, Status.CLOSED)

#: The first finding in this order describes its defect.
_BEST_FIRST = (
    "suppressed_by IS NOT NULL, attribution <> 'confirmed', line, argument IS NULL, suite, test"
)
#: DuckDB takes a long list much faster as JSON than as a Python list.
_WANTED_FINDINGS = """findings SEMI JOIN (
    SELECT unnest(
        from_json($wanted, '[{"run_id": "TEXT", "fingerprint": "TEXT"}]'), recursive := true)
) USING (run_id, fingerprint)"""
_ONCE_SUPPRESSED = "a rule, when it was last seen"


@dataclass(frozen=True, kw_only=True, slots=True)
class Defect:
    """The findings that share a fingerprint, as the run `last_run` showed them.

    A run can have 20,000 defects, so the costly fields are filled in only for those that are
    shown. The comment above each group of fields names the function that does so.
    """

    fingerprint: str
    tool: str
    kind: str
    severity: str
    function: str | None
    file: str | None
    line: int | None
    #: The root of the checkout that `last_run` swept.
    root: str | None
    #: The rule that accepts it. This is None unless every one of its findings is suppressed.
    suppressed_by: str | None

    # A defect that a report's run did not see has none of these.
    #: "read", "write" or "atomic".
    access: str | None = None
    occurrences: int = 0
    tests: Sequence[str] = ()
    suites: Sequence[str] = ()
    tools: Sequence[str] = ()
    lines: Sequence[int] = ()
    #: Whether it is only a leak that comes once in every process, whichever tests that runs.
    is_process_leak: bool = False
    #: The library of NVIDIA's that every one of its findings lies inside.
    nvidia_library: str | None = None
    #: A fault that came before every one of its findings, and that may be their cause.
    after_fault: str | None = None

    # What became of it in a report's run.
    status: Status | None = None
    fails_run: bool = False
    first_run: str
    last_run: str
    #: Why it does not count as fixed, although it was not seen.
    not_checked: str | None = None
    #: The lines that make a known defect new.
    new_lines: Sequence[int] = ()

    # Its findings with their stacks, from `with_findings` or `defect_detail`.
    findings: Sequence[FindingRow] = ()

    # Who takes it on, from `Owners.assign` in the reports.
    owner: str | None = None
    issue: str | None = None
    bisection: Bisection | None = None

    # Its history over all runs, from `defect_detail`.
    #: The `status` of the view `defects`. It is None if no main branch has shown the defect.
    state: str | None = None
    runs: int = 0
    first_seen: datetime | None = None
    first_commit: str | None = None
    last_seen: datetime | None = None
    last_commit: str | None = None
    introduced_in: str | None = None
    fixed_run: str | None = None
    fixed_at: datetime | None = None
    fixed_in: str | None = None
    seen_rate: float | None = None
    closed_reason: str | None = None
    gpus: Sequence[str] | None = None
    driver_versions: Sequence[str] | None = None
    sanitizer_versions: Sequence[str] | None = None

    @property
    def invocation(self) -> Invocation | None:
        """What repeats it, once its findings are filled in."""
        return self.findings[0].invocation if self.findings else None

    @property
    def is_new(self) -> bool:
        return self.status in (Status.NEW, Status.REOPENED)

    @property
    def is_unseen(self) -> bool:
        """Whether only earlier runs showed it, and not the run of the report."""
        return self.status in _UNSEEN


def grouped_findings(store: Store, run_id: str, fingerprint: str | None = None) -> list[Row]:
    """Return the fields that a run's findings give each of its defects, or just one of them."""
    _, rows = store.findings([run_id]).table(
        f"""WITH chosen AS NOT MATERIALIZED (
                FROM findings WHERE $fingerprint::TEXT IS NULL OR fingerprint = $fingerprint
            ), best AS (
                SELECT DISTINCT ON (fingerprint)
                       fingerprint, tool, kind, severity, function, file, line, suppressed_by,
                       access
                FROM chosen ORDER BY {_BEST_FIRST}
            ), together AS (
                SELECT fingerprint, sum(occurrences) AS occurrences,
                       list_sort(list_distinct(list(test))) AS tests,
                       list_sort(list_distinct(list(suite))) AS suites,
                       list_sort(list_distinct(list(tool))) AS tools,
                       list_sort(list_distinct(list(line))) AS lines,
                       bool_and(suppressed_by IS NOT NULL
                                OR (test IS NULL AND kind = 'leak' AND severity = 'warning'))
                           AND bool_or(suppressed_by IS NULL) AS is_process_leak,
                       CASE WHEN bool_and(nvidia_library IS NOT NULL)
                            THEN min(nvidia_library) END AS nvidia_library,
                       CASE WHEN bool_and(after_fault IS NOT NULL)
                            THEN min(after_fault) END AS after_fault
                FROM chosen GROUP BY fingerprint
            )
            FROM best JOIN together USING (fingerprint)""",
        fingerprint=fingerprint,
    )
    return rows


def _failing(run: RunRow, defects: Iterable[Row]) -> set[str]:
    if run.exit_code is not None:
        return set(run.failing or ())
    # The run is live or was killed, so it has no verdict that could let a defect pass.
    return {
        defect["fingerprint"]
        for defect in defects
        if not defect["suppressed_by"] and not defect["is_process_leak"]
    }


def seen_defects(store: Store, run: RunRow, changes: Sequence[Change]) -> list[Defect]:
    """Return the defects that a run showed, in no order. `changes` is its `diff`."""
    changes_by_fingerprint = {change.fingerprint: change for change in changes}
    rows = grouped_findings(store, run.run_id)
    failing = _failing(run, rows)
    defects = []
    for row in rows:
        change = changes_by_fingerprint[row["fingerprint"]]
        defect = Defect(
            **row,
            root=run.root,
            status=change.status,
            fails_run=change.fingerprint in failing,
            first_run=change.first_run,
            last_run=run.run_id,
            new_lines=change.new_lines,
        )
        defects.append(defect)
    return defects


def unseen_defects(store: Store, changes: Sequence[Change]) -> list[Defect]:
    """Return the earlier defects that a run did not show. `changes` is its `diff`."""
    roots = {run.run_id: run.root for run in store.runs}
    return [
        Defect(
            fingerprint=change.fingerprint,
            tool=change.tool,
            kind=change.kind,
            severity=change.severity,
            function=change.function,
            file=change.file,
            line=change.line,
            root=roots.get(change.last_run),
            suppressed_by=_ONCE_SUPPRESSED if change.suppressed else None,
            status=change.status,
            first_run=change.first_run,
            last_run=change.last_run,
            not_checked=change.reason,
        )
        for change in changes
        if change.status in _UNSEEN
    ]


def last_seen_defects(store: Store, rows: Iterable[DefectRow]) -> list[Defect]:
    """Return rows of the view `defects`, each as the run that last showed it describes it."""
    roots = {run.run_id: run.root for run in store.runs}
    return [
        Defect(
            fingerprint=row.fingerprint,
            tool=row.tool,
            kind=row.kind,
            severity=row.severity,
            function=row.function,
            file=row.file,
            line=row.line,
            root=roots.get(row.last_run),
            suppressed_by=_ONCE_SUPPRESSED if row.status == "suppressed" else None,
            first_run=row.first_run,
            last_run=row.last_run,
        )
        for row in rows
    ]


def _ask_last_runs(store: Store, defects: Sequence[Defect]) -> tuple[Reader, str]:
    """Open the findings of the runs that last saw these defects, with the value for `$wanted`."""
    wanted = [{"run_id": each.last_run, "fingerprint": each.fingerprint} for each in defects]
    return store.findings(each.last_run for each in defects), json.dumps(wanted)


def _rows_of(store: Store, defects: Sequence[Defect], sql: str) -> list[tuple[Any, ...]]:
    if not defects:
        return []
    reader, wanted = _ask_last_runs(store, defects)
    return reader.rows(sql, wanted=wanted)


def _findings_of(store: Store, defects: Sequence[Defect], sql: str) -> dict[str, list[FindingRow]]:
    by_fingerprint: dict[str, list[FindingRow]] = defaultdict(list)
    if defects:
        reader, wanted = _ask_last_runs(store, defects)
        for row in reader.records(FindingRow, sql, wanted=wanted):
            by_fingerprint[row.fingerprint].append(row)
    return by_fingerprint


def _without_its_record(defect: Defect) -> FindingRow:
    """Build a bare finding for a defect whose last run is damaged, from what a checkpoint has."""
    return FindingRow(
        tool=defect.tool,
        suite="",
        test=None,
        fingerprint=defect.fingerprint,
        fingerprint_version=0,
        kind=defect.kind,
        severity=defect.severity,
        message="its record cannot be read",
        function=defect.function,
        file=defect.file,
        line=defect.line,
        attribution=Attribution.BATCH,
    )


def with_findings(store: Store, defects: Sequence[Defect], *, whole: bool = True) -> list[Defect]:
    """Give each defect one finding for each of its source lines, a new line first.

    Without `whole`, the findings lack their host stacks and their text, which are large.
    """
    columns = "*" if whole else "* REPLACE ([] AS host_stack, NULL AS raw)"
    found = _findings_of(
        store,
        defects,
        f"""SELECT {columns} FROM findings SEMI JOIN (
                SELECT DISTINCT ON (fingerprint, file, line)
                       run_id, fingerprint, line, tool, suite, test
                FROM {_WANTED_FINDINGS} ORDER BY {_BEST_FIRST}
            ) best ON (findings.run_id, findings.fingerprint, findings.tool, findings.suite)
                      = (best.run_id, best.fingerprint, best.tool, best.suite)
                  AND findings.line IS NOT DISTINCT FROM best.line
                  AND findings.test IS NOT DISTINCT FROM best.test
            ORDER BY {_BEST_FIRST}""",
    )

    def new_lines_first(defect: Defect) -> list[FindingRow]:
        rows = found[defect.fingerprint] or [_without_its_record(defect)]
        return sorted(rows, key=lambda row: row.line not in defect.new_lines)

    return [replace(defect, findings=new_lines_first(defect)) for defect in defects]


def all_findings(store: Store, defect: Defect) -> list[FindingRow]:
    """Return every finding of a defect in the run that last saw it, the best first."""
    sql = f"FROM {_WANTED_FINDINGS} ORDER BY {_BEST_FIRST}"
    return _findings_of(store, [defect], sql)[defect.fingerprint]


def brief_findings(store: Store, defects: Sequence[Defect]) -> dict[str, list[FindingRow]]:
    """Return every finding of each defect, without its host stack, its text and its command."""
    return _findings_of(
        store,
        defects,
        f"""SELECT * REPLACE ([] AS host_stack, NULL AS raw, NULL AS invocation)
            FROM {_WANTED_FINDINGS}""",
    )


def stack_files(store: Store, defects: Sequence[Defect]) -> dict[str, list[str]]:
    """Return the source files in the stacks of each defect, innermost first."""
    sql = f"""SELECT fingerprint,
                     first([frame.file FOR frame IN device_stack || host_stack
                            IF frame.file IS NOT NULL] ORDER BY {_BEST_FIRST})
              FROM {_WANTED_FINDINGS} GROUP BY fingerprint"""
    return dict(_rows_of(store, defects, sql))


@dataclass(frozen=True)
class SourceFrames:
    """The frames of a defect that have a source file, innermost first and without their lines."""

    #: The kernel itself is left out.
    device: Sequence[Frame]
    host: Sequence[Frame]


def source_frames(store: Store, defects: Sequence[Defect]) -> dict[str, SourceFrames]:
    sql = f"""SELECT DISTINCT ON (fingerprint) fingerprint,
                     [(f.function, f.file) FOR f IN device_stack[:-2] IF f.file IS NOT NULL],
                     [(f.function, f.file) FOR f IN host_stack IF f.file IS NOT NULL]
              FROM {_WANTED_FINDINGS} ORDER BY {_BEST_FIRST}"""
    return {
        fingerprint: SourceFrames(list(starmap(Frame, device)), list(starmap(Frame, host)))
        for fingerprint, device, host in _rows_of(store, defects, sql)
    }
