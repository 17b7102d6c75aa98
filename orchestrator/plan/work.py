"""Tests that may share a process under one tool, and the order in which they must run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from cudasan_batch.workers.frameworks.launchers import stated_ranks
from cudasan_batch.workers.model.test import Constraints, Group, Program, Test
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.suites.files import FileState

#: A suite and a tool.
SuiteKey = tuple[str, str]


@dataclass
class HostAffinity:
    """The node that the tests of one CTest directory's fixtures share."""

    node: str | None = None


@dataclass(eq=False)
class Work:
    group: Group
    program: Program
    checks: Checks
    tests: dict[str, Test]
    files: Mapping[str, FileState] = field(default_factory=dict)
    isolate: bool = False
    gpus: int = 1
    #: The work that must end first.
    after: list[Self] = field(default_factory=list)
    #: The work that must also have passed.
    needs: list[Self] = field(default_factory=list)
    affinity: HostAffinity | None = None
    #: Whether it is a fixture that runs again on `resume`, and already has its result.
    unrecorded: bool = False
    #: The variables of `program` that come from the settings.
    stated_env: frozenset[str] = frozenset()
    #: All of the group's tests that may run, in order, since one of `tests` may depend on them.
    runnable: Sequence[Test] = ()
    #: Whether its tests are skipped because the settings say so.
    skip_accepted: bool = False
    #: Why its tests may fail, if an override says so.
    known_failure: str | None = None
    #: Whether `gpus` comes from the settings. A test that skips then gets no more.
    gpus_are_stated: bool = False

    @cached_property
    def ranks(self) -> int:
        return stated_ranks(self.program.launcher or self.program.argv)

    @property
    def usable_gpus(self) -> int:
        """How many GPUs a process gets if its node has them, which is one for each rank."""
        return self.gpus if self.gpus_are_stated else max(self.gpus, self.ranks)

    @property
    def suite(self) -> str:
        return self.group.suite

    @property
    def tool(self) -> str:
        return self.checks.tool

    @property
    def key(self) -> SuiteKey:
        return self.suite, self.tool

    @property
    def constraints(self) -> Constraints:
        return self.group.constraints


def set_order(suite_work: Sequence[Work], tools: Sequence[str]) -> None:
    """Make the work of one suite wait as CTest's fixtures and DEPENDS require."""
    by_fixture: dict[str, list[Work]] = defaultdict(list)
    by_tool_and_entry: dict[tuple[str, str], list[Work]] = defaultdict(list)
    affinity = HostAffinity()
    for work in suite_work:
        for fixture in work.constraints.fixtures:
            by_fixture[fixture].append(work)
            work.affinity = affinity
        for entry in set(work.group.entries.values()):
            by_tool_and_entry[work.tool, entry].append(work)
    for work in suite_work:
        for entry in work.constraints.depends:
            work.after += by_tool_and_entry[work.tool, entry]
        for fixture in work.constraints.fixtures:
            _wait_for_fixture(work, fixture, by_fixture[fixture], tools)
        work.after += work.needs


def _wait_for_fixture(
    work: Work, fixture: str, sharing: Sequence[Work], tools: Sequence[str]
) -> None:
    # One tool is done with a fixture before the next sets it up.
    earlier_tools = tools[: tools.index(work.tool)]
    requires = fixture in work.constraints.requires
    cleans_up = fixture in work.constraints.cleans_up
    for other in sharing:
        if other.tool in earlier_tools:
            work.after.append(other)
        elif other.tool == work.tool and other is not work:
            if requires and fixture in other.constraints.sets_up:
                work.needs.append(other)
            if cleans_up and fixture not in other.constraints.cleans_up:
                work.after.append(other)
