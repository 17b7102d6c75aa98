"""A run's rows as they arrive. An entry is a length and compressed JSON: whole, or ignored."""

import json
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from .layout import Row

#: Rows by table. A `runs` row replaces the one before it.
Entry = dict[str, list[Row]]


def as_json(value: object) -> bytes:
    """Valid UTF-8, even if a name was not."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def encode(entry: Entry) -> bytes:
    body = zlib.compress(as_json(entry), 1)
    return len(body).to_bytes(4) + body


def entries(file: BinaryIO) -> Iterator[Entry]:
    """Stops at a torn entry, and leaves the file positioned before it."""
    while True:
        start = file.tell()
        try:
            entry = json.loads(zlib.decompress(file.read(int.from_bytes(file.read(4)))))
        except zlib.error:
            file.seek(start)
            return
        yield entry
