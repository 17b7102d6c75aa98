"""Any program, as one test."""

import mmap
import re
import signal
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.test import Expectation, Group, Outcome, Program, Test

from .base import Ended, EventReader, Framework, ListRequest, Started, TestEvent

_TOKEN = re.compile(rb"\\.|\[\^?+\]?+[^\]]*\]|.", re.DOTALL)

_REPEATS = (b"*", b"+", b"?")

_OPERATORS = {b"$": rb"\Z", **{each: each for each in (b"^", b".", b"(", b")", b"|", *_REPEATS)}}


def _set(token: bytes) -> bytes:
    """Between brackets, a backslash stands for itself."""
    return b"[" + re.sub(rb"[\\\[&~|]", rb"\\\g<0>", token[1:-1]) + b"]"


def compile_regex(pattern: str) -> re.Pattern[bytes]:
    """Raises re.error if CMake would not accept it either.

    CMake has no classes such as `\\d` and no counts in braces. `.` matches a line break, and
    `^` and `$` match only at the ends of the whole text.
    """
    parts, previous = [], b""
    for token in _TOKEN.findall(pattern.encode(errors="surrogateescape")):
        if token in _REPEATS and previous in (b"(", *_REPEATS):
            raise re.error(f"{token.decode()} has nothing to repeat")
        if token in (b"[", b"\\"):
            raise re.error(f"nothing completes {token.decode()}")
        is_set = token.startswith(b"[")
        parts.append(_set(token) if is_set else _OPERATORS.get(token) or re.escape(token[-1:]))
        previous = token
    return re.compile(b"".join(parts), re.DOTALL)


#: The kind of every program that no framework detects.
COMMAND = "command"

# The sanitizer loses the exit status of a program that never calls CUDA, so a shell prints it.
_SHELL = 'echo "##cudasan## began"; "$@"; printf "\\n##cudasan## exited %s\\n" "$?"'

_EXITED = re.compile(r"##cudasan## exited (\d{1,3})$")


class _Output:
    """All that a test prints, on disk, because a pattern may span any amount of it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, line: str) -> None:
        self._file.write(f"{line}\n".encode(errors="replace"))

    def matches(self, patterns: Sequence[str]) -> bool:
        self._file.flush()
        if not self._file.tell():
            return any(compile_regex(pattern).search(b"") for pattern in patterns)
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return any(compile_regex(pattern).search(text) for pattern in patterns)


def _judge(status: int, output: _Output | None, last_line: str, expected: Expectation) -> Ended:
    def printed(patterns: Sequence[str]) -> bool:
        return output is not None and output.matches(patterns)

    if status == expected.skip_code or printed(expected.skip_patterns):
        return Ended(None, Outcome.SKIPPED)
    if 128 < status < 128 + signal.SIGRTMIN:
        return Ended(None, Outcome.CRASHED, f"died of {signal.strsignal(status - 128)}")
    if status in (126, 127):
        return Ended(None, Outcome.CRASHED, f"could not be started: {last_line.strip()[-300:]}")
    passed = printed(expected.pass_patterns) if expected.pass_patterns else status == 0
    if (passed and not printed(expected.fail_patterns)) != expected.will_fail:
        return Ended(None, Outcome.PASSED, ended_early=expected.will_fail)
    return Ended(None, Outcome.FAILED, f"exited with status {status}")


class _Reader:
    def __init__(self, test: str, expected: Expectation) -> None:
        self._test, self._expected = test, expected
        self._output = _Output() if expected.patterns else None
        self._began = False
        self._last_line = ""
        #: The shell's own line break gives an empty line that the test did not print.
        self._empty_line_held = False

    def __call__(self, line: str) -> TestEvent | None:
        if not self._began:
            self._began = line == "##cudasan## began"
            return Started(self._test) if self._began else None
        if exited := _EXITED.match(line):
            return _judge(int(exited[1]), self._output, self._last_line, self._expected)
        if self._output and self._empty_line_held:
            self._output.add("")
        if self._output and line:
            self._output.add(line)
        self._last_line, self._empty_line_held = line or self._last_line, not line
        return None


class Command(Framework):
    """There is nothing to list: the one test takes its suite's or its CTest entry's name."""

    is_one_test = True

    def list_groups(self, request: ListRequest) -> list[Group]:
        return [Group(request.suite, request.program, (Test(request.suite),))]

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        return replace(program, argv=("/bin/sh", "-c", _SHELL, "sh", *program.argv))

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return _Reader(tests[0].name, program.expectation)

    def repeat(self, program: Program, test: Test) -> list[str]:
        return list(program.argv)
