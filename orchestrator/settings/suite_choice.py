"""What the SUITE arguments and `--shard` stand for."""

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
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import traits
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.suites.model import Source
from cudasan_batch.workers.suites.search import find

from .schema import Suite

MAX_SHARDS = 10_000


@dataclass(frozen=True)
class Shard:
    #: The first shard has the index 1.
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
        """Tell whether a test is in this shard, which depends on nothing but the two names."""
        digest = hashlib.sha256(ascii([suite, test]).encode()).digest()
        return int.from_bytes(digest[:8]) % self.count + 1 == self.index


#: The directory that a suite's paths start from, and the suite.
Rooted = tuple[str, Suite]


@dataclass(frozen=True)
class SuiteChoice:
    suites: list[Rooted]
    #: The arguments that name a suite which one of the tables leads to.
    names: tuple[str, ...] = ()
    #: The indices of the suites that are only searched for those names.
    searched: frozenset[int] = frozenset()

    def only(self, index: int) -> tuple[str, ...]:
        """Return the names that are wanted from one of `suites`, or none if all of it is."""
        return self.names if index in self.searched else ()


def choose_suites(
    arguments: Sequence[str],
    cwd: str,
    tables: Sequence[Rooted],
    source_of: Callable[[str, Suite], Source],
) -> SuiteChoice:
    """Match the SUITE arguments to the `[[suite]]` tables. With no argument, take every table.

    An argument that is a table's name or path gets that table's settings.
    """
    if "" in arguments:
        raise UsageError("a SUITE argument is empty")
    tables_of = {argument: _tables_named(argument, cwd, tables) for argument in arguments}
    unknown = [
        argument
        for argument in arguments
        if not tables_of[argument] and not os.path.exists(os.path.join(cwd, argument))
    ]
    present = [table for table in tables if _is_present(source_of(*table))] if unknown else []
    names = _suite_names_among(unknown, cwd, [source_of(*table) for table in present])

    whole: list[Rooted] = []
    for argument in arguments:
        if argument not in names:
            whole += tables_of[argument] or [(cwd, Suite(path=argument))]
    if not names:
        return SuiteChoice(whole or list(tables))
    # The tables keep their order, which decides the names of their suites.
    suites = present + [suite for suite in whole if suite not in present]
    searched = frozenset(index for index, suite in enumerate(suites) if suite not in whole)
    return SuiteChoice(suites, tuple(names), searched)


def _tables_named(argument: str, cwd: str, tables: Sequence[Rooted]) -> list[Rooted]:
    path = os.path.abspath(os.path.join(cwd, argument))
    return [
        (root, suite)
        for root, suite in tables
        if argument == suite.name
        or (suite.path and os.path.abspath(os.path.join(root, suite.path)) == path)
    ]


def _is_present(source: Source) -> bool:
    try:
        find([source], os.environ)
    except NotFound:
        return False
    return True


def _suite_names_among(arguments: Sequence[str], cwd: str, sources: Sequence[Source]) -> list[str]:
    """Return the arguments that name a suite which one of these sources leads to.

    The suites of a CTest directory are not known until it is listed. If there is such a directory,
    any argument that has no other meaning is therefore taken for a name.
    """
    candidates = find(sources, os.environ)
    known = {found.name for found in candidates}
    may_be_more = any(Trait.NAMES_SUITES in traits(found.program.kind) for found in candidates)
    return [
        argument
        for argument in arguments
        if argument in known or (may_be_more and not _has_another_meaning(argument, cwd))
    ]


def _has_another_meaning(argument: str, cwd: str) -> bool:
    """Tell whether an argument is a path, a node id, a command or a glob."""
    if argument.startswith(("/", "./", "../", "~/")) or "::" in argument:
        return True
    return leads_to_a_file(argument, cwd)


def leads_to_a_file(argument: str, cwd: str) -> bool:
    """Tell whether an argument is a path, a command or a glob of something that exists."""
    if os.path.exists(os.path.join(cwd, argument)) or _is_command(argument, cwd):
        return True
    return bool(glob.glob(argument, root_dir=cwd, recursive=True))


def _is_command(argument: str, cwd: str) -> bool:
    try:
        program = shlex.split(argument)[0]
    except (ValueError, IndexError):
        return False
    return shutil.which(os.path.join(cwd, program) if "/" in program else program) is not None
