"""Judges a plain command by its exit status and its output, as CTest would."""

import mmap
import re
import signal
import tempfile
import weakref
from collections.abc import Sequence

from cudasan_batch.workers.model.test import Expectation, Outcome

from .base import Ended
from .reasons import ErrorLine

#: A token is an escaped character, a set in brackets, or one character.
_TOKEN = re.compile(rb"\\.|\[\^?+\]?+[^\]]*\]|.", re.DOTALL)
_REPEATS = (b"*", b"+", b"?")
_SAME_IN_PYTHON = (b"^", b".", b"(", b")", b"|", *_REPEATS)

#: A shell's exit status is this plus N when its command died of signal N.
_SIGNAL_BASE = 128
#: A shell exits with one of these when it cannot run or cannot find its command.
_NOT_STARTED = (126, 127)


def _translated(token: bytes) -> bytes:
    if token in _SAME_IN_PYTHON:
        return token
    if token == b"$":
        return rb"\Z"
    if token.startswith(b"["):
        # Between brackets, CMake takes each of these characters for itself.
        members = re.sub(rb"[\\\[&~|]", rb"\\\g<0>", token[1:-1])
        return b"[" + members + b"]"
    return re.escape(token[-1:])


def compile_regex(pattern: str) -> re.Pattern[bytes]:
    """Compile one of CMake's regular expressions. Raises re.error if CMake would refuse it.

    CMake has no classes such as `\\d` and no counts in braces. `.` matches a line break, and
    `^` and `$` match only at the ends of the whole text.
    """
    parts = []
    previous = b""
    for token in _TOKEN.findall(pattern.encode(errors="surrogateescape")):
        if token in _REPEATS and previous in (b"(", *_REPEATS):
            raise re.error(f"{token.decode()} has nothing to repeat")
        if token in (b"[", b"\\"):
            raise re.error(f"nothing completes {token.decode()}")
        parts.append(_translated(token))
        previous = token
    return re.compile(b"".join(parts), re.DOTALL)


def _with_line(how: str, line: str) -> str:
    return f"{how}: {line}" if line else how


class CommandOutput:
    """Keeps as much of a command's output as it takes to judge the command."""

    def __init__(self, expected: Expectation) -> None:
        self._expected = expected
        self._error = ErrorLine()
        # A pattern may span any amount of output, so all of it goes to disk.
        self._file = tempfile.TemporaryFile() if expected.patterns else None  # noqa: SIM115
        if self._file:
            weakref.finalize(self, self._file.close)

    def add(self, line: str) -> None:
        self._error.add(line)
        if self._file:
            self._file.write(f"{line}\n".encode(errors="replace"))

    def judge(self, status: int) -> Ended:
        """Decide the outcome, given the exit status as a shell reports it."""
        expected = self._expected
        if status == expected.skip_code:
            return self._skipped(f"exited with its SKIP_RETURN_CODE {status}")
        if self._matches(expected.skip_patterns):
            return self._skipped("its output matches SKIP_REGULAR_EXPRESSION")
        signal_number = status - _SIGNAL_BASE
        if 0 < signal_number < signal.SIGRTMIN:
            return Ended(None, Outcome.CRASHED, f"died of {signal.strsignal(signal_number)}")
        if status in _NOT_STARTED:
            return Ended(None, Outcome.CRASHED, f"could not be started: {self._error.last}")
        failure = self._failure(status)
        if failure and not expected.will_fail:
            return Ended(None, Outcome.FAILED, _with_line(failure, self._error.text))
        if expected.will_fail and not failure:
            return Ended(None, Outcome.FAILED, "it passed, although it has WILL_FAIL")
        return Ended(None, Outcome.PASSED, ended_early=bool(failure))

    def _skipped(self, how: str) -> Ended:
        """A command that skips tends to say why in its last line."""
        return Ended(None, Outcome.SKIPPED, _with_line(how, self._error.last))

    def _failure(self, status: int) -> str | None:
        """Say how the command failed, or return None if it succeeded."""
        expected = self._expected
        if self._matches(expected.fail_patterns):
            return "its output matches FAIL_REGULAR_EXPRESSION"
        if not expected.pass_patterns:
            return f"exited with status {status}" if status else None
        if not self._matches(expected.pass_patterns):
            return "its output does not match PASS_REGULAR_EXPRESSION"
        return None

    def _matches(self, patterns: Sequence[str]) -> bool:
        if not self._file:
            return False
        self._file.flush()
        if self._file.tell() == 0:  # An empty file cannot be mapped.
            return any(compile_regex(pattern).search(b"") for pattern in patterns)
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return any(compile_regex(pattern).search(text) for pattern in patterns)
