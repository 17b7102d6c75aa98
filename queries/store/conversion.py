"""Typed records to and from the plain values of JSON, Arrow and DuckDB."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from enum import Enum
from functools import cache
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")


@cache
def columns_of(record_type: type) -> dict[str, Any]:
    """Return each column's type, without its `| None`."""
    return {
        name: get_args(kind)[0] if get_origin(kind) in (Union, types.UnionType) else kind
        for name, kind in get_type_hints(record_type, include_extras=True).items()
    }


def column_paths(prefix: str, kind: Any) -> Iterator[str]:
    """Yield the name of each column and nested field, such as `runs.tuning.procs`."""
    kind = get_args(kind)[0] if get_origin(kind) is Sequence else kind
    if hasattr(kind, "__dataclass_fields__"):
        for name, each in columns_of(kind).items():
            yield f"{prefix}.{name}"
            yield from column_paths(f"{prefix}.{name}", each)


def _reader(kind: Any) -> Callable[[Any], Any] | None:
    """Return what turns a plain value into one of this type, or None if it is one already."""
    if get_origin(kind) is Sequence:
        read = _reader(get_args(kind)[0])
        return (lambda values: [read(each) for each in values]) if read else None
    if kind is datetime:
        return lambda value: datetime.fromisoformat(value) if isinstance(value, str) else value
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return lambda value: from_plain(kind, value)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind
    return None


@cache
def _readers(record_type: type) -> dict[str, Callable[[Any], Any] | None]:
    return {name: _reader(kind) for name, kind in columns_of(record_type).items()}


def from_plain(record_type: type[T], row: Mapping[str, Any]) -> T:
    """Make a record. A column that the row lacks gets its default, and others are ignored."""
    kind: type = record_type
    return record_type(
        **{
            name: read(row[name]) if read and row[name] is not None else row[name]
            for name, read in _readers(kind).items()
            if name in row
        }
    )


def as_stored(text: str) -> str:
    """Spell a text as the store does, with `?` for each byte of a name that was not UTF-8."""
    return text.encode(errors="replace").decode()


def to_plain(value: Any) -> Any:
    """Convert a time, or one level of a record. It is the `default` for `json.dumps`."""
    if isinstance(value, datetime):
        return value.isoformat()
    kind: type = type(value)
    return {name: getattr(value, name) for name in columns_of(kind)}
