"""Any program, run as one test."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.test import Expectation, Group, Program, Test

from .base import EventReader, Framework, ListRequest, Started, TestEvent
from .expectations import CommandOutput

#: The kind of every program that no framework detects.
COMMAND = "command"

#: The lines that our shell prints start with this.
MARK = "##cudasan##"

# The sanitizer loses the exit status of a program that never calls CUDA, so a shell prints it.
_SHELL = f'echo "{MARK} began"; "$@"; printf "\\n{MARK} exited %s\\n" "$?"'
IN_SHELL = ("/bin/sh", "-c", _SHELL, "sh")
_BEGAN = f"{MARK} began"
_EXITED = re.compile(MARK + r" exited (\d{1,3})$")


def shell_output_before() -> bytes:
    return f"{_BEGAN}\n".encode()


def shell_output_after(status: int) -> bytes:
    """Return what the shell prints for an exit status, or for minus the number of a signal."""
    return f"\n{MARK} exited {status if status >= 0 else 128 - status}\n".encode()


def empty_program(cwd: str) -> Program:
    """Return a program with no command, which cannot be listed."""
    return Program(COMMAND, (), cwd)


class Command(Framework):
    is_one_test = True

    def list_groups(self, request: ListRequest) -> list[Group]:
        """Return one test, which takes the name of its suite."""
        return [Group(request.suite, request.program, (Test(request.suite),))]

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        return replace(program, argv=(*IN_SHELL, *program.argv))

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return _Reader(tests[0].name, program.expectation)

    def repeat(self, program: Program, test: Test) -> list[str]:
        return list(program.argv)


class _Reader:
    def __init__(self, test: str, expected: Expectation) -> None:
        self._test = test
        self._output = CommandOutput(expected)
        self._began = False
        self._holds_empty_line = False

    def __call__(self, line: str) -> TestEvent | None:
        if not self._began:
            self._began = line == _BEGAN
            return Started(self._test) if self._began else None
        if exited := _EXITED.match(line):
            return self._output.judge(int(exited[1]))
        # The shell prints a line break before its last line. An empty line is therefore held
        # back until the next line shows that the test printed it.
        if self._holds_empty_line:
            self._output.add("")
        self._holds_empty_line = not line
        if line:
            self._output.add(line)
        return None
