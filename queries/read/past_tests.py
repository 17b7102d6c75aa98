"""What earlier runs tell of the listed tests: their last results, and the kernels they launched.

A test's id is its place in the list, and a run's position is its place in history. A million tests
may have launched fifty million kernels, so the launches stay in DuckDB.
"""

from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from cudasan_batch.queries.store.layout import LAUNCH_TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import KernelRow, RunRow

from .timings import open_last_results

#: History is read back to each suite's last whole run, but no further than these limits.
_MAX_RUNS = 400
_MAX_WHOLE_RUNS = 10

#: A kernel's candidates are this many of its cheapest tests, and as many of those that launch the
#: most kernels for their cost.
_CANDIDATES_PER_KERNEL = 4

_ROWS_PER_FETCH = 2_048


class Cause(IntEnum):
    """Why a kernel may have changed. The lower the value, the surer the cause."""

    SOURCE = 0
    MACHINE_CODE = 1
    #: Its machine code is not known, as with a JIT kernel.
    UNKNOWN_CODE = 2
    ANY = 3


_CREATE_LAUNCHES = """
-- A run without coverage has lists for a few tests only, and no digests of their kernels.
CREATE TABLE recording_runs AS FROM positions SEMI JOIN runs_with_coverage USING (run_id);

-- The launch list that counts for each test is its latest under its own tool. If it has none
-- there, another tool's will do.
CREATE TABLE latest_lists AS
SELECT id, tool_number, unnest(arg_max({position: position, test_key: test_key, complete: complete,
                                        launched_nothing: complete AND len(kernel_keys) = 0,
                                        of_own_tool: lists.tool = listed.tool},
                                       position + if(lists.tool = listed.tool, 1000000, 0)))
FROM launch_lists AS lists JOIN listed USING (suite, test) JOIN recording_runs USING (run_id)
GROUP BY id, tool_number;

-- A test that skipped has not shown what it launches.
UPDATE latest_lists SET complete = false
FROM (FROM results JOIN recording_runs USING (run_id) WHERE outcome = 'skipped') AS skipped
WHERE skipped.position = latest_lists.position AND skipped.test_key = latest_lists.test_key;

CREATE VIEW latest_launches AS
SELECT id, tool_number, position, kernel_keys, counts, shapes
FROM launch_lists JOIN positions USING (run_id) JOIN latest_lists USING (position, test_key)"""

_LAST_RESULTS = """
SELECT coalesce(last_results.position, -1) AS position, seconds, checked,
       used_cuda AND (had_findings OR launched_nothing IS NOT TRUE) AS used_cuda, had_findings,
       ended_process, last_results.test_key IN (FROM open_keys) AS has_open_defect,
       complete AS recorded, latest_lists.position AS record_position,
       of_own_tool AS recorded_under_own_tool
FROM listed LEFT JOIN last_results USING (tool, suite, test) LEFT JOIN latest_lists USING (id)
ORDER BY id"""

# `shapes` has one bit for each class of launch shape in which a kernel was checked.
_CREATE_CANDIDATES = f"""
CREATE OR REPLACE TABLE candidates AS
WITH launched AS NOT MATERIALIZED (
    SELECT * FROM (SELECT id, tool_number, cost, cost / len(kernel_keys) AS cost_per_kernel,
                          unnest(kernel_keys) AS kernel_key, unnest(shapes) AS shapes
                   FROM latest_launches JOIN costs USING (id))
    WHERE shapes <> 0
), best_for_kernel AS (
    SELECT arg_min(id, cost_per_kernel, {_CANDIDATES_PER_KERNEL})
           || arg_min(id, cost, {_CANDIDATES_PER_KERNEL}) AS ids
    FROM launched GROUP BY tool_number, kernel_key
), best_for_shapes AS (
    SELECT tool_number, kernel_key, shapes,
           arg_min(id, cost_per_kernel) AS id, min(cost_per_kernel) AS cost_per_kernel
    FROM launched GROUP BY ALL
)
SELECT unnest(ids) FROM best_for_kernel
UNION
SELECT arg_min(id, cost_per_kernel) FROM best_for_shapes, range(63) AS bits(bit)
WHERE shapes >> bit & 1 = 1 GROUP BY tool_number, kernel_key, bit"""

# Each of the four tools must check a kernel for itself, so a kernel has a number for each tool.
_CANDIDATE_LAUNCHES = """
SELECT id, [key * 4 + tool_number FOR key IN kernel_keys], shapes
FROM latest_launches WHERE id IN (FROM candidates)"""

