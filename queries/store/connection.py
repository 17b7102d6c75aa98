"""Opens DuckDB connections whose views show the runs of every release in today's shape."""

import glob
import itertools
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.resources import files

import duckdb

from . import old_cache, old_runs
from .catalog import StoredRun
from .conversion import columns_of
from .layout import LAUNCH_TABLES, TABLES
from .records import ROW_TYPES
from .sql_values import add_table, json_scan, sql_literal, sql_type

VIEWS = (*TABLES, "attempts", "launches", "kernel_coverage", "defects", "main_runs")


@cache
def sql_file(name: str, directory: str = "store/views") -> str:
    return (
        files("cudasan_batch.queries")
        .joinpath(directory, f"{name}.sql")
        .read_text(encoding="utf-8")
    )


def _schema(table: str) -> str:
    columns = ", ".join(
        f"'{name}': {{name: '{name}', type: '{sql_type(kind)}', default_value: NULL}}"
        for name, kind in columns_of(ROW_TYPES[table]).items()
    )
    return f"MAP {{{columns}}}"


def _parquet_scan(table: str, runs: Sequence[StoredRun]) -> str:
    """Return SQL that reads the runs' files of a table, with today's columns.

    DuckDB takes the columns of the first file unless the schema is stated. It parses a stated one
    again wherever a query names the view, so the schema is stated only if it has to be.
    """
    paths = ", ".join(sql_literal(glob.escape(str(run.path(table)))) for run in runs)
    arguments = [f"[{paths}]", "hive_partitioning = false"]
    if not all(run.has_todays_columns for run in runs):
        arguments.append(f"schema = {_schema(table)}")
    return f"read_parquet({', '.join(arguments)})"


def _new_connection() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": "",
        }
    )
    connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
    return connection


#: Takes a table's name and some runs, and returns SQL that reads their files of that table.
_Scan = Callable[[str, Sequence[StoredRun]], str]


def _sources(
    connection: duckdb.DuckDBPyConnection, runs: Sequence[StoredRun], table: str, scan: _Scan
) -> Iterator[str]:
    """Yield SQL for each part of a table: old runs, other published runs, and unpublished ones."""
    published = [run for run in runs if table in run.files]
    old = [run for run in published if run.is_old]
    if table == "findings":
        yield from old_cache.findings_of(connection, old, partial(scan, table))
    elif old:
        yield old_runs.todays_rows(connection, table, scan(table, old), [run.row for run in old])
    if others := [run for run in published if not run.is_old]:
        yield scan(table, others)
    if unpublished := [row for run in runs for row in run.rows.get(table, [])]:
        from .schema import to_table

        name = f"_unpublished_{table}"
        connection.register(name, to_table(table, unpublished))
        yield name


def _create_views(
    connection: duckdb.DuckDBPyConnection,
    runs: Sequence[StoredRun],
    tables: Sequence[str],
    scan: _Scan,
) -> None:
    for table in tables:
        if table == "runs":  # The catalog has these rows already.
            add_table(connection, table, ROW_TYPES[table], [run.row for run in runs])
            continue
        sources = list(_sources(connection, runs, table, scan))
        rows = " UNION ALL FROM ".join(sources or [json_scan(ROW_TYPES[table], [])])
        connection.execute(f"CREATE OR REPLACE VIEW {table} AS FROM {rows}")
    old = [run.row["run_id"] for run in runs if run.is_old]
    if old and {"runs", "findings"} <= set(tables):
        old_runs.set_failing(connection, old)
    if set(LAUNCH_TABLES) <= set(tables):
        connection.execute(sql_file("launches") + sql_file("kernel_coverage"))


def open_trusted(runs: Sequence[StoredRun], tables: Sequence[str]) -> duckdb.DuckDBPyConnection:
    """Open a connection for a user's Python. It can change settings and reach the file system."""
    connection = _new_connection()
    _create_views(connection, runs, tables, _parquet_scan)
    return connection


@cache
def _shared_instance(process_id: int) -> duckdb.DuckDBPyConnection:
    """Return this process's DuckDB instance. A fork lacks its parent's threads, so gets its own."""
    connection = _new_connection()
    connection.execute("SET enable_external_file_cache = false")  # It would only grow.
    return connection


def open_shared(runs: Sequence[StoredRun], tables: Sequence[str]) -> duckdb.DuckDBPyConnection:
    """Open a connection for the product's own SQL.

    Starting DuckDB takes longer than most queries, so all such connections share one instance.
    Each has a database of its own there, which goes when the connection does.
    """
    instance = _shared_instance(os.getpid())
    name = f"reader_{uuid.uuid4().hex}"
    connection = instance.cursor()
    connection.execute(f"SET enable_progress_bar = false; ATTACH ':memory:' AS {name}; USE {name}")
    detach = weakref.finalize(connection, instance.cursor().execute, f"DETACH {name}")
    detach.atexit = False
    show_runs(connection, runs, tables)
    return connection


def show_runs(
    connection: duckdb.DuckDBPyConnection, runs: Sequence[StoredRun], tables: Sequence[str]
) -> None:
    _create_views(connection, runs, tables, _parquet_scan)


def open_sandbox(runs: Sequence[StoredRun], tables: Sequence[str]) -> duckdb.DuckDBPyConnection:
    """Open a connection for the user's SQL.

    DuckDB cannot be made to read a directory without being able to COPY over it, so Arrow
    reads the files and DuckDB is shut off from the file system.
    """
    import pyarrow.dataset

    from .schema import SCHEMAS

    connection = _new_connection()
    numbers = itertools.count()

    def scan(table: str, published: Sequence[StoredRun]) -> str:
        paths = [str(run.path(table)) for run in published]
        name = f"_published_{table}_{next(numbers)}"
        connection.register(name, pyarrow.dataset.dataset(paths, SCHEMAS[table], "parquet"))
        return name

    _create_views(connection, runs, tables, scan)
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection
