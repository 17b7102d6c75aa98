"""Texts, types and records, spelled in DuckDB's SQL."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, get_args, get_origin

from .conversion import as_stored, columns_of, to_plain
from .records import Float32

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SIMPLE = {int: "BIGINT", float: "DOUBLE", Float32: "FLOAT", bool: "BOOLEAN", datetime: "TIMESTAMP"}


def sql_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@cache
def sql_type(kind: Any) -> str:
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if get_origin(kind) is Sequence:
        return f"{sql_type(get_args(kind)[0])}[]"
    if issubclass(kind, str):
        return "VARCHAR"
    fields = (f'"{name}" {sql_type(each)}' for name, each in columns_of(kind).items())
    return f"STRUCT({', '.join(fields)})"


def json_scan(record_type: type, rows: Sequence[object]) -> str:
    """Return SQL that holds these rows. Unlike an Arrow table, it needs no slow import."""
    shape = json.dumps([sql_type(record_type)])
    text = as_stored(json.dumps(rows, ensure_ascii=False, default=to_plain))
    parsed = f"from_json({sql_literal(text)}, {sql_literal(shape)})"
    return f"(SELECT unnest(row) FROM (SELECT unnest({parsed}) AS row))"


def add_table(
    connection: "DuckDBPyConnection", name: str, record_type: type, records: Sequence[object]
) -> None:
    connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM {json_scan(record_type, records)}")
