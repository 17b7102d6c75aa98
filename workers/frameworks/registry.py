"""The frameworks by name, and which one a program uses."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY as PLUGIN_DIRECTORY

from .base import Framework
from .cases import CASES, Cases
from .catch2 import Catch2
from .command import COMMAND, Command
from .ctest import CTest
from .gtest import GoogleTest
from .lit import Lit
from .pytests import Pytest

ENTRY_POINTS = "cudasan_batch.frameworks"


@cache
def _built_in() -> dict[str, Framework]:
    """By `Program.kind`. Users name a kind without its version."""
    return {
        "gtest": GoogleTest(),
        "catch2-v2": Catch2(2),
        "catch2-v3": Catch2(3),
        "pytest": Pytest(),
        "ctest": CTest(detect, framework),
        "lit": Lit(),
        CASES: Cases(),
        COMMAND: Command(),
    }


def _versions(kind: str) -> list[str]:
    return [name for name in _built_in() if kind in (name, _without_version(name))]


def _without_version(kind: str) -> str:
    return re.sub(r"-v\d+$", "", kind)


@cache
def _installed() -> dict[str, EntryPoint]:
    return {each.name: each for each in sorted(entry_points(group=ENTRY_POINTS), key=str)}


@cache
def _load(kind: str) -> Framework:
    entry = _installed()[kind]
    problem = f"the framework {kind} ({entry.value}) cannot be loaded"
    if _versions(kind):
        raise NotFound(f"{problem}: a built-in one has that name")
    try:
        loaded = entry.load()()
    except Exception as error:  # Another package's code can raise anything.
        raise NotFound(f"{problem}: {type(error).__name__}: {error}") from None
    if not isinstance(loaded, Framework):
        raise NotFound(f"{problem}: it is not a subclass of Framework")
    return loaded


def kinds() -> list[str]:
    """The names that `--kind` accepts. No other package's code is loaded."""
    return list(dict.fromkeys([*map(_without_version, _built_in()), *_installed()]))


def framework(kind: str) -> Framework:
    """`kind` is a program's, or one of `kinds()`."""
    if versions := _versions(kind):
        return _built_in()[versions[-1]]
    if kind not in _installed():
        raise NotFound(f"{kind}: no such kind of suite; there are {', '.join(kinds())}")
    return _load(kind)


def frameworks() -> dict[str, Framework]:
    """Other packages' come first, since they may be built on one of ours."""
    return {**{kind: _load(kind) for kind in _installed()}, **_built_in()}


def detect(argv: Sequence[str], stated: str | None = None) -> str:
    """The kind of a program. Of a stated kind, only the version is left to tell."""
    names = (_versions(stated) or [stated]) if stated else list(frameworks())
    return next((name for name in names[:-1] if framework(name).detects(argv)), names[-1])
