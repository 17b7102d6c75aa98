"""What the user named, and the suites that were found for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from cudasan_batch.workers.model.test import Changes, Program, Runner, Test


@dataclass(frozen=True)
class Collection:
    """The tests that a running pytest has selected, and the command that it was started with."""

    argv: tuple[str, ...]
    cwd: str
    targets: tuple[str, ...]
    tests: tuple[Test, ...]


#: Waits until the tests have been collected. Raises NotFound if they never will be.
Collect = Callable[[], Collection]


@dataclass(frozen=True, kw_only=True)
class Source:
    """One SUITE argument or `[[suite]]` table, which may stand for several suites."""

    #: Relative paths start here.
    root: str
    path: str | None = None
    command: tuple[str, ...] = ()
    name: str | None = None
    kind: str | None = None
    args: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    cwd: str | None = None
    env: Changes = field(default_factory=dict)
    python: str = "python3"
    labels: tuple[str, ...] = ()
    exclude_labels: tuple[str, ...] = ()
    runner: Runner | None = None
    #: Globs for the libraries that it loads by itself, or None if its kernels are not wanted.
    libraries: tuple[str, ...] | None = None
    #: Further arguments, for each tool that has some.
    tool_args: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The names of the suites that are wanted from it, if not all are.
    only: tuple[str, ...] = ()
    #: The tools that it is limited to, or None for every tool.
    tools: tuple[str, ...] | None = None
    #: The settings for running its tests. They serve only to compare it with another source.
    settings: Mapping[str, object] = field(default_factory=dict)
    #: Gives the tests of all sources together, in place of their listings.
    collect: Collect | None = None


class FoundBy(Enum):
    #: The user gave the suite's own path.
    PATH = auto()
    #: The user gave its command.
    COMMAND = auto()
    #: The user gave a glob, or a directory that holds it.
    SEARCH = auto()


@dataclass(frozen=True)
class Candidate:
    """A suite that has been found and not yet listed. Candidates with one name are one suite."""

    #: The index of its source.
    source: int
    name: str
    program: Program
    #: Its absolute path. The directories in it tell it from another suite of the same name.
    origin: str
    found_by: FoundBy = FoundBy.PATH
    #: How many other suites its source stands for.
    siblings: int = 0
