"""What every framework provides, what it is given, and the events by which it reports tests."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.workers.cgroups import usable_cores
from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Group, Outcome, Program, Test, numbered
from cudasan_batch.workers.python.hook.cudasan_events import end_of
from cudasan_batch.workers.python.programs import files_run_by

#: The name of the pipe, in a process's scratch directory, that holds a byte for each test.
TOKENS = "tokens"
#: A file of this name is there too if the process may be given more tests than its first.
OPEN_ENDED = "open-ended"

LISTING_THREADS = min(8, usable_cores())


@dataclass(frozen=True, slots=True)
class Started:
    test: str


@dataclass(frozen=True, slots=True)
class Ended:
    #: None stands for whichever test is running.
    test: str | None
    outcome: Outcome
    #: Why it failed or skipped. The worker masks this, and then makes one short line of it.
    reason: str | None = None
    #: The test counts as passed, but stopped at a failure that was expected.
    ended_early: bool = False
    #: It was skipped by a mark, on which no other test has any bearing.
    skipped_by_mark: bool = False
    #: It failed, and the framework ran it again by itself.
    failed_at_first: bool = False


@dataclass(frozen=True, slots=True)
class NativeLimit:
    """The running test has a time limit for native speed, which has been turned off."""

    seconds: float


@dataclass(frozen=True, slots=True)
class SharedFixture:
    """The code of a fixture that several tests share begins or ends, inside one of those tests."""

    begins: bool


@dataclass(frozen=True, slots=True)
class Trouble:
    """The framework failed outside any test."""

    reason: str


@dataclass(frozen=True, slots=True)
class GpuWait:
    """The framework waits for the GPU at the end of the running test."""

    #: CUDA's status once the wait has ended, and None as it begins.
    status: int | None


@dataclass(frozen=True, slots=True)
class WantsTests:
    """An open-ended process has run its tests, and waits for more."""


@dataclass(frozen=True, slots=True)
class WantsAllFiles:
    """A process could not collect its tests from their own files alone."""


TestEvent = (
    Started | Ended | NativeLimit | SharedFixture | Trouble | GpuWait | WantsTests | WantsAllFiles
)

#: Takes one line of a process's output, and returns the event that the line reports.
EventReader = Callable[[str], TestEvent | None]

#: Runs a program without the sanitizer, and returns its exit status, output and errors.
Capture = Callable[[Program], tuple[int, str, str]]

#: Lists a program once however often it is asked, and returns its tests by `own_name`.
CasesOf = Callable[[Program], Mapping[str, Sequence[Test]]]


@dataclass(frozen=True)
class Target:
    """A file or directory that holds tests, and the settings of its suite."""

    path: Path
    #: What followed `::`, if the user named a node id.
    node: str
    #: A program that lacks only its command. Its `argv` is the suite's `args`.
    template: Program
    #: The suite's `python` setting.
    python: str
    #: Finds a program on the suite's PATH, or raises NotFound.
    which: Callable[[str], str]

    def program(self, *command: str) -> Program:
        return replace(self.template, argv=(*command, *self.template.argv))


@dataclass(frozen=True)
class ListRequest:
    suite: str
    program: Program
    capture: Capture
    #: The variables that the program inherits, before `program.env` changes them.
    environment: Mapping[str, str]
    labels: tuple[str, ...] = ()
    exclude_labels: tuple[str, ...] = ()
    #: The names of the suites that are wanted, if not all are.
    only: tuple[str, ...] = ()

    def groups(self, tests: Sequence[Test]) -> list[Group]:
        """Make the groups of a suite that has just these tests."""
        return Group(self.suite, self.program.listing(tests), tuple(tests)).separated()


class Framework:
    """A framework is one subclass, which `registry` or an entry point names.

    One instance serves every suite, from several threads, so it keeps no state. What only some
    frameworks can do is in `capabilities`.
    """

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        """Return every test, or raise Unlistable. Tests that share a name are numbered later."""
        raise NotImplementedError

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        """Set the program to run these tests once each, and to print their events."""
        raise NotImplementedError

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        """Return a reader for the output of one process that runs these tests."""
        raise NotImplementedError

    def repeat(self, program: Program, test: Test) -> list[str]:
        """Return the command that a person would type to run one test."""
        raise NotImplementedError

    def list_groups(self, request: ListRequest) -> list[Group]:
        """List the tests, in groups that may share a process."""
        tests = self.list_tests(request.program, request.capture)
        return request.groups(numbered(tests))

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        """Return the files that must not change while these tests are swept."""
        return files_run_by(program.argv, program.cwd)


def listing_failed(status: int, output: str) -> Unlistable:
    """Make the error for a listing that ended badly, with the end of what it printed."""
    ending = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
    last_lines = output.strip().splitlines()[-4:]
    last_words = end_of("\n".join(last_lines), 500).strip().replace("\n", " ")
    if not last_words:
        return Unlistable(f"listing its tests {ending}")
    return Unlistable(f"listing its tests {ending}: {last_words}")


def with_unique_names(read: EventReader, tests: Sequence[Test]) -> EventReader:
    """Make events carry numbered names. The batch has at most one test of each `own_name`."""
    unique_names = {test.shared_name: test.name for test in tests if test.shared_name}
    if not unique_names:
        return read

    def read_and_rename(line: str) -> TestEvent | None:
        event = read(line)
        if isinstance(event, Started | Ended) and event.test and event.test in unique_names:
            return replace(event, test=unique_names[event.test])
        return event

    return read_and_rename


def suite_names(suite: str, entry: str) -> Iterator[str]:
    """Yield the names to try for a suite, when CTest entries run one test in different ways."""
    yield suite
    yield f"{suite}[{entry}]"
    for number in itertools.count(3):
        yield f"{suite}[{entry} #{number}]"


def may_be_named(suite: str, only: Sequence[str]) -> bool:
    """Tell whether a suite may end up with one of these names, once a directory or entry is added.

    With no names, every suite is wanted.
    """
    return not only or any(suite in name for name in only)
