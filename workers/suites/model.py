"""What the user named, and the suites that were found for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from cudasan_batch.workers.model.test import Changes, Program, Runner


@dataclass(frozen=True, kw_only=True)
class Source:
    """Relative paths start at `root`."""

    root: str
    path: str | None = None
    command: tuple[str, ...] = ()
    name: str | None = None
    kind: str | None = None
    args: tuple[str, ...] = ()
    cwd: str | None = None
    env: Changes = field(default_factory=dict)
    python: str = "python3"
    labels: tuple[str, ...] = ()
    exclude_labels: tuple[str, ...] = ()
    runner: Runner | None = None
    #: Globs for libraries that it loads by itself. None if its kernels are not to be listed.
    libraries: tuple[str, ...] | None = None
    #: Further arguments, for each tool that has some.
    tool_args: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The names of the suites that are wanted from it, if not all are.
    only: tuple[str, ...] = ()
    #: The tools that it is limited to, if any.
    tools: tuple[str, ...] | None = None
    #: How its tests are to run, by key. These are only compared with another source's.
    settings: Mapping[str, object] = field(default_factory=dict)


class Naming(Enum):
    PATH = auto()
    COMMAND = auto()
    #: By a glob, or by a directory that holds it.
    SEARCH = auto()


@dataclass(frozen=True)
class Candidate:
    """A suite that has been found, and not yet listed. Those with one name are one suite."""

    source: int
    name: str
    program: Program
    #: Its parents tell it from another suite with the same name.
    origin: str
    naming: Naming = Naming.PATH
    #: How many other suites its source stands for.
    siblings: int = 0
