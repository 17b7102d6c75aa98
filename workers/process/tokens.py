"""Gives a running process more tests, and takes tests back from it.

The process reads a byte from a pipe before each test, as make's jobs do. Each byte that the worker
reads instead is one test less, and the kernel sees to it that no byte goes to both. An open-ended
process that finds no byte says so, and waits until more come or the pipe is closed.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

from cudasan_batch.workers.model.test import Test

#: Writes the selection that a waiting process reads when it gets its next token.
Select = Callable[[Sequence[Test]], object]


class Tokens:
    def __init__(self, tests: Sequence[Test]) -> None:
        #: The tests of the latest selection.
        self._tests = tests
        #: How many of those the process may still run, or has run.
        self._kept = len(tests)
        #: The value of `_kept` when `released` last answered.
        self._reported = len(tests)
        #: Whether the process has asked for more tests, and has started none since.
        self.is_waiting = False
        self._pipe: int | None = None
        self._select: Select | None = None
        self._asked = False
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def offered_at(self, path: Path, select: Select) -> Iterator[None]:
        os.mkfifo(path)
        with self._lock:
            self._select = select
            self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            self._kept = os.write(self._pipe, bytes(self._kept))  # A pipe may hold fewer.
        try:
            yield
        finally:
            self.close()

    def close(self) -> None:
        """Offer no more tests, so that a process which waits for some ends."""
        with self._lock:
            if self._pipe is not None:
                os.close(self._pipe)
                self._pipe = None

    def offer(self, tests: Sequence[Test]) -> None:
        """Give a waiting process its next tests, unless it has ended."""
        with self._lock:
            if self._pipe is None or self._select is None:
                return
            self._select(tests)
            self._tests = tests
            self._reported = len(tests)
            self._kept = os.write(self._pipe, bytes(len(tests)))

    def take_back(self, count: int) -> None:
        """Take back the last `count` tests, or as many of them as have not started."""
        with self._lock, contextlib.suppress(BlockingIOError):
            self._asked = True
            # A process that waits for its first byte would wait for ever without one.
            if self._pipe is not None and not self.is_waiting:
                self._kept -= len(os.read(self._pipe, count))

    def keeps_any_of(self, names: Container[str]) -> bool:
        """Tell whether one of these tests is in the latest selection, and was not taken back."""
        with self._lock:
            return any(test.name in names for test in self._tests[: self._kept])

    def released(self) -> list[str] | None:
        """Return the tests taken back since the last call, or None if none were asked for."""
        with self._lock:
            if not self._asked:
                return None
            self._asked = False
            tests = self._tests[self._kept : self._reported]
            self._reported = self._kept
        return [test.name for test in tests]
