"""Turns whatever ended a command into a message and an exit code.

That includes a full disk or a closed pipe behind standard output. Left alone, Typer and Rich answer
a closed pipe with exit code 1, which means findings, and Python answers a failed flush at exit with
a traceback and exit code 120.
"""

import io
import os
import sys
import traceback
from typing import Any, TextIO

from cudasan_batch.orchestrator.errors import Exit, UsageError
from cudasan_batch.queries.store.errors import StoreError, WriteError
from cudasan_batch.workers.model.errors import NotFound, OptionError
from cudasan_batch.workers.model.secrets import Secrets

from .output import tell

_BAD_USAGE = (UsageError, StoreError, NotFound, OptionError)


class OutputError(Exception):
    """Standard output cannot be written. This is no OSError, so that no library handles it."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write to standard output: {cause.strerror}")
        #: Whether the reader closed the pipe, as `head` does. That needs no message.
        self.reader_left = isinstance(cause, BrokenPipeError)


class _Descriptor(io.FileIO):
    """Discards everything after its first error, which it raises only if it is essential."""

    def __init__(self, descriptor: int, *, essential: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._essential = essential
        self._broken = False

    def write(self, data: Any, /) -> int:
        if not self._broken:
            try:
                return super().write(data)
            except OSError as error:
                self._broken = True
                if self._essential:
                    raise OutputError(error) from None
        return len(data)


def _guarded(stream: TextIO | None, *, essential: bool) -> TextIO:
    if stream is None:  # The process was started with it closed.
        return io.StringIO()
    unbuffered = isinstance(stream, io.TextIOWrapper) and stream.write_through
    return io.TextIOWrapper(
        io.BufferedWriter(_Descriptor(stream.fileno(), essential=essential)),
        stream.encoding,
        errors="backslashreplace",
        line_buffering=bool(stream.line_buffering) or unbuffered,
    )


def guard_streams() -> None:
    """Losing standard output ends a command. Losing standard error must not end a sweep."""
    sys.stdout = _guarded(sys.stdout, essential=True)
    sys.stderr = _guarded(sys.stderr, essential=False)


class CommandFailed(Exception):
    """An error that is not the user's, with the exit code that the command had earned by then."""

    def __init__(self, error: BaseException, code: int = Exit.OK) -> None:
        super().__init__(error)
        self.error = error
        self.code = code


def _describe(error: BaseException, verbose: bool) -> None:
    if isinstance(error, OutputError) and error.reader_left:
        return
    mask = Secrets(os.environ).mask  # A message may quote an argument.
    if isinstance(error, (*_BAD_USAGE, OutputError)):
        tell(mask(f"error: {error}"))
        return
    if verbose:
        tell(mask("".join(traceback.format_exception(error)).rstrip()))
    hint = "" if verbose else " (`cudasan-batch --verbose ...` shows where)"
    tell(mask(f"internal error: {type(error).__name__}: {error}{hint}"))


def report_failure(error: Exception, verbose: bool) -> Exit:
    if isinstance(error, CommandFailed):
        _describe(error.error, verbose)
        worse = error.code in (Exit.FINDINGS, Exit.USAGE, Exit.INTERRUPTED)
        return Exit(error.code) if worse else Exit.UNCHECKED
    _describe(error, verbose)
    bad_usage = isinstance(error, _BAD_USAGE) and not isinstance(error, WriteError)
    return Exit.USAGE if bad_usage else Exit.UNCHECKED
