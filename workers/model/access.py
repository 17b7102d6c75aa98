"""What a record tells of one access to memory, and of the buffer that it missed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class Direction(StrEnum):
    READ = "read"
    WRITE = "write"
    ATOMIC = "atomic"


class Miss(StrEnum):
    """Where an access that is out of bounds went."""

    PAST_END = "past-end"
    #: It began inside its buffer, and was wider than the bytes that were left.
    ACROSS_END = "across-end"
    BEFORE_START = "before-start"
    NULL = "null"
    #: Too far from the nearest buffer to say that this is the one that was meant.
    BETWEEN_BUFFERS = "between-buffers"
    WILD = "wild"


@dataclass(frozen=True, slots=True)
class Allocation:
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """One access to memory. A field is None where the record does not tell it."""

    direction: Direction | None = None
    size: int | None = None
    miss: Miss | None = None
    #: Where its first bad byte is: 0 for the first past the end, and below 0 before the start.
    distance: int | None = None
    #: The size of the buffer that it was meant for, or that was leaked or left unused.
    buffer_size: int | None = None
    #: The index of its thread's block. Triton calls a block a program.
    block: Sequence[int] | None = None
    #: The kernel's parameter that points to that buffer.
    argument: str | None = None

    # Addresses mean something only in their own process, so the store has none of these three.
    address: int | None = field(default=None, compare=False)
    nearest: Allocation | None = field(default=None, compare=False)
    #: How many bytes the sanitizer counts between the access and the nearest allocation.
    gap: int | None = field(default=None, compare=False)

    def is_nearer_than(self, other: "Access") -> bool:
        """Tell whether this access shows better than another which buffer a kernel overran."""
        return self.gap is not None and other.gap is not None and self.gap < other.gap
