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

#: It is read once, because a test may empty the environment.
PATH = os.environ.get(REPORT_VARIABLE)

_noted: set[tuple[str, str, str | None]] = set()


def note(event: str, subject: str) -> None:
    """Append one line, unless the running test has it already. This never raises."""
    test = os.environ.get(TEST_VARIABLE)
    if not PATH or (event, subject, test) in _noted:
        return
    try:
        line = json.dumps({"event": event, "subject": subject, "test": test}) + "\n"
        # A single write keeps the lines of several processes apart.
        descriptor = os.open(PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, line.encode())
        finally:
            os.close(descriptor)
    except Exception:  # The batch has ended, or this process runs on another machine.
        return
    _noted.add((event, subject, test))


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
