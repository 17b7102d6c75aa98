"""Tells the worker what happened inside the tests' interpreter, in a file of JSON lines."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

REPORT_VARIABLE = "CUDASAN_REPORT"
TEST_VARIABLE = "CUDASAN_TEST"

# The events. Unless a comment says otherwise, the subject is the name of a library.
STARTED = "started"  # The subject is "Python".
IMPORTED = "imported"
LOADED = "loaded"  # The subject is the path of a native library.
READ = "read"  # The subject is a JSON list of a file of code and its signature at the time.
POOL_PICKED = "pool-picked"
CONFIGS_LEFT_OUT = "configs-left-out"
UNRECOGNISED = "unrecognised"
CHILD_KILLED = "child-killed"  # The subject is the name of a signal.
# The subject of these is a span of time: its beginning and its end, on the monotonic clock.
IMPORTING = "importing"
COMPILING = "compiling"
RUNNING = "running"  # It is noted when it begins, as an empty span, and again at a normal exit.
SPANS = (IMPORTING, COMPILING, RUNNING)

#: It is read once, because a test may empty the environment.
PATH = os.environ.get(REPORT_VARIABLE)

# These are bound here, so that a test which replaces them with mocks sees no call of ours.
_dumps, _open, _write, _close = json.dumps, os.open, os.write, os.close

_noted: set[tuple[str, str, str | None]] = set()
#: The lists that take notes in place of the report.
_holders: list[list[tuple[str, str]]] = []


def start_over() -> None:
    """Begin the report that the variable names now, as a fork server's new process must."""
    global PATH
    PATH = os.environ.get(REPORT_VARIABLE)
    _noted.clear()
    note(STARTED, "Python")


@contextlib.contextmanager
def holding_notes() -> Iterator[list[tuple[str, str]]]:
    """Collect each event and subject within the block, and write none of them."""
    _holders.append([])
    try:
        yield _holders[-1]
    finally:
        _holders.pop()


def _append(event: str, subject: object, test: str | None) -> bool:
    """Append one line, and tell whether that worked. This never raises."""
    if not PATH:
        return False
    try:
        line = _dumps({"event": event, "subject": subject, "test": test}) + "\n"
        # A single write keeps the lines of several processes apart.
        descriptor = _open(PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            _write(descriptor, line.encode())
        finally:
            _close(descriptor)
    except Exception:  # The batch has ended, or this process runs on another machine.
        return False
    return True


def note(event: str, subject: str) -> None:
    """Append one line, unless the running test has it already."""
    if _holders:
        _holders[-1].append((event, subject))
        return
    test = os.environ.get(TEST_VARIABLE)
    if (event, subject, test) not in _noted and _append(event, subject, test):
        _noted.add((event, subject, test))


def note_span(event: str, began: float, ended: float) -> None:
    _append(event, [began, ended], os.environ.get(TEST_VARIABLE))


@contextlib.contextmanager
def running_test(name: str) -> Iterator[None]:
    """Name the running test, for the notes of this process and of its children."""
    # No variable can hold a null character. The notes of such a test count as outside any test.
    with contextlib.suppress(ValueError):
        os.environ[TEST_VARIABLE] = name
    try:
        yield
    finally:
        os.environ.pop(TEST_VARIABLE, None)
