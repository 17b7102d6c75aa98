"""Reads the records of `--dump-kernel-launches`."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

from cudasan_batch.workers.model.launches import Launch

LAUNCH_HEADER = "Launch #"

_SIZES = re.compile(r"\d{1,10}")

#: The lines after a record's header that can hold its fields. A backtrace follows them.
_FIELD_LINES = 5

_WARP_THREADS = 32

# A shape has a range of bits for each trait of a launch. Shapes are stored, so these are fixed.
_BLOCK_COUNT_BITS = range(32)
_THREAD_COUNT_BITS = range(32, 44)
_GRID_DIMENSION_BITS = range(44, 47)
_BLOCK_DIMENSION_BITS = range(47, 50)
_PARTIAL_WARP_BIT = 50


def _sizes(text: str) -> list[int]:
    return [int(each) for each in _SIZES.findall(text)[:3]]


def _count_bit(sizes: list[int], bits: range) -> int:
    power_of_two = math.prod(sizes).bit_length()
    return 1 << bits[min(power_of_two, len(bits) - 1)]


def _dimension_bit(sizes: list[int], bits: range) -> int:
    last_dimension = max((index for index, size in enumerate(sizes) if size > 1), default=0)
    return 1 << bits[last_dimension]


@lru_cache(maxsize=4096)
def shape_bits(grid: str, block: str) -> int:
    """Return a launch's shape, which has one bit set for each of its traits.

    The traits are its blocks and a block's threads, each to a power of two, the dimensions of
    both, and whether a block ends in part of a warp.
    """
    blocks = _sizes(grid)
    threads = _sizes(block)
    shape = (
        _count_bit(blocks, _BLOCK_COUNT_BITS)
        | _count_bit(threads, _THREAD_COUNT_BITS)
        | _dimension_bit(blocks, _GRID_DIMENSION_BITS)
        | _dimension_bit(threads, _BLOCK_DIMENSION_BITS)
    )
    if math.prod(threads) % _WARP_THREADS:
        shape |= 1 << _PARTIAL_WARP_BIT
    return shape


def launch_fields(lines: Sequence[str]) -> dict[str, str]:
    fields = {}
    for line in lines[1 : 1 + _FIELD_LINES]:
        name, _, value = line.partition(":")
        fields[name.lstrip()] = value.strip()
    return fields


def read_launch(lines: Sequence[str]) -> Launch | None:
    """Read one record. Returns None if it was cut off before its kernel's name."""
    fields = launch_fields(lines)
    symbol = fields.get("Kernel")
    if not symbol:
        return None
    shape = shape_bits(fields.get("Grid", ""), fields.get("Block", ""))
    return Launch(symbol, shape, excluded="(filtered" in lines[0])
