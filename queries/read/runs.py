"""The runs of a store, and what one run holds."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from cudasan_batch.queries.store import journal
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.files import Directory
from cudasan_batch.queries.store.layout import LOGS, TABLES, Row
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ROW_TYPES, FindingRow, ResultRow, TestId, Verdict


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
               FROM findings JOIN runs USING (run_id)
               WHERE suppressed_by IS NULL OR list_contains(failing, fingerprint) GROUP BY ALL
           )
           SELECT run_id, label, started_at, finished_at, status, source, git_commit, git_branch,
                  planned, coalesce(results, 0) AS results, coalesce(unchecked, 0) AS unchecked,
                  coalesce(defects, 0) AS defects, exit_code, coalesce(flaky, 0) AS flaky
           FROM runs LEFT JOIN tested USING (run_id) LEFT JOIN found USING (run_id)
           ORDER BY run_id DESC""",
    )


def labels(store: Store) -> set[str | None]:
    return {run.label for run in store.runs}


@dataclass(frozen=True)
class ResultCount:
    """The number of a run's results that have these values."""

    verdict: Verdict
    checked: bool
    complete: bool
    flaky: bool
    results: int


@dataclass(frozen=True, slots=True)
class BriefResult:
    """The columns of a result that the table of all results shows."""

    tool: str
    suite: str
    test: str
    outcome: str
    verdict: Verdict
    checked: bool
    reason: str | None
    duration_s: float | None

    @property
    def id(self) -> TestId:
        return self.tool, self.suite, self.test


def unsuppressed_findings(store: Store, run_id: str, also: Collection[str]) -> list[FindingRow]:
    """Those of the fingerprints in `also` are included even if a rule matched them.

    The host stacks are left out, since `raw` has them as text.
    """
    return store.findings([run_id]).records(
        FindingRow,
        """SELECT * REPLACE ([] AS host_stack)
           FROM findings
           WHERE suppressed_by IS NULL OR list_contains($also::TEXT[], fingerprint)""",
        also=list(also),
    )


def known_false_reports(store: Store, run_id: str) -> dict[str, str]:
    """Return why NVIDIA's release notes call a defect's report false, by its fingerprint."""
    rows = store.findings([run_id]).rows(
        """SELECT fingerprint, min(known_false_report) FROM findings
           WHERE known_false_report IS NOT NULL GROUP BY fingerprint"""
    )
    return dict(rows)


def known_failures_that_passed(store: Store, run_id: str) -> list[str]:
    """Return the tests with `known_failure` that passed at once, under every tool that has it."""
    return store.only([run_id], ["results"]).values(
        """SELECT format('{} ({})', test, suite) FROM results WHERE known_failure IS NOT NULL
           GROUP BY suite, test HAVING bool_and(outcome = 'passed' AND NOT flaky) ORDER BY 1"""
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


def results_to_look_at(store: Store, run_id: str) -> list[ResultRow]:
    """Return the results that are unchecked, flaky or failed. Those that ran come first."""
    return store.only([run_id], ["results"]).records(
        ResultRow,
        """FROM results WHERE NOT checked OR flaky OR fails_run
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
    """Reads all rows and logs of one run, a part at a time."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._reader = store.only([run_id], TABLES)
        if run_id in store.damaged:
            raise StoreError(f"run {run_id} cannot be read: {store.damaged[run_id]}")

    def test_keys(self) -> list[int]:
        return self._reader.values("SELECT test_key FROM results")

    def batches(self, table: str) -> Iterator[list[Any]]:
        for rows in self._plain_batches(table):
            yield [from_plain(ROW_TYPES[table], row) for row in rows]

    def _plain_batches(self, table: str) -> Iterator[list[Row]]:
        stored = self._store.catalog.runs[self._run_id]
        if table == "launch_lists" and not stored.files:
            # The views lack these rows until the run is published, and a killed run never is.
            entries = journal.read_run(stored.directory, launches=True)
            yield from (entry[table] for entry in entries if table in entry)
            return
        cursor = self._reader.connection.execute(f"FROM {table}")
        columns = [column[0] for column in cursor.description]
        while rows := cursor.fetchmany(_ROWS_AT_ONCE):
            yield [dict(zip(columns, row, strict=True)) for row in rows]

    def logs(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the content of each log that has not been pruned."""
        directory = f"runs/{self._run_id}/{LOGS}"
        # A run that was made on this machine has its logs here, whether it was uploaded or not.
        local = Directory(self._store.path)
        files = local if local.names(directory) else self._store.files
        for name in files.names(directory):
            data = files.read(name)
            if data is not None:
                yield name, data
