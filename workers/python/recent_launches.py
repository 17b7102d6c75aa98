"""Reads the launches that the start-up hook has noted in the processes of one batch."""

import json
import re
from binascii import crc32
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from cudasan_batch.workers.model.access import Allocation
from cudasan_batch.workers.model.kernel_launch import Constant

from .hook.cudasan_ring import CHECKSUM_DIGITS, FILE_PREFIX, ROUND_MARK

_ROUND = re.compile(rf"{ROUND_MARK}(\S+) (\d{{1,18}})")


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
    #: How many waits for the GPU its process had announced.
    round: int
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
    round_, test, kernel, grid, tensors = json.loads(text)
    return NotedLaunch(
        round=round_,
        test=test,
        library=kernel["library"],
        symbol=kernel["name"],
        file=kernel.get("file"),
        constants=tuple(Constant(*each) for each in kernel.get("constants", ())),
        options=tuple(Constant(*each) for each in kernel.get("options", ())),
        grid=tuple(grid),
        tensors=tuple(_tensors(tensors)),
    )


class RecentLaunches:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        #: The round that each process has reached in the output so far, by its file's name.
        self._rounds: dict[str, int] = {}

    def without_mark(self, line: str) -> str:
        """Take note of a new round, and return what else a line of output holds."""
        mark = _ROUND.search(line) if ROUND_MARK in line else None
        if not mark:
            return line
        self._rounds[mark[1]] = int(mark[2])
        return line[: mark.start()]

    def holding(self, word: str) -> Iterator[NotedLaunch]:
        """Yield the launches of the current rounds that hold a word, such as a kernel's name."""
        wanted = json.dumps(word).strip('"').encode()
        for path in self._directory.glob(f"{FILE_PREFIX}*"):
            try:
                content = path.read_bytes()
            except OSError:  # A process of another user made it.
                continue
            current = self._rounds.get(path.name, 0)
            for line in content.split(b"\n"):
                launch = _read_line(line) if wanted in line else None
                if launch and launch.round == current:
                    yield launch
