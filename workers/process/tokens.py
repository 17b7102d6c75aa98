"""Takes tests back from a running process, which then ends normally without them.

The process reads a byte from a pipe before each test, as make's jobs do. Each byte that the worker
reads instead is one test less, and the kernel sees to it that no byte goes to both.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path


class Tokens:
    def __init__(self, tests: Sequence[str]) -> None:
        self._tests = tests
        #: How many of the tests the process may still run, or has run.
        self.kept = len(tests)
        #: The value of `kept` when `released` last answered.
        self._reported = len(tests)
        self._pipe: int | None = None
        self._asked = False
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def offered_at(self, path: Path) -> Iterator[None]:
        os.mkfifo(path)
        pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        try:
            with self._lock:
                self._pipe = pipe
                self.kept = os.write(pipe, bytes(self.kept))  # A pipe may hold fewer.
            yield
        finally:
            with self._lock:
                self._pipe = None
                os.close(pipe)

    def take_back(self, count: int) -> None:
        """Take back the last `count` tests, or as many of them as have not started."""
        with self._lock, contextlib.suppress(BlockingIOError):
            self._asked = True
            if self._pipe is not None:
                self.kept -= len(os.read(self._pipe, count))

    def released(self) -> list[str] | None:
        """Return the tests taken back since the last call, or None if none were asked for."""
        with self._lock:
            if not self._asked:
                return None
            self._asked = False
            tests = list(self._tests[self.kept : self._reported])
            self._reported = self.kept
        return tests
