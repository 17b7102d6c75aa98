"""The frameworks by name, which one a program uses, and what that one can do."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program, Test
from cudasan_batch.workers.python.programs import is_python

from .base import Framework
from .capabilities import (
    DetectsPrograms,
    FindsTestsInStacks,
    KnowsFilters,
    Trait,
    UndoesRepeat,
    traits_of,
)
from .cases import CASES, Cases
from .catch2 import Catch2
from .command import COMMAND, Command
from .ctest import CTest, is_ctest_repeat
from .gtest import GoogleTest
from .lit import Lit
from .pytests import PYTEST, Pytest
from .scripts import SCRIPT, Scripts

ENTRY_POINTS = "cudasan_batch.frameworks"

#: Linux reads no more than this of a script's first line.
_SHEBANG_BYTES = 256

_ASSIGNMENT = re.compile(r"\w+=")


@cache
def _built_in() -> dict[str, Framework]:
    """Return our frameworks by `Program.kind`. The last takes what no other detects."""
    return {
        "gtest": GoogleTest(),
        "catch2-v2": Catch2(2),
        "catch2-v3": Catch2(3),
        SCRIPT: Scripts(),  # It comes before pytest, which claims any Python file.
        PYTEST: Pytest(),
        "ctest": CTest(detect, framework),
        "lit": Lit(),
        CASES: Cases(),
        COMMAND: Command(),
    }


def _without_version(kind: str) -> str:
    return re.sub(r"-v\d+$", "", kind)


@cache
def _versions(kind: str) -> tuple[str, ...]:
    """Return the built-in kinds that a name stands for, since users leave out the version."""
    return tuple(name for name in _built_in() if kind in (name, _without_version(name)))


@cache
def _installed() -> dict[str, EntryPoint]:
    entries = sorted(entry_points(group=ENTRY_POINTS), key=str)
    return {entry.name: entry for entry in entries}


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
    """Return the names that `--kind` accepts, without loading another package's code."""
    ours = [_without_version(kind) for kind in _built_in()]
    return list(dict.fromkeys([*ours, *_installed()]))


def framework(kind: str) -> Framework:
    """Look up a program's kind, or one of `kinds()`. Raises NotFound."""
    versions = _versions(kind)
    if versions:
        return _built_in()[versions[-1]]
    if kind not in _installed():
        raise NotFound(f"{kind}: no such kind of suite; there are {', '.join(kinds())}")
    return _load(kind)


def frameworks() -> dict[str, Framework]:
    """Return every framework. Other packages' come first, since they may build on one of ours."""
    installed = {kind: _load(kind) for kind in _installed()}
    return installed | _built_in()


@cache
def traits(kind: str) -> frozenset[Trait]:
    return traits_of(framework(kind))


def takes_tokens(program: Program) -> bool:
    """Ranks must all run the same tests, so none can be given to them or taken back later."""
    return Trait.TAKES_TOKENS in traits(program.kind) and not program.launcher


@cache
def _detector(kind: str) -> DetectsPrograms | None:
    """Check the protocol once, since that is slow and a build may have thousands of entries."""
    found = framework(kind)
    return found if isinstance(found, DetectsPrograms) else None


@cache
def _finder_of_bodies(kind: str) -> FindsTestsInStacks | None:
    found = framework(kind)
    return found if isinstance(found, FindsTestsInStacks) else None


def function_of(program: Program, test: Test) -> str:
    """Return a name that all cases of one test function share, and that seldom fits another."""
    finder = _finder_of_bodies(program.kind)
    return (finder and finder.body_of(test)) or test.name


def detect(argv: Sequence[str], stated: str | None = None) -> str:
    """Return the kind of a program. If the user stated one, only its version is detected."""
    possible = (_versions(stated) or (stated,)) if stated else tuple(frameworks())
    *others, fallback = possible
    for kind in others:
        detector = _detector(kind)
        if detector and detector.detects(argv):
            return kind
    return fallback


def is_recognised(argv: Sequence[str]) -> bool:
    """Tell whether some framework detects this command as its own."""
    return Trait.IS_ONE_TEST not in traits(detect(argv))


def selects_some_tests(suite: str) -> bool:
    """Tell whether a SUITE argument is a node id, or a command with a filter."""
    if "::" in suite:
        return True
    try:
        argv = shlex.split(suite)
    except ValueError:  # It is a path with a quote in it.
        return False
    knowing = (each for each in frameworks().values() if isinstance(each, KnowsFilters))
    return len(argv) > 1 and any(each.has_filter(argv) for each in knowing)


def may_select_some_tests(arguments: Sequence[str]) -> bool:
    """Tell whether these arguments would be a filter, if the right framework got them."""
    return any(selects_some_tests(shlex.join([name, *arguments])) for name in ("pytest", "lit"))


def _shebang(path: str) -> list[str]:
    """Return the words of a script's `#!` line, or none if the file has no such line."""
    try:
        with open(path, "rb") as file:
            first_line = file.readline(_SHEBANG_BYTES)
    except OSError:
        return []
    return os.fsdecode(first_line[2:]).split() if first_line.startswith(b"#!") else []


def runs_python(program: Program) -> bool:
    """Tell whether a program's tests run in a Python interpreter."""
    if not program.argv:
        return False
    if Trait.RUNS_PYTHON in traits(program.kind) or is_python(program.argv):
        return True
    if Trait.IS_ONE_TEST not in traits(program.kind):
        return False  # A runner such as lit is written in Python, and its tests need not be.
    script = os.path.join(program.cwd, program.argv[0])
    return any(is_python([word]) for word in _shebang(script))


def program_of_repeat(arguments: Sequence[str], cwd: str) -> tuple[str, ...] | None:
    """Turn the command that repeats one test into the command that runs its whole program.

    A node id becomes its file. The result is None for a CTest command, which names no program.
    """
    argv = tuple(arguments)
    if argv[0] == "env":  # These variables only serve to select the test.
        argv = tuple(itertools.dropwhile(_ASSIGNMENT.match, argv[1:]))
    if is_ctest_repeat(argv):
        return None
    executable = os.path.join(cwd, argv[0]) if "/" in argv[0] else argv[0]
    kind = detect([executable, *argv[1:]])
    adapter = framework(kind)
    if isinstance(adapter, UndoesRepeat):
        return adapter.undo_repeat(argv)
    if Trait.TAKES_NODE_IDS in traits(kind):
        return (*argv[:-1], argv[-1].partition("::")[0])
    return argv
