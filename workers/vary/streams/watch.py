"""Makes a finding of each launch that goes to the default stream while another is current."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cudasan_batch.workers.model.finding import Finding, Frame, Kind, Record, Severity
from cudasan_batch.workers.model.variation import Mode, Variation
from cudasan_batch.workers.sanitizer.demangle import name_of_kernel
from cudasan_batch.workers.sanitizer.follow_on import is_fault
from cudasan_batch.workers.sanitizer.identity import identify
from cudasan_batch.workers.sanitizer.launches import launch_fields
from cudasan_batch.workers.sanitizer.records import read_record

from ..watch import Monitor, Watch, with_variation
from .callers import has_the_tests_stream, is_made_by_the_test, is_nvidias, is_pytorchs
from .cudasan_markers import ON_DEFAULT_STREAM, ON_TEST_STREAM

_VARIATION = Variation(mode=Mode.STREAMS)
_MESSAGE = "launch on the default stream, although another stream is current"

_NO_STREAMS = "the sanitizer's records of launches did not tell the default stream from the test's"
_NO_CALLERS = "the sanitizer's records of launches had no host stacks"


@dataclass
class _Test:
    """What the launches of the running test have shown."""

    name: str | None = None
    #: How the sanitizer prints the default stream.
    default_streams: set[str] = field(default_factory=set)
    #: The last frame of the test's thread. It is None until the test has its stream.
    outermost: Frame | None = None
    unchecked_reason: str | None = _NO_STREAMS
    #: From then on, a backward pass or any other launch may be on that stream by right.
    chose_default: bool = False
    #: The kernels that have been reported. A loop may launch one thousands of times.
    reported: set[str] = field(default_factory=set)


def _record_of(symbol: str, lines: Sequence[str]) -> Record:
    printed = read_record(list(lines))[0]
    return Record(
        kind=Kind.DEFAULT_STREAM,
        severity=Severity.ERROR,
        message=_MESSAGE,
        device_stack=(Frame(name_of_kernel(symbol).kernel),),
        host_stack=printed.host_stack,
        raw=printed.raw,
        variation=_VARIATION,
    )


class StreamsWatch(Watch):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._test = _Test()

    @staticmethod
    def is_own(finding: Finding) -> bool:
        return finding.record.kind is Kind.DEFAULT_STREAM

    def _state_of(self, test: str) -> _Test:
        if self._test.name != test:
            self._test = _Test(test)
        return self._test

    def on_mark(self, word: str, facts: dict[str, Any], test: str) -> None:
        state = self._state_of(test)
        if word == "chose-default":
            state.chose_default = True
        elif word == "ran" and state.unchecked_reason:
            self._monitor.leave_unchecked(test, state.unchecked_reason)

    def on_launch(self, lines: Sequence[str], test: str | None) -> None:
        fields = launch_fields(lines)
        symbol = fields.get("Kernel")
        stream = fields.get("Stream")
        if not (test and symbol and stream):
            return
        state = self._state_of(test)
        if symbol == ON_DEFAULT_STREAM:
            state.default_streams.add(stream)
        elif symbol == ON_TEST_STREAM:
            if state.default_streams and stream not in state.default_streams:
                stack = _record_of(symbol, lines).host_stack
                state.outermost = stack[-1] if stack else None
                state.unchecked_reason = None if stack else _NO_CALLERS
        elif stream in state.default_streams:
            self._on_default_stream(symbol, lines, state)

    def _on_default_stream(self, symbol: str, lines: Sequence[str], state: _Test) -> None:
        if not state.outermost or state.chose_default or symbol in state.reported:
            return
        launch = _record_of(symbol, lines)
        # PyTorch follows the current stream, so its launch shows a choice that the plugin missed.
        if is_pytorchs(launch) or not has_the_tests_stream(launch.host_stack, state.outermost):
            state.chose_default = True
        elif not (is_nvidias(launch) or is_made_by_the_test(launch.host_stack)):
            state.reported.add(symbol)
            self._monitor.finding(identify(launch), state.name)

    def on_finding(self, finding: Finding, test: str | None) -> Finding | None:
        if self.is_own(finding):
            return finding
        # A fault is kept, since it explains how its test ended.
        return with_variation(finding, _VARIATION) if is_fault(finding.record) else None
