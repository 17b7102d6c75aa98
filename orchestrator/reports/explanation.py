"""Says in plain words what a finding is and where it happened. Every report lays out these words.

The texts hold users' names as they are, so a report must escape them. None holds an address,
which differs from run to run and means nothing to a reader.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudasan_batch.workers.model.access import Access, Direction, Miss
from cudasan_batch.workers.model.finding import Finding, Frame, Kind, Record
from cudasan_batch.workers.model.wording import count, within
from cudasan_batch.workers.sanitizer.ownership import device_site, name_of

_ADDRESS = re.compile(r"(?: (?:at|to|in allocation|with handle|address:?))* 0x[0-9a-fA-F]+\b")

_WITHOUT_BUFFER = {
    Miss.NULL: "through a null pointer",
    Miss.WILD: "through a wild pointer",
    Miss.BETWEEN_BUFFERS: "outside every buffer",
}

_CAUSES = {
    Miss.WILD: (
        "The address is far from every buffer. The pointer is invalid, or its offset overflowed."
    ),
    Miss.BETWEEN_BUFFERS: (
        "No buffer is close enough to be named. The index is far out of range, or the buffer was"
        " freed."
    ),
}


@dataclass(frozen=True)
class Site:
    """A line of source to quote. Its `function` is short, and its `file` is as stored."""

    #: What happened there, such as "write". It is empty if the finding has only one site.
    label: str
    frame: Frame


@dataclass(frozen=True)
class Explanation:
    #: Such as "write past the end of `totals` (float32[1000]), at element 1008".
    headline: str
    #: Such as "in row_sums at sums.py:31, program 7 of 8, BLOCK=128". It is empty if unknown.
    place: str
    #: The finding's own line, or both accesses of a race. Each has a file and a line.
    sites: tuple[Site, ...] = ()
    #: Further sentences, each for a line of its own.
    details: tuple[str, ...] = ()


def _buffer(access: Access) -> str:
    return f"a buffer of {count(access.buffer_size or 0, 'byte')}"


def _operation(access: Access) -> str:
    """Such as "4-byte write"."""
    direction = access.direction or "access"
    return f"{access.size:,}-byte {direction}" if access.size else direction


def _missed_buffer(access: Access) -> str:
    distance = access.distance or 0
    if access.miss is Miss.ACROSS_END:
        return f"across the end of {_buffer(access)}"
    if access.miss is Miss.BEFORE_START:
        return f"{count(-distance, 'byte')} before the start of {_buffer(access)}"
    how_far = count(distance, "byte") if distance else "just"
    return f"{how_far} past the end of {_buffer(access)}"


def _memory(record: Record) -> str:
    """Such as "shared memory"."""
    space, _, _ = record.subtype.partition(" ")
    return f"{space} memory"


def _invalid_access(record: Record) -> str | None:
    access = record.access
    if access.miss in _WITHOUT_BUFFER:
        return f"{_operation(access)} {_WITHOUT_BUFFER[access.miss]}"
    if access.miss:
        return f"{_operation(access)} {_missed_buffer(access)}"
    if record.message.endswith("out of bounds"):
        return f"{_operation(access)} out of bounds in {_memory(record)}"
    return None


def _misaligned_access(record: Record) -> str | None:
    access = record.access
    if not access.size:
        return None
    where = _buffer(access) if access.buffer_size else _memory(record)
    return f"misaligned {_operation(access)} in {where}"


def _uninitialized_read(record: Record) -> str:
    access = record.access
    if not record.device_stack and record.subtype == "host api":
        amount = f" of {count(access.size, 'byte')}" if access.size else ""
        return f"copy{amount} that reads uninitialised memory"
    return f"{_operation(access)} of uninitialised {_memory(record)}"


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


def _headline(record: Record) -> str:
    word = _HEADLINES.get(record.kind)
    headline = word(record) if word else None
    return headline or _ADDRESS.sub("", record.message).rstrip(" .:")


def _where(frame: Frame, root: str | None) -> str:
    """Such as "in fill at fill.cu:12"."""
    function = f"in {frame.function}" if frame.function else ""
    source = f"at {within(root, frame.file)}:{frame.line}" if frame.file else ""
    return f"{function} {source}".strip()


def _sites(finding: Finding) -> list[Site]:
    record = finding.record
    if not record.other_access:
        return [Site("", Frame(finding.function, finding.file, finding.line))]
    frames = map(device_site, (record.device_stack, record.other_access))
    return [
        Site(label, replace(frame, function=name_of(frame)))
        for label, frame in zip(record.subtype.split(" "), frames, strict=False)
    ]


def _place_parts(finding: Finding, sites: list[Site], root: str | None) -> Iterator[str]:
    for site in sites:
        yield f"{site.label} {_where(site.frame, root)}".strip()
    if finding.kernel and finding.kernel != finding.function:
        yield f"kernel {finding.kernel}"


def _details(record: Record) -> Iterator[str]:
    if record.access.miss in _CAUSES:
        yield _CAUSES[record.access.miss]


def explain(finding: Finding, root: str | None = None) -> Explanation:
    """Explain a finding, such as `FindingRow.finding`. Paths under `root` are shortened."""
    sites = _sites(finding)
    return Explanation(
        headline=_headline(finding.record),
        place=", ".join(filter(None, _place_parts(finding, sites, root))),
        sites=tuple(site for site in sites if site.frame.file),
        details=tuple(_details(finding.record)),
    )
