"""Keeps a process's last kernel launches in a file, where the worker finds them after a record.

The file is mapped into memory, so a launch costs no system call, and nothing is lost when the
process is killed. Each launch is one line: a checksum, and then JSON. New lines overwrite the
oldest, and the checksum tells a reader which lines are whole.

The worker reads the file some time after a record was printed. To tell which launches came just
before the record, they are grouped into rounds. A round ends with a wait for the GPU, and its end
is announced on the sanitizer's pipe, after all of its records.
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
CHECKSUM_DIGITS = 8
#: The file's name and the number of the round that begins follow this.
ROUND_MARK = "##cudasan## round "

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
        self._position = 0
        self._round = 0
        self._round_has_launches = False
        #: It writes a line to the sanitizer's pipe. Without one, all launches are of round 0.
        self.announce: Callable[[str], None] | None = None

    def add(self, *fields: Any) -> None:
        """Write the number of the current round, and these fields. Raises OSError."""
        with self._lock:
            if self._memory is None:
                self._memory = _map_new_file(f"{self._directory()}/{self._name}")
            text = _encode((self._round, *fields)).encode()
            line = b"\n%08x%b\n" % (crc32(text), text)
            if self._position + len(line) > FILE_BYTES:
                self._position = 0
            end = self._position + len(line)
            if end <= FILE_BYTES:
                self._memory[self._position : end] = line
                self._position = end
            self._round_has_launches = True

    def end_round(self) -> None:
        """Call this after a wait for the GPU. Raises OSError."""
        with self._lock:
            if self.announce and self._round_has_launches:
                self.announce(f"{ROUND_MARK}{self._name} {self._round + 1}")
                self._round += 1
                self._round_has_launches = False
