"""Reads the report that `compute-sanitizer --xml --save` writes."""

from io import BufferedIOBase
from xml.etree.ElementTree import Element, ParseError, tostring

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.model.finding import Frame, Record, Severity, Stack

from .follow_on import FollowOnFilter, Sink
from .identity import identify
from .messages import make_race, make_record, split_level
from .notices import Notice, notice_rule
from .records import MAX_RAW_CHARS

MAX_RECORD_BYTES = 16 * 2**20

_DEFAULT_PRINT_LIMIT = 100


def _is_pattern(frame: Element) -> bool:
    """A suppression file has a report's format, with regular expressions for its frames."""
    names = (frame.findtext(tag, "") for tag in ("func", "path", "module"))
    return frame.find("pc") is None and any(".*" in name for name in names)


def _frame(element: Element) -> Frame:
    if _is_pattern(element):
        raise Unreadable("it is a suppression file, not a report: its frames are patterns")
    line = element.findtext("line", "")
    number = int(line) if line.isdecimal() and len(line) < 10 else None
    file = element.findtext("path") if number else None
    return Frame(element.findtext("func") or None, file, number or None, element.findtext("module"))


def _device_stack(element: Element) -> Stack:
    return tuple(map(_frame, [*element.findall("where"), *element.findall("deviceStack/frame")]))


def _message(element: Element) -> str:
    text = element.findtext("what/text") or element.findtext("what/exception") or ""
    kind, detail = element.findtext("kind", "Unnamed"), element.findtext("what/type")
    if kind == "Synccheck" and detail:
        return f"{text}: {detail}"
    if detail == "deviceheap":
        return f"{text} on the device heap"
    return text or f"{kind} record"


def _records(element: Element) -> list[Record]:
    level = element.findtext("level", "Error")
    backtrace = element.find("hostStack")
    record = make_record(
        Severity.WARNING if level in ("Warning", "Info") else Severity.ERROR,
        _message(element),
        _device_stack(element),
        () if backtrace is None else tuple(map(_frame, backtrace.findall("frame"))),
        tostring(element, encoding="unicode")[:MAX_RAW_CHARS],
    )
    sides = [
        ((side.findtext("direction") or side.findtext("access", "")).lower(), _device_stack(side))
        for tag in ("source", "destination", "thread0", "thread1")
        for side in element.iterfind(f"what/{tag}")
    ]
    return [make_race(record, sides[0], other_access) for other_access in sides[1:]] or [record]


class _Bounded:
    """Refuses to read on when one record, or one endless line, would fill memory."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self._stream = stream
        self.since_record = 0

    def read(self, size: int = 0) -> bytes:
        if self.since_record > MAX_RECORD_BYTES:
            raise Unreadable(f"an XML record is larger than {MAX_RECORD_BYTES >> 20} MiB")
        data = self._stream.read(max(size, self.since_record))
        self.since_record += len(data)
        return data


def read_xml(stream: BufferedIOBase, sink: Sink) -> None:
    """Report each record, then a summary if the document was whole."""
    follow_on, source, root = FollowOnFilter(sink), _Bounded(stream), None
    count = 0
    try:
        for event, element in iterparse(source, ("start", "end"), forbid_dtd=True):
            if root is None:
                root = element
                if root.tag not in ("ComputeSanitizerOutput", "CudaMemcheckOutput"):
                    raise Unreadable(f"no sanitizer output: the XML root is <{root.tag}>")
            elif event == "end" and element.tag == "record":
                for record in _records(element):
                    if rule := notice_rule(split_level(record.message)[1]):
                        sink.notice(rule.notice, record.message, None)
                    else:
                        follow_on.push(identify(record), None)
                root.clear()
                count += 1
                source.since_record = 0
    except DefusedXmlException:
        raise Unreadable("XML with a DTD or entities is not a sanitizer's report") from None
    except RecursionError:
        raise Unreadable("the XML is nested too deeply for a sanitizer's report") from None
    except (ParseError, LookupError, ValueError) as error:
        if root is None:
            raise Unreadable(f"not well-formed XML: {error}") from None
        follow_on.flush()
        sink.notice(Notice.TEST_UNCHECKED, f"the report breaks off: {error}", None)
    else:
        if count == _DEFAULT_PRINT_LIMIT:  # The report does not say when it has reached the limit.
            sink.notice(Notice.TEST_UNCHECKED, "the report ends at the default print limit", None)
        follow_on.flush()
        sink.notice(Notice.SUMMARY, "", None)
