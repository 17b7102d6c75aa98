"""A raw log, compressed as it grows. A long one keeps its start and its end."""

import re
import zlib
from collections.abc import Sequence

from cudasan_batch.workers.model.secrets import Secrets

HEAD_BYTES = 8 * 2**20
TAIL_BYTES = 2**20
#: A launch's header, its details, and the empty line that ends it.
_LAUNCH = re.compile(rb"={9} Launch #\d.*\n(?:={9}  .*\n)*(?P<empty_line>={9} ?\n)?")
_MAX_HELD_BYTES = 2**20
#: Of a line that is too long to hold, this much is held, since it may be the start of a secret.
_MAX_SECRET_BYTES = 2**16
#: The value of zlib's `wbits` that asks for a gzip file.
_GZIP_FORMAT = 31


class _LaunchRemover:
    """Removes the records of launches from a stream, wherever its reads happen to end."""

    def __init__(self) -> None:
        #: The start of a line or of a launch, whose rest is still to come.
        self.held = b""

    def __call__(self, data: bytes) -> bytes:
        data = self.held + data
        end = data.rfind(b"\n") + 1
        last_header = max(0, data.rfind(b"========= Launch #", 0, end))
        last_launch = _LAUNCH.match(data, last_header, end)
        if last_launch and last_launch.end() == end and not last_launch["empty_line"]:
            end = last_launch.start()
        if len(data) - end >= _MAX_HELD_BYTES:
            end = len(data)
        self.held = data[end:]
        return _LAUNCH.sub(b"", data[:end])


class _SecretMasker:
    """Masks secrets in a stream, wherever its reads happen to end."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = Secrets(unnamed=secrets)
        #: The start of a line whose rest is still to come.
        self._held = b""

    def _masked(self, data: bytes) -> bytes:
        if not self._secrets.may_be_in(data):
            return data
        text = data.decode(errors="surrogateescape")
        return self._secrets.mask(text).encode(errors="surrogateescape")

    def __call__(self, data: bytes) -> bytes:
        data = self._held + data
        end = data.rfind(b"\n") + 1
        if len(data) - end >= _MAX_HELD_BYTES:
            data = self._masked(data)
            end = max(0, len(data) - _MAX_SECRET_BYTES)
        self._held = data[end:]
        return self._masked(data[:end])

    def rest(self) -> bytes:
        return self._masked(self._held)


class CappedLog:
    def __init__(self, secrets: Sequence[str] = (), *, without_launches: bool = False) -> None:
        self._remove_launches = _LaunchRemover() if without_launches else None
        self._mask = _SecretMasker(secrets)
        self._compressor = zlib.compressobj(3, wbits=_GZIP_FORMAT)
        self._compressed_head: list[bytes] = []
        self._tail = bytearray()
        self._size = 0

    def write(self, data: bytes) -> None:
        if self._remove_launches:
            data = self._remove_launches(data)
        self._keep(self._mask(data))

    def _keep(self, data: bytes) -> None:
        room = max(0, HEAD_BYTES - self._size)
        self._size += len(data)
        if room:
            self._compressed_head.append(self._compressor.compress(data[:room]))
        self._tail += data[room:]
        del self._tail[:-TAIL_BYTES]

    def gzipped(self) -> bytes:
        """End the log, and return it."""
        if self._remove_launches:
            self._keep(self._mask(self._remove_launches.held))
        self._keep(self._mask.rest())
        cut = self._size - HEAD_BYTES - len(self._tail)
        note = f"\n[cudasan-batch left out {cut} bytes here]\n".encode() if cut > 0 else b""
        end = self._compressor.compress(note + self._tail) + self._compressor.flush()
        return b"".join(self._compressed_head) + end
