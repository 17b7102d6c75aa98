"""What `sql` and `query` share: their parameters, and where their rows go."""

from pathlib import Path

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.store.layout import written_aside

from .options import Format
from .output import open_store, print_rows, tell, write_csv


def parse_parameters(given: list[str] | None) -> dict[str, str]:
    if bad := [each for each in given or [] if "=" not in each]:
        raise UsageError(f"--param {bad[0]!r} is not NAME=VALUE")
    return {
        name.removeprefix("$"): value
        for name, _, value in (each.partition("=") for each in given or [])
    }


def answer(
    store: Path, statement: str, parameters: dict[str, str], output: Path | None, format: Format
) -> None:
    import pyarrow.parquet

    from cudasan_batch.queries.read.user_sql import run_sql

    if output and output.suffix not in (".csv", ".parquet"):
        raise UsageError(f"--output must end in .csv or .parquet, not {output.name}")
    if output and output.resolve().is_relative_to(store.resolve()):
        raise UsageError("--output must lie outside the store")
    table = run_sql(open_store(store), statement, parameters)
    rows = (row for batch in table.to_batches(10_000) for row in batch.to_pylist())
    if not output:
        print_rows(table.column_names, rows, format)
        return
    try:
        with written_aside(output) as aside:
            if output.suffix == ".parquet":
                pyarrow.parquet.write_table(table, aside)
            else:
                with open(aside, "w", encoding="utf-8", newline="") as file:
                    write_csv(table.column_names, rows, file)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror or error}") from None
    tell(f"Wrote {table.num_rows:,} rows to {output}")
