"""Cuts a stream of sanitizer text and program output into records, as it arrives."""

import re
from typing import Protocol

from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.launches import Launch

from .follow_on import FollowOnFilter, Sink
from .identity import identify
from .launches import LAUNCH_HEADER, read_launch
from .messages import split_level
from .notices import Counted, Notice, RecordCount, capped, hazards_in, notice_rule
from .records import read_record

DEFAULT_PREFIX = "========="

MAX_LINE_CHARS = 32_768

MAX_RECORD_LINES = 1_000

_OVERLAP_CHARS = 1_024

_WITH_INNER_SEPARATORS = " on allocation of "

_CACHE_CHARS = 16_000_000

#: Colours, and the time stamps that Buildkite hides in its logs.
TERMINAL_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|_[^\x07\x1b\n]*\x07)")

_VARYING = re.compile(r"0x[0-9a-f]+(?= |$)|\([\d, ]+\)")

_PER_THREAD = ("by thread", "and is ", "Current Value")

_WITH_ADDRESS = ("Access ", "Address ", "Uninitialized ", "Read Thread", "Write Thread")


class Listener(Sink, Protocol):
    def output(self, line: str) -> None:
        """A line of the program's own, or the part of one that a sanitizer line cut into."""

    def launch(self, launch: Launch, place: str | None) -> None: ...


