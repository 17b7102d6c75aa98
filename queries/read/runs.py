"""The runs of a store, and what one run holds."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.files import Directory
from cudasan_batch.queries.store.layout import LOGS, TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import (
    ROW_TYPES,
    Attribution,
    FindingRow,
    ResultRow,
    Verdict,
)


@dataclass(frozen=True)
class ListedRun:
    run_id: str
    label: str | None
    started_at: datetime
    finished_at: datetime | None
    status: str
    source: str | None
    git_commit: str | None
    git_branch: str | None
    planned: int | None
    results: int
    unchecked: int
    defects: int
    exit_code: int | None
    flaky: int


def latest_runs(store: Store, limit: int) -> list[ListedRun]:
    return store.only(run.run_id for run in store.runs[-limit:]).records(
        ListedRun,
        """WITH tested AS (
               SELECT run_id, count(*) FILTER (outcome <> 'not-run') AS results,
                      count(*) FILTER (NOT checked) AS unchecked, count(*) FILTER (flaky) AS flaky
               FROM results GROUP BY ALL
           ), found AS (
               SELECT run_id, count(DISTINCT fingerprint) AS defects
               FROM findings WHERE suppressed_by IS NULL GROUP BY ALL
           )
           SELECT run_id, label, started_at, finished_at, status, source, git_commit, git_branch,
                  planned, coalesce(results, 0) AS results, coalesce(unchecked, 0) AS unchecked,
                  coalesce(defects, 0) AS defects, exit_code, coalesce(flaky, 0) AS flaky
           FROM runs LEFT JOIN tested USING (run_id) LEFT JOIN found USING (run_id)
           ORDER BY run_id DESC""",
    )


def labels(store: Store) -> set[str | None]:
    return {run.label for run in store.runs}


#: The finding that describes a defect is the first in this order.
_BEST = "suppressed_by IS NOT NULL, attribution <> 'confirmed', line, suite, test"


@dataclass(frozen=True)
class RunDefect:
    """A run's findings of one fingerprint, described by the best attributed of them.

    Stacks and records are large, so `sites` reads them, for the defects that a report shows.
    """

    fingerprint: str
    fingerprint_version: int
    tool: str
    kind: str
    severity: str
    message: str
    function: str | None
    kernel: str | None
    file: str | None
    line: int | None
    attribution: Attribution
    #: None unless every one of the findings is suppressed.
    suppressed_by: str | None
    command: str | None
    occurrences: int
    tests: Sequence[str]
    suites: Sequence[str]
    lines: Sequence[int]
    #: Whether it is only a leak that comes once in every process, whichever tests it runs.
    is_process_leak: bool
    #: None unless every one of the findings is inside such a library.
    nvidia_library: str | None = None


@dataclass(frozen=True)
class ResultCount:
    """How many results are alike in these columns."""

    verdict: Verdict
    checked: bool
    complete: bool
    flaky: bool
    results: int


@dataclass(frozen=True, slots=True)
class BriefResult:
    """What a table of all results shows of one."""

    tool: str
    suite: str
    test: str
    outcome: str
    verdict: Verdict
    checked: bool
    reason: str | None
    duration_s: float | None


def defects(store: Store, run_id: str) -> list[RunDefect]:
    return store.only([run_id], ["findings"]).records(
        RunDefect,
        f"""WITH best AS (
                SELECT DISTINCT ON (fingerprint)
                       fingerprint, fingerprint_version, tool, kind, severity, message, function,
                       kernel, file, line, attribution, suppressed_by, command
                FROM findings ORDER BY {_BEST}
            ), together AS (
                SELECT fingerprint, sum(occurrences) AS occurrences,
                       list_sort(list_distinct(list(test))) AS tests,
                       list_sort(list_distinct(list(suite))) AS suites,
                       list_sort(list_distinct(list(line))) AS lines,
                       bool_and(suppressed_by IS NOT NULL
                                OR (test IS NULL AND kind = 'leak' AND severity = 'warning'))
                           AND bool_or(suppressed_by IS NULL) AS is_process_leak,
                       CASE WHEN bool_and(nvidia_library IS NOT NULL)
                            THEN min(nvidia_library) END AS nvidia_library
                FROM findings GROUP BY fingerprint
            )
            FROM best JOIN together USING (fingerprint)""",
    )


def sites(store: Store, run_id: str, fingerprints: Collection[str]) -> dict[str, list[FindingRow]]:
    """For each of these defects, a whole finding for each source line at which the run saw it."""
    found = store.only([run_id], ["findings"]).records(
        FindingRow,
        f"""FROM findings SEMI JOIN (
                SELECT DISTINCT ON (fingerprint, file, line) fingerprint, line, tool, suite, test
                FROM findings
                WHERE fingerprint IN (SELECT unnest(from_json($wanted, '["TEXT"]')))
                ORDER BY {_BEST}
            ) best ON (findings.fingerprint, findings.tool, findings.suite)
                      = (best.fingerprint, best.tool, best.suite)
                  AND findings.line IS NOT DISTINCT FROM best.line
                  AND findings.test IS NOT DISTINCT FROM best.test
            ORDER BY {_BEST}""",
        wanted=json.dumps(list(fingerprints)),
    )
    by_defect = defaultdict(list)
    for row in found:
        by_defect[row.fingerprint].append(row)
    return by_defect


def unsuppressed_findings(store: Store, run_id: str) -> list[FindingRow]:
    """Without their stacks, which `raw` has as text."""
    return store.only([run_id], ["findings"]).records(
        FindingRow,
        """SELECT * REPLACE ([] AS device_stack, [] AS host_stack)
           FROM findings WHERE suppressed_by IS NULL""",
    )


def brief_results(store: Store, run_id: str) -> list[BriefResult]:
    return store.only([run_id], ["results"]).records(
        BriefResult,
        """SELECT tool, suite, test, outcome, verdict, checked, reason, duration_s
           FROM results ORDER BY suite, test, tool""",
    )


def results(store: Store, run_id: str) -> list[ResultRow]:
    sql = "FROM results ORDER BY suite, tool, test"
    return store.only([run_id], ["results"]).records(ResultRow, sql)


def troubles(store: Store, run_id: str) -> list[ResultRow]:
    """The results that are unchecked, flaky or failed. Those that ran come first."""
    return store.only([run_id], ["results"]).records(
        ResultRow,
        """FROM results WHERE (NOT checked OR flaky OR outcome = 'failed')
           ORDER BY outcome = 'not-run', suite, test, tool""",
    )


def result_counts(store: Store, run_id: str) -> list[ResultCount]:
    return store.only([run_id], ["results"]).records(
        ResultCount,
        """SELECT verdict, checked, complete, flaky, count(*) AS results
           FROM results GROUP BY ALL""",
    )


def platforms(store: Store, run_id: str) -> list[str]:
    return store.only([run_id], ["results"]).values(
        """SELECT DISTINCT concat_ws(', compute-sanitizer ', gpu_name, sanitizer_version)
           FROM results WHERE gpu_name IS NOT NULL ORDER BY 1""",
    )


_ROWS_AT_ONCE = 5_000


class RunRows:
    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._run_id = store, run_id
        self._reader = store.only([run_id], TABLES)
        if run_id in store.damaged:
            raise StoreError(f"run {run_id} cannot be read: {store.damaged[run_id]}")

    def test_keys(self) -> list[int]:
        return self._reader.values("SELECT test_key FROM results")

    def batches(self, table: str) -> Iterator[list[Any]]:
        cursor = self._reader.connection.execute(f"FROM {table}")
        columns = [column[0] for column in cursor.description]
        while rows := cursor.fetchmany(_ROWS_AT_ONCE):
            yield [from_plain(ROW_TYPES[table], dict(zip(columns, r, strict=True))) for r in rows]

    def logs(self) -> Iterator[tuple[str, bytes]]:
        """Those that have not been pruned. A run made here has them here, uploaded or not."""
        local, directory = Directory(self._store.path), f"runs/{self._run_id}/{LOGS}"
        files = local if local.names(directory) else self._store.files
        for name in files.names(directory):
            if (data := files.read(name)) is not None:
                yield name, data
