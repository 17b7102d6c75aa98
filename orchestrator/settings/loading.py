"""Finds and reads the settings file, and names the place of any mistake in it.

No validation library is used, so that a message can quote a wrong key as the file spells it, and
suggest the nearest valid key.
"""

import dataclasses
import hashlib
import math
import tomllib
import types
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, dataclass
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.store.location import up_to_repository_root

from .schema import Settings

MAX_BYTES = 4 * 2**20
OWN_FILE = "cudasan.toml"
PROJECT_FILE = "pyproject.toml"

_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    date: "a date such as 2027-01-31, without quotes",
}


class _Mistake(Exception):
    """The file does not fit the schema. The message says where, and how."""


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
        return f"{_describe(get_args(kind)[0])} above 0"
    if origin is tuple:
        return "a list"
    return _TYPE_NAMES.get(kind, "a table")


def _wrong_type(kind: Any, value: Any, where: str) -> _Mistake:
    return _Mistake(f"{where} must be {_describe(kind)}, not {value!r}")


def _read(kind: Any, value: Any, where: str) -> Any:
    """Return a value of TOML as this type of the schema. `where` is its place in the file."""
    origin = get_origin(kind)
    if _is_union(kind):
        return _read_union(kind, value, where)
    if origin is tuple and isinstance(value, list):
        return _read_list(get_args(kind)[0], value, where)
    if origin is dict and isinstance(value, dict):
        return _read_variables(value, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _read_table(kind, value, where)
    if origin is Annotated:  # The schema annotates only positive numbers.
        number = _read(get_args(kind)[0], value, where)
        if 0 < number < math.inf:
            return number
    elif _is_of_type(kind, value):
        return value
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


def _read_union(union: Any, value: Any, where: str) -> Any:
    alternatives = _alternatives(union)
    if len(alternatives) == 1:  # Its own message is more exact than that of the union.
        return _read(alternatives[0], value, where)
    for kind in alternatives:
        with suppress(_Mistake):
            return _read(kind, value, where)
    raise _wrong_type(union, value, where)


def _read_list(kind: Any, items: list[Any], where: str) -> tuple[Any, ...]:
    return tuple(_read(kind, item, f"{where}[{number}]") for number, item in enumerate(items, 1))


def _read_variables(table: dict[str, Any], where: str) -> dict[str, str]:
    for name in table:
        if not name or "=" in name or "\0" in name:
            raise _Mistake(f"{name!r} in {where} is not a variable's name")
    return {name: _read(str, value, f"{where}.{name}") for name, value in table.items()}


def _read_table(kind: Any, table: dict[str, Any], where: str) -> Any:
    types_by_key = get_type_hints(kind, include_extras=True)
    for key in table:
        if key not in types_by_key:
            raise _unknown_key(key, types_by_key, where)
    for field in dataclasses.fields(kind):
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in table:
            raise _Mistake(f"{where} needs {field.name}")
    prefix = f"{where}." if where else ""
    values = {key: _read(types_by_key[key], value, prefix + key) for key, value in table.items()}
    try:
        return kind(**values)
    except ValueError as error:
        raise _Mistake(f"{where or 'the file'} {error}") from None


def _unknown_key(key: str, known: Iterable[str], where: str) -> _Mistake:
    (nearest,) = get_close_matches(key, known, n=1, cutoff=0)
    place = f" in {where}" if where else ""
    return _Mistake(f"unknown key {key!r}{place}; did you mean {nearest!r}?")


@dataclass(frozen=True)
class SettingsFile:
    """A file's text is kept, so that `resume` has the settings that its run began with."""

    path: str
    text: str = ""

    @property
    def root(self) -> str:
        """The paths in the file start at this directory."""
        return str(Path(self.path).parent)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def parse(self) -> Settings:
        try:
            table: Any = tomllib.loads(self.text)
            if Path(self.path).name == PROJECT_FILE:
                table = table.get("tool", {}).get("cudasan", {})
            settings: Settings = _read(Settings, table, "")
        except (tomllib.TOMLDecodeError, _Mistake, RecursionError) as error:
            raise UsageError(f"{self.path}: {error}") from None
        return settings


def _load(path: Path) -> SettingsFile:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 2**20} MiB")
    return SettingsFile(str(path), text)


def _has_our_table(project: Path) -> bool:
    if not project.is_file() or b"tool.cudasan" not in project.read_bytes():
        return False
    try:  # The name may only be in a comment.
        return "cudasan" in tomllib.loads(_load(project).text).get("tool", {})
    except (tomllib.TOMLDecodeError, RecursionError):
        return True  # Parsing it as settings names the mistake.


def _settings_in(directory: Path) -> Path | None:
    own = directory / OWN_FILE
    project = directory / PROJECT_FILE
    if not _has_our_table(project):
        return own if own.exists() else None
    # A shell creates the file of `>> cudasan.toml` even if the command then writes nothing.
    if own.exists() and own.stat().st_size:
        raise UsageError(
            f"{own} and [tool.cudasan] in {project} both hold settings, and one would hide the"
            " other: move them all into one of the two"
        )
    return project


def find_settings(stated: Path | None, start: Path | None = None) -> SettingsFile:
    """Read the stated file, or else the nearest one from `start` up to its repository's root.

    `start` is the working directory by default. If there is no file, the result is an empty one.
    """
    start = start or Path.cwd()
    if stated:
        return _load(start / stated)
    for directory in up_to_repository_root(start):
        path = _settings_in(directory)
        if path:
            return _load(path)
    return SettingsFile(str(start / OWN_FILE))
