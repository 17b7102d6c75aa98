"""`query`."""

from pathlib import Path
from typing import Annotated

import typer

from cudasan_batch.queries.read.saved_queries import find, saved_queries

from .options import DEFAULT_STORE, Format, OutputFile, OutputFormat, Parameters, StorePath
from .output import open_store, print_rows
from .user_sql import answer, parse_parameters


def query(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Without one, the queries are listed.")
    ] = None,
    parameters: Parameters = None,
    directory: Annotated[
        Path,
        typer.Option(
            "--queries", envvar="CUDASAN_QUERIES", metavar="DIR", help="Your own .sql files."
        ),
    ] = Path("cudasan-queries"),
    output: OutputFile = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Run a saved query."""
    known = saved_queries([directory])
    if name is None:
        rows = (
            {**vars(each), "parameters": [*map("=".join, each.defaults.items())]}
            for each in known.values()
        )
        print_rows(["name", "description", "parameters"], rows, format)
        return
    saved = find(name, known)
    values = saved.bind(parse_parameters(parameters))
    if saved.built_in and not output:
        from cudasan_batch.queries.read.user_sql import open_views
        from cudasan_batch.queries.store.reader import Reader

        print_rows(*Reader(open_views(open_store(store))).table(saved.sql, **values), format)
    else:
        answer(store, saved.sql, values, output, format)
