"""Cuts a stream of sanitizer text and program output into records, as it arrives."""

import re
from collections.abc import Callable, Sequence
from typing import Protocol

from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.launches import Launch

from .accesses import USUAL_PADDING, gap_in
from .follow_on import FollowOnFilter, Sink
from .identity import identify
from .launches import LAUNCH_HEADER, read_launch
from .messages import split_level
from .notices import Counted, Notice, NoticeRule, RecordCount, capped, hazards_in, notice_rule
from .records import read_record

DEFAULT_PREFIX = "========="

MAX_LINE_CHARS = 32_768

MAX_RECORD_LINES = 1_000

#: The pieces of a long line of output overlap by this much.
_OVERLAP_CHARS = 1_024

#: A stream-order record with this in its header has empty lines between its backtraces.
_WITH_INNER_SEPARATORS = " on allocation of "

#: The limit on the cache of records, and what an entry is taken to cost beyond its key.
_CACHE_CHARS = 16_000_000
_ENTRY_CHARS = 1_000

#: The headers of floods. They are never notices, so the table of notices is skipped.
_COMMON_FINDINGS = ("Invalid __", "Uninitialized __")

#: Colours, and the time stamps that Buildkite hides in its logs.
TERMINAL_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|_[^\x07\x1b\n]*\x07)")

# A record's shape is its text without addresses and threads. These three say what to leave out.
_VARYING = re.compile(r"0x[0-9a-f]+(?= |$)|\([\d, ]+\)")

_PER_THREAD = ("by thread", "Current Value")

_WITH_ADDRESS = ("Access ", "Address ", "Uninitialized ", "Read Thread", "Write Thread")


def with_plain_spaces(text: str) -> str:
    """Replace the no-break spaces that a log gets when it is copied from a web page."""
    return text.replace("\xa0", " ").replace("\u202f", " ")


class Listener(Sink, Protocol):
    def output(self, line: str) -> None:
        """Take a line of the program's own, or the part of one that a sanitizer line cut into."""

    def launch(self, launch: Launch, place: str | None) -> None: ...


