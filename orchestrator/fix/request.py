"""A request that checks at least as much as the sweep that found a defect.

To silence a defect, to expect it or to stop looking for it is not to fix it. So today's settings
decide how the tests run, but not what is checked.
"""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.runs.varied import repeats_of
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.orchestrator.settings.suite_choice import Rooted, SuiteChoice
from cudasan_batch.queries.read.reruns import DefectInSuite
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.attempt import Condition, Pools
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.note import NoteKind
from cudasan_batch.workers.model.test import Group, Program
from cudasan_batch.workers.python.hook.cudasan_libraries import LIBRARIES, ways_set_in
from cudasan_batch.workers.python.switches import switches_for
from cudasan_batch.workers.sanitizer.checks import SMALL_PADDING, Checks, Option
from cudasan_batch.workers.sanitizer.flags import parse_options
from cudasan_batch.workers.sanitizer.ownership import is_in_library_kernel

from .checkout import Checkout

#: A sweep chooses the first three for itself, and the file of the last may have changed since.
_NEVER_REPEATED = ("--tool", "--dump-kernel-launches", "--show-backtrace", "--suppressions")

#: A sweep changes these by itself for a test that needs it, which it cannot do once they are
#: stated. So today's settings and defaults decide them.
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


def libraries_without_pool(variables: Mapping[str, str], arguments: Sequence[str]) -> set[str]:
    """Name the libraries whose pool these variables and arguments turn off."""
    names = set(ways_set_in(variables))
    for library in LIBRARIES:
        option = library.pool_option
        if option and f"--{option.name}={option.value}" in arguments:
            names.add(library.name)
    return names


def recorded_without_pool(row: FindingRow) -> set[str]:
    """Name the libraries whose pool was off in the process that showed a finding."""
    if not row.invocation:
        return set()
    variables = {each.name: each.value for each in row.invocation.variables}
    return libraries_without_pool(variables, row.invocation.arguments)


def with_switches(work: Work) -> Program:
    """Return a program with the variables and arguments that a worker adds for its usual try."""
    program = work.program
    pools = Pools.OFF if work.checks.turns_pools_off else Pools.KEPT
    switches = switches_for(program, os.environ, pools, work.checks.autotune)
    return program.with_arguments(*switches.arguments).with_variables(switches.variables)


def _default_checks_as_much(today: Checks, option: Option) -> bool:
    name, value = option
    if name in _LEFT_TO_TODAY or option == ("padding", str(SMALL_PADDING)):
        return True
    return name in today.default_options and today.default_options[name] == value


def _options_for_import(today: Checks, needed: Option | None) -> list[Option]:
    """Choose the options for a defect from an imported log, which does not tell its flags."""
    wide = [(name, value) for name, value in today.options if not name.startswith(_NARROWING)]
    if not needed:
        return wide
    needed_name, _ = needed
    others = [(name, value) for name, value in wide if name != needed_name]
    # Stating it would keep the sweep from telling a defect from the doing of its own allocator.
    return others if needed_name in _LEFT_TO_TODAY else [*others, needed]


def _options(today: Checks, row: FindingRow) -> list[Option]:
    needed = _NEEDED_FOR.get(row.kind)
    if not row.invocation:
        return _options_for_import(today, needed)
    may_be_stated = set(_LEFT_TO_TODAY)
    if needed:  # Today's settings must not turn off the very check that found the defect.
        needed_name, _ = needed
        may_be_stated.discard(needed_name)
    stated = [(name, value) for name, value in today.options if name in may_be_stated]
    repeated = [each for each in recorded_options(row) if not _default_checks_as_much(today, each)]
    return [*stated, *repeated]


def _needs_library_kernels(defect: DefectInSuite) -> bool:
    """Tell whether the defect may be in a library's kernel, which must then be checked.

    A stack does not always tell whose a kernel is, so the defect's run is asked too.
    """
    notes = defect.run.notes_of(NoteKind.LIBRARY_KERNELS_LEFT_OUT)
    left_them_out = any(defect.first.tool in note.names for note in notes)
    return not left_them_out or is_in_library_kernel(defect.first.finding.record)


def kernel_of(row: FindingRow) -> str | None:
    """Name a finding's kernel. Some reports of a race name only a function, which may be it."""
    return row.kernel or (row.function if row.kind == Kind.RACE else None)


def checks_for_defect(today: Checks, defect: DefectInSuite) -> Checks:
    """Widen today's checks, so that they cannot miss the defect."""
    finding = defect.first.finding
    had_pools_off = any(recorded_without_pool(row) for row in defect.findings)
    conditions = today.conditions
    if kernel_of(defect.first):
        conditions |= {Condition.LAUNCHES}
    vary = today.vary
    if vary:
        vary = replace(vary, repeats=repeats_of(defect.findings), only_repeats=True)
    return replace(
        today,
        vary=vary,
        conditions=conditions,
        options=tuple(_options(today, defect.first)),
        keep_pools=today.keep_pools and not had_pools_off,
        autotune="all",
        library_kernels=today.library_kernels or _needs_library_kernels(defect),
        silenced=tuple(rule for rule in today.silenced if not rule.matches(finding)),
        expected=tuple(
            rule
            for rule in today.expected
            if not any(rule.covers(row.test, finding) for row in defect.findings)
        ),
    )


class DefectSettings(ResolvedSettings):
    """One sweep of a defect's tests, in one checkout."""

    def __init__(
        self, flags: SweepRequest, file: SettingsFile, defect: DefectInSuite, checkout: Checkout
    ) -> None:
        super().__init__(flags, file)
        self.defect = defect
        self.checkout = checkout
        #: Each must be checked in full. None stands for every test of the suite.
        self.tests = [row.test for row in defect.findings]
        #: A slower request, to try if this one lists none of the tests.
        self.fallback: DefectSettings | None = None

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
        checks = checks_for_defect(today, self.defect)
        return replace(checks, options=self.secrets.unmasked_where_set(checks.options))
