"""Keeps a process's last kernel launches in a file, where the worker finds them after a record.

The file is mapped into memory, so a launch costs no system call, and nothing is lost when the
process is killed. Each launch is one line: a checksum, and then JSON. New lines overwrite the
oldest, and the checksum tells a reader which lines are whole.
"""

from __future__ import annotations

import _thread
import os
from binascii import crc32
from json import JSONEncoder

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    import mmap
    from collections.abc import Callable
    from typing import Any

FILE_PREFIX = "launches-"
#: It holds some 500 launches.
FILE_BYTES = 256 * 2**10
#: The file starts with the number of launches that are known to have ended without a fault.
HEADER_BYTES = 8
CHECKSUM_DIGITS = 8

_encode = JSONEncoder(separators=(",", ":"), check_circular=False).encode

# These are bound here, so that a test which replaces them with mocks sees no call of ours.
_open, _close, _urandom = os.open, os.close, os.urandom


def _map_new_file(path: str) -> mmap.mmap:
    import mmap

    descriptor = _open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        # On a full disk, a write to a mapped page that has no space yet would kill the process.
        os.posix_fallocate(descriptor, 0, FILE_BYTES)
        return mmap.mmap(descriptor, FILE_BYTES)
    finally:
        _close(descriptor)


class Ring:
    """The launches of one process. Its file is made at the first launch, in `directory()`."""

    def __init__(self, directory: Callable[[], str]) -> None:
        self._directory = directory
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        self._name = f"{FILE_PREFIX}{_urandom(8).hex()}"
        self._memory: mmap.mmap | None = None
        self._position = HEADER_BYTES
        #: How many launches it has been given.
        self.count = 0

    def add(self, *fields: Any) -> None:
        """Write the launch's number, counted from 0, and these fields. Raises OSError."""
        with self._lock:
            if self._memory is None:
                self._memory = _map_new_file(f"{self._directory()}/{self._name}")
            text = _encode((self.count, *fields)).encode()
            line = b"\n%08x%b\n" % (crc32(text), text)
            self.count += 1
            if self._position + len(line) > FILE_BYTES:
                self._position = HEADER_BYTES
            end = self._position + len(line)
            if end <= FILE_BYTES:
                self._memory[self._position : end] = line
                self._position = end

    def mark_ended(self, count: int) -> None:
        """Note that the first `count` launches have ended without a fault."""
        if self._memory is not None:
            self._memory[:HEADER_BYTES] = count.to_bytes(HEADER_BYTES, "little")