class TextParser:
    """Is fed a process's output in pieces, and tells its listener what each part is."""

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
        #: The bytes that the sanitizer leaves free after each buffer.
        self.padding = USUAL_PADDING
        #: The hazards and the records since the sanitizer started.
        self.hazards = 0
        self.count = RecordCount()
        #: If set, it is given the lines and the place of each launch.
        self.on_launch_lines: Callable[[Sequence[str], str | None], None] | None = None
        self._listener = listener
        self._prefix = prefix
        self._past_faults = past_faults
        self.follow_on = FollowOnFilter(listener, past_faults=past_faults)
        #: The text after the last newline.
        self._unfinished = ""
        #: A sanitizer line that ended in a backslash, and goes on in the next line.
        self._wrapped = ""
        # The record that is being read: its lines, its shape, and the test that it began in.
        self._lines: list[str] = []
        self._shape: list[str] = []
        self._began_at: str | None = None
        #: How far its access is from the nearest allocation.
        self._gap: int | None = None
        # A flood repeats one record with other threads and addresses, so each shape is read once.
        self._known: dict[str, list[Finding]] = {}
        self._known_chars = 0

    @property
    def holds_a_record(self) -> bool:
        """Whether a record has begun that the listener has not been given yet."""
        return bool(self._lines) or self.follow_on.holds_a_record

    def feed(self, text: str) -> None:
        whole, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._read_lines(whole)
        if len(self._unfinished) > 2 * MAX_LINE_CHARS:
            self._shorten_unfinished()

    def close(self) -> None:
        self.feed("\n")
        self._end_record()
        self.follow_on.flush()

    def cut_off(self) -> None:
        """Close a killed process's stream, where half a record would look like a new defect."""
        if self._lines and _WITH_INNER_SEPARATORS not in self._lines[0]:
            self._lines = []
        self._unfinished = ""
        self.close()

    def forget_records(self) -> None:
        """Read the next records anew, even if they only differ from earlier ones in addresses."""
        self._known.clear()
        self._known_chars = 0

    def _shorten_unfinished(self) -> None:
        """Pass on the start of an endless line, and keep the part that may be the sanitizer's."""
        text = self._unfinished
        kept_from = text.find(f"{self._prefix} ")
        if kept_from < 0:
            kept_from = len(text) - MAX_LINE_CHARS
            self._output_in_pieces(text[: kept_from + _OVERLAP_CHARS])
        elif kept_from > 0:
            self._output_in_pieces(text[:kept_from])
        self._unfinished = text[kept_from : kept_from + 2 * MAX_LINE_CHARS]

    def _output_in_pieces(self, line: str) -> None:
        """Pass on a line in pieces that overlap, so that whatever is sought is whole in one."""
        for start in range(0, len(line) - MAX_LINE_CHARS, MAX_LINE_CHARS - _OVERLAP_CHARS):
            self._listener.output(line[start : start + MAX_LINE_CHARS])
        self._listener.output(line[-MAX_LINE_CHARS:])

    def _read_lines(self, text: str) -> None:
        """Tell the sanitizer's lines from the program's. This loop sets the speed of an import."""
        if "\x1b" in text:
            text = TERMINAL_ESCAPE.sub("", text)
        marker = f"{self._prefix} "
        output = self._listener.output
        for line in text.split("\n"):
            if self._wrapped:
                before, found, body = self._unwrap(line, marker)
            else:
                before, found, body = line.partition(marker)
            body = body.rstrip()
            # A line that also ends in equals signs is one of pytest's headings.
            if not found or body.endswith("=="):
                if line.rstrip() == self._prefix:
                    self._read_line("")
                if len(line) <= MAX_LINE_CHARS:
                    output(line)
                else:
                    self._output_in_pieces(line)
                continue
            if before:
                self._output_in_pieces(before)
            if len(body) > MAX_LINE_CHARS:
                body = body[:MAX_LINE_CHARS]
                self.lines_cut += 1
            if body.endswith("\\"):
                self._wrapped = body[:-1]
            else:
                self._read_line(body)

    def _unwrap(self, line: str, marker: str) -> tuple[str, str, str]:
        """Partition the line after a wrapped one. Without a marker, it continues that line."""
        wrapped = self._wrapped
        self._wrapped = ""
        if marker not in line:
            return "", marker, wrapped + line.lstrip()
        self._read_line(wrapped)
        return line.partition(marker)

    def _read_line(self, body: str) -> None:
        """Take one of the sanitizer's lines, without its prefix."""
        lines = self._lines
        if not body:
            # Ending a record here reports a fault before its test ends. The default prefix
            # has lookalikes and a stream-order record has inner separators, so those wait.
            if self._prefix != DEFAULT_PREFIX and lines and _WITH_INNER_SEPARATORS not in lines[0]:
                self._end_record()
        elif body[0] != " " or body.startswith(" Unused "):  # That header alone is indented.
            self._end_record()
            self._read_header(body)
        elif lines and len(lines) < MAX_RECORD_LINES:
            lines.append(body)
            detail = body.lstrip()
            if detail.startswith(_WITH_ADDRESS):
                self._shape.append(_VARYING.sub("", detail))
            elif detail.startswith("and is "):
                self._gap = gap_in(detail)
            elif not detail.startswith(_PER_THREAD):
                self._shape.append(detail)
            if detail.endswith(("hazard]", "hazards]")):
                self._count_hazards(detail)

    def _count_hazards(self, line: str) -> None:
        """Count them at once, since the next test may start before the record is seen to end."""
        self.hazards += hazards_in(line)
        reason = capped(self.hazards, self.hazard_cap)
        if reason:
            self._listener.notice(Notice.HAZARD_CAP, reason, self._began_at)

    def _read_header(self, header: str) -> None:
        if header.startswith(_COMMON_FINDINGS):
            self._begin_finding(header)
            # Another test has other buffers, so its first access is read anew.
            self._shape.append(self.place or "")
        elif header.startswith(LAUNCH_HEADER):
            self._begin_launch(header)
        else:
            _, message = split_level(header)
            rule = notice_rule(message)
            if rule:
                self._read_notice(rule, header)
            else:
                self._begin_finding(header)

    def _begin_launch(self, header: str) -> None:
        self._lines = [header]
        self._shape = []
        self._began_at = self.place
        self.count.add(Counted.AS_INFORMATION)
        self.recognised = True
        self._listener.notice(Notice.REMARK, header, self.place)

    def _begin_finding(self, header: str) -> None:
        is_information = header.startswith(("INFO:", "Info:"))
        self._lines = [] if is_information and self.skips_information else [header]
        self._shape = [_VARYING.sub("", header)]
        self._gap = None
        self._began_at = self.place
        self.count.add(Counted.AS_INFORMATION if is_information else Counted.AS_ERROR)

    def _read_notice(self, rule: NoticeRule, header: str) -> None:
        self.recognised = True
        # A remark may come between a failed call and its explanation.
        if rule.notice is not Notice.REMARK:
            self.follow_on.flush()
        self.count.add(rule.counted)
        if rule.notice is Notice.BANNER:
            self.count = RecordCount()
            self._forget_process()
        elif rule.notice is Notice.SUMMARY:
            missing = self.count.settle(header)
            if missing:
                # The missing records may be any test's.
                self._listener.notice(Notice.TEST_UNCHECKED, missing, None)
            self._forget_process()
        self._listener.notice(rule.notice, header, self.place)

    def _forget_process(self) -> None:
        self.follow_on = FollowOnFilter(self._listener, past_faults=self._past_faults)
        self.hazards = 0

    def _end_record(self) -> None:
        lines = self._lines
        if not lines:
            return
        self._lines = []
        if lines[0].startswith(LAUNCH_HEADER):
            launch = read_launch(lines)
            if launch:
                self._listener.launch(launch, self._began_at)
            if self.on_launch_lines:
                self.on_launch_lines(lines, self._began_at)
            return
        shape = "\n".join(self._shape)
        findings = self._known.get(shape)
        if not findings or self._is_nearer_than(findings[0]):
            findings = self._read_new_shape(shape, lines)
        for finding in findings:
            self.follow_on.push(finding, self._began_at)

    def _is_nearer_than(self, known: Finding) -> bool:
        """Tell whether this record is nearer to a buffer than the known one of its shape."""
        return self._gap is not None and self._gap < (known.record.access.gap or 0)

    def _read_new_shape(self, shape: str, lines: list[str]) -> list[Finding]:
        findings = [identify(each) for each in read_record(lines, self.padding)]
        if self._known_chars > _CACHE_CHARS:
            self.forget_records()
        self._known[shape] = findings
        self._known_chars += len(shape) + _ENTRY_CHARS
        record = findings[0].record
        if record.kind is not Kind.OTHER or record.device_stack or record.host_stack:
            self.recognised = True
        return findings
