"""Which kind of defect a message reports. Text and XML share this table."""

import re
from dataclasses import replace

from cudasan_batch.workers.model.finding import ApiCall, Frame, Kind, Record, Severity, Stack
from cudasan_batch.workers.model.names import base_name

from .ownership import name_of


def _table(rows: list[tuple[str, Kind]]) -> list[tuple[re.Pattern[str], Kind]]:
    return [(re.compile(pattern, re.IGNORECASE), kind) for pattern, kind in rows]


# Matched against "header: first detail". The groups are the record's subtype.
_KINDS = _table(
    [
        (r"Invalid __(\w+)__ (\S+) of size.*misaligned", Kind.MISALIGNED_ACCESS),
        (r"Invalid __(\w+)__ (\S+) of size(?>.*? potentially ).*(before|after)", Kind.STREAM_ORDER),
        (r"Invalid __(\w+)__ (\S+) of size", Kind.INVALID_ACCESS),
        (r"(Tensor Memory) column .* instruction (\S+)", Kind.INVALID_ACCESS),
        (r"Potential invalid __(\w+)__ (\S+) of size(?:.*(entered|exited))?", Kind.RACE),
        (r"Race reported|Potential \w+ hazard", Kind.RACE),
        (r"(Use-before-alloc|Use-after-free|Free-before-alloc)", Kind.STREAM_ORDER),
        (
            r"Malloc/Free (?:error|warning) encountered ?: (?:Device-side )?([^:]*)",
            Kind.MALLOC_FREE,
        ),
        (r"Leaked an? (\w+)", Kind.LEAK),
        (r"Leaked (?:.*(device heap))?", Kind.LEAK),
        (r"Program hit ", Kind.API_ERROR),
        (r"CUDA API (?:Error|Warning): (.*)", Kind.API_ERROR),
        (r"Uninitialized __(\w+)__ memory read", Kind.UNINITIALIZED_READ),
        (r"(Host API) (?:.*: )?uninitialized", Kind.UNINITIALIZED_READ),
        (r"(Host API) .*memory access", Kind.INVALID_ACCESS),
        (r"Unused (?:__global__ |__(\w+)__ )?memory", Kind.UNUSED_MEMORY),
        (r"Barrier error(?: detected)?[.:]? ?([^.:]*)", Kind.BARRIER),
        (r"(Deadlock) detected", Kind.BARRIER),
        (r"(Fatal UVM \w+ fault)(?:.*during (\w+))?", Kind.HARDWARE_EXCEPTION),
        (
            r"((?:Warp |Lane )?(?:Illegal (?:instruction|address)|Out-of-range|Trace/breakpoint"
            r"|Misaligned (?:address|PC|shared)|Invalid (?:PC|address space)"
            r"|(?:User |Hardware )?stack overflow|Hardware exception|Assert)[^:]*)",
            Kind.HARDWARE_EXCEPTION,
        ),
    ]
)

_LEVEL = re.compile(r"(ERROR|Error|FATAL|Fatal|WARN(?:ING)?|Warning|INFO|Info): ?(?:\(Warp.*?\) )?")

_API_CALL = re.compile(r"Program hit (?>(.+?) \(error (\d{1,9})\)).* call to (\w+)")

_NUMBER = re.compile(r"0x[0-9a-f]+|\d[\d,]*")


def split_level(header: str) -> tuple[Severity, str]:
    match = _LEVEL.match(header)
    if not match:
        mild = header.startswith(("CUDA API Warning", "Malloc/Free Warning"))
        return Severity.WARNING if mild else Severity.ERROR, header
    return Severity.WARNING if match[1][0] in "WI" else Severity.ERROR, header[match.end() :]


def make_record(severity: Severity, message: str, device: Stack, host: Stack, raw: str) -> Record:
    kind, subtype = Kind.OTHER, message.partition(":")[0]
    for pattern, candidate in _KINDS:
        if match := pattern.match(message):
            kind, subtype = candidate, " ".join(filter(None, match.groups()))
            break
    api = None
    subtype = _NUMBER.sub("N", subtype.strip(" .").lower())
    if call := _API_CALL.match(message):
        api = ApiCall(re.sub(r"(_v\d+)?(_pt[sd][sz])?$", "", call[3]), call[1], int(call[2]))
        subtype = f"{api.name} {api.code}"
    return Record(kind, severity, message, subtype, device, host, api=api, raw=raw)


def _describe(access: str, stack: Stack) -> str:
    frame = stack[0] if stack else Frame()
    place = f" ({base_name(frame.file)}:{frame.line})" if frame.file else ""
    return f"{access} in {name_of(frame) or 'an unnamed function'}{place}"


def make_race(record: Record, one: tuple[str, Stack], other: tuple[str, Stack]) -> Record:
    """Complete a race from its two (access, stack) sides, with the write first."""
    one, other = sorted((one, other), key=lambda side: side[0] != "write")
    return replace(
        record,
        kind=Kind.RACE,
        message=f"Race between a {_describe(*one)} and a {_describe(*other)}",
        subtype=f"{one[0]} {other[0]}",
        device_stack=one[1],
        other_access=other[1],
    )
