"""DuckDB connections whose views show every run in today's shape, whichever release wrote it."""

import glob
import json
import os
import uuid
import weakref
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any, get_args, get_origin

import duckdb

from .catalog import StoredRun
from .conversion import columns_of, to_plain
from .layout import LAUNCH_TABLES, TABLES
from .records import ROW_TYPES, Float32

VIEWS = (*TABLES, "launches", "kernel_coverage", "defects", "main_runs")

_SIMPLE = {int: "BIGINT", float: "DOUBLE", Float32: "FLOAT", bool: "BOOLEAN", datetime: "TIMESTAMP"}

#: What stands in for a column in the runs from before it. Any other column is null there.
_DERIVED = {
    "results": {
        "checked": "verdict <> 'unchecked'",
        "faulted": "starts_with(coalesce(reason, ''), 'a device fault ended the checks')",
        "flaky": "false",
        "ended_early": "outcome = 'failed'",
    }
}


@cache
def sql_file(name: str, directory: str = "store/views") -> str:
    return (
        files("cudasan_batch.queries")
        .joinpath(directory, f"{name}.sql")
        .read_text(encoding="utf-8")
    )


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@cache
def _sql_type(kind: Any) -> str:
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if get_origin(kind) is Sequence:
        return f"{_sql_type(get_args(kind)[0])}[]"
    if issubclass(kind, str):
        return "VARCHAR"
    fields = (f'"{name}" {_sql_type(each)}' for name, each in columns_of(kind).items())
    return f"STRUCT({', '.join(fields)})"


def _json_scan(record_type: type, rows: Sequence[object]) -> str:
    shape = json.dumps([_sql_type(record_type)])
    parsed = f"from_json({_literal(json.dumps(rows, default=to_plain))}, {_literal(shape)})"
    return f"(SELECT unnest(row) FROM (SELECT unnest({parsed}) AS row))"


def _parquet_scan(table: str, paths: Sequence[str]) -> str:
    """The schema is stated, or DuckDB would take the first file's and drop later columns."""
    schema = ", ".join(
        f"'{name}': {{name: '{name}', type: '{_sql_type(kind)}', default_value: NULL}}"
        for name, kind in columns_of(ROW_TYPES[table]).items()
    )
    listed = ", ".join(_literal(glob.escape(path)) for path in paths)
    return f"read_parquet([{listed}], schema = MAP {{{schema}}}, hive_partitioning = false)"


def _new_connection() -> duckdb.DuckDBPyConnection:
    off = ("autoinstall_known_extensions", "python_enable_replacements")
    connection = duckdb.connect(config={**dict.fromkeys(off, False), "temp_directory": ""})
    connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
    return connection


def _create_views(
    connection: duckdb.DuckDBPyConnection,
    runs: Sequence[StoredRun],
    tables: Sequence[str],
    scan: Callable[[str, Sequence[str]], str],
) -> None:
    """`scan` gives the SQL that reads a table's files."""
    for table in tables:
        paths = [str(run.path(table)) for run in runs if table in run.files]
        if table == "runs" or not paths:
            published = [run.row for run in runs if run.files and table == "runs"]
            rows = _json_scan(ROW_TYPES[table], published)
        else:
            rows = scan(table, paths)
        if unpublished := [row for run in runs for row in run.rows.get(table, [])]:
            from .schema import to_table

            name = f"_unpublished_{table}"
            connection.register(name, to_table(table, unpublished))
            rows = f"(FROM {rows} UNION ALL FROM {name})"
        derived = [f"coalesce({c}, {sql}) AS {c}" for c, sql in _DERIVED.get(table, {}).items()]
        columns = f"* REPLACE ({', '.join(derived)})" if derived else "*"
        kind = "TABLE" if table == "runs" else "VIEW"
        connection.execute(f"CREATE OR REPLACE {kind} {table} AS SELECT {columns} FROM {rows}")
    connection.execute(sql_file("fully_checked"))
    if set(LAUNCH_TABLES) <= set(tables):
        connection.execute(sql_file("launches") + sql_file("kernel_coverage"))


def add_table(
    connection: duckdb.DuckDBPyConnection, name: str, record_type: type, records: Sequence[object]
) -> None:
    connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM {_json_scan(record_type, records)}")


def open_trusted(runs: Sequence[StoredRun], tables: Sequence[str]) -> duckdb.DuckDBPyConnection:
    """For a user's Python, which may change its settings. It can reach the file system."""
    connection = _new_connection()
    _create_views(connection, runs, tables, _parquet_scan)
    return connection


@cache
def _shared_instance(process_id: int) -> duckdb.DuckDBPyConnection:
    """A forked process lacks its parent's threads, so it needs an instance of its own."""
    connection = _new_connection()
    connection.execute("SET enable_external_file_cache = false")  # It would only grow.
    return connection


def open_shared(runs: Sequence[StoredRun], tables: Sequence[str]) -> duckdb.DuckDBPyConnection:
    """For the product's own SQL. Starting DuckDB takes longer than most of its queries.

    Each connection has a database of its own in one instance, which goes when the connection does.
    """
    instance, name = _shared_instance(os.getpid()), f"reader_{uuid.uuid4().hex}"
    connection = instance.cursor()
    connection.execute(f"SET enable_progress_bar = false; ATTACH ':memory:' AS {name}; USE {name}")
    weakref.finalize(connection, instance.cursor().execute, f"DETACH {name}").atexit = False
    show_runs(connection, runs, tables)
    return connection


def show_runs(
    connection: duckdb.DuckDBPyConnection, runs: Sequence[StoredRun], tables: Sequence[str]
) -> None:
    _create_views(connection, runs, tables, _parquet_scan)


def open_sandbox(runs: Sequence[StoredRun], tables: Sequence[str]) -> duckdb.DuckDBPyConnection:
    """For the user's SQL.

    DuckDB cannot be made to read a directory without being able to COPY over it, so Arrow
    reads the files and DuckDB is shut off from the file system.
    """
    import pyarrow.dataset

    from .schema import SCHEMAS

    connection = _new_connection()

    def scan(table: str, paths: Sequence[str]) -> str:
        name = f"_published_{table}"
        connection.register(name, pyarrow.dataset.dataset(paths, SCHEMAS[table], "parquet"))
        return name

    _create_views(connection, runs, tables, scan)
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection
