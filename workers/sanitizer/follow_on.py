"""Drops the records that only repeat an earlier one, and tells when the context has died."""

from typing import Protocol

from cudasan_batch.workers.model.finding import Finding, Kind, Record, Severity

from .messages import TENSOR_MEMORY, USE_BEFORE_ALLOCATION_EXCEPTION, is_deadlock
from .notices import Notice

#: CUDA's sticky errors: after one of these, every call in the context returns it.
STICKY_ERRORS = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721})

_ERROR_QUERIES = frozenset({"cudaGetLastError", "cudaPeekAtLastError"})

_FATAL_ON_DEVICE = frozenset(
    {
        Kind.INVALID_ACCESS,
        Kind.MISALIGNED_ACCESS,
        Kind.HARDWARE_EXCEPTION,
        Kind.MALLOC_FREE,
        Kind.STREAM_ORDER,
        Kind.BARRIER,
    }
)

#: These end the context even under `--destroy-on-device-error kernel`.
_UNCONFINED_KINDS = frozenset({Kind.HARDWARE_EXCEPTION, Kind.BARRIER})
_UNCONFINED_SUBTYPES = (TENSOR_MEMORY, USE_BEFORE_ALLOCATION_EXCEPTION)


class Sink(Protocol):
    """`place` is the test that was running when the record began."""

    def finding(self, finding: Finding, place: str | None) -> None: ...

    def notice(self, notice: Notice, text: str, place: str | None) -> None: ...


def is_fault(record: Record) -> bool:
    """Tell whether the record ended its CUDA context, so that nothing later was checked."""
    if record.api:
        return record.api.code in STICKY_ERRORS
    if record.kind not in _FATAL_ON_DEVICE or record.severity is not Severity.ERROR:
        return False
    # The same kinds are harmless in a call from the host, which has no device stack.
    return (
        bool(record.device_stack) or record.kind is Kind.HARDWARE_EXCEPTION or is_deadlock(record)
    )


def is_memory_fault(record: Record) -> bool:
    """Tell whether memcheck raised this fault itself, and so can confine it to its kernel."""
    if record.api or not is_fault(record):
        return False
    unconfined = record.kind in _UNCONFINED_KINDS or record.subtype.startswith(_UNCONFINED_SUBTYPES)
    return not unconfined


class FollowOnFilter:
    """The state of one sanitizer run. With `past_faults`, a memory fault ends only its kernel."""

    def __init__(self, sink: Sink, past_faults: bool = False) -> None:
        self._sink, self._past_faults = sink, past_faults
        self._faulted = self._dead = False
        self._errors: set[int] = set()
        self._last_call: Finding | None = None
        self._explanation: tuple[Finding, str | None] | None = None

    def push(self, finding: Finding, place: str | None) -> None:
        record = finding.record
        if record.kind is Kind.API_ERROR and not record.api:
            self._explain(finding, place)
            return
        if self._explanation and record.api and _same_call(self._explanation[0], finding):
            self._explanation = None
        self.flush()
        self._last_call = finding if record.api else None
        self._dead |= is_fault(record) and not (self._past_faults and is_memory_fault(record))
        if self._is_follow_on(record):
            return
        self._sink.finding(finding, place)
        if is_fault(record):
            self._fault(record.message, place)

    def flush(self) -> None:
        """Report an extended API error that no failed call has followed."""
        if self._explanation:
            self._sink.finding(*self._explanation)
            self._explanation = None

    def _explain(self, finding: Finding, place: str | None) -> None:
        """From 2026.1, a failed call also gets an explanation, before or after its own record."""
        if finding.record.subtype.startswith("sticky error"):
            if not self._faulted:
                self._sink.notice(Notice.FAULT, finding.record.message, place)
        elif not (self._last_call and _same_call(finding, self._last_call)):
            if self._explanation and not _same_call(self._explanation[0], finding):
                self.flush()
            self._explanation = finding, place

    def _is_follow_on(self, record: Record) -> bool:
        if not record.api:
            return self._dead and record.kind is Kind.LEAK
        repeated = record.api.name in _ERROR_QUERIES and record.api.code in self._errors
        self._errors.add(record.api.code)
        return repeated or (self._faulted and record.api.code in STICKY_ERRORS)

    def _fault(self, message: str, place: str | None) -> None:
        self._faulted = True
        self._sink.notice(Notice.FAULT, message, place)


def _same_call(one: Finding, other: Finding) -> bool:
    return (one.function, one.line) == (other.function, other.line)