_CREATE_CHANGED_KERNELS = f"""
CREATE TABLE changed_kernels AS
WITH compiled AS (
    FROM kernels WHERE digest IS NOT NULL AND list_has_any(suites, $suites::VARCHAR[])
), causes AS (
    SELECT run_id, kernel_key, function, {Cause.SOURCE} AS cause FROM kernels
    WHERE library IS NULL AND list_contains($names::VARCHAR[], split_part(function, '::', -1))
    UNION ALL
    SELECT run_id, kernel_key, function, {Cause.MACHINE_CODE}
    FROM compiled ANTI JOIN today USING (kernel_key, digest)
    UNION ALL
    SELECT run_id, kernel_key, function, {Cause.UNKNOWN_CODE}
    FROM kernels ANTI JOIN compiled USING (run_id, kernel_key) WHERE library IS NULL
    UNION ALL
    SELECT run_id, kernel_key, function, {Cause.ANY} FROM kernels WHERE library IS NULL
)
SELECT position, kernel_key, min(cause) AS cause, min(function) AS function
FROM causes JOIN recording_runs USING (run_id) GROUP BY ALL"""

# A kernel's key has at most 48 bits. `rank` puts the cause above them, so that the lowest rank is
# the kernel with the surest cause, and fifty million launches need only a minimum of integers.
_CREATE_WANTED_KERNELS = """
CREATE TABLE wanted AS
SELECT position, kernel_key, cause, function, cause::BIGINT << 48 | kernel_key AS rank
FROM changed_kernels WHERE cause <= $up_to"""

_TESTS_OF_WANTED_KERNELS = """
WITH launched_in_tests AS NOT MATERIALIZED (
    SELECT id, position, unnest(kernel_keys) AS kernel_key FROM latest_launches
), outside_tests AS (
    SELECT suite, position, min(rank) AS rank
    FROM (SELECT suite, position, unnest(kernel_keys) AS kernel_key
          FROM launch_lists JOIN positions USING (run_id) WHERE test IS NULL)
    JOIN wanted USING (position, kernel_key) GROUP BY ALL
), surest AS (
    SELECT id, min(rank) AS rank FROM (
        SELECT id, rank FROM launched_in_tests JOIN wanted USING (position, kernel_key)
        UNION ALL
        SELECT id, rank
        FROM listed JOIN latest_lists USING (id) JOIN outside_tests USING (suite, position))
    GROUP BY id
)
SELECT id, cause, function
FROM surest JOIN (SELECT DISTINCT rank, cause, function FROM wanted) USING (rank)"""


class ListedTests(NamedTuple):
    tool: str
    suite: str
    names: Collection[str]


@dataclass(frozen=True)
class LastResults:
    """How each test went when it last ran, in lists by its id. One that never ran has None."""

    #: The position of the last run that had the test, or -1.
    position: list[int]
    seconds: list[float | None]
    checked: list[bool | None]
    #: Whether its process called CUDA, unless the test is on record as launching no kernel.
    used_cuda: list[bool | None]
    had_findings: list[bool | None]
    ended_process: list[bool | None]
    has_open_defect: list[bool | None]
    #: Whether its launches were recorded to its end.
    recorded: list[bool | None]
    #: The position of the run that recorded them.
    record_position: list[int | None]
    recorded_under_own_tool: list[bool | None]


class KernelShapes(NamedTuple):
    """The kernels that a test launched, and for each of them the bits of its launch shapes."""

    kernels: Sequence[int]
    shapes: Sequence[int]

    def pairs(self) -> Iterator[tuple[int, int]]:
        return zip(self.kernels, self.shapes, strict=True)


def _back_to_whole_runs(
    store: Store, runs: Sequence[RunRow], wanted: set[tuple[str, str]]
) -> Iterator[str]:
    """Yield run ids, newest first, until each wanted tool and suite has been in a whole run."""
    whole_runs = 0
    for run in reversed(runs[-_MAX_RUNS:]):
        yield run.run_id
        if run.status != "finished" or run.filter:
            continue
        results = store.only([run.run_id], ["results"])
        wanted = wanted.difference(results.rows("SELECT DISTINCT tool, suite FROM results"))
        whole_runs += 1
        if not wanted or whole_runs == _MAX_WHOLE_RUNS:
            return


