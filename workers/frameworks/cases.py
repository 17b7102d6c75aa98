"""Any runner: one command lists its cases, and another runs one of them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Outcome, Program, Runner, Test

from .arguments import files_run_by
from .base import Capture, Ended, EventReader, Framework, TestEvent, listing_failed
from .command import Command

CASES = "cases"
#: Stands for a case's name in the command that runs it.
PLACEHOLDER = "{case}"


def _name_in(line: str, runner: Runner) -> str:
    name = line.strip()
    if runner.list_pattern:
        match = re.fullmatch(runner.list_pattern, name)
        name = (match[min(1, match.re.groups)] or "") if match else ""
    if not name or "\0" in name:
        raise Unlistable(
            f"a line of its listing fits neither list_pattern nor list_ignore: {line[:200]!r}"
        )
    return name


def _for_case(program: Program, test: Test) -> Program:
    return replace(program, argv=tuple(w.replace(PLACEHOLDER, test.name) for w in program.argv))


class _ProofReader:
    """Many runners exit with status 0 when a name selects nothing."""

    def __init__(self, read: EventReader, ran_pattern: str) -> None:
        self._read, self._pattern, self._ran = read, re.compile(ran_pattern), False

    def __call__(self, line: str) -> TestEvent | None:
        event = self._read(line)
        if isinstance(event, Ended) and event.outcome is Outcome.PASSED and not self._ran:
            return Ended(None, Outcome.SKIPPED, "no line of its output matches ran_pattern")
        if not line.startswith("##cudasan##"):
            self._ran |= bool(self._pattern.search(line))
        return event


class Cases(Framework):
    isolates = True

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        if not (runner := program.runner):
            raise Unlistable(f"a suite of kind {CASES} needs list_command in the settings")
        status, output, errors = capture(replace(program, argv=runner.list_command))
        if status:
            raise listing_failed(status, output + errors)
        names = (
            _name_in(line, runner)
            for line in filter(str.strip, output.split("\n"))
            if not re.fullmatch(runner.list_ignore or "", line.strip())
        )
        # A name that is listed twice would run the same command twice.
        return [Test(name) for name in dict.fromkeys(names)]

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        listing = program.runner.list_command if program.runner else ()
        return super().files(program, tests) | files_run_by(listing, program.cwd)

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        (test,) = tests
        return Command().select(_for_case(program, test), tests, scratch)

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        read = Command().event_reader(program, tests)
        pattern = program.runner and program.runner.ran_pattern
        return _ProofReader(read, pattern) if pattern else read

    def repeat(self, program: Program, test: Test) -> list[str]:
        return list(_for_case(program, test).argv)
