"""`runs`."""

from dataclasses import replace
from typing import Annotated

import typer

from .options import DEFAULT_STORE, Format, OutputFormat, StorePath
from .output import column_names, open_store, print_rows


def runs(
    limit: Annotated[
        int, typer.Option(min=1, max=10**9, help="How many, from the latest back.")
    ] = 50,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """The stored runs. One whose driver has died is shown as interrupted."""
    from cudasan_batch.queries.read.runs import ListedRun, latest_runs

    columns, listed = column_names(ListedRun), latest_runs(open_store(store), limit)
    if format is Format.TABLE:
        columns.remove("finished_at")
        listed = [replace(run, git_commit=(run.git_commit or "")[:10]) for run in listed]
    print_rows(columns, map(vars, listed), format)
