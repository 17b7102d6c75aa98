"""Says in one phrase what a record reports, such as "leak of 512 bytes"."""

import re
from collections.abc import Sequence

from cudasan_batch.workers.model.access import Access, Direction, Miss
from cudasan_batch.workers.model.finding import Kind, Record
from cudasan_batch.workers.model.wording import count
from cudasan_batch.workers.sanitizer.pytorch import operators, uninitialized_use

_ADDRESS = re.compile(r"(?: (?:at|to|in allocation|with handle|address:?))* 0x[0-9a-fA-F]+\b")


_SIDES = {
    Miss.PAST_END: "past the end of",
    Miss.ACROSS_END: "across the end of",
    Miss.BEFORE_START: "before the start of",
}


_WITHOUT_BUFFER = {
    Miss.NULL: "through a null pointer",
    Miss.WILD: "through a wild pointer",
    Miss.BETWEEN_BUFFERS: "outside every buffer",
}


def _buffer(access: Access) -> str:
    return f"a buffer of {count(access.buffer_size or 0, 'byte')}"


def _operation(access: Access) -> str:
    """Word the size and the direction of an access, as in "4-byte write"."""
    direction = access.direction or "access"
    return f"{access.size:,}-byte {direction}" if access.size else direction


def _missed_buffer(access: Access, miss: Miss) -> str:
    buffer = f"`{access.argument}`, {_buffer(access)}" if access.argument else _buffer(access)
    if miss is Miss.ACROSS_END:
        return f"{_SIDES[miss]} {buffer}"
    how_far = count(abs(access.distance), "byte") if access.distance else "just"
    return f"{how_far} {_SIDES[miss]} {buffer}"


def comma_separated(values: Sequence[int]) -> str:
    return ", ".join(map(str, values))


def _argument(record: Record) -> str:
    """Word the kernel's argument that was accessed, as in "`totals` (float32[1000])"."""
    name = f"`{record.access.argument}`"
    tensor = record.tensor
    return f"{name} ({tensor.dtype}[{comma_separated(tensor.shape)}])" if tensor else name


def _at_element(record: Record) -> str:
    tensor = record.tensor
    return f", at element {tensor.element}" if tensor else ""


def _memory(record: Record) -> str:
    """Word the kind of memory that was accessed, as in "shared memory"."""
    space, _, _ = record.subtype.partition(" ")
    return f"{space} memory"


def _invalid_access(record: Record) -> str | None:
    access = record.access
    if access.miss is Miss.NULL and access.argument:
        return f"{_operation(access)} through {_argument(record)}, which is a null pointer"
    if access.miss in _SIDES and record.tensor:
        # Its width is the cause only if it began inside its buffer.
        what = _operation(access) if access.miss is Miss.ACROSS_END else access.direction
        return f"{what or 'access'} {_SIDES[access.miss]} {_argument(record)}{_at_element(record)}"
    if access.miss in _WITHOUT_BUFFER:
        return f"{_operation(access)} {_WITHOUT_BUFFER[access.miss]}"
    if access.miss:
        return f"{_operation(access)} {_missed_buffer(access, access.miss)}"
    if record.message.endswith("out of bounds"):
        return f"{_operation(access)} out of bounds in {_memory(record)}"
    return None


def _misaligned_access(record: Record) -> str | None:
    access = record.access
    if not access.size:
        return None
    if access.argument:
        return f"misaligned {_operation(access)} in {_argument(record)}{_at_element(record)}"
    where = _buffer(access) if access.buffer_size else _memory(record)
    return f"misaligned {_operation(access)} in {where}"


def operator_name(record: Record) -> str:
    """Name the outermost operator, which is the one that the user's code called."""
    called = operators(record)
    return f"PyTorch's `{called[-1].rpartition('::')[2]}`" if called else "PyTorch"


def _uninitialized_read(record: Record) -> str:
    access = record.access
    if uninitialized_use(record):
        return f"read of an uninitialized tensor by {operator_name(record)}"
    if not record.device_stack and record.subtype == "host api":
        amount = f" of {count(access.size, 'byte')}" if access.size else ""
        return f"copy{amount} that reads uninitialized memory"
    if access.argument:
        return f"read of uninitialized memory in {_argument(record)}{_at_element(record)}"
    return f"{_operation(access)} of uninitialized {_memory(record)}"


def _stream_order(record: Record) -> str:
    access = record.access
    buffer = _buffer(access) if access.buffer_size else "a buffer"
    if record.subtype.startswith("free"):
        return f"{buffer} may be freed before its stream has allocated it"
    use = _operation(access) if access.direction else "use"
    use += " to" if access.direction is Direction.WRITE else " of"
    if "after" in record.subtype:
        return f"{use} {buffer} that its stream may have freed"
    return f"{use} {buffer} that its stream may not have allocated yet"


def _race(record: Record) -> str | None:
    if not record.other_access:
        return None
    first, _, second = record.subtype.partition(" ")
    return f"race between a {first} and {'another' if first == second else 'a'} {second}"


def _leak(record: Record) -> str | None:
    size = record.access.buffer_size
    if size is None:
        return None
    heap = " on the device heap" if record.subtype == "device heap" else ""
    return f"leak of {count(size, 'byte')}{heap}"


def _unused_memory(record: Record) -> str:
    buffer = _buffer(record.access) if record.access.buffer_size else "a buffer"
    return f"{buffer} has bytes that are never written"


def _api_error(record: Record) -> str | None:
    call = record.api
    return f"{call.name} failed with {call.error} (error {call.code})" if call else None


#: Each returns None for a record that it cannot word better than the sanitizer did.
_HEADLINES = {
    Kind.INVALID_ACCESS: _invalid_access,
    Kind.MISALIGNED_ACCESS: _misaligned_access,
    Kind.UNINITIALIZED_READ: _uninitialized_read,
    Kind.STREAM_ORDER: _stream_order,
    Kind.RACE: _race,
    Kind.LEAK: _leak,
    Kind.UNUSED_MEMORY: _unused_memory,
    Kind.API_ERROR: _api_error,
}


def headline_of(record: Record) -> str:
    write_headline = _HEADLINES.get(record.kind)
    headline = write_headline(record) if write_headline else None
    return headline or _ADDRESS.sub("", record.message).rstrip(" .:")
