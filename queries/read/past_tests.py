"""What earlier runs tell of the listed tests, each known by its place in the list.

A million tests may have launched fifty million kernels, so those stay in DuckDB.
"""

from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from cudasan_batch.queries.store.layout import LAUNCH_TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import KernelRow, RunRow

#: History is read back to each suite's last whole run, and no further than this.
_MAX_RUNS, _MAX_WHOLE_RUNS = 400, 10

#: For each kernel, this many of the cheapest tests and of the best value may be in a cover.
_CANDIDATES = 4

_TABLES = """
CREATE TABLE last AS
SELECT id, max(position) AS position, arg_max(coalesce(solo_s, duration_s), position) AS seconds,
       arg_max(checked, position) AS checked,
       arg_max(verdict IN ('clean', 'findings'), position) AS used_cuda,
       arg_max(verdict = 'findings', position) AS had_findings,
       arg_max(outcome IN ('crashed', 'timeout') OR faulted, position) AS ended_process,
       any_value(test_key) IN (FROM open_keys) AS has_open_defect
FROM results JOIN listed USING (tool, suite, test) JOIN positions USING (run_id)
WHERE outcome <> 'not-run' GROUP BY id;

-- Where a test has no record under its own tool, another tool's will do.
CREATE TABLE records AS
SELECT id, tool_number, unnest(arg_max({position: position, test_key: test_key, complete: complete},
                                       position + (lists.tool = listed.tool)::INTEGER * 1000000))
FROM launch_lists AS lists JOIN listed USING (suite, test) JOIN positions USING (run_id)
GROUP BY id, tool_number;

CREATE VIEW recorded AS
SELECT id, tool_number, position, kernel_keys, counts, shapes
FROM launch_lists JOIN positions USING (run_id) JOIN records USING (position, test_key)"""

_LAST = """
SELECT coalesce(last.position, -1) AS position, seconds, checked, used_cuda, had_findings,
       ended_process, has_open_defect, complete AS recorded
FROM (SELECT id FROM listed) LEFT JOIN last USING (id) LEFT JOIN records USING (id) ORDER BY id"""

_CANDIDATE_IDS = f"""
WITH launched AS NOT MATERIALIZED (
    SELECT * FROM (SELECT id, tool_number, cost, cost / len(kernel_keys) AS value,
                          unnest(kernel_keys) AS kernel_key, unnest(shapes) AS shapes
                   FROM recorded JOIN costs USING (id))
    WHERE shapes <> 0
), by_shapes AS (
    SELECT tool_number, kernel_key, shapes, arg_min(id, value) AS id, min(value) AS value
    FROM launched GROUP BY ALL
)
SELECT unnest(ids) FROM (
    SELECT arg_min(id, value, {_CANDIDATES}) || arg_min(id, cost, {_CANDIDATES}) AS ids
    FROM launched GROUP BY tool_number, kernel_key)
UNION
SELECT arg_min(id, value) FROM by_shapes, range(63) AS bits(bit)
WHERE shapes >> bit & 1 = 1 GROUP BY tool_number, kernel_key, bit"""

_TOUCHED = """
CREATE TABLE touched AS
WITH compiled AS (
    FROM kernels WHERE digest IS NOT NULL AND list_has_any(suites, $suites::VARCHAR[])
), causes AS (
    SELECT run_id, kernel_key, function, 0 AS cause FROM kernels
    WHERE library IS NULL AND list_contains($names::VARCHAR[], split_part(function, '::', -1))
    UNION ALL
    SELECT run_id, kernel_key, function, 1 FROM compiled ANTI JOIN today USING (kernel_key, digest)
    UNION ALL
    SELECT run_id, kernel_key, function, 2
    FROM kernels ANTI JOIN compiled USING (run_id, kernel_key) WHERE library IS NULL
    UNION ALL
    SELECT run_id, kernel_key, function, 3 FROM kernels WHERE library IS NULL
)
SELECT position, kernel_key, min(cause) AS cause, min(function) AS function
FROM causes JOIN positions USING (run_id) GROUP BY ALL"""

_LAUNCHING = """
WITH launched AS NOT MATERIALIZED (
    SELECT id, position, unnest(kernel_keys) AS kernel_key FROM recorded
), outside AS (
    SELECT suite, position, min(cause << 48 | kernel_key) AS first
    FROM (SELECT suite, position, unnest(kernel_keys) AS kernel_key
          FROM launch_lists JOIN positions USING (run_id) WHERE test IS NULL)
    JOIN wanted USING (position, kernel_key) GROUP BY ALL
), firsts AS (
    SELECT id, min(first) AS first FROM (
        SELECT id, cause << 48 | kernel_key AS first
        FROM launched JOIN wanted USING (position, kernel_key)
        UNION ALL
        SELECT id, first FROM listed JOIN records USING (id) JOIN outside USING (suite, position))
    GROUP BY id
)
SELECT id, cause, function FROM firsts
JOIN (SELECT DISTINCT cause << 48 | kernel_key AS first, cause, function FROM wanted)
    USING (first)"""


class Cause(IntEnum):
    """Why a kernel may have changed, the surest first."""

    SOURCE = 0
    MACHINE_CODE = 1
    #: Its machine code is not known, as with a JIT kernel.
    UNKNOWN_CODE = 2
    ANY = 3


