"""Drops the records that only repeat an earlier one, and tells when the context has died."""

from typing import NamedTuple, Protocol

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
    """Takes what a parser reads. `place` is the test that was running when the record began."""

    def finding(self, finding: Finding, place: str | None) -> None: ...

    def notice(self, notice: Notice, text: str, place: str | None) -> None: ...


def is_fault(record: Record) -> bool:
    """Tell whether the record ended its CUDA context, so that nothing later was checked."""
    if record.api:
        return record.api.code in STICKY_ERRORS
    if record.kind not in _FATAL_ON_DEVICE or record.severity is not Severity.ERROR:
        return False
    if record.kind is Kind.HARDWARE_EXCEPTION or is_deadlock(record):
        return True
    # The other kinds are harmless in a call from the host, which has no device stack.
    return bool(record.device_stack)


def is_memory_fault(record: Record) -> bool:
    """Tell whether memcheck raised this fault itself, and so can confine it to its kernel."""
    if record.api or not is_fault(record):
        return False
    unconfined = record.kind in _UNCONFINED_KINDS or record.subtype.startswith(_UNCONFINED_SUBTYPES)
    return not unconfined


class _Explanation(NamedTuple):
    """A line of the driver's log. From 2026.1, one comes before or after each failed call."""

    finding: Finding
    place: str | None


class FollowOnFilter:
    """Filters one run of the sanitizer. With `past_faults`, a memory fault ends only its kernel."""

    def __init__(self, sink: Sink, *, past_faults: bool = False) -> None:
        self._sink = sink
        self._past_faults = past_faults
        self._fault_reported = False
        self.context_is_dead = False
        self._error_codes_seen: set[int] = set()
        #: The previous record, if it was a failed call.
        self._last_call: Finding | None = None
        #: It waits for the record of its call, which would replace it.
        self._explanation: _Explanation | None = None

    def push(self, finding: Finding, place: str | None) -> None:
        record = finding.record
        if record.kind is Kind.API_ERROR and not record.api:
            self._push_explanation(finding, place)
            return
        if record.api and self._is_explained(finding):
            self._explanation = None
        self.flush()
        self._last_call = finding if record.api else None
        faulted = is_fault(record)
        if faulted and not (self._past_faults and is_memory_fault(record)):
            self.context_is_dead = True
        is_follow_on = self._is_follow_on(record)
        if record.api:
            self._error_codes_seen.add(record.api.code)
        if is_follow_on:
            return
        self._sink.finding(finding, place)
        if faulted:
            self._fault_reported = True
            self._sink.notice(Notice.FAULT, record.message, place)

    def forget_fault(self) -> None:
        """Take no later error for a repeat of a fault, since the context has survived that."""
        self._fault_reported = False

    @property
    def holds_a_record(self) -> bool:
        return self._explanation is not None

    def flush(self) -> None:
        """Report an explanation that no failed call has followed."""
        if self._explanation:
            self._sink.finding(self._explanation.finding, self._explanation.place)
            self._explanation = None

    def _is_explained(self, call: Finding) -> bool:
        return self._explanation is not None and _same_call(self._explanation.finding, call)

    def _push_explanation(self, finding: Finding, place: str | None) -> None:
        if finding.record.subtype.startswith("sticky error"):
            if not self._fault_reported:
                self._sink.notice(Notice.FAULT, finding.record.message, place)
            return
        if self._last_call and _same_call(finding, self._last_call):
            return
        if not self._is_explained(finding):
            self.flush()
        self._explanation = _Explanation(finding, place)

    def _is_follow_on(self, record: Record) -> bool:
        call = record.api
        if not call:
            # Nothing can be freed in a dead context.
            return self.context_is_dead and record.kind is Kind.LEAK
        repeats_error = call.name in _ERROR_QUERIES and call.code in self._error_codes_seen
        repeats_fault = self._fault_reported and call.code in STICKY_ERRORS
        return repeats_error or repeats_fault


def _same_call(one: Finding, other: Finding) -> bool:
    return one.function == other.function and one.line == other.line
