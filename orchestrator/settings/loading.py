"""Finds the settings file, and reads it."""

import hashlib
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.store.location import up_to_repository_root

from .idle import idle_settings
from .schema import Settings
from .tables import Mistake, headings, needs_two_brackets, read_table

MAX_BYTES = 4 * 2**20
OWN_FILE = "cudasan.toml"
PROJECT_FILE = "pyproject.toml"

#: Other tools name their table in pyproject.toml after their package, so people try these too.
_OUR_NAMES = ("cudasan", "cudasan-batch", "cudasan_batch")
_SINGLE_BRACKETS = re.compile(r"^[ \t]*\[((?:tool\.cudasan\.)?(\w+))\]", re.MULTILINE)
_PLACE = re.compile(r"at line (?P<line>\d+), column (?P<column>\d+)")
#: What TOML says of `timeout = 15m` and of `fail_on = new`.
_BARE_TEXT = ("Expected newline", "Invalid value")


def _syntax_mistake(message: str, text: str) -> Mistake:
    """Add the likely cause to TOML's message. The line is not quoted, as it may hold a secret."""
    # Of a second `[suite]`, TOML says only that it is declared twice.
    for heading, name in _SINGLE_BRACKETS.findall(text):
        if f"[[{name}]]" in headings():
            return needs_two_brackets(heading)
    place = _PLACE.search(message)
    if not place:
        return Mistake(message)
    line = text.split("\n")[int(place["line"]) - 1]
    character = line[int(place["column"]) - 1 :][:1]
    if not character.isascii():
        name = unicodedata.name(character, "character that is not ASCII").lower()
        return Mistake(f"{message}: retype the {name} there")
    if message.startswith(_BARE_TEXT):
        return Mistake(
            f'{message}: text needs quotes, as in "15m"; true and false are in lower case'
        )
    return Mistake(message)


def _document(text: str) -> dict[str, Any]:
    try:
        # As a Decimal, 1.10 under `env` reaches the tests as it was written.
        return tomllib.loads(text, parse_float=Decimal)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_mistake(str(error), text) from None


def _table_in_own_file(document: dict[str, Any]) -> dict[str, Any]:
    tool = document.get("tool")
    if isinstance(tool, dict) and "cudasan" in tool:
        raise Mistake(f"only {PROJECT_FILE} has [tool.cudasan]: take it out of each heading here")
    return document


def _table_in_project(document: dict[str, Any]) -> dict[str, Any]:
    tools = document.get("tool", {})
    table = tools.get("cudasan", {}) if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise Mistake("tool.cudasan must be one table, with the heading [tool.cudasan]")
    return table


def _stray_tables(project: dict[str, Any]) -> Iterator[Mistake]:
    """Find the tables of pyproject.toml that are meant for us, and lie outside ours."""
    for name in _OUR_NAMES[1:]:
        if name in project.get("tool", {}):
            yield Mistake(f"[tool.{name}] must be named [tool.cudasan]")
    for heading in headings():
        name = heading.strip("[]")
        if name in project:
            yield Mistake(f"{heading} must be {heading.replace(name, f'tool.cudasan.{name}')} here")


@dataclass(frozen=True)
class SettingsFile:
    """A file's text is kept, so that `resume` has the settings that its run began with."""

    path: str
    text: str = ""
    #: A run may have begun under a release that accepted idle settings, and must still finish.
    is_of_resumed_run: bool = False

    @property
    def root(self) -> str:
        """The paths in the file start at this directory."""
        return str(Path(self.path).parent)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def parse(self) -> Settings:
        try:
            return self._settings()
        except (Mistake, RecursionError) as error:
            raise UsageError(f"{self.path}: {error}") from None

    def _settings(self) -> Settings:
        document = _document(self.text)
        is_project = Path(self.path).name == PROJECT_FILE
        table = _table_in_project(document) if is_project else _table_in_own_file(document)
        settings: Settings = read_table(Settings, table)
        idle = [*(_stray_tables(document) if is_project else ()), *idle_settings(settings)]
        if idle and not self.is_of_resumed_run:
            raise idle[0]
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
        tools = tomllib.loads(_load(project).text).get("tool", {})
    except (tomllib.TOMLDecodeError, RecursionError):
        return True  # Parsing it as settings names the mistake.
    return any(name in tools for name in _OUR_NAMES)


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
