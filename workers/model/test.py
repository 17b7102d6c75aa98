"""Tests, and the programs that run them, whatever their framework."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

#: Changes to an environment, in which None removes a variable.
Changes = Mapping[str, str | None]

#: The time that a framework spends on a selection grows with the square of its length. From this
#: many tests on, it is worth leaving out a selection that names them all.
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
    #: How many tests the framework picks. Above 1, this test needs a process of its own.
    among: int = 1
    #: Whether it was marked to skip where it was listed. It still runs, since a GPU may differ.
    has_skip_mark: bool = False
    #: Whether it is skipped because its project has disabled it.
    is_disabled: bool = False
    #: Whether it is marked as depending on other tests, or as one that others may depend on.
    has_dependency_mark: bool = False
    #: Whether it is marked to run with nothing beside it.
    has_serial_mark: bool = False
    #: It must not run beside another test that has one of these names.
    locks: Sequence[str] = field(default=(), hash=False)

    @property
    def own_name(self) -> str:
        return self.shared_name or self.name

    def __reduce__(self) -> tuple[object, ...]:
        # A batch carries thousands of tests, and a dataclass with slots pickles slowly by default.
        fields = (
            self.name,
            self.file,
            self.skip,
            self.broken,
            self.shared_name,
            self.occurrence,
            self.among,
            self.has_skip_mark,
            self.is_disabled,
            self.has_dependency_mark,
            self.has_serial_mark,
            self.locks,
        )
        return Test, fields

    def as_disabled(self) -> "Test":
        return replace(self, skip="disabled", broken=None, is_disabled=True)


def numbered(tests: Sequence[Test]) -> list[Test]:
    """Rename the tests that share a name to `name`, `name #2` and so on."""
    listed = {test.name for test in tests}
    last_number: dict[str, int] = {}
    unique = []
    for test in tests:
        number = last_number.get(test.name, 0) + 1
        while number > 1 and f"{test.name} #{number}" in listed:
            number += 1
        last_number[test.name] = number
        if number > 1:
            test = replace(test, name=f"{test.name} #{number}", shared_name=test.name)
        unique.append(test)
    return unique


@dataclass(frozen=True)
class Expectation:
    """The properties by which CTest judges a program."""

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
    """Says how to list the cases of a program that no framework knows, and to see that one ran."""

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
    #: How many tests it runs when none is selected, or 0 if its group does not have them all.
    listed: int = 0
    runner: Runner | None = None
    #: The index of the source that it came from, which is set when it is listed.
    source: int | None = field(default=None, compare=False, repr=False)
    #: The words that start `argv` once for each rank, such as `mpiexec -n 2`.
    launcher: tuple[str, ...] = ()
    #: The files without which it must not start, and which were not there when it was listed.
    awaited_files: tuple[str, ...] = ()

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the inherited variables, with this program's changes to them."""
        merged = {**inherited, **self.env}
        return {name: value for name, value in merged.items() if value is not None}

    def with_arguments(self, *arguments: str) -> Self:
        return replace(self, argv=(*self.argv, *arguments))

    def with_variables(self, changes: Changes) -> Self:
        return replace(self, env={**self.env, **changes})

    def without_variables(self, names: Iterable[str]) -> Self:
        return self.with_variables(dict.fromkeys(names))

    def without_targets(self) -> list[str]:
        """Return the words of the command, apart from the paths and node ids of its tests."""
        return [word for word in self.argv if word not in self.targets]

    def listing(self, tests: Iterable[Test]) -> Self:
        """Record that these are all of the program's tests."""
        return replace(self, listed=sum(not test.skip for test in tests))

    def needs_no_selection(self, tests: Sequence[Test]) -> bool:
        """Tell whether these are all of the program's tests, and too many to be worth naming."""
        return len(tests) == self.listed and len(tests) >= _LONG_SELECTION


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
        fixtures = {
            index
            for index, each in enumerate(constraints)
            if required.intersection(each.sets_up + each.cleans_up)
        }
        if fixtures <= chosen:
            return chosen
        chosen = chosen | fixtures


@dataclass(frozen=True)
class Variant:
    """What a group's program lists when it is given one tool's own arguments."""

    args: tuple[str, ...]
    #: The `own_name` of each test that is listed.
    names: frozenset[str] = frozenset()
    #: Why the program cannot be listed with these arguments.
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
    #: The build directory, if only CTest can give the tests their variables or fixtures.
    ctest_directory: str | None = None
    #: The tools under which another source runs these tests, so that this group does not.
    taken_tools: frozenset[str] = frozenset()
    #: The keys are the tools that have arguments of their own.
    variants: Mapping[str, Variant] = field(default_factory=dict)

    def with_only(self, tests: Sequence[Test]) -> Self:
        """Narrow the group to some of its tests."""
        entries = {test.name: self.entries[test.name] for test in tests} if self.entries else {}
        return replace(self, tests=tuple(tests), entries=entries)

    def separated(self) -> list[Self]:
        """Give each test that cannot share a process a group of its own."""
        sharing = [test for test in self.tests if test.among == 1]
        groups = [self.with_only(sharing)] if sharing else []
        return groups + [self.with_only([test]) for test in self.tests if test.among > 1]
