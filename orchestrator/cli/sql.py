"""`sql`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.read.saved_queries import read_sql

from .options import DEFAULT_STORE, Format, OutputFile, OutputFormat, Parameters, StorePath
from .user_sql import answer, parse_parameters


def sql(
    statement: Annotated[
        str | None, typer.Argument(metavar="[SQL]", help="Or - for standard input.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="Read the SQL from this file.")
    ] = None,
    parameters: Parameters = None,
    output: OutputFile = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Run your own SQL over runs, findings and the other views. It cannot change the store."""
    if statement and file:
        raise UsageError("give the SQL or --file, not both")
    if file or (statement and statement.endswith(".sql") and " " not in statement):
        statement = read_sql(file or Path(str(statement)))
    elif statement == "-" or (statement is None and not sys.stdin.isatty()):
        statement = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    answer(store, statement or "", parse_parameters(parameters), output, format)