class TextParser:
    def __init__(
        self, listener: Listener, prefix: str = DEFAULT_PREFIX, past_faults: bool = False
    ) -> None:
        #: The test to which records that begin from now on belong.
        self.place: str | None = None
        #: Whether anything was unmistakably the sanitizer's.
        self.recognised = False
        self.lines_cut = 0
        #: Set if records of the level `info` are printed only because launches are.
        self.skips_information = False
        #: racecheck's cap on hazards, where it is known.
        self.hazard_cap: int | None = None
        self._hazards = 0
        self._listener = listener
        self._prefix = prefix
        self._past_faults = past_faults
        self._follow_on = FollowOnFilter(listener, past_faults)
        self._unfinished = ""
        self._wrapped = ""
        self._lines: list[str] = []
        self._shape: list[str] = []
        self._began_at: str | None = None
        self._count = RecordCount()
        # A flood repeats one record with other threads and addresses, so each shape is read once.
        self._known: dict[str, list[Finding]] = {}
        self._known_chars = 0

    def feed(self, text: str) -> None:
        whole, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._read_lines(whole)
        if len(self._unfinished) > 2 * MAX_LINE_CHARS:
            marker = self._unfinished.find(f"{self._prefix} ")
            start = marker if marker >= 0 else len(self._unfinished) - MAX_LINE_CHARS
            if start:
                self._long_output(self._unfinished[: start + _OVERLAP_CHARS * (marker < 0)])
            self._unfinished = self._unfinished[start : start + 2 * MAX_LINE_CHARS]

    def close(self) -> None:
        self.feed("\n")
        self._end_record()
        self._follow_on.flush()

    def cut_off(self) -> None:
        """For a killed process, where half a record would look like a new defect."""
        if self._lines and _WITH_INNER_SEPARATORS not in self._lines[0]:
            self._lines = []
        self._unfinished = ""
        self.close()

    def _long_output(self, line: str) -> None:
        """In pieces that overlap, so that whatever is sought in the line is whole in one."""
        for start in range(0, len(line) - MAX_LINE_CHARS, MAX_LINE_CHARS - _OVERLAP_CHARS):
            self._listener.output(line[start : start + MAX_LINE_CHARS])
        self._listener.output(line[-MAX_LINE_CHARS:])

    def _read_lines(self, text: str) -> None:
        if "\x1b" in text:
            text = TERMINAL_ESCAPE.sub("", text)
        marker, output = f"{self._prefix} ", self._listener.output
        for line in text.split("\n"):
            before, found, body = line.partition(marker)
            if self._wrapped:
                if found:
                    self._read_line(self._wrapped)
                else:
                    before, found, body = "", marker, self._wrapped + line.lstrip()
                self._wrapped = ""
            body = body.rstrip()
            if not found or body.endswith("=="):  # The second is one of pytest's headings.
                if line.rstrip() == self._prefix:
                    self._read_line("")
                (output if len(line) <= MAX_LINE_CHARS else self._long_output)(line)
                continue
            if before:
                self._long_output(before)
            if len(body) > MAX_LINE_CHARS:
                body = body[:MAX_LINE_CHARS]
                self.lines_cut += 1
            if body.endswith("\\"):
                self._wrapped = body[:-1]
            else:
                self._read_line(body)

    def _read_line(self, body: str) -> None:
        lines = self._lines
        if not body:
            # Ending a record here reports a fault before its test ends. The default prefix
            # has lookalikes and a stream-order record has inner separators, so those wait.
            if self._prefix != DEFAULT_PREFIX and lines and _WITH_INNER_SEPARATORS not in lines[0]:
                self._end_record()
        elif body[0] != " " or body.startswith(" Unused "):
            self._end_record()
            self._begin(body)
        elif lines and len(lines) < MAX_RECORD_LINES:
            lines.append(body)
            detail = body.lstrip()
            if detail.startswith(_WITH_ADDRESS):
                self._shape.append(_VARYING.sub("", detail))
            elif not detail.startswith(_PER_THREAD):
                self._shape.append(detail)
            if detail.endswith(("hazard]", "hazards]")):
                self._count_hazards(detail)

    def _count_hazards(self, line: str) -> None:
        """At once, since the next test may start before the record is known to have ended."""
        self._hazards += hazards_in(line)
        if reason := capped(self._hazards, self.hazard_cap):
            self._listener.notice(Notice.HAZARD_CAP, reason, self._began_at)

    def _begin(self, header: str) -> None:
        if header.startswith(LAUNCH_HEADER):
            self._lines, self._shape, self._began_at = [header], [], self.place
            self._count.add(Counted.AS_INFORMATION)
            self.recognised = True
            self._listener.notice(Notice.REMARK, header, self.place)
            return
        rule = None
        if not header.startswith(("Invalid __", "Uninitialized __")):
            rule = notice_rule(split_level(header)[1])
        if rule is None:
            information = header.startswith(("INFO:", "Info:"))
            self._lines = [] if information and self.skips_information else [header]
            self._shape, self._began_at = [_VARYING.sub("", header)], self.place
            self._count.add(Counted.AS_INFORMATION if information else Counted.AS_ERROR)
            return
        self.recognised = True
        # A remark may come between a failed call and its explanation.
        if rule.notice is not Notice.REMARK:
            self._follow_on.flush()
        self._count.add(rule.counted)
        if rule.notice is Notice.BANNER:
            self._count = RecordCount()
        elif rule.notice is Notice.SUMMARY and (missing := self._count.settle(header)):
            # The missing records may be any test's.
            self._listener.notice(Notice.TEST_UNCHECKED, missing, None)
        if rule.notice in (Notice.BANNER, Notice.SUMMARY):
            self._follow_on = FollowOnFilter(self._listener, self._past_faults)
            self._hazards = 0
        self._listener.notice(rule.notice, header, self.place)

    def _end_record(self) -> None:
        if not self._lines:
            return
        if self._lines[0].startswith(LAUNCH_HEADER):
            launch, self._lines = read_launch(self._lines), []
            if launch:
                self._listener.launch(launch, self._began_at)
            return
        shape = "\n".join(self._shape)
        findings = self._known.get(shape)
        if findings is None:
            if self._known_chars > _CACHE_CHARS:
                self._known.clear()
                self._known_chars = 0
            findings = self._known[shape] = [identify(each) for each in read_record(self._lines)]
            self._known_chars += len(shape) + 1_000
            record = findings[0].record
            if record.kind is not Kind.OTHER or record.device_stack or record.host_stack:
                self.recognised = True
        self._lines = []
        for finding in findings:
            self._follow_on.push(finding, self._began_at)