@dataclass(frozen=True)
class LastRuns:
    """Each list has a value for every test, which is None if no run had it."""

    #: Of the last run that had it, or -1.
    position: list[int]
    seconds: list[float | None]
    checked: list[bool | None]
    used_cuda: list[bool | None]
    had_findings: list[bool | None]
    ended_process: list[bool | None]
    has_open_defect: list[bool | None]
    #: Whether its launches were recorded to its end.
    recorded: list[bool | None]


class Launched(NamedTuple):
    """The lists run in step. Each kernel has another number under each tool."""

    kernels: Sequence[int]
    shapes: Sequence[int]


def _back_to_whole_runs(
    store: Store, runs: Sequence[RunRow], wanted: set[tuple[str, str]]
) -> Iterator[str]:
    whole = 0
    for run in reversed(runs[-_MAX_RUNS:]):
        yield run.run_id
        if run.status == "finished" and not run.filter:
            had = store.only([run.run_id], ["results"]).rows(
                "SELECT DISTINCT tool, suite FROM results"
            )
            wanted, whole = wanted.difference(had), whole + 1
            if not wanted or whole == _MAX_WHOLE_RUNS:
                return


class PastTests:
    def __init__(
        self,
        store: Store,
        runs: Sequence[RunRow],
        listed: Sequence[tuple[str, str, Collection[str]]],
        open_keys: Collection[int],
    ) -> None:
        """`runs` are oldest first. `listed` has tools and suites, each with some of its tests."""
        wanted = {(tool, suite) for tool, suite, _ in listed}
        tools, self._suites = sorted({tool for tool, _ in wanted}), sorted({s for _, s in wanted})
        timed = [run for run in runs if set(tools) & set(run.tools or ())]
        read = {*_back_to_whole_runs(store, timed, wanted)}
        read.update(_back_to_whole_runs(store, [run for run in runs if run.coverage], wanted))
        ids = [run.run_id for run in runs if run.run_id in read]
        self._reader = store.only(ids, ["results", *LAUNCH_TABLES])
        self._add("positions", run_id=(ids, pa.string()), position=(range(len(ids)), pa.int32()))
        self._add("open_keys", key=(list(open_keys), pa.int64()))
        self._add(
            "listed",
            id=(range(sum(len(tests) for _, _, tests in listed)), pa.int32()),
            tool=([tool for tool, _, tests in listed for _ in tests], pa.string()),
            tool_number=([tools.index(t) for t, _, tests in listed for _ in tests], pa.int8()),
            suite=([suite for _, suite, tests in listed for _ in tests], pa.string()),
            # The store holds a name that is not valid UTF-8 in this form.
            test=(
                [t.encode(errors="replace") for _, _, tests in listed for t in tests],
                pa.string(),
            ),
        )
        self._reader.connection.execute(_TABLES)

    def _add(self, name: str, **columns: tuple[Any, Any]) -> None:
        """A table of DuckDB's own has the statistics by which it orders joins."""
        table = pa.table({column: pa.array(*each) for column, each in columns.items()})
        connection = self._reader.connection
        connection.register("added", table)
        connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM added")
        connection.unregister("added")

    @cached_property
    def last(self) -> LastRuns:
        table = self._reader.connection.sql(_LAST).to_arrow_table()
        return LastRuns(**table.to_pydict())

    def cover_candidates(self, costs: Mapping[int, float]) -> dict[int, Launched]:
        """Enough of these tests to have every kernel and shape checked that all of them would."""
        self._add("costs", id=(list(costs), pa.int32()), cost=(list(costs.values()), pa.float64()))
        self._reader.rows(f"CREATE OR REPLACE TABLE candidates AS {_CANDIDATE_IDS}")
        cursor = self._reader.connection.execute(
            """SELECT id, [key * 4 + tool_number FOR key IN kernel_keys], shapes FROM recorded
               WHERE id IN (FROM candidates)"""
        )
        return {
            id: Launched(array("q", kernels), array("q", shapes))
            for rows in iter(lambda: cursor.fetchmany(2_048), [])
            for id, kernels, shapes in rows
        }

    def compare(self, today: Sequence[KernelRow], names: Collection[str]) -> dict[Cause, set[str]]:
        """The kernels that have changed since each test's record. `names` are edited ones."""
        digests = [row for row in today if row.digest]
        self._add(
            "today",
            kernel_key=([row.kernel_key for row in digests], pa.int64()),
            digest=([row.digest for row in digests], pa.string()),
        )
        self._reader.rows(_TOUCHED, suites=self._suites, names=sorted(names))
        rows = self._reader.rows("SELECT cause, list(DISTINCT function) FROM touched GROUP BY ALL")
        return {Cause(cause): set(functions) for cause, functions in rows}

    def launching(self, up_to: Cause) -> Iterator[tuple[int, Cause, str]]:
        """After `compare`: each test that launched such a kernel, or whose process did."""
        wanted = "position, kernel_key, cause::BIGINT AS cause, function"
        self._reader.rows(
            f"CREATE TABLE wanted AS SELECT {wanted} FROM touched WHERE cause <= {up_to.value}"
        )
        cursor = self._reader.connection.execute(_LAUNCHING)
        for rows in iter(lambda: cursor.fetchmany(2_048), []):
            yield from ((id, Cause(cause), function) for id, cause, function in rows)
