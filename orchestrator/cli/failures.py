"""Turns whatever ended a command into a message and an exit code."""

import traceback

from cudasan_batch.orchestrator.errors import Exit, UsageError
from cudasan_batch.queries.store.errors import StoreError, WriteError
from cudasan_batch.workers.model.errors import NotFound, OptionError

from .output import tell
from .streams import OutputError

_BAD_USAGE = (UsageError, StoreError, NotFound, OptionError)


class CommandFailed(Exception):
    """An error that is not the user's, with the exit code that the command had earned by then."""

    def __init__(self, error: BaseException, code: int = Exit.OK) -> None:
        super().__init__(error)
        self.error, self.code = error, code


def _describe(error: BaseException, verbose: bool) -> None:
    if isinstance(error, OutputError) and error.reader_left:
        return
    if isinstance(error, (*_BAD_USAGE, OutputError)):
        tell(f"error: {error}")
        return
    if verbose:
        tell("".join(traceback.format_exception(error)).rstrip())
    hint = "" if verbose else " (`cudasan-batch --verbose ...` shows where)"
    tell(f"internal error: {type(error).__name__}: {error}{hint}")


def report_failure(error: Exception, verbose: bool) -> Exit:
    if isinstance(error, CommandFailed):
        _describe(error.error, verbose)
        worse = error.code in (Exit.FINDINGS, Exit.USAGE, Exit.INTERRUPTED)
        return Exit(error.code) if worse else Exit.UNCHECKED
    _describe(error, verbose)
    bad_usage = isinstance(error, _BAD_USAGE) and not isinstance(error, WriteError)
    return Exit.USAGE if bad_usage else Exit.UNCHECKED
