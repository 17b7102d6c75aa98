"""Reads the direction and size of an access, and decides which buffer it missed.

The sanitizer names the allocation that is nearest to a bad address. That is the buffer which the
kernel meant only if the address is close to it. Further away it may be any neighbour.
"""

import re
from dataclasses import replace

from cudasan_batch.workers.model.access import Access, Allocation, Direction, Miss

#: CUDA aligns buffers to this, so it stands for the padding where that is not known.
USUAL_PADDING = 512

#: The padding before a buffer is its neighbour's, so an overrun of that neighbour lands there too.
#: Only one part in this many is taken to show an access before the buffer's start.
_PADDING_PARTS = 8

#: No buffer has an address this close to 0, so such an address is an offset from a null pointer.
_NULL_BYTES = 2**20
ADDRESS_SPACE = 2**64
#: No GPU maps an address above this.
_HIGHEST_ADDRESS = 2**57
#: An address that is this far from every buffer is wild.
_WILD_BYTES = 2**28

_DIRECTIONS = {
    "read": Direction.READ,
    "tensor load": Direction.READ,
    "write": Direction.WRITE,
    "tensor store": Direction.WRITE,
    "atomic": Direction.ATOMIC,
    "system-scoped atomic": Direction.ATOMIC,
}

_BYTES = r"(?:\d{1,3}(?:,\d{3}){1,5}|\d{1,18})"
_HEX = r"0x[0-9a-fA-F]{1,16}\b"

_DIRECTION = re.compile(
    rf"(?:(?:Potential i|I)nvalid __\w+__|Uninitialized __\w+__ memory) ({'|'.join(_DIRECTIONS)})\b"
)
_ACCESS_SIZE = re.compile(
    rf"(?:(?:Potential i|I)nvalid __|Uninitialized __|Host API )[^:]*? of size ({_BYTES})"
)
_BUFFER_SIZE = re.compile(rf"(?:Leaked|[^:]*? (?:on|in) allocation [^:]*?of size) ({_BYTES})")
_COPIED_FROM = re.compile(r"Host API .*(?:uninitialized|source)", re.IGNORECASE)

_ADDRESS = re.compile(rf"(?:Address|Access (?:to|at)) ({_HEX})")
_BLOCK = re.compile(r"by thread .*? in block \((\d{1,10}), ?(\d{1,10}), ?(\d{1,10})\)")
_GAP = re.compile(rf"and is (?:inside|({_BYTES}) bytes? )")
_NEAREST = re.compile(rf"and is .*? the nearest allocation at ({_HEX}) of size ({_BYTES})")


def _number(digits: str) -> int:
    return int(digits.replace(",", ""))


def gap_in(line: str) -> int | None:
    """Read from its own line how far an access is from the nearest allocation."""
    gap = _GAP.match(line)
    return _number(gap[1] or "0") if gap else None


def access_in_message(message: str) -> Access:
    """Read what a record's first line tells, which is the same in text and in XML."""
    named = _DIRECTION.match(message)
    direction = _DIRECTIONS[named[1]] if named else None
    size = _ACCESS_SIZE.match(message)
    buffer_size = _BUFFER_SIZE.match(message)
    return Access(
        direction=Direction.READ if _COPIED_FROM.match(message) else direction,
        size=_number(size[1]) if size else None,
        buffer_size=_number(buffer_size[1]) if buffer_size else None,
    )


def with_details(access: Access, lines: list[str]) -> Access:
    """Add the block, the address and the nearest allocation from the lines of a text record."""
    for line in map(str.strip, lines):
        if line.startswith("Saved host backtrace"):
            break
        if block := _BLOCK.match(line):
            access = replace(access, block=tuple(map(int, block.groups())))
        elif address := _ADDRESS.match(line):
            access = replace(access, address=int(address[1], 16))
        elif nearest := _NEAREST.match(line):
            allocation = Allocation(start=int(nearest[1], 16), size=_number(nearest[2]))
            access = replace(access, nearest=allocation, gap=gap_in(line))
    return access


def measured_from(access: Access, address: int, buffer: Allocation) -> Access:
    """Say where an access lies from the buffer that it was meant for."""
    access = replace(access, buffer_size=buffer.size)
    if address < buffer.start:
        return replace(access, miss=Miss.BEFORE_START, distance=address - buffer.start)
    if address >= buffer.end:
        return replace(access, miss=Miss.PAST_END, distance=address - buffer.end)
    if address + (access.size or 0) > buffer.end:
        return replace(access, miss=Miss.ACROSS_END, distance=0)
    return replace(access, miss=None, distance=None)


def is_within_reach(address: int, buffer: Allocation, padding: int) -> bool:
    """Tell whether an address is too close to a buffer to be meant for another."""
    reach = max(padding, USUAL_PADDING)
    return buffer.start - reach // _PADDING_PARTS <= address < buffer.end + reach


def _out_of_bounds(access: Access, address: int, padding: int) -> Access:
    if address < _NULL_BYTES or address >= ADDRESS_SPACE - _NULL_BYTES:
        return replace(access, miss=Miss.NULL)
    if address >= _HIGHEST_ADDRESS or (access.gap or 0) >= _WILD_BYTES:
        return replace(access, miss=Miss.WILD)
    if access.nearest is None:
        return access
    if is_within_reach(address, access.nearest, padding):
        return measured_from(access, address, access.nearest)
    return replace(access, miss=Miss.BETWEEN_BUFFERS)


def located(access: Access, message: str, padding: int = USUAL_PADDING) -> Access:
    """Decide where a bad access to global memory went. `padding` follows each buffer."""
    address = access.address
    if address is None or not message.startswith("Invalid __global__"):
        return access
    if message.endswith("out of bounds"):
        return _out_of_bounds(access, address, padding)
    nearest = access.nearest
    if nearest and nearest.start <= address < nearest.end:
        return replace(access, buffer_size=nearest.size)
    return access
