"""Reads the launches that the start-up hook has noted in the processes of one batch."""

import json
from binascii import crc32
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from cudasan_batch.workers.model.access import Allocation
from cudasan_batch.workers.model.kernel_launch import Constant

from .hook.cudasan_ring import CHECKSUM_DIGITS, FILE_PREFIX, HEADER_BYTES


@dataclass(frozen=True, slots=True)
class NotedTensor:
    #: The kernel's parameter.
    name: str
    dtype: str
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    #: The whole buffer, of which the tensor may be a view.
    storage: Allocation


@dataclass(frozen=True, slots=True, kw_only=True)
class NotedLaunch:
    #: Its place among the launches of its process, from 0.
    number: int
    #: It is None in a script, and outside any test.
    test: str | None
    library: str
    symbol: str
    #: The Python file of a Triton kernel.
    file: str | None = None
    constants: tuple[Constant, ...] = ()
    options: tuple[Constant, ...] = ()
    grid: tuple[int, ...]
    tensors: tuple[NotedTensor, ...]


def _tensors(noted: list[list[Any]]) -> Iterator[NotedTensor]:
    for name, dtype, element_bytes, shape, strides, address, start, size in noted:
        yield NotedTensor(
            name=name,
            dtype=dtype,
            element_bytes=element_bytes,
            shape=tuple(shape),
            strides=tuple(strides),
            address=address,
            storage=Allocation(start, size),
        )


@lru_cache(maxsize=2048)
def _read_line(line: bytes) -> NotedLaunch | None:
    """Return None for a line that is partly overwritten, or is still being written."""
    checksum = line[:CHECKSUM_DIGITS]
    text = line[CHECKSUM_DIGITS:]
    if checksum != b"%08x" % crc32(text):
        return None
    number, test, kernel, grid, tensors = json.loads(text)
    return NotedLaunch(
        number=number,
        test=test,
        library=kernel["library"],
        symbol=kernel["name"],
        file=kernel.get("file"),
        constants=tuple(Constant(*each) for each in kernel.get("constants", ())),
        options=tuple(Constant(*each) for each in kernel.get("options", ())),
        grid=tuple(grid),
        tensors=tuple(_tensors(tensors)),
    )


def recent_launches(directory: Path, word: str, *, only_unfinished: bool) -> Iterator[NotedLaunch]:
    """Yield the launches whose notes hold a word, such as the name of their kernel.

    With `only_unfinished`, those that are known to have ended without a fault are left out.
    """
    wanted = json.dumps(word).strip('"').encode()
    for path in directory.glob(f"{FILE_PREFIX}*"):
        try:
            content = path.read_bytes()
        except OSError:  # A process of another user made it.
            continue
        finished = int.from_bytes(content[:HEADER_BYTES], "little") if only_unfinished else 0
        for line in content[HEADER_BYTES:].split(b"\n"):
            launch = _read_line(line) if wanted in line else None
            if launch and launch.number >= finished:
                yield launch
