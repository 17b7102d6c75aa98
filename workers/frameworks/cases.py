"""Any runner for which one command lists the cases, and another runs one of them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Outcome, Program, Runner, Test
from cudasan_batch.workers.python.programs import files_run_by

from .base import Capture, Ended, EventReader, Framework, TestEvent, listing_failed
from .command import MARK, Command

CASES = "cases"

#: This stands for a case's name in the command that runs it.
PLACEHOLDER = "{case}"

#: `str.splitlines` would also cut a name at a form feed or a Unicode separator.
_LINE_END = re.compile(r"[\r\n]")


def with_runner(program: Program, runner: Runner) -> Program:
    """Turn a command that runs one case into a suite of all the cases that a runner lists."""
    return replace(program, kind=CASES, runner=runner)


class Cases(Framework):
    isolates = True

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        runner = program.runner
        if not runner:
            raise Unlistable(f"a suite of kind {CASES} needs list_command in the settings")
        status, output, errors = capture(replace(program, argv=runner.list_command, launcher=()))
        if status:
            raise listing_failed(status, output + errors)
        lines = [line for line in _LINE_END.split(output) if not _is_ignored(line, runner)]
        # A name that is listed twice would run the same command twice.
        names = dict.fromkeys(_name_in(line, runner) for line in lines)
        return [Test(name) for name in names]

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        (test,) = tests
        return Command().select(_for_case(program, test), tests, scratch)

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        read = Command().event_reader(program, tests)
        if program.runner and program.runner.ran_pattern:
            return _RanPatternReader(read, program.runner.ran_pattern)
        return read

    def repeat(self, program: Program, test: Test) -> list[str]:
        return list(_for_case(program, test).argv)

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        list_command = program.runner.list_command if program.runner else ()
        return super().files(program, tests) | files_run_by(list_command, program.cwd)


class _RanPatternReader:
    """Passes a case only if its output shows that it ran.

    Many runners exit with status 0 when a name selects nothing.
    """

    def __init__(self, read: EventReader, ran_pattern: str) -> None:
        self._read = read
        self._pattern = re.compile(ran_pattern)
        self._ran = False

    def __call__(self, line: str) -> TestEvent | None:
        event = self._read(line)
        if isinstance(event, Ended) and event.outcome is Outcome.PASSED and not self._ran:
            return Ended(None, Outcome.SKIPPED, "no line of its output matches ran_pattern")
        if not line.startswith(MARK) and self._pattern.search(line):
            self._ran = True
        return event


def _is_ignored(line: str, runner: Runner) -> bool:
    text = line.strip()
    return not text or bool(runner.list_ignore and re.fullmatch(runner.list_ignore, text))


def _name_in(line: str, runner: Runner) -> str:
    """Return the first group that `list_pattern` finds in a line, or else the whole line."""
    name = line.strip()
    if runner.list_pattern:
        match = re.fullmatch(runner.list_pattern, name)
        if not match:
            name = ""
        elif match.re.groups:
            name = match[1]
    if not name or "\0" in name:
        raise Unlistable(
            f"a line of its listing fits neither list_pattern nor list_ignore: {line[:200]!r}"
        )
    if "\N{REPLACEMENT CHARACTER}" in name:  # The runner would get a name that it does not have.
        raise Unlistable(f"a name in its listing is not UTF-8: {name[:200]!r}")
    return name


def _for_case(program: Program, test: Test) -> Program:
    argv = tuple(word.replace(PLACEHOLDER, test.name) for word in program.argv)
    return replace(program, argv=argv)
