"""What the driver asks of a worker, and what it hears back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Self

from cudasan_batch.workers.discovery.files import FileState
from cudasan_batch.workers.frameworks.model import Outcome, Program, Test
from cudasan_batch.workers.gpu.memory import Memory
from cudasan_batch.workers.sanitizer.parsing.expected import ExpectedError
from cudasan_batch.workers.sanitizer.parsing.launches import Launches
from cudasan_batch.workers.sanitizer.parsing.model import Finding, Kind
from cudasan_batch.workers.sanitizer.parsing.rules import Pattern

#: A sanitizer option's name without its dashes, and its value.
Option = tuple[str, str | None]
BAD_OUTCOMES = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})
_ON_FAULT = "destroy-on-device-error"


@dataclass(frozen=True)
class Checks:
    """How one suite is run under one tool."""

    tool: str
    timeout: float = 900
    #: Starting up and exiting are not held to a time-out shorter than this.
    min_timeout_outside_tests: float = 60
    options: tuple[Option, ...] = ()
    silenced: tuple[Pattern, ...] = ()
    #: Device records that one test may print before it is stopped.
    max_records: int = 2_000
    #: Records that do not count towards that, each with a glob if it holds for some tests only.
    suppressed: tuple[tuple[Pattern, str | None], ...] = ()
    expected: tuple[ExpectedError, ...] = ()
    #: Whether launches are recorded.
    coverage: bool = False

    @cached_property
    def _silenced_by_kind(self) -> dict[str, list[Pattern]]:
        """A rule that names no kind is for API errors."""
        rules: dict[str, list[Pattern]] = {}
        for rule in self.silenced:
            rules.setdefault(rule.kind or Kind.API_ERROR, []).append(rule)
        return rules

    def silences(self, finding: Finding) -> bool:
        rules = self._silenced_by_kind.get(finding.record.kind, ())
        return any(rule.matches(finding) for rule in rules)

    def expects(self, test: str | None, evidence: Finding | int) -> bool:
        return any(rule.covers(test, evidence) for rule in self.expected)

    @property
    def defers_host_stacks(self) -> bool:
        """Whether they take a second process. NVIDIA's suppressions may need them in the first."""
        return self.coverage and not {"show-backtrace", "suppressions"} & dict(self.options).keys()

    @property
    def reports_at_exit(self) -> bool:
        """Whether a process must end normally for its tests to be fully checked."""
        options = dict(self.options)
        if self.tool == "memcheck":
            return options.get("leak-check") != "no"
        return self.tool == "initcheck" and options.get("track-unused-memory", "no") != "no"

    @property
    def runs_past_faults(self) -> bool:
        """Whether a memory fault ends only its kernel, and leaves the context alive."""
        return self.tool == "memcheck" and dict(self.options).get(_ON_FAULT) == "kernel"

    def past_faults(self) -> Self:
        """These checks, made to run past faults unless the user has chosen otherwise."""
        return replace(self, options=((_ON_FAULT, "kernel"), *self.options))

    @property
    def blocks_launches(self) -> bool:
        """Whether every kernel is reported during the test that launched it."""
        usual = "yes" if self.tool == "racecheck" else "no"
        return dict(self.options).get("force-blocking-launches", usual) != "no"


@dataclass(frozen=True)
class Batch:
    id: int
    program: Program
    tests: tuple[Test, ...]
    checks: Checks
    #: GPUs that the driver has reserved for it beside the worker's own.
    more_gpus: tuple[str, ...] = ()
    #: The files that it runs, as they were when its tests were listed.
    files: Mapping[str, FileState] = field(default_factory=dict)
    raise_hazard_cap: bool = False


class Ending(Enum):
    #: The program and the sanitizer both ran to their ends.
    NORMAL = auto()
    #: It ended with, or in, the last test that it started.
    STOPPED = auto()
    #: It died, hung, failed or went unchecked outside any test.
    BROKEN = auto()
    #: The driver asked for it to be ended.
    PREEMPTED = auto()
    #: It ran out of memory beside other processes.
    OUT_OF_MEMORY = auto()
    #: One of its files is not as it was listed.
    CHANGED = auto()
    #: The worker went away. Only what it had passed on by then is known.
    LOST = auto()


@dataclass(slots=True)
class Observation:
    """What happened during one test, or outside all of them.

    The outcome of a test that was interrupted through no fault of its own is `not-run`.
    """

    outcome: Outcome = Outcome.NOT_RUN
    seconds: float = 0.0
    reason: str | None = None
    #: Why the sanitizer may have missed a defect, a device fault aside.
    unchecked_reason: str | None = None
    #: The device fault that killed its CUDA context.
    fault: str | None = None
    #: It counts as passed, but stopped at a failure that was expected.
    ended_early: bool = False
    #: The faults and the failed allocations in the driver's log, by CUDA's numbers for them.
    logged_errors: tuple[int, ...] = ()
    launches: Launches | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """As for `Test`."""
        notes = self.reason, self.unchecked_reason, self.fault, self.ended_early
        return Observation, (self.outcome, self.seconds, *notes, self.logged_errors, self.launches)

    @property
    def troubled(self) -> bool:
        return self.outcome in BAD_OUTCOMES or bool(self.unchecked_reason or self.fault)


@dataclass(slots=True)
class Occurrence:
    finding: Finding
    #: The test that was running.
    test: str | None
    #: The tests whose body is on the finding's host stack.
    suspects: tuple[str, ...] = ()
    count: int = 1

    @property
    def in_test(self) -> str | None:
        """The test that was running, unless the host stack names another."""
        return self.test if self.test in (self.suspects or [self.test]) else None


@dataclass
class BatchProgress:
    """What has happened in a running batch since the last update."""

    #: Whether its first test has started.
    began: bool = False
    finished: dict[str, Observation] = field(default_factory=dict)
    occurrences: list[Occurrence] = field(default_factory=list)
    #: If it was asked to give up tests, those that it will not run.
    released: list[str] | None = None
    held: Memory | None = None


@dataclass
class ProcessResult:
    batch_id: int
    ending: Ending
    #: In the order in which they started.
    tests: dict[str, Observation] = field(default_factory=dict)
    outside: Observation = field(default_factory=lambda: Observation(Outcome.PASSED))
    occurrences: list[Occurrence] = field(default_factory=list)
    used_cuda: bool = True
    #: Whether other processes shared its GPU at any time.
    crowded: bool = False
    hit_hazard_cap: bool = False
    #: Whether it was stopped for printing too many records.
    flooded: bool = False
    changed_file: str | None = None
    flags: tuple[str, ...] = ()
    #: The prefixes of the variables of libraries that it did not use.
    idle_variables: tuple[str, ...] = ()
    seconds: float = 0.0
    log: bytes = b""
