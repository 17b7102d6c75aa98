"""A request that checks as the sweep did that found a defect, whatever the settings say now."""

from collections.abc import Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.runs.command_line import CommandLine
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.request import Flags, Request
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.finding import Finding, Frame, Kind, Severity, Stack
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.sanitizer.checks import Checks, Option
from cudasan_batch.workers.sanitizer.flags import parse_options
from cudasan_batch.workers.sanitizer.identity import identify
from cudasan_batch.workers.sanitizer.messages import make_record

#: A sweep chooses the first for itself, and the file of the last may have changed since.
_NOT_REPEATED = ("--tool", "--dump-kernel-launches", "--show-backtrace", "--suppressions")

_NARROWING = (
    "kernel-",
    "launch-count",
    "launch-skip",
    "nvtx-",
    "suppressions",
    "report-api-errors",
)

#: Without these, a defect of that kind cannot show.
_NEEDED: dict[str, Option] = {
    Kind.LEAK: ("leak-check", "full"),
    Kind.STREAM_ORDER: ("track-stream-ordered-races", "all"),
    Kind.UNUSED_MEMORY: ("track-unused-memory", "yes"),
}


def _stack(frames: Sequence[Frame]) -> Stack:
    return tuple(Frame(each.function, each.file, each.line, each.module) for each in frames)


def _as_parsed(row: FindingRow) -> Finding:
    stacks = _stack(row.device_stack), _stack(row.host_stack)
    found = identify(make_record(Severity(row.severity), row.message, *stacks, row.raw or ""))
    old = row.fingerprint_v1 or row.fingerprint
    return replace(found, fingerprint=row.fingerprint, fingerprint_v1=old)


class SameChecks(Request):
    """To silence a defect, to expect it or to stop looking for it is not to fix it."""

    def __init__(self, flags: Flags, file: SettingsFile, seen: Sequence[FindingRow]) -> None:
        super().__init__(flags, file)
        self._first, self._tests = seen[0], [row.test for row in seen]
        self._finding, self._then = _as_parsed(seen[0]), CommandLine.parse(seen[0].command)

    def _options(self, today: Sequence[Option]) -> tuple[Option, ...]:
        if self._then:
            return parse_options(f for f in self._then.flags if not f.startswith(_NOT_REPEATED))
        # An imported log does not tell its flags.
        wide = (option for option in today if not option[0].startswith(_NARROWING))
        return (*wide, *filter(None, [_NEEDED.get(self._first.kind)]))

    def checks(
        self, suite: Suite, tool: str, python: bool = False, overriding: Sequence[str] = ()
    ) -> Checks:
        today = super().checks(suite, tool, python, overriding)
        silenced = tuple(rule for rule in today.silenced if not rule.matches(self._finding))
        return replace(today, options=self._options(today.options), silenced=silenced)

    def checks_of(
        self, suite: Suite, group: Group, tool: str, overriding: Sequence[str] = ()
    ) -> Checks:
        today = super().checks_of(suite, group, tool, overriding)
        expected = tuple(
            rule
            for rule in today.expected
            if not any(rule.covers(test, self._finding) for test in self._tests)
        )
        return replace(today, expected=expected)
