"""Lays out a run's coverage as the tables that every report shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudasan_batch.queries.history.branches import is_whole
from cudasan_batch.queries.read.coverage import KernelState

from .coverage import Coverage, KernelCount, UncheckedKernel


@dataclass(frozen=True)
class Table:
    #: What `coverage --list` calls it.
    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def _table(name: str, title: str, rows: Sequence[dict[str, str]]) -> Table:
    """Make a table of these rows, without the columns that are empty in all of them."""
    all_columns = list(rows[0]) if rows else []
    columns = [column for column in all_columns if any(row[column] for row in rows)]
    return Table(name, title, columns, [[row[column] for column in columns] for row in rows])


def _count_rows(heading: str, counts: Sequence[KernelCount]) -> list[dict[str, str]]:
    """Return a row for each count: the repository's own first, by their unchecked kernels."""
    in_order = sorted(
        counts, key=lambda each: (each.name.startswith("/"), each.checked - each.kernels)
    )
    return [
        {
            heading: each.name,
            "tool": each.tool,
            "checked": each.ratio,
            "templates folded": each.folded_ratio,
            "change": each.signed_change,
        }
        for each in in_order
    ]


def _kernel_rows(kernels: Sequence[UncheckedKernel]) -> list[dict[str, str]]:
    return [
        {
            "where": each.place,
            "in": ", ".join(each.libraries),
            # The title of their table already says that these were not launched.
            "state": "" if each.state is KernelState.NOT_LAUNCHED else each.state.value,
            "change": each.change or "",
            "kernel": each.kernel,
        }
        for each in kernels
    ]


def tables(coverage: Coverage) -> list[Table]:
    """Return the tables that have rows."""
    no_test = "no test" if is_whole(coverage.run) else "no test of this part"
    libraries = _count_rows("library", coverage.by_library)
    files = _count_rows("source file", coverage.by_file)
    unlaunched = _kernel_rows(coverage.unlaunched)
    unchecked = _kernel_rows(coverage.launched_unchecked)
    idle_tests = [{"suite": each.suite, "test": each.test} for each in coverage.idle_tests]
    every_table = [
        _table("libraries", "Kernels checked, by library", libraries),
        _table("files", "Kernels checked, by source file", files),
        _table("unlaunched", f"Kernels that {no_test} launched", unlaunched),
        _table("unchecked", "Kernels launched but unchecked", unchecked),
        _table("idle-tests", "Tests that launch nothing", idle_tests),
    ]
    return [table for table in every_table if table.rows]
