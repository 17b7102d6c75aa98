"""Which kind of defect a message reports. Text and XML share this table."""

import re
from dataclasses import dataclass, replace

from cudasan_batch.workers.model.access import Access, Direction
from cudasan_batch.workers.model.finding import ApiCall, Frame, Kind, Record, Severity, Stack
from cudasan_batch.workers.model.names import base_name

from .accesses import access_in_message
from .ownership import name_of


@dataclass(frozen=True)
class _Message:
    kind: Kind
    pattern: re.Pattern[str]
    #: The first words of the record's subtype. The pattern's groups are the rest.
    label: str


def _message(kind: Kind, pattern: str, label: str = "") -> _Message:
    return _Message(kind, re.compile(pattern, re.IGNORECASE), label)


#: The subtype of each guardrail that ptxas puts around tcgen05 instructions starts with this.
TENSOR_MEMORY = "tensor memory"
#: The subtype of a use before allocation that the GPU raised as an exception.
USE_BEFORE_ALLOCATION_EXCEPTION = "use-before-alloc exception"


def _guardrail(kind: Kind, pattern: str) -> _Message:
    return _message(kind, pattern, label=TENSOR_MEMORY)


_ACCESS = r"Invalid __(\w+)__ (\S+(?= of size)|tensor load|tensor store|system-scoped atomic)"

_HARDWARE_EXCEPTION = (
    r"((?:Warp |Lane )?(?:Illegal (?:instruction|address)|Out-of-range|Trace/breakpoint"
    r"|Misaligned (?:address|PC|shared)|Invalid (?:PC|address space)"
    r"|(?:User |Hardware )?stack overflow|Hardware exception|Assert)[^:]*)"
)

_CLUSTER_EXCEPTION = (
    r"((?:Shared address|Barrier) is not located in \w+ CTA|Cluster needs to have at least)"
)

# Each is matched against the start of "header: first detail", and the first match wins.
# A subtype is part of a fingerprint, so a row's label and groups must never change.
_MESSAGES = [
    _message(Kind.MISALIGNED_ACCESS, rf"{_ACCESS}.*misaligned"),
    _message(Kind.STREAM_ORDER, rf"{_ACCESS}(?>.*? potentially ).*(before|after)"),
    _message(Kind.INVALID_ACCESS, _ACCESS),
    _message(Kind.RACE, r"Potential invalid __(\w+)__ (\S+) of size(?:.*(entered|exited))?"),
    _message(Kind.RACE, r"Race reported|Potential \w+ hazard"),
    _message(Kind.STREAM_ORDER, r"(Use-before-alloc|Use-after-free|Free-before-alloc)"),
    _message(Kind.STREAM_ORDER, r"Invalid use-before-alloc", label=USE_BEFORE_ALLOCATION_EXCEPTION),
    _message(
        Kind.MALLOC_FREE, r"Malloc/Free (?:error|warning) encountered ?: (?:Device-side )?([^:]*)"
    ),
    _message(Kind.LEAK, r"Leaked an? (\w+)"),
    _message(Kind.LEAK, r"Leaked (?:.*(device heap))?"),
    _message(Kind.API_ERROR, r"Program hit "),
    _message(Kind.API_ERROR, r"CUDA API (?:Error|Warning): (.*)"),
    _message(Kind.UNINITIALIZED_READ, r"Uninitialized __(\w+)__ memory read"),
    _message(Kind.UNINITIALIZED_READ, r"(Host API) (?:.*: )?uninitialized"),
    _message(Kind.INVALID_ACCESS, r"(Host API) .*memory access"),
    _message(Kind.UNUSED_MEMORY, r"Unused (?:__global__ |__(\w+)__ )?memory"),
    _message(Kind.BARRIER, r"Barrier error(?: detected)?[.:]? ?([^.:]*)"),
    _message(Kind.BARRIER, r"(Warpgroup MMA sequence) error(?: detected)?[.:]? ?([^.:]*)"),
    _message(Kind.BARRIER, r"(Deadlock) detected"),
    _message(Kind.HARDWARE_EXCEPTION, r"(Fatal UVM \w+ fault)(?:.*during (\w+))?"),
    _message(Kind.HARDWARE_EXCEPTION, _HARDWARE_EXCEPTION),
    _message(Kind.HARDWARE_EXCEPTION, _CLUSTER_EXCEPTION),
    _message(Kind.HARDWARE_EXCEPTION, r"(Invalid parameter passed to TMA) tensor operation"),
    _guardrail(Kind.INVALID_ACCESS, r"Tensor Memory column .* instruction (\S+)"),
    _guardrail(Kind.INVALID_ACCESS, r"Instruction (tcgen05\.\w+) .* can only access (lane)"),
    _guardrail(Kind.MISALIGNED_ACCESS, r"(tcgen05\.mma) for matrix .* (lane alignment)"),
    _guardrail(Kind.MALLOC_FREE, r"Illegal for a CTA to perform tcgen05\.alloc .*(relinquish)"),
    _guardrail(Kind.MALLOC_FREE, r"Invalid column (allocation granularity)"),
    _guardrail(Kind.MALLOC_FREE, r"Columns .* freed by an unrelated tcgen05.*(incorrect size)"),
    _guardrail(Kind.MALLOC_FREE, r"(Internal system error) during the TMEM allocation"),
    # Unlike a leak, which is reported when the process exits, this one ends its kernel.
    _guardrail(Kind.MALLOC_FREE, r"Tensor Memory is (not deallocated)"),
    _guardrail(Kind.HARDWARE_EXCEPTION, r"The instruction descriptor to (tcgen05\S+) .*(Sparsity)"),
    _guardrail(Kind.HARDWARE_EXCEPTION, r"Instruction tcgen05\.mma with sparsity .*(MMA kind)"),
    _guardrail(Kind.HARDWARE_EXCEPTION, r"Invalid values for (sparse mode)"),
    _guardrail(Kind.HARDWARE_EXCEPTION, r"(Unknown) TCMMA exception"),
]

