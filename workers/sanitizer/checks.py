"""What one tool is asked to check in one suite."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from cudasan_batch.workers.model.finding import Finding, Kind

from .rules import ExpectedError, Pattern

#: A sanitizer option's name without its dashes, and its value.
Option = tuple[str, str | None]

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
    #: Records that do not count towards that.
    suppressed: tuple[Pattern, ...] = ()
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
