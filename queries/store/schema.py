"""The Arrow schema of each table, derived from its record."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, get_args, get_origin

import pyarrow as pa

from .conversion import columns_of
from .layout import FORMAT
from .records import ROW_TYPES, Float32

_SIMPLE = {
    int: pa.int64(),
    float: pa.float64(),
    Float32: pa.float32(),
    bool: pa.bool_(),
    datetime: pa.timestamp("us"),
}


def _arrow_type(kind: Any) -> Any:
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if get_origin(kind) is Sequence:
        return pa.list_(_arrow_type(get_args(kind)[0]))
    if issubclass(kind, str):
        return pa.string()
    return pa.struct({name: _arrow_type(each) for name, each in columns_of(kind).items()})


SCHEMAS = {
    table: pa.schema(_arrow_type(row_type), metadata={"cudasan_format": str(FORMAT)})
    for table, row_type in ROW_TYPES.items()
}


def parquet_options(name: str) -> dict[str, Any]:
    """Return how to write a table as Parquet. Only columns whose values repeat get a dictionary."""
    distinct = ("test_key", "duration_s", "solo_s")
    repeating = [column for column in SCHEMAS[name].names if column not in distinct]
    repeating += [f"{each}.list.element" for each in ("kernel_keys", "counts", "shapes", "suites")]
    return {"compression": "zstd", "use_dictionary": repeating}


def to_table(name: str, rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Make an Arrow table from rows as a journal or a manifest holds them."""
    times = [column for column, kind in columns_of(ROW_TYPES[name]).items() if kind is datetime]
    if times:
        rows = [
            {**row, **{t: datetime.fromisoformat(row[t]) for t in times if row.get(t)}}
            for row in rows
        ]
    return pa.Table.from_pylist(rows, SCHEMAS[name])
