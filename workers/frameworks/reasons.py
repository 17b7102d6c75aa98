"""Finds the words in which a test says why it failed or skipped, and makes one line of them."""

import re
from enum import IntEnum

from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.wording import shortened

_REASON_CHARS = 400

#: A longer line is data. It may also be a piece of a line, which could begin inside a secret.
_MAX_LINE_CHARS = 8_000

#: The driver's log and the sanitizer's separators share a pipe with the test's output.
DRIVER_LOG = re.compile(r"\[CUDA\]\[[EW]\]")
_NOT_THE_TESTS = re.compile(rf"^=+(?:cudasan=+)?\s*$|{DRIVER_LOG.pattern}")

_TRACEBACK = "Traceback (most recent call last):"
_ASSERTION = re.compile(r"\bassert(?:ion)?\b|check failed|what\(\):", re.IGNORECASE)
_ERROR = re.compile(r"(?<!\b0 )(?:error|exception|\bfail|\bfatal|\bpanic|mismatch)", re.IGNORECASE)


def as_reason(message: str | None, secrets: Secrets) -> str | None:
    """Make one short line of a message. It is masked first, so that no part of a secret is left."""
    if not message:
        return None
    return shortened(" ".join(secrets.mask(message).split()), _REASON_CHARS) or None


def may_be_quoted(line: str) -> bool:
    """Tell whether a line of output is a whole line of the test's own."""
    return len(line) <= _MAX_LINE_CHARS and not _NOT_THE_TESTS.search(line)


class _Weight(IntEnum):
    """How likely a line is to say why a program failed."""

    ANY_LINE = 0
    ERROR = 1
    ASSERTION = 2
    PYTHON_EXCEPTION = 3


class ErrorLine:
    """Picks from a program's output the last of the lines that best say why it failed.

    The very last line seldom does, since totals, advice and buffered output follow an error.
    """

    def __init__(self) -> None:
        self.text = ""
        #: The last line that is not empty.
        self.last = ""
        self._weight = _Weight.ANY_LINE
        self._in_traceback = False

    def add(self, line: str) -> None:
        if not line.strip() or not may_be_quoted(line):
            return
        weight = self._weight_of(line)
        if weight >= self._weight:
            self.text = line.strip()
            self._weight = weight
        if line.endswith(_TRACEBACK):
            # Python also prints, and then ignores, what goes wrong as it exits.
            self._in_traceback = not self.last.startswith("Exception ignored ")
        self.last = line.strip()

    def _weight_of(self, line: str) -> _Weight:
        if self._in_traceback and not line.startswith(" "):
            self._in_traceback = False
            return _Weight.PYTHON_EXCEPTION
        if _ASSERTION.search(line):
            return _Weight.ASSERTION
        return _Weight.ERROR if _ERROR.search(line) else _Weight.ANY_LINE