_LEVEL = re.compile(r"(ERROR|Error|FATAL|Fatal|WARN(?:ING)?|Warning|INFO|Info): ?(?:\(Warp.*?\) )?")
_MILD_LEVELS = ("warn", "warning", "info")
_WARNINGS_WITHOUT_LEVEL = ("CUDA API Warning", "Malloc/Free Warning")

_API_CALL = re.compile(
    r"Program hit (?>(?P<error>.+?) \(error (?P<code>\d{1,9})\)).* call to (?P<name>\w+)"
)
#: The driver exports a call once for each of its versions, and again for per-thread streams.
_CALL_SUFFIX = re.compile(r"(_v\d+)?(_pt[sd][sz])?$")

_NUMBER = re.compile(r"0x[0-9a-f]+|\d[\d,]*")

#: How each release words a use before allocation, in a kernel and in a call.
_BEFORE_ALLOCATION = re.compile(r"(?:use|free)-before-alloc.*|.* before")


def split_level(header: str) -> tuple[Severity, str]:
    """Return a header's severity, and the header without the word that gives its level."""
    level = _LEVEL.match(header)
    if level:
        is_mild = level[1].lower() in _MILD_LEVELS
        header = header[level.end() :]
    else:
        is_mild = header.startswith(_WARNINGS_WITHOUT_LEVEL)
    severity = Severity.WARNING if is_mild else Severity.ERROR
    return severity, header


def _classify(message: str) -> tuple[Kind, str]:
    """Return a message's kind, and the words that make its subtype."""
    for known in _MESSAGES:
        match = known.pattern.match(message)
        if match:
            words = [word for word in (known.label, *match.groups()) if word]
            return known.kind, " ".join(words)
    header, _, _ = message.partition(":")
    return Kind.OTHER, header


def _failed_call(message: str) -> ApiCall | None:
    call = _API_CALL.match(message)
    if not call:
        return None
    name = _CALL_SUFFIX.sub("", call["name"])
    return ApiCall(name=name, error=call["error"], code=int(call["code"]))


def make_record(severity: Severity, message: str, device: Stack, host: Stack, raw: str) -> Record:
    kind, words = _classify(message)
    api = _failed_call(message)
    subtype = f"{api.name} {api.code}" if api else _NUMBER.sub("N", words.strip(" .").lower())
    access = access_in_message(message)
    return Record(kind, severity, message, subtype, device, host, api=api, raw=raw, access=access)


def is_use_before_allocation(record: Record) -> bool:
    """Tell whether stream-ordered memory was used or freed before its allocation was complete.

    These are the reports that `--track-stream-ordered-races use-after-free` leaves out.
    """
    return record.kind is Kind.STREAM_ORDER and bool(_BEFORE_ALLOCATION.fullmatch(record.subtype))


def is_deadlock(record: Record) -> bool:
    """Tell whether a wait lasted longer than `--racecheck-deadlock-timeout`."""
    return record.kind is Kind.BARRIER and record.subtype == "deadlock"


def _describe(access: str, stack: Stack) -> str:
    frame = stack[0] if stack else Frame()
    place = f" ({base_name(frame.file)}:{frame.line})" if frame.file else ""
    return f"{access} in {name_of(frame) or 'an unnamed function'}{place}"


def make_race(record: Record, one: tuple[str, Stack], other: tuple[str, Stack]) -> Record:
    """Complete a race from its two (access, stack) sides, with the write first."""
    first, second = sorted((one, other), key=lambda side: side[0] != "write")
    first_access, first_stack = first
    second_access, second_stack = second
    return replace(
        record,
        kind=Kind.RACE,
        message=f"Race between a {_describe(*first)} and a {_describe(*second)}",
        subtype=f"{first_access} {second_access}",
        device_stack=first_stack,
        other_access=second_stack,
        access=Access(direction=Direction.WRITE if first_access == "write" else None),
    )
