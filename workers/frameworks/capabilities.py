"""What only some frameworks can do.

A framework has a capability if it has that protocol's methods, and it has a trait if it sets the
attribute of that name to True. It inherits from nothing here.
"""

from collections.abc import Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import Protocol, runtime_checkable

from cudasan_batch.workers.model.finding import Stack
from cudasan_batch.workers.model.test import Program, Test

from .base import Capture, CasesOf, Framework, Target


class Trait(StrEnum):
    #: Its process takes a byte from the pipe `scratch / TOKENS` before each test, and ends
    #: normally when none is left. The worker can then take tests back. The process opens the pipe
    #: without blocking, keeps the given order, and takes a byte even for a test that it lacks.
    TAKES_TOKENS = auto()
    #: If `scratch / OPEN_ENDED` exists, a process without a token reports `WantsTests` and waits.
    #: `select` is then called again before more tokens come, or else the pipe is closed.
    TAKES_MORE_TESTS = auto()
    #: `select` can be given only one test at a time.
    ISOLATES = auto()
    #: It runs its tests side by side by itself, so a CTest entry's RUN_SERIAL does not mean that
    #: each test needs a node to itself.
    RUNS_TESTS_IN_PARALLEL = auto()
    #: It understands `FILE::NODE`.
    TAKES_NODE_IDS = auto()
    #: A directory that it claims is searched for test binaries too.
    SHARES_DIRECTORIES = auto()
    #: `list_groups` may give suites other names than the one that it was asked for.
    NAMES_SUITES = auto()
    #: Its tests run in a Python interpreter, whatever the command looks like.
    RUNS_PYTHON = auto()
    #: It knows nothing about its program, and runs the whole of it as one test.
    IS_ONE_TEST = auto()
    #: It selects tests by adding arguments at the end, which a wrapper script may pass on.
    APPENDS_ARGUMENTS = auto()


def traits_of(framework: Framework) -> frozenset[Trait]:
    return frozenset(trait for trait in Trait if getattr(framework, trait, False))


@runtime_checkable
class DetectsPrograms(Protocol):
    def detects(self, argv: Sequence[str]) -> bool:
        """Tell whether a command runs this framework's tests, by reading and never by running.

        `binary_holds(argv[0], b"text")` looks inside a program.
        """


@runtime_checkable
class OpensPaths(Protocol):
    def program_for(self, target: Target) -> Program | None:
        """Return the program that runs a path's tests, or None if it cannot run that path."""


@runtime_checkable
class ClaimsPaths(OpensPaths, Protocol):
    def claims(self, path: Path) -> bool:
        """Tell whether a file or directory holds this framework's tests."""


@runtime_checkable
class FindsTargets(Protocol):
    def targets_in(self, argv: Sequence[str], cwd: str) -> tuple[str, ...]:
        """Return the `Program.targets` of a command that the user wrote."""


@runtime_checkable
class KnowsFilters(Protocol):
    def has_filter(self, argv: Sequence[str]) -> bool:
        """Tell from its words alone whether a command runs only some of this framework's tests."""


@runtime_checkable
class ListsTogether(Protocol):
    def bundles(self, programs: Sequence[Program]) -> list[list[int]]:
        """Divide the indices of the programs into sets that one process can list."""

    def list_together(
        self, programs: Sequence[Program], capture: Capture
    ) -> list[list[Test] | None]:
        """Return the tests of each program, or None for one that has to be listed alone."""


@runtime_checkable
class SplitsEntries(Protocol):
    def split_entry(self, program: Program, cases_of: CasesOf) -> tuple[Program, list[Test]]:
        """Return a CTest entry's program without its selection, and the tests that it selects.

        Entries that leave the same program are batched together.
        """


@runtime_checkable
class NamesEntrySuites(Protocol):
    def suite_of_entry(self, program: Program, entry: str) -> str:
        """Name the suite of a CTest entry, which is otherwise named after its program."""


@runtime_checkable
class FindsTestsInStacks(Protocol):
    def body_of(self, test: Test) -> str | None:
        """Return the name by which `body_in` would know this test."""

    def body_in(self, host_stack: Stack) -> str | None:
        """Name the test body that a host stack passes through."""


@runtime_checkable
class FindsTestsInSource(Protocol):
    def names_in_source(self, test: Test) -> Sequence[str]:
        """Return the names under which a C++ file may define this test."""


@runtime_checkable
class UndoesRepeat(Protocol):
    def undo_repeat(self, argv: Sequence[str]) -> tuple[str, ...]:
        """Remove the selection of one test from a command that `repeat` made."""
