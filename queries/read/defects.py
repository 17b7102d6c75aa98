"""Defects: those of one run, and everything that the store knows about one of them."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import starmap

from cudasan_batch.queries.history.branches import base_runs, histories
from cudasan_batch.queries.history.changes import Change, Status, defect_rows, diff
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import Attribution, FindingRow, RunRow
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.invocation import Invocation

from .bisections import Bisection

#: How many runs back to look for a defect's platforms, and for the last clean run before it.
_RUNS_CONSULTED = 30

_UNSEEN = (Status.FIXED, Status.NOT_CHECKED, Status.CLOSED)

#: The first finding in this order describes its defect.
_BEST_FIRST = (
    "suppressed_by IS NOT NULL, attribution <> 'confirmed', line, argument IS NULL, suite, test"
)
#: DuckDB takes a long list much faster as JSON than as a Python list.
IS_WANTED = """fingerprint IN (SELECT unnest(from_json($wanted, '["TEXT"]')))"""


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
    message: str = ""
    kernel: str | None = None
    attribution: Attribution | None = None
    #: "read", "write" or "atomic".
    access: str | None = None
    occurrences: int = 0
    tests: Sequence[str] = ()
    suites: Sequence[str] = ()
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


def _grouped_findings(store: Store, run_id: str, fingerprint: str | None = None) -> list[Row]:
    """Return the fields that a run's findings give each of its defects, or just one of them."""
    _, rows = store.only([run_id], ["findings"]).table(
        f"""WITH chosen AS NOT MATERIALIZED (
                FROM findings WHERE $fingerprint::TEXT IS NULL OR fingerprint = $fingerprint
            ), best AS (
                SELECT DISTINCT ON (fingerprint)
                       fingerprint, tool, kind, severity, message, function, kernel, file, line,
                       attribution, suppressed_by, access
                FROM chosen ORDER BY {_BEST_FIRST}
            ), together AS (
                SELECT fingerprint, sum(occurrences) AS occurrences,
                       list_sort(list_distinct(list(test))) AS tests,
                       list_sort(list_distinct(list(suite))) AS suites,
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
    """Return the defects that a run showed, in the order of `changes`, which is its `diff`."""
    positions = {change.fingerprint: position for position, change in enumerate(changes)}
    rows = _grouped_findings(store, run.run_id)
    rows.sort(key=lambda row: positions[row["fingerprint"]])
    failing = _failing(run, rows)
    defects = []
    for row in rows:
        change = changes[positions[row["fingerprint"]]]
        in_this_run = {
            "root": run.root,
            "status": change.status,
            "fails_run": change.fingerprint in failing,
            "first_run": change.first_run,
            "last_run": run.run_id,
            "new_lines": change.new_lines,
        }
        defects.append(from_plain(Defect, row | in_this_run))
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
            suppressed_by="a rule, when it was last seen" if change.suppressed else None,
            status=change.status,
            first_run=change.first_run,
            last_run=change.last_run,
            not_checked=change.reason,
        )
        for change in changes
        if change.status in _UNSEEN
    ]


def _ask_last_runs(store: Store, defects: Iterable[Defect]) -> Iterable[tuple[Reader, str]]:
    """Yield the findings of each run that last saw a defect, with the value for `$wanted`."""
    by_run = defaultdict(list)
    for defect in defects:
        by_run[defect.last_run].append(defect.fingerprint)
    for run_id, fingerprints in by_run.items():
        yield store.only([run_id], ["findings"]), json.dumps(fingerprints)


def _findings_of(store: Store, defects: Iterable[Defect], sql: str) -> dict[str, list[FindingRow]]:
    by_fingerprint = defaultdict(list)
    for reader, wanted in _ask_last_runs(store, defects):
        for row in reader.records(FindingRow, sql, wanted=wanted):
            by_fingerprint[row.fingerprint].append(row)
    return by_fingerprint


def with_findings(store: Store, defects: Sequence[Defect], *, whole: bool = True) -> list[Defect]:
    """Give each defect one finding for each of its source lines, a new line first.

    Without `whole`, the findings lack their host stacks and their text, which are large.
    """
    columns = "*" if whole else "* REPLACE ([] AS host_stack, NULL AS raw)"
    found = _findings_of(
        store,
        defects,
        f"""SELECT {columns} FROM findings SEMI JOIN (
                SELECT DISTINCT ON (fingerprint, file, line) fingerprint, line, tool, suite, test
                FROM findings WHERE {IS_WANTED} ORDER BY {_BEST_FIRST}
            ) best ON (findings.fingerprint, findings.tool, findings.suite)
                      = (best.fingerprint, best.tool, best.suite)
                  AND findings.line IS NOT DISTINCT FROM best.line
                  AND findings.test IS NOT DISTINCT FROM best.test
            ORDER BY {_BEST_FIRST}""",
    )

    def new_lines_first(defect: Defect) -> list[FindingRow]:
        return sorted(found[defect.fingerprint], key=lambda row: row.line not in defect.new_lines)

    return [replace(defect, findings=new_lines_first(defect)) for defect in defects]


def brief_findings(store: Store, defects: Iterable[Defect]) -> dict[str, list[FindingRow]]:
    """Return every finding of each defect, without its host stack, its text and its command."""
    return _findings_of(
        store,
        defects,
        f"""SELECT * REPLACE ([] AS host_stack, NULL AS raw, NULL AS invocation)
            FROM findings WHERE {IS_WANTED}""",
    )


def stack_files(store: Store, defects: Iterable[Defect]) -> dict[str, list[str]]:
    """Return the source files in the stacks of each defect, innermost first."""
    sql = f"""SELECT fingerprint,
                     first([frame.file FOR frame IN device_stack || host_stack
                            IF frame.file IS NOT NULL] ORDER BY {_BEST_FIRST})
              FROM findings WHERE {IS_WANTED} GROUP BY fingerprint"""
    files: dict[str, list[str]] = {}
    for reader, wanted in _ask_last_runs(store, defects):
        files.update(reader.rows(sql, wanted=wanted))
    return files


@dataclass(frozen=True)
class SourceFrames:
    """The frames of a defect that have a source file, innermost first and without their lines."""

    #: The kernel itself is left out.
    device: Sequence[Frame]
    host: Sequence[Frame]


def source_frames(store: Store, defects: Iterable[Defect]) -> dict[str, SourceFrames]:
    sql = f"""SELECT DISTINCT ON (fingerprint) fingerprint,
                     [(f.function, f.file) FOR f IN device_stack[:-2] IF f.file IS NOT NULL],
                     [(f.function, f.file) FOR f IN host_stack IF f.file IS NOT NULL]
              FROM findings WHERE {IS_WANTED} ORDER BY {_BEST_FIRST}"""
    return {
        fingerprint: SourceFrames(list(starmap(Frame, device)), list(starmap(Frame, host)))
        for reader, wanted in _ask_last_runs(store, defects)
        for fingerprint, device, host in reader.rows(sql, wanted=wanted)
    }


def _whole_fingerprint(findings: Reader, prefix: str) -> str:
    found: list[str] = findings.values(
        "SELECT DISTINCT fingerprint FROM findings WHERE starts_with(fingerprint, $prefix)",
        prefix=prefix,
    )
    if not found:
        raise StoreError(f"no fingerprint starts with {prefix!r}")
    if len(found) > 1:
        raise StoreError(f"{len(found)} fingerprints start with {prefix!r}")
    return found[0]


def _test_keys_by_run(findings: Reader, fingerprint: str) -> dict[str, list[int]]:
    """Return the runs that showed a defect, oldest first, with the tests that showed it."""
    sql = """SELECT run_id, list(DISTINCT test_key) FROM findings
             WHERE fingerprint = $fingerprint GROUP BY run_id ORDER BY run_id"""
    return dict(findings.rows(sql, fingerprint=fingerprint))


def commits_leading_to(
    store: Store, run: RunRow, test_keys: Mapping[str, Collection[int]]
) -> dict[str, str]:
    """Return, for each defect, the commits from the last full check of one of its tests to a run.

    `test_keys` has the tests of each fingerprint. A defect whose commits are unknown is left out.
    """
    sql = """SELECT test_key FROM results
             WHERE conclusive AND test_key IN (SELECT unnest($keys::BIGINT[]))"""
    ranges = {}
    left = dict(test_keys)
    for earlier in reversed(base_runs(store, run)[-_RUNS_CONSULTED:]):
        if not left:
            break
        wanted = list({key for keys in left.values() for key in keys})
        checked = set(store.only([earlier.run_id], ["results"]).values(sql, keys=wanted))
        for fingerprint in [name for name, keys in left.items() if not checked.isdisjoint(keys)]:
            del left[fingerprint]
            if earlier.git_commit and run.git_commit:
                ranges[fingerprint] = f"{earlier.git_commit}..{run.git_commit}"
    return ranges


def _platforms(store: Store, test_keys: dict[str, list[int]]) -> Row:
    recent_runs = list(test_keys)[-_RUNS_CONSULTED:]
    pairs = [(run_id, key) for run_id in recent_runs for key in test_keys[run_id]]
    _, (platforms,) = store.only(recent_runs, ["results"]).table(
        """SELECT list_sort(list_distinct(list(gpu_name))) AS gpus,
                  list_sort(list_distinct(list(driver_version))) AS driver_versions,
                  list_sort(list_distinct(list(sanitizer_version))) AS sanitizer_versions
           FROM results SEMI JOIN (
               SELECT unnest($runs::VARCHAR[]) AS run_id, unnest($keys::BIGINT[]) AS test_key
           ) USING (run_id, test_key)""",
        runs=[run_id for run_id, _ in pairs],
        keys=[key for _, key in pairs],
    )
    return platforms


def defect_detail(store: Store, prefix: str) -> Defect:
    """Return the defect whose fingerprint starts so, with its history and all its last findings.

    If a main branch has shown the defect, the runs of other branches are left out.
    """
    all_findings = store.only(list(store.catalog.runs), ["findings"])
    fingerprint = _whole_fingerprint(all_findings, prefix)
    on_any_branch = _test_keys_by_run(all_findings, fingerprint)
    main_runs = {run.run_id for history in histories(store.runs) for run in history}
    on_main = {run_id: keys for run_id, keys in on_any_branch.items() if run_id in main_runs}
    test_keys = on_main or on_any_branch

    state = next((row for row in defect_rows(store) if row.fingerprint == fingerprint), None)
    first = store.run(state.first_run if state and state.first_run in test_keys else min(test_keys))
    last = store.run(state.last_run if state and state.last_run in test_keys else max(test_keys))

    (grouped,) = _grouped_findings(store, last.run_id, fingerprint)
    runs = {"root": last.root, "first_run": first.run_id, "last_run": last.run_id}
    defect = from_plain(Defect, grouped | runs | _platforms(store, test_keys))
    introduced_in = commits_leading_to(store, first, {fingerprint: test_keys[first.run_id]})
    findings_sql = f"FROM findings WHERE {IS_WANTED} ORDER BY {_BEST_FIRST}"
    return replace(
        defect,
        findings=_findings_of(store, [defect], findings_sql)[fingerprint],
        state=state.status if state else None,
        runs=len(test_keys),
        first_seen=first.started_at,
        first_commit=first.git_commit,
        last_seen=last.started_at,
        last_commit=last.git_commit,
        introduced_in=introduced_in.get(fingerprint),
        fixed_run=state.fixed_run if state else None,
        fixed_at=state.fixed_at if state else None,
        fixed_in=state.fixed_in if state else None,
        seen_rate=state.seen_rate if state else None,
        closed_reason=state.closed_reason if state else None,
    )


def history_of(store: Store, defect: Defect) -> Sequence[RunRow]:
    """Return the runs of the main branch that last showed the defect, or none."""
    for history in histories(store.runs):
        if any(run.run_id == defect.last_run for run in history):
            return history
    return ()


def why_not_checked(store: Store, defect: Defect) -> str | None:
    """Say why the last run of its history neither showed the defect nor counted it as fixed."""
    history = history_of(store, defect)
    if not history or defect.state in (Status.FIXED, Status.CLOSED):
        return None
    latest = history[-1]
    if latest.run_id == defect.last_run:
        return None
    changes = diff(store, latest)
    change = next((each for each in changes if each.fingerprint == defect.fingerprint), None)
    return f"in run {latest.run_id}, {change.reason}" if change and change.reason else None
