"""`prune`."""

from datetime import timedelta
from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import UsageError

from .options import DEFAULT_STORE, Format, OutputFormat, StorePath
from .output import open_store, print_rows, tell


def prune(
    older_than: Annotated[
        int | None,
        typer.Option(min=0, max=36500, metavar="DAYS", help="Only what is older than this."),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=0, help="Spare this many of the latest runs. [default: 1]")
    ] = None,
    runs: Annotated[
        bool, typer.Option("--runs", help="Remove whole runs, not only their logs.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Remove it. Without this, it is only shown.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Remove old logs or runs."""
    from cudasan_batch.queries.history.changes import defect_rows
    from cudasan_batch.queries.store.prune import choose, remove

    if older_than is None and keep is None:
        raise UsageError("say what is old, with --older-than DAYS or --keep N")
    opened = open_store(store)
    targets = choose(opened, timedelta(days=older_than or 0), 1 if keep is None else keep, runs)
    rows = [
        {"run_id": each.run_id, "removes": "run" if runs else "logs", "bytes": each.size}
        for each in targets
    ]
    print_rows(["run_id", "removes", "bytes"], rows, format)
    megabytes = f"{sum(each.size for each in targets) / 1e6:,.1f} MB"
    if yes:
        remove(opened, targets)
    if yes and runs and targets:  # Or the next gate would have to read every run.
        defect_rows(open_store(store))
    tell(
        f"Removed {megabytes}."
        if yes
        else f"Nothing was removed. With --yes, this frees {megabytes}."
    )
