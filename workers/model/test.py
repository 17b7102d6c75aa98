"""Tests, and the programs that run them, whatever their framework."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

#: Changes to an environment. None removes a variable.
Changes = Mapping[str, str | None]

_LONG_SELECTION = 200


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"
    NOT_RUN = "not-run"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Test:
    name: str
    #: The file that defines it, where the framework needs that to run it.
    file: str = ""
    #: Why it is not meant to run.
    skip: str | None = None
    #: Why it cannot run.
    broken: str | None = None
    #: The framework's own name for it, if that is not `name` because another test has it too.
    shared_name: str = ""
    #: Its place, from 0, among the tests that the framework picks when asked for this one.
    occurrence: int = 0
    #: How many those are, if only a process of its own can tell it from them.
    among: int = 1

    @property
    def own_name(self) -> str:
        return self.shared_name or self.name

    def __reduce__(self) -> tuple[object, ...]:
        """A batch carries thousands, and a dataclass with slots is slow to pickle by default."""
        identity = self.shared_name, self.occurrence, self.among
        return Test, (self.name, self.file, self.skip, self.broken, *identity)


def numbered(tests: Sequence[Test]) -> list[Test]:
    """Tests that share a name become `name`, `name #2` and so on."""
    listed = {test.name for test in tests}
    last: dict[str, int] = {}
    unique = []
    for test in tests:
        number = last.get(test.name, 0) + 1
        while number > 1 and f"{test.name} #{number}" in listed:
            number += 1
        last[test.name] = number
        if number > 1:
            test = replace(test, name=f"{test.name} #{number}", shared_name=test.name)
        unique.append(test)
    return unique


@dataclass(frozen=True)
class Expectation:
    """How CTest judges a plain command."""

    will_fail: bool = False
    skip_code: int | None = None
    skip_patterns: tuple[str, ...] = ()
    pass_patterns: tuple[str, ...] = ()
    fail_patterns: tuple[str, ...] = ()

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.skip_patterns + self.pass_patterns + self.fail_patterns


@dataclass(frozen=True)
class Runner:
    """How to list the cases of a program that no framework knows, and tell that one has run."""

    list_command: tuple[str, ...]
    list_pattern: str | None = None
    list_ignore: str | None = None
    ran_pattern: str | None = None


@dataclass(frozen=True)
class Program:
    kind: str
    argv: tuple[str, ...]
    cwd: str
    env: Changes = field(default_factory=dict)
    expectation: Expectation = Expectation()
    #: The arguments that are files, directories or node ids to take tests from.
    targets: tuple[str, ...] = ()
    #: How many tests it runs as it stands, if a batch of that many can only be those.
    listed: int = 0
    runner: Runner | None = None
    #: Once it is listed, the index of the source that it came from.
    source: int | None = field(default=None, compare=False, repr=False)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the inherited variables, with this program's changes to them."""
        merged = {**inherited, **self.env}
        return {name: value for name, value in merged.items() if value is not None}

    def listing(self, tests: Iterable[Test]) -> Self:
        return replace(self, listed=sum(not test.skip for test in tests))

    def needs_no_selection(self, tests: Sequence[Test]) -> bool:
        """The time that a framework spends on a selection grows with the square of its length."""
        return len(tests) == self.listed >= _LONG_SELECTION


@dataclass(frozen=True)
class Constraints:
    """CTest's rules on what may run beside what."""

    serial: bool = False
    locks: tuple[str, ...] = ()
    sets_up: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    cleans_up: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()
    gpus: int = 1

    @property
    def fixtures(self) -> tuple[str, ...]:
        return self.sets_up + self.requires + self.cleans_up


def with_fixtures(constraints: Sequence[Constraints], chosen: set[int]) -> set[int]:
    """Add to these indices the setups and cleanups that they need, as CTest does."""
    while True:
        required = {name for index in chosen for name in constraints[index].requires}
        helpers = {
            i for i, each in enumerate(constraints) if required & {*each.sets_up, *each.cleans_up}
        }
        if helpers <= chosen:
            return chosen
        chosen = chosen | helpers


@dataclass(frozen=True)
class Variant:
    """A group's program with one tool's own arguments."""

    args: tuple[str, ...]
    #: The `own_name` of each test that it lists with them.
    names: frozenset[str] = frozenset()
    #: Why it cannot be listed with them.
    broken: str | None = None


@dataclass(frozen=True)
class Group:
    """Tests that may share a process. A suite may have several groups."""

    suite: str
    program: Program
    tests: tuple[Test, ...]
    timeout: float | None = None
    constraints: Constraints = Constraints()
    #: The CTest entry that runs each test.
    entries: Mapping[str, str] = field(default_factory=dict)
    #: Set where only CTest can recreate the tests' surroundings.
    ctest_directory: str | None = None
    #: Tools under which another source runs these tests, so that this group's source must not.
    taken_tools: frozenset[str] = frozenset()
    #: For each tool that has arguments of its own.
    variants: Mapping[str, Variant] = field(default_factory=dict)

    def separated(self) -> list[Self]:
        """With a group of its own for each test that cannot share a process."""
        parts = [[test for test in self.tests if test.among == 1]]
        parts += [[test] for test in self.tests if test.among > 1]
        return [
            replace(
                self,
                tests=tuple(tests),
                entries={test.name: self.entries[test.name] for test in tests if self.entries},
            )
            for tests in parts
            if tests
        ]
