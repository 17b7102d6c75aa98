"""What a framework is asked, and the events by which it tells of its tests."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.finding import Stack
from cudasan_batch.workers.model.test import Group, Outcome, Program, Test, numbered
from cudasan_batch.workers.node.limits import usable_cores

from .arguments import files_run_by

TOKENS = "tokens"

LISTING_THREADS = min(8, usable_cores())


def suite_names(suite: str, entry: str) -> Iterator[str]:
    """The names to try, when CTest entries run tests of one name in different ways."""
    yield suite
    yield f"{suite}[{entry}]"
    yield from (f"{suite}[{entry} #{number}]" for number in itertools.count(3))


def may_be_named(suite: str, only: Sequence[str]) -> bool:
    """Whether it is worth listing. Its final name may have a directory or an entry added."""
    return not only or any(suite in name for name in only)


@dataclass(frozen=True, slots=True)
class Started:
    test: str


@dataclass(frozen=True, slots=True)
class Ended:
    #: None for whichever test is running.
    test: str | None
    outcome: Outcome
    reason: str | None = None
    #: It counts as passed, but stopped at a failure that was expected.
    ended_early: bool = False


@dataclass(frozen=True, slots=True)
class Trouble:
    """The framework failed outside any test."""

    reason: str


TestEvent = Started | Ended | Trouble

EventReader = Callable[[str], TestEvent | None]

#: Runs a program without the sanitizer, and returns its exit status, output and errors.
Capture = Callable[[Program], tuple[int, str, str]]

#: Lists a program once however often it is asked, and gives its tests by `own_name`.
CasesOf = Callable[[Program], Mapping[str, Sequence[Test]]]


def with_unique_names(read: EventReader, tests: Sequence[Test]) -> EventReader:
    """Reads the events of a batch that has at most one test of each `own_name`."""
    names = {test.shared_name: test.name for test in tests if test.shared_name}

    def renamed(line: str) -> TestEvent | None:
        event = read(line)
        if isinstance(event, Started | Ended) and event.test and event.test in names:
            return replace(event, test=names[event.test])
        return event

    return renamed if names else read


@dataclass(frozen=True)
class Target:
    """A file or directory that holds tests, and the settings of its suite."""

    path: Path
    #: What followed `::`.
    node: str
    #: Everything but the command: `argv` is the suite's `args`.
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
    #: What `program.env` changes.
    environment: Mapping[str, str]
    labels: tuple[str, ...] = ()
    exclude_labels: tuple[str, ...] = ()
    #: The names of the suites that are wanted, if not all are.
    only: tuple[str, ...] = ()

    def groups(self, tests: Sequence[Test]) -> list[Group]:
        return Group(self.suite, self.program.listing(tests), tuple(tests)).separated()


class Framework:
    """A new framework is one subclass, named in `registry` or by an entry point.

    One instance serves every suite, from several threads, so it keeps no state.
    """

    #: Whether its process takes a byte from the pipe `scratch / TOKENS` for each test, in the
    #: order given, and ends normally when none is left. The worker can then take tests back.
    takes_tokens = False
    #: Whether `select` can only be given one test at a time.
    isolates = False
    #: Whether it runs its tests side by side by itself, so that a CTest entry's RUN_SERIAL
    #: does not mean that each test needs a node to itself.
    runs_tests_in_parallel = False
    #: Whether it understands `FILE::NODE`.
    takes_node_ids = False
    #: Whether a directory that it claims is searched for other frameworks' tests too.
    shares_directories = False
    #: Whether `list_groups` may give suites other names than the one that it was asked for.
    names_suites = False

    def detects(self, argv: Sequence[str]) -> bool:
        """Whether this command runs its tests. Tell by reading, never by running."""
        return False

    def claims(self, path: Path) -> bool:
        """Whether this file or directory holds its tests, for `program_for` to run."""
        return False

    def program_for(self, target: Target) -> Program | None:
        """The program that runs a path's tests. None if the path is a program or holds some."""
        return None

    def targets_in(self, argv: Sequence[str], cwd: str) -> tuple[str, ...]:
        """The `Program.targets` of a command that the user wrote."""
        return ()

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        """Raises Unlistable. Tests with one name are numbered afterwards."""
        raise NotImplementedError

    def list_groups(self, request: ListRequest) -> list[Group]:
        return request.groups(numbered(self.list_tests(request.program, request.capture)))

    def split_entry(self, program: Program, cases_of: CasesOf) -> tuple[Program, list[Test]]:
        """A CTest entry's program without its selection, and the tests that it selects.

        Entries that leave the same program are batched together.
        """
        return program, [test for tests in cases_of(program).values() for test in tests]

    def suite_of_entry(self, program: Program, entry: str) -> str:
        """The suite that a CTest entry's tests belong to."""
        return Path(program.argv[0]).name

    def bundles(self, programs: Sequence[Program]) -> list[list[int]]:
        """The indices of these programs, in sets that `list_together` can take."""
        return [[index] for index in range(len(programs))]

    def list_together(
        self, programs: Sequence[Program], capture: Capture
    ) -> list[list[Test] | None]:
        """What `list_tests` would give for each program, or None where it has to be asked."""
        return [None] * len(programs)

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        """The files that must not change while these tests are swept."""
        return files_run_by(program.argv, program.cwd)

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        """The program, set to run these tests once each and to print their test events."""
        raise NotImplementedError

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        raise NotImplementedError

    def repeat(self, program: Program, test: Test) -> list[str]:
        """What a person would type to run one test."""
        raise NotImplementedError

    def body_of(self, test: Test) -> str | None:
        """The name by which `body_in` would know this test."""
        return None

    def body_in(self, host_stack: Stack) -> str | None:
        """The test body that a host stack passes through."""
        return None


def listing_failed(status: int, output: str) -> Unlistable:
    ending = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
    last_words = " ".join(output.strip().splitlines()[-4:])[-500:]
    return Unlistable(f"listing its tests {ending}" + (f": {last_words}" if last_words else ""))
