"""Resolves the settings for one test under one tool, which its `[[override]]` tables may change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.workers.frameworks.pytests import PYTEST
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.model.variation import Mode
from cudasan_batch.workers.sanitizer.checks import NATIVE_LIMIT_FACTOR, Checks

from .resolved import ResolvedSettings, first_set
from .schema import Override, Suite


@dataclass(frozen=True)
class Treatment:
    """How one test is run under one tool."""

    skip: str | None
    isolate: bool
    timeout: float
    #: Whether it holds even for a test that has a longer limit of its own.
    timeout_is_firm: bool
    #: The variables that overrides add.
    env: tuple[tuple[str, str], ...] = ()
    #: The arguments that overrides add.
    sanitizer_args: tuple[str, ...] = ()
    known_failure: str | None = None
    #: None leaves the number to CTest's properties, to a launcher and to the sweep.
    gpus: int | None = None
    #: Whether nothing else may run on its node. None leaves that to its marks and properties.
    alone: bool | None = None
    #: It does not run beside another test that has one of these.
    locks: tuple[str, ...] = ()
    checks_children: bool = True


def _overrides_in(resolved: ResolvedSettings, suite: str, tool: str) -> list[Override]:
    return [each for each in resolved.overrides(tool) if matches(suite, each.suite)]


def skip_of(resolved: ResolvedSettings, suite: str, tool: str) -> str | None:
    """Return the reason why a suite is skipped whatever its tests are, if it is."""
    for override in _overrides_in(resolved, suite, tool):
        if override.test == "*" and override.skip:
            return override.skip
    return None


def treatments_of(
    resolved: ResolvedSettings, suite: Suite, group: Group, tool: str
) -> Iterator[Treatment]:
    """Yield the treatment of each test in the group."""
    overrides = _overrides_in(resolved, group.suite, tool)
    usual = _treatment(resolved, suite, group, tool, overrides=[])
    for test in group.tests:
        matching = [each for each in overrides if matches(test.name, each.test)]
        treatment = _treatment(resolved, suite, group, tool, matching) if matching else usual
        if test.has_serial_mark or test.locks:
            alone = first_set(treatment.alone, test.has_serial_mark or None)
            treatment = replace(treatment, alone=alone, locks=tuple(test.locks))
        yield treatment


def _why_not_varied(resolved: ResolvedSettings, suite: Suite, group: Group) -> str | None:
    if resolved.flags.vary and group.program.kind != PYTEST:
        return "--vary is for pytest's tests"
    if resolved.flags.vary and group.program.launcher:
        return "--vary is for tests without a launcher"
    if resolved.flags.vary == Mode.STREAMS and (suite.gpus or group.constraints.gpus) > 1:
        return "--vary streams is for tests with one GPU"
    return None


def _treatment(
    resolved: ResolvedSettings, suite: Suite, group: Group, tool: str, overrides: Sequence[Override]
) -> Treatment:
    isolate = first_set(
        *(each.isolate for each in overrides), resolved.most_specific(suite, tool, "isolate")
    )
    stated = first_set(
        resolved.flags.timeout,
        *(each.timeout for each in overrides),
        suite.for_tool(tool).timeout,
        suite.timeout,
    )
    general = first_set(
        resolved.settings.for_tool(tool).timeout, resolved.settings.timeout, Checks.timeout
    )
    scaled = NATIVE_LIMIT_FACTOR * (group.timeout or 0)
    env: dict[str, str] = {}
    sanitizer_args: list[str] = []
    for override in reversed(overrides):  # The first override is applied last, so it wins.
        env |= override.env
        sanitizer_args += override.sanitizer_args
    return Treatment(
        skip=first_set(*(each.skip for each in overrides), _why_not_varied(resolved, suite, group)),
        isolate=resolved.flags.isolate or bool(isolate),
        timeout=stated or max(general, scaled),
        timeout_is_firm=bool(stated or resolved.flags.budget),
        env=tuple(env.items()),
        sanitizer_args=tuple(sanitizer_args),
        known_failure=first_set(*(each.known_failure for each in overrides)),
        gpus=first_set(*(each.gpus for each in overrides), suite.gpus),
        alone=first_set(*(each.alone for each in overrides)),
        checks_children=first_set(*(each.check_children for each in overrides), True),
    )
