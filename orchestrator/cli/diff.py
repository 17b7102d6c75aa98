"""`diff`."""

from typing import Annotated

import typer

from .options import DEFAULT_STORE, Format, OutputFormat, Run, StorePath
from .output import column_names, open_store, print_rows


def diff(
    base: Annotated[
        str,
        typer.Argument(
            metavar="[BASE]",
            help="A run, or history: the earlier runs that RUN is compared with.",
        ),
    ] = "history",
    run: Run = "latest",
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Which defects are new, reopened, persisting, fixed or not checked."""
    from cudasan_batch.queries.history import changes as history

    opened = open_store(store)
    changes = history.diff(opened, opened.run(run), None if base == "history" else base)
    print_rows(column_names(history.Change), map(vars, changes), format)
