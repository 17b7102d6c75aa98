"""The records of `--dump-kernel-launches`, folded to one entry for each kernel."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

from cudasan_batch.workers.model.launches import Launch

LAUNCH_HEADER = "Launch #"

_SIZES = re.compile(r"\d{1,10}")

#: Where each class starts among the bits of a shape.
_BLOCKS, _THREADS, _DIMENSIONS, _PART_OF_A_WARP = 0, 32, 44, 50

_WARP = 32


@lru_cache(maxsize=4096)
def shape_bits(grid: str, block: str) -> int:
    """A bit for each trait of a launch.

    They are its blocks and a block's threads, each to a power of two, the dimensions of both, and
    whether a block ends in part of a warp.
    """
    bits = 0
    for index, (text, first, classes) in enumerate([(grid, _BLOCKS, 32), (block, _THREADS, 12)]):
        sizes = [int(each) for each in _SIZES.findall(text)[:3]]
        dimensions = max((n for n, size in enumerate(sizes) if size > 1), default=0)
        bits |= 1 << (first + min(math.prod(sizes).bit_length(), classes - 1))
        bits |= 1 << (_DIMENSIONS + 3 * index + dimensions)
    return bits | bool(math.prod(sizes) % _WARP) << _PART_OF_A_WARP


def read_launch(lines: Sequence[str]) -> Launch | None:
    """None if it was cut off before its kernel's name."""
    fields = {}
    for line in lines[1:6]:
        name, _, value = line.partition(":")
        fields[name.lstrip()] = value.strip()
    if not (symbol := fields.get("Kernel")):
        return None
    shape = shape_bits(fields.get("Grid", ""), fields.get("Block", ""))
    return Launch(symbol, shape, "(filtered" in lines[0])
