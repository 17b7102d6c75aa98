"""What a run with `--vary` needs to know of the runs before it."""

from collections.abc import Sequence

from cudasan_batch.queries.history.checkpoints import states_after
from cudasan_batch.queries.store.layout import LAUNCH_TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, RunRow

#: The launches of this many runs of each history are read.
_RUNS_WITH_LAUNCHES = 30

# A shape has a bit for each trait of a launch, and those are coarse. So each varied test that
# launched a kernel counts too, or a kernel with a fixed grid would come first for ever.
_FEWEST_SHAPES = """
WITH launched AS (
    SELECT run_id, tool, suite, test, unnest(kernel_keys) AS kernel_key, unnest(shapes) AS shapes
    FROM launch_lists WHERE test IS NOT NULL
), of_kernel AS (
    SELECT kernel_key,
           bit_count(bit_or(shapes)) + count(*) FILTER (list_contains($varied::TEXT[], run_id))
               AS shapes
    FROM launched GROUP BY ALL
)
SELECT suite, test, min(of_kernel.shapes) FROM launched JOIN of_kernel USING (kernel_key)
GROUP BY ALL"""


def unfixed_fingerprints(store: Store, runs: Sequence[RunRow]) -> set[str]:
    """Return the defects that these runs have shown and not fixed, suppressed or not."""
    states = states_after(store, [runs], save=False)
    return {each for (each,) in states.ask("SELECT DISTINCT fingerprint FROM known WHERE unfixed")}


def open_findings(store: Store, runs: Sequence[RunRow]) -> list[FindingRow]:
    """Return the last findings of each defect that these runs leave open, in each of its tests."""
    states = states_after(store, [runs], save=False)
    known = states.ask(
        "SELECT fingerprint, test_key, last FROM known WHERE unfixed AND NOT suppressed"
    )
    wanted = {(fingerprint, key, runs[last].run_id) for fingerprint, key, last in known}
    if not wanted:
        return []
    reader = store.only({run_id for _, _, run_id in wanted}, ["findings"])
    rows = reader.records(
        FindingRow,
        """SELECT * REPLACE ([] AS host_stack, NULL AS raw) FROM findings
           ORDER BY test, fingerprint, line""",
    )
    return [row for row in rows if (row.fingerprint, row.test_key, row.run_id) in wanted]


def fewest_shapes(
    store: Store, ordinary: Sequence[RunRow], varied: Sequence[RunRow]
) -> dict[tuple[str, str], int]:
    """Return, by suite and test, the shapes so far of that kernel of the test which has fewest."""
    covered = [run.run_id for run in ordinary if run.coverage][-_RUNS_WITH_LAUNCHES:]
    varied_ids = [run.run_id for run in varied][-_RUNS_WITH_LAUNCHES:]
    if not (covered or varied_ids):
        return {}
    rows = store.only([*covered, *varied_ids], LAUNCH_TABLES).rows(
        _FEWEST_SHAPES, varied=varied_ids
    )
    return {(suite, test): shapes for suite, test, shapes in rows}
