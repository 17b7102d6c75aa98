"""The commands that run SQL over a store: `sql` and `query`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.read.saved_queries import find, read_sql, saved_queries
from cudasan_batch.queries.store.layout import Row, written_aside
from cudasan_batch.workers.model.wording import count

from .options import DEFAULT_STORE, Format, OutputFile, OutputFormat, Parameters, StorePath
from .output import note, open_store, print_rows, tell, write_csv

if TYPE_CHECKING:
    import pyarrow

    from cudasan_batch.queries.history.changes import DefectRow
    from cudasan_batch.queries.read.user_sql import FindOwners
    from cudasan_batch.queries.store.reader import Store


def _parse_parameters(given: list[str] | None) -> dict[str, str]:
    parameters = {}
    for text in given or []:
        if "=" not in text:
            raise UsageError(f"--param {text!r} is not NAME=VALUE")
        name, value = text.split("=", 1)
        parameters[name.removeprefix("$")] = value
    return parameters


def _find_owners(store: "Store", rows: Sequence["DefectRow"]) -> dict[str, str]:
    from cudasan_batch.orchestrator.reports.owners import Owners
    from cudasan_batch.queries.read.defects import last_seen_defects

    owners = Owners(store, store.run(max(row.last_run for row in rows)))
    for problem in owners.problems:
        note(problem)
    defects = owners.assign(last_seen_defects(store, rows))
    return {defect.fingerprint: defect.owner for defect in defects if defect.owner}


def _owners_for(statement: str) -> "FindOwners | None":
    """Owners are read from the checkout, which only SQL on the view `defects` need wait for."""
    return _find_owners if "defects" in statement.lower() else None


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeError:
        raise UsageError("standard input is not UTF-8 text") from None


def _rows_of(table: "pyarrow.Table") -> Iterator[Row]:
    try:
        for batch in table.to_batches(10_000):
            yield from batch.to_pylist()
    except (OverflowError, ValueError) as error:  # Python has no infinite time, for example.
        raise UsageError(f"a value cannot be printed, so cast it to VARCHAR: {error}") from None


def _run_user_sql(
    store: Path, statement: str, parameters: dict[str, str], output: Path | None, format: Format
) -> None:
    """Run SQL that cannot change the store, and print its rows or write them to `output`."""
    import pyarrow.parquet

    from cudasan_batch.queries.read.user_sql import run_sql

    if output and output.suffix not in (".csv", ".parquet"):
        raise UsageError(f"--output must end in .csv or .parquet, not {output.name}")
    if output and output.resolve().is_relative_to(store.resolve()):
        raise UsageError("--output must lie outside the store")
    table = run_sql(open_store(store), statement, parameters, _owners_for(statement))
    rows = _rows_of(table)
    if not output:
        print_rows(table.column_names, rows, format)
        return
    try:
        with written_aside(output) as aside:
            if output.suffix == ".parquet":
                with open(aside, "wb") as parquet:  # Arrow itself opens only names in UTF-8.
                    pyarrow.parquet.write_table(table, parquet)
            else:
                with open(aside, "w", encoding="utf-8", newline="") as file:
                    write_csv(table.column_names, rows, file)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror or error}") from None
    tell(f"Wrote {count(table.num_rows, 'row')} to {output}")


def sql(
    statement: Annotated[
        str | None, typer.Argument(metavar="[SQL]", help="The statement, or - for standard input.")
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
    if file:
        statement = read_sql(file)
    elif statement and statement.endswith(".sql") and " " not in statement:
        statement = read_sql(Path(statement))
    elif statement == "-" or (statement is None and not sys.stdin.isatty()):
        statement = _standard_input()
    _run_user_sql(store, statement or "", _parse_parameters(parameters), output, format)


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
            {
                "name": each.name,
                "description": each.description,
                "parameters": [f"{key}={value}" for key, value in each.defaults.items()],
            }
            for each in known.values()
        )
        print_rows(["name", "description", "parameters"], rows, format)
        return
    saved = find(name, known)
    values = saved.bind(_parse_parameters(parameters))
    if saved.built_in and not output:
        from cudasan_batch.queries.read.user_sql import open_views
        from cudasan_batch.queries.store.reader import Reader

        reader = Reader(open_views(open_store(store), find_owners=_owners_for(saved.sql)))
        columns, answers = reader.table(saved.sql, **values)
        print_rows(columns, answers, format)
    else:
        _run_user_sql(store, saved.sql, values, output, format)
