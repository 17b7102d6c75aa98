"""Judges a test by its exit status and its output, as CTest would."""

import mmap
import re
import signal
import tempfile
import weakref
from collections.abc import Callable, Sequence

from cudasan_batch.workers.model.test import Expectation, Outcome

from .base import Ended, EventReader, TestEvent
from .reasons import DRIVER_LOG, ErrorLine, may_be_quoted

#: A token is an escaped character, a set in brackets, or one character.
_TOKEN = re.compile(rb"\\.|\[\^?+\]?+[^\]]*\]|.", re.DOTALL)
_REPEATS = (b"*", b"+", b"?")
_SAME_IN_PYTHON = (b"^", b".", b"(", b")", b"|", *_REPEATS)

#: The time and the thread that begin a line of the driver's log.
_DRIVER_STAMPS = re.compile(r"\[[\d:.]+\]\[\d+\]$")

_SKIP_PATTERN = "its output matches SKIP_REGULAR_EXPRESSION"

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


def with_skip_patterns(
    read: EventReader, expected: Expectation, text_of: Callable[[str], str] = str
) -> EventReader:
    """Skip each test of a batch that passes, but has printed a line that says it skipped.

    `text_of` takes the framework's own markup from a line.
    """
    patterns = [compile_regex(pattern) for pattern in expected.skip_patterns]
    if not patterns:
        return read
    reason = None

    def read_and_skip(line: str) -> TestEvent | None:
        nonlocal reason
        event = read(line)
        if event is None:
            text = text_of(line).strip()
            is_match = any(pattern.search(text.encode(errors="replace")) for pattern in patterns)
            if is_match and may_be_quoted(line):
                reason = _with_line(_SKIP_PATTERN, text)
            return None
        if reason and isinstance(event, Ended) and event.outcome is Outcome.PASSED:
            event = Ended(event.test, Outcome.SKIPPED, reason)
        reason = None
        return event

    return read_and_skip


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
        if not self._file:
            return
        # The driver's log is on because of the sweep. It may cut into a line of the command's.
        own, *logged = DRIVER_LOG.split(line, maxsplit=1)
        text = _DRIVER_STAMPS.sub("", own) if logged else f"{own}\n"
        self._file.write(text.encode(errors="replace"))

    def judge(self, status: int) -> Ended:
        """Decide the outcome, given the exit status as a shell reports it."""
        expected = self._expected
        if status == expected.skip_code:
            return self._skipped(f"exited with its SKIP_RETURN_CODE {status}")
        signal_number = status - _SIGNAL_BASE
        if 0 < signal_number < signal.SIGRTMIN:
            return Ended(None, Outcome.CRASHED, f"died of {signal.strsignal(signal_number)}")
        if status in _NOT_STARTED:
            return Ended(None, Outcome.CRASHED, f"could not be started: {self._error.last}")
        if self._matches(expected.skip_patterns):
            return self._skipped(_SKIP_PATTERN)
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
