"""What the SUITE arguments and `--shard` stand for."""

import contextlib
import glob
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.suites.model import Source
from cudasan_batch.workers.suites.search import find

from .schema import Suite

MAX_SHARDS = 10_000


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
        if not (match and 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS):
            raise UsageError(
                f"--shard {text} is not I/N, with I from 1 to N, and N at most {MAX_SHARDS:,}"
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @property
    def flag(self) -> str:
        return f"--shard {self}"

    def holds(self, suite: str, test: str) -> bool:
        digest = hashlib.sha256(ascii([suite, test]).encode()).digest()
        return int.from_bytes(digest[:8]) % self.count + 1 == self.index


#: A suite, after the directory that its paths start from.
Rooted = tuple[str, Suite]


@dataclass(frozen=True)
class SuiteChoice:
    suites: list[Rooted]
    #: The arguments that name a suite which one of the tables leads to.
    names: tuple[str, ...] = ()
    #: The indices of the suites that are only searched for those names.
    searched: frozenset[int] = frozenset()

    def only(self, index: int) -> tuple[str, ...]:
        return self.names if index in self.searched else ()


def _is_glob_or_command(argument: str, cwd: str) -> bool:
    if argument.startswith(("/", "./", "../", "~/")) or "::" in argument:
        return True
    with contextlib.suppress(ValueError, IndexError):
        program = shlex.split(argument)[0]
        if shutil.which(os.path.join(cwd, program) if "/" in program else program):
            return True
    return bool(glob.glob(argument, root_dir=cwd, recursive=True))


def _is_present(source: Source) -> bool:
    try:
        find([source], os.environ)
    except NotFound:
        return False
    return True


def _names_among(arguments: Sequence[str], cwd: str, configured: Sequence[Source]) -> list[str]:
    """A CTest directory's names are not known until it is listed, so beside one, any argument that
    has no other meaning is taken for a name.
    """
    found = find(configured, os.environ)
    names = {each.name for each in found}
    has_more = any(framework(each.program.kind).names_suites for each in found)
    return [a for a in arguments if a in names or (has_more and not _is_glob_or_command(a, cwd))]


def choose_suites(
    arguments: Sequence[str],
    cwd: str,
    tables: Sequence[Rooted],
    source_of: Callable[[str, Suite], Source],
) -> SuiteChoice:
    """An argument that is a table's name or path gets that table's settings."""

    def tables_of(argument: str) -> list[Rooted]:
        path = os.path.abspath(os.path.join(cwd, argument))
        return [
            (root, suite)
            for root, suite in tables
            if argument == suite.name
            or (suite.path and os.path.abspath(os.path.join(root, suite.path)) == path)
        ]

    if "" in arguments:
        raise UsageError("a SUITE argument is empty")
    unknown = [a for a in arguments if not (tables_of(a) or os.path.exists(os.path.join(cwd, a)))]
    present = [table for table in tables if unknown and _is_present(source_of(*table))]
    names = _names_among(unknown, cwd, [source_of(*table) for table in present])
    whole = [
        each
        for argument in arguments
        if argument not in names
        for each in tables_of(argument) or [(cwd, Suite(path=argument))]
    ]
    if not names:
        return SuiteChoice(whole or list(tables))
    # The tables keep their order, which decides the names of their suites.
    suites = [*present, *(each for each in whole if each not in present)]
    searched = frozenset(index for index, each in enumerate(suites) if each not in whole)
    return SuiteChoice(suites, tuple(names), searched)
