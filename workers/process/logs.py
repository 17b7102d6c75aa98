"""A raw log, compressed as it grows. A long one keeps its start and its end."""

import os
import re
import zlib
from collections.abc import Sequence

from cudasan_batch.workers.model.secrets import MASK

HEAD_BYTES = 8 * 2**20
TAIL_BYTES = 2**20
#: A launch's header, its details, and the empty line that ends it.
_LAUNCH = re.compile(rb"={9} Launch #\d.*\n(?:={9}  .*\n)*(={9} ?\n)?")
_MAX_HELD_BYTES = 2**20


def _without_launches(data: bytes) -> tuple[bytes, bytes]:
    """What is left of it, and its end if the rest of a line or of a launch is still to come."""
    end = data.rfind(b"\n") + 1
    last = _LAUNCH.match(data, max(0, data.rfind(b"========= Launch #", 0, end)), end)
    end = last.start() if last and last.end() == end and not last[1] else end
    end = end if len(data) - end < _MAX_HELD_BYTES else len(data)
    return _LAUNCH.sub(b"", data[:end]), data[end:]


class CappedLog:
    def __init__(self, secrets: Sequence[str] = (), without_launches: bool = False) -> None:
        self._without_launches, self._held = without_launches, b""
        self._secrets = [os.fsencode(each) for each in secrets]
        #: The end of the last write, which may be the start of a secret.
        self._unmasked = b""
        self._compressor = zlib.compressobj(3, wbits=31)
        self._parts: list[bytes] = []
        self._tail = bytearray()
        self._size = 0

    def write(self, data: bytes) -> None:
        if self._without_launches:
            data, self._held = _without_launches(self._held + data)
        self._mask(data)

    def _mask(self, data: bytes) -> None:
        data = self._unmasked + data
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        safe = max(0, len(data) - max(map(len, self._secrets), default=0))
        self._unmasked = data[safe:]
        self._keep(data[:safe])

    def _keep(self, data: bytes) -> None:
        room = max(0, HEAD_BYTES - self._size)
        self._size += len(data)
        if room:
            self._parts.append(self._compressor.compress(data[:room]))
        self._tail += data[room:]
        del self._tail[:-TAIL_BYTES]

    def gzipped(self) -> bytes:
        self._mask(self._held)
        self._keep(self._unmasked)
        cut = self._size - HEAD_BYTES - len(self._tail)
        note = f"\n[cudasan-batch left out {cut} bytes here]\n".encode() if cut > 0 else b""
        end = self._compressor.compress(note + self._tail) + self._compressor.flush()
        return b"".join(self._parts) + end