def _runs_to_read(
    store: Store, runs: Sequence[RunRow], listed: Sequence[ListedTests]
) -> list[RunRow]:
    wanted = {(each.tool, each.suite) for each in listed}
    tools = {each.tool for each in listed}
    with_results = [run for run in runs if tools.intersection(run.tools or ())]
    with_launches = [run for run in runs if run.coverage]
    needed = {
        *_back_to_whole_runs(store, with_results, wanted),
        *_back_to_whole_runs(store, with_launches, wanted),
    }
    return [run for run in runs if run.run_id in needed]


class PastTests:
    def __init__(
        self,
        store: Store,
        runs: Sequence[RunRow],
        listed: Sequence[ListedTests],
        open_keys: Iterable[int],
    ) -> None:
        """Read `runs`, which are oldest first. The tests in `open_keys` have an open defect."""
        self._suites = sorted({each.suite for each in listed})
        #: The runs that were read, by position.
        self.runs = _runs_to_read(store, runs, listed)
        self._reader = open_last_results(store, [run.run_id for run in self.runs], LAUNCH_TABLES)
        with_coverage = [run.run_id for run in self.runs if run.coverage]
        self._add_table("runs_with_coverage", run_id=pa.array(with_coverage, pa.string()))
        self._add_table("open_keys", key=pa.array(list(open_keys), pa.int64()))
        self._add_listed(listed)
        self._reader.connection.execute(_CREATE_LAUNCHES)

    def _add_table(self, name: str, **columns: Any) -> None:
        """Copy Arrow arrays into DuckDB, whose own tables have the statistics to order joins by."""
        connection = self._reader.connection
        connection.register("added", pa.table(columns))
        connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM added")
        connection.unregister("added")

    def _add_listed(self, listed: Sequence[ListedTests]) -> None:
        tools = sorted({each.tool for each in listed})
        group_of_test = [each for each in listed for _ in each.names]
        # The store holds a name that is not valid UTF-8 in this form.
        names = [name.encode(errors="replace") for each in listed for name in each.names]
        self._add_table(
            "listed",
            id=pa.array(range(len(names)), pa.int32()),
            tool=pa.array([each.tool for each in group_of_test], pa.string()),
            tool_number=pa.array([tools.index(each.tool) for each in group_of_test], pa.int8()),
            suite=pa.array([each.suite for each in group_of_test], pa.string()),
            test=pa.array(names, pa.string()),
        )

    def _stream(self, sql: str) -> Iterator[tuple[Any, ...]]:
        cursor = self._reader.connection.execute(sql)
        while rows := cursor.fetchmany(_ROWS_PER_FETCH):
            yield from rows

    @cached_property
    def last(self) -> LastResults:
        table = self._reader.connection.sql(_LAST_RESULTS).to_arrow_table()
        return LastResults(**table.to_pydict())

    def cover_candidates(self, costs: Mapping[int, float]) -> dict[int, KernelShapes]:
        """Return cheap tests that between them check every kernel and shape that all of these do.

        `costs` gives the cost of each test to choose from, by id.
        """
        self._add_table(
            "costs",
            id=pa.array(list(costs), pa.int32()),
            cost=pa.array(list(costs.values()), pa.float64()),
        )
        self._reader.rows(_CREATE_CANDIDATES)
        return {
            id: KernelShapes(array("q", kernels), array("q", shapes))
            for id, kernels, shapes in self._stream(_CANDIDATE_LAUNCHES)
        }

    def compare(self, today: Sequence[KernelRow], names: Collection[str]) -> dict[Cause, set[str]]:
        """Return the kernels that may have changed since the tests' launches were recorded.

        `today` has the kernels of this build, and `names` the functions whose source was edited.
        """
        compiled = [row for row in today if row.digest]
        self._add_table(
            "today",
            kernel_key=pa.array([row.kernel_key for row in compiled], pa.int64()),
            digest=pa.array([row.digest for row in compiled], pa.string()),
        )
        self._reader.rows(_CREATE_CHANGED_KERNELS, suites=self._suites, names=sorted(names))
        rows = self._reader.rows(
            "SELECT cause, list(DISTINCT function) FROM changed_kernels GROUP BY ALL"
        )
        return {Cause(cause): set(functions) for cause, functions in rows}

    def launching(self, up_to: Cause) -> Iterator[tuple[int, Cause, str]]:
        """Yield the id of each test that launched a changed kernel, the cause, and the kernel.

        Call `compare` first. A launch outside any test counts for every test of its suite.
        """
        self._reader.rows(_CREATE_WANTED_KERNELS, up_to=up_to.value)
        for id, cause, function in self._stream(_TESTS_OF_WANTED_KERNELS):
            yield id, Cause(cause), function
