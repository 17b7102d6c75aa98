"""`coverage`."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.store.layout import Row

from .options import DEFAULT_STORE, Format, OutputFormat, Run, StorePath
from .output import column_names, open_store, print_lines, print_rows, tell

if TYPE_CHECKING:
    from cudasan_batch.orchestrator.reports.coverage import Coverage

_Listed = Literal["kernels", "tools", "libraries", "files", "unlaunched", "unchecked", "idle-tests"]
_ROWS_SHOWN, _CELL_CHARS = 20, 120


def _rows(found: "Coverage", listed: _Listed) -> tuple[list[str], Iterable[Row]]:
    from cudasan_batch.orchestrator.reports.coverage import Gap, Share
    from cudasan_batch.queries.read.coverage import IdleTest, KernelCoverage

    if listed == "kernels":
        rows = ({**asdict(each), "change": found.change_of(each)} for each in found.kernels)
        return [*column_names(KernelCoverage), "change"], rows
    lists: dict[str, tuple[type, str]] = {
        "tools": (Share, "by_tool"),
        "libraries": (Share, "by_library"),
        "files": (Share, "by_file"),
        "unlaunched": (Gap, "unlaunched"),
        "unchecked": (Gap, "launched_unchecked"),
        "idle-tests": (IdleTest, "idle_tests"),
    }
    record_type, attribute = lists[listed]
    records: list[Any] = getattr(found, attribute)
    return column_names(record_type), map(asdict, records)


def _print_report(found: "Coverage") -> None:
    from cudasan_batch.orchestrator.reports.coverage_tables import tables
    from cudasan_batch.workers.model.wording import shortened

    print_lines([(f"Kernels of run {found.run.run_id}", "bold"), *((t, "") for t in found.totals)])
    for table in tables(found):
        print_lines([(f"\n{table.title}:", "bold")])
        cells = ([shortened(text, _CELL_CHARS) for text in row] for row in table.rows[:_ROWS_SHOWN])
        rows = (dict(zip(table.columns, row, strict=True)) for row in cells)
        print_rows(table.columns, rows, Format.TABLE)
        if (more := len(table.rows) - _ROWS_SHOWN) > 0:
            print(f"and {more:,} more, which `coverage --list {table.name}` lists")
    print_lines((note, "dim") for note in ["", *found.notes])


def coverage(
    run: Run = "latest",
    listed: Annotated[
        _Listed | None,
        typer.Option("--list", help="Print all rows of one list. --format alone lists kernels."),
    ] = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """The kernels that each tool checked, and those that no test launched."""
    from cudasan_batch.orchestrator.reports.coverage import Coverage

    opened = open_store(store)
    found = Coverage(opened, opened.run(run))
    if not found.run.coverage:
        others = [each.run_id for each in opened.runs if each.coverage]
        advice = f"the last that did is {others[-1]}" if others else "`submit --coverage` does"
        raise UsageError(f"run {found.run.run_id} recorded no kernel launches: {advice}")
    if not found.published:
        raise UsageError(f"run {found.run.run_id} has not ended, so its launches cannot be read")
    if listed or format is not Format.TABLE:
        print_rows(*_rows(found, listed or "kernels"), format)
        tell("\n".join(found.notes))
    else:
        _print_report(found)
