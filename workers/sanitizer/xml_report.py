"""Reads the report that `compute-sanitizer --xml --save` writes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from io import BufferedIOBase
from xml.etree.ElementTree import Element, ParseError, tostring

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from cudasan_batch.workers.model.access import Access
from cudasan_batch.workers.model.errors import NotALog, Unreadable
from cudasan_batch.workers.model.finding import Frame, Record, Severity, Stack

from .accesses import located
from .follow_on import FollowOnFilter, Sink
from .identity import identify
from .messages import make_race, make_record, split_level
from .notices import Notice, notice_rule
from .records import MAX_RAW_CHARS
from .text import with_plain_spaces

MAX_RECORD_BYTES = 16 * 2**20

_DEFAULT_PRINT_LIMIT = 100

_ROOT_TAGS = ("ComputeSanitizerOutput", "CudaMemcheckOutput")

#: The sides of a race, in an analysis and in a hazard.
_SIDE_TAGS = ("source", "destination", "thread0", "thread1")

_MAX_LINE_DIGITS = 9

_NUMBER = re.compile(r"0x[0-9a-fA-F]{1,16}|0|[1-9][0-9]{0,17}")


def _is_pattern(frame: Element) -> bool:
    """Tell a frame of a suppression file, which has a report's format but regular expressions."""
    names = (frame.findtext(tag, "") for tag in ("func", "path", "module"))
    return frame.find("pc") is None and any(".*" in name for name in names)


def _frame(element: Element) -> Frame:
    if _is_pattern(element):
        raise NotALog("it is a suppression file, not a report: its frames are patterns")
    digits = element.findtext("line", "")
    line = int(digits) if digits.isdecimal() and len(digits) <= _MAX_LINE_DIGITS else 0
    return Frame(
        function=element.findtext("func") or None,
        file=element.findtext("path") if line else None,
        line=line or None,
        module=element.findtext("module"),
    )


def _device_stack(element: Element) -> Stack:
    frames = [*element.findall("where"), *element.findall("deviceStack/frame")]
    return tuple(map(_frame, frames))


def _host_stack(element: Element) -> Stack:
    """Read the first backtrace. A second is the allocation's, not the offending call's."""
    backtrace = element.find("hostStack")
    if backtrace is None:
        return ()
    return tuple(map(_frame, backtrace.findall("frame")))


def _race_sides(element: Element) -> Iterator[tuple[str, Stack]]:
    for tag in _SIDE_TAGS:
        for side in element.iterfind(f"what/{tag}"):
            access = side.findtext("direction") or side.findtext("access", "")
            yield access.lower(), _device_stack(side)


def _message(element: Element) -> str:
    text = element.findtext("what/text") or element.findtext("what/exception") or ""
    kind = element.findtext("kind", "Unnamed")
    detail = element.findtext("what/type")
    if kind == "Synccheck" and detail:
        return f"{text}: {detail}"
    if detail == "deviceheap":
        return f"{text} on the device heap"
    return text or f"{kind} record"


def _number(element: Element, path: str) -> int | None:
    text = element.findtext(path, "")
    return int(text, 0) if _NUMBER.fullmatch(text) else None


def _count(element: Element, path: str) -> int | None:
    return _number(element, path) if element.findtext(path, "").isdecimal() else None


def _access(element: Element, record: Record) -> Access:
    """Add what the message lacks. A report does not name the nearest allocation."""
    access = record.access
    block = [_count(element, f"who/blockIdx/{axis}") for axis in "xyz"]
    access = replace(
        access,
        size=access.size or _count(element, "what/accessSize"),
        buffer_size=access.buffer_size or _count(element, "what/allocation/size"),
        block=None if None in block else tuple(index or 0 for index in block),
        address=_number(element, "what/address"),
    )
    return located(access, record.message)


def _tidy(record: Element) -> None:
    """Undo what copying and reformatting do to the spaces in a report's values."""
    for element in record.iter():
        if element.text and len(element) == 0:
            element.text = with_plain_spaces(element.text).strip()


def _records(element: Element) -> list[Record]:
    """Read one `<record>`. A race's report yields one record for each pair."""
    is_mild = element.findtext("level") in ("Warning", "Info")
    record = make_record(
        Severity.WARNING if is_mild else Severity.ERROR,
        message=_message(element),
        device=_device_stack(element),
        host=_host_stack(element),
        raw=tostring(element, encoding="unicode")[:MAX_RAW_CHARS],
    )
    sides = list(_race_sides(element))
    if len(sides) < 2:
        return [replace(record, access=_access(element, record))]
    first, *others = sides
    return [make_race(record, first, other) for other in others]


class _Report:
    """Yields a report's `<record>` elements, and never holds more than one in memory."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self._stream = stream
        self._bytes_since_record = 0
        self.root: Element | None = None

    def read(self, size: int = 0) -> bytes:
        """Feed the XML parser, unless one record or one endless line would fill memory."""
        if self._bytes_since_record > MAX_RECORD_BYTES:
            raise Unreadable(f"an XML record is larger than {MAX_RECORD_BYTES >> 20} MiB")
        # The parser scans an unfinished token again after each read, so reads grow with it.
        data = self._stream.read(max(size, self._bytes_since_record))
        self._bytes_since_record += len(data)
        return data

    def elements(self) -> Iterator[Element]:
        for event, element in iterparse(self, ("start", "end"), forbid_dtd=True):
            if self.root is None:
                self.root = element
                if element.tag not in _ROOT_TAGS:
                    raise NotALog(f"no sanitizer output: the XML root is <{element.tag}>")
            elif event == "end" and element.tag == "record":
                yield element
                self.root.clear()
                self._bytes_since_record = 0


def _pass_on(record: Record, sink: Sink, follow_on: FollowOnFilter) -> None:
    _, message = split_level(record.message)
    rule = notice_rule(message)
    if rule:
        sink.notice(rule.notice, record.message, None)
    else:
        follow_on.push(identify(record), None)


def read_xml(stream: BufferedIOBase, sink: Sink) -> None:
    """Report each record, then a summary if the document was whole. Raises Unreadable."""
    report = _Report(stream)
    follow_on = FollowOnFilter(sink)
    count = 0
    try:
        for element in report.elements():
            count += 1
            _tidy(element)
            for record in _records(element):
                _pass_on(record, sink, follow_on)
    except DefusedXmlException:
        raise Unreadable("XML with a DTD or entities is not a sanitizer's report") from None
    except RecursionError:
        raise Unreadable("the XML is nested too deeply for a sanitizer's report") from None
    except (ParseError, LookupError, ValueError) as error:
        if report.root is None:
            raise Unreadable(f"not well-formed XML: {error}") from None
        follow_on.flush()
        sink.notice(Notice.TEST_UNCHECKED, f"the report breaks off: {error}", None)
        return
    if count == _DEFAULT_PRINT_LIMIT:  # The report does not say when it has reached the limit.
        sink.notice(Notice.TEST_UNCHECKED, "the report ends at the default print limit", None)
    follow_on.flush()
    sink.notice(Notice.SUMMARY, "", None)
