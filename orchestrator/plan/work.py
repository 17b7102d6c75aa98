"""Tests that may share a process under one tool."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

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
    #: Work that must end first, and the part of it that must pass.
    after: list[Self] = field(default_factory=list)
    needs: list[Self] = field(default_factory=list)
    affinity: HostAffinity | None = None
    #: A fixture that runs again on `resume`, and already has its result.
    unrecorded: bool = False
    #: The variables of `program` that come from the settings.
    stated_env: frozenset[str] = frozenset()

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
