"""A request that checks at least as much as the sweep that found a defect.

To silence a defect, to expect it or to stop looking for it is not to fix it. So today's settings
decide how the tests run, but not what is checked.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.request import Flags, Request
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.orchestrator.settings.suite_choice import Rooted, SuiteChoice
from cudasan_batch.queries.read.reruns import DefectInSuite
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.python.library_kernels import EXCLUSIONS
from cudasan_batch.workers.sanitizer.checks import Checks, Option
from cudasan_batch.workers.sanitizer.flags import parse_options

from .checkout import Checkout

#: A sweep chooses the first three for itself, and the file of the last may have changed since.
_NEVER_REPEATED = ("--tool", "--dump-kernel-launches", "--show-backtrace", "--suppressions")

#: A sweep sets these by itself where a test needs them, and they can hide no defect but one that
#: `_NEEDED_FOR` names. So today's settings and defaults decide them.
_LEFT_TO_TODAY = (
    "destroy-on-device-error",
    "force-synchronization-limit",
    "racecheck-deadlock-timeout",
    "track-stream-ordered-races",
)

#: The options whose names start with one of these leave something unchecked.
_NARROWING = (
    "kernel-",
    "launch-count",
    "launch-skip",
    "nvtx-",
    "suppressions",
    "report-api-errors",
)

#: Without its option, a defect of this kind cannot show.
_NEEDED_FOR: dict[str, Option] = {
    Kind.LEAK: ("leak-check", "full"),
    Kind.STREAM_ORDER: ("track-stream-ordered-races", "all"),
    Kind.UNUSED_MEMORY: ("track-unused-memory", "yes"),
}


def recorded_options(row: FindingRow) -> tuple[Option, ...]:
    """Return the sanitizer's options in the process that showed a finding."""
    flags = row.invocation.flags if row.invocation else ()
    return parse_options(flag for flag in flags if not flag.startswith(_NEVER_REPEATED))


def _options(today: Checks, row: FindingRow) -> list[Option]:
    needed = _NEEDED_FOR.get(row.kind)
    if not row.invocation:  # An imported log does not tell its flags.
        options = [each for each in today.options if not each[0].startswith(_NARROWING)]
        return [*options, needed] if needed else options
    left_to_today = {name for name in _LEFT_TO_TODAY if not needed or name != needed[0]}
    options = [each for each in today.options if each[0] in left_to_today]
    for name, value in recorded_options(row):
        if name not in left_to_today and value not in EXCLUSIONS:
            options.append((name, value))
    return options


def checks_for_defect(today: Checks, findings: Sequence[FindingRow]) -> Checks:
    """Widen today's checks, so that they cannot miss the defect of these findings."""
    first = findings[0]
    finding = first.finding
    return replace(
        today,
        options=tuple(_options(today, first)),
        silenced=tuple(rule for rule in today.silenced if not rule.matches(finding)),
        expected=tuple(
            rule
            for rule in today.expected
            if not any(rule.covers(row.test, finding) for row in findings)
        ),
    )


class DefectRequest(Request):
    """One sweep of a defect's tests, in one checkout."""

    def __init__(
        self, flags: Flags, file: SettingsFile, defect: DefectInSuite, checkout: Checkout
    ) -> None:
        super().__init__(flags, file)
        self.defect = defect
        self.checkout = checkout
        #: Each must be checked in full. None stands for every test of the suite.
        self.tests = [row.test for row in defect.findings]
        #: A slower request, to try if this one lists none of the tests.
        self.fallback: DefectRequest | None = None

    def with_tables(self, tables: list[Rooted], *, only: str | None = None) -> Self:
        """Return a copy that runs these `[[suite]]` tables, or only one suite that they lead to."""
        request = copy.copy(self)
        request.suites = tables
        request.choice = SuiteChoice(tables)
        if only:
            request.choice = SuiteChoice(tables, (only,), searched=frozenset(range(len(tables))))
        return request

    def checks_of(
        self, suite: Suite, group: Group, tool: str, overriding: Sequence[str] = ()
    ) -> Checks:
        today = super().checks_of(suite, group, tool, overriding)
        return checks_for_defect(today, self.defect.findings)
