"""Reads TOML's values as the types of the schema, and names the place of any mistake.

No validation library is used, so that a message can quote a wrong key as the file spells it, and
suggest the nearest valid key.
"""

import dataclasses
import types
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING
from datetime import date
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from .schema import Settings

_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    date: "a date such as 2027-01-31, without quotes",
}
#: How alike two keys must be for one to be a slip for the other.
_SLIP = 0.8


class Mistake(Exception):
    """The file does not fit the schema. The message says where, and how."""


@cache
def keys_of(table: type) -> Mapping[str, Any]:
    """Return the type of each key of a table of the schema."""
    return get_type_hints(table, include_extras=True)


def _repeated_table(kind: Any) -> type | None:
    """Return the table's type if this is a list of tables, such as `[[suite]]`."""
    if get_origin(kind) is not tuple:
        return None
    item = get_args(kind)[0]
    return item if isinstance(item, type) and dataclasses.is_dataclass(item) else None


def headings() -> dict[str, type]:
    """Return the tables that the top level may have, by their headings."""
    tables = {}
    for key, kind in keys_of(Settings).items():
        if repeated := _repeated_table(kind):
            tables[f"[[{key}]]"] = repeated
        elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
            tables[f"[{key}]"] = kind
    return tables


# Messages.


def _is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, types.UnionType)


def _alternatives(union: Any) -> list[Any]:
    """Return the types of a union without None, which TOML cannot spell."""
    return [kind for kind in get_args(union) if kind is not types.NoneType]


def _describe(kind: Any) -> str:
    if _is_union(kind):
        return " or ".join(map(_describe, _alternatives(kind)))
    origin = get_origin(kind)
    if origin is Literal:
        return " or ".join(map(repr, get_args(kind)))
    if origin is Annotated:
        _, spelling = get_args(kind)
        return str(spelling.description)
    if origin is tuple:
        return "a list in square brackets"
    return _TYPE_NAMES.get(kind, "a table")


def _as_written(value: Any) -> str:
    if isinstance(value, list | dict):  # It may be long, and may hold a secret.
        return "a list" if isinstance(value, list) else "a table"
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value) if isinstance(value, str) else str(value)


def needs_two_brackets(name: str) -> Mistake:
    return Mistake(f"[{name}] needs two brackets, since there can be several: write [[{name}]]")


def belongs_at_the_top(key: str, where: str) -> Mistake:
    return Mistake(
        f"{key} is in {where}, but belongs at the top of the settings:"
        " move it up, since a table goes on until the next heading"
    )


def _unknown_key(key: str, table: type, where: str) -> Mistake:
    slips = get_close_matches(key, keys_of(table), n=1, cutoff=_SLIP)
    homes = [heading for heading, other in headings().items() if key in keys_of(other)]
    if key in keys_of(Settings):
        mistake = belongs_at_the_top(key, where)
    elif homes:
        place = f"in {where}" if where else "at the top of the settings"
        mistake = Mistake(f"{key} is {place}, but belongs under {' or '.join(homes)}")
    else:
        # A key that is both mistyped and misplaced is nearest to one of the top level.
        slips_at_the_top = get_close_matches(key, keys_of(Settings), n=1, cutoff=_SLIP)
        nearest, *_ = [*slips, *slips_at_the_top, *get_close_matches(key, keys_of(table), cutoff=0)]
        place = f" in {where}" if where else ""
        return Mistake(f"unknown key {key!r}{place}; did you mean {nearest!r}?")
    return Mistake(f"{mistake}; or did you mean {slips[0]!r}?") if slips else mistake


def _wrong_type(kind: Any, value: Any, where: str) -> Mistake:
    return Mistake(f"{where} must be {_describe(kind)}, not {_as_written(value)}")


# Reading. In each function, `where` is the value's place in the file.


def _read(kind: Any, value: Any, where: str) -> Any:
    origin = get_origin(kind)
    if _is_union(kind):
        return _read_union(kind, value, where)
    if origin is Annotated:
        return _read_spelling(kind, value, where)
    if origin is tuple and isinstance(value, list):
        return _read_list(get_args(kind)[0], value, where)
    if origin is dict and isinstance(value, dict):
        return _read_variables(value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return read_table(kind, value, where)
    if _is_of_type(kind, value):
        return value
    if _repeated_table(kind) and isinstance(value, dict):
        raise needs_two_brackets(where)
    if dataclasses.is_dataclass(kind) and isinstance(value, list):
        raise Mistake(f"{where} is one table, so its heading takes single brackets")
    raise _wrong_type(kind, value, where)


def _is_of_type(kind: Any, value: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if kind is float:
        return type(value) in (int, float)
    if kind is str:
        # No argument, path or variable can hold a null character.
        return isinstance(value, str) and "\0" not in value
    # isinstance() would take true for a whole number, and a time for a date.
    return type(value) is kind


def _read_spelling(kind: Any, value: Any, where: str) -> Any:
    plain_kind, spelling = get_args(kind)
    plain = spelling.plain(value)
    if plain is None:
        raise _wrong_type(kind, value, where)
    return _read(plain_kind, plain, where)


def _read_union(union: Any, value: Any, where: str) -> Any:
    alternatives = _alternatives(union)
    if len(alternatives) == 1:  # Its own message is more exact than that of the union.
        return _read(alternatives[0], value, where)
    for kind in alternatives:
        with suppress(Mistake):
            return _read(kind, value, where)
    raise _wrong_type(union, value, where)


def _read_list(kind: Any, items: list[Any], where: str) -> tuple[Any, ...]:
    return tuple(_read(kind, item, f"{where}[{number}]") for number, item in enumerate(items, 1))


def _read_variables(table: dict[str, Any], where: str) -> dict[str, str]:
    variables = {}
    for name, value in table.items():
        if not name or "=" in name or "\0" in name:
            raise Mistake(f"{name!r} in {where} is not a variable's name")
        text = str(value) if type(value) in (int, Decimal) else value
        if not _is_of_type(str, text):
            if name in keys_of(Settings):
                raise belongs_at_the_top(name, where)
            raise Mistake(f"{where}.{name} must be a string or a number, not {_as_written(value)}")
        variables[name] = text
    return variables


def read_table(kind: type, table: dict[str, Any], where: str = "") -> Any:
    """Return a table of TOML as this class of the schema. TOML's floats must be Decimals."""
    keys = keys_of(kind)
    for key in table:
        if key not in keys:
            raise _unknown_key(key, kind, where)
    for field in dataclasses.fields(kind):
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in table:
            raise Mistake(f"{where} needs {field.name}")
    prefix = f"{where}." if where else ""
    values = {key: _read(keys[key], value, prefix + key) for key, value in table.items()}
    try:
        return kind(**values)
    except ValueError as error:
        raise Mistake(f"{where or 'the file'} {error}") from None
