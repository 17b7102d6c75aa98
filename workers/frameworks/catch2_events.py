"""Reads the starts, ends and messages of tests from Catch2's XML reporter, a line at a time."""

import html
import re

from cudasan_batch.workers.model.names import base_name
from cudasan_batch.workers.model.test import Outcome

from .base import Ended, Started, TestEvent
from .reasons import may_be_quoted

_START = re.compile(r'<TestCase name="([^"]*)"')
_END = re.compile(r'<OverallResult success="(?P<success>true|false)"(?: skips="(?P<skips>\d+)")?')
#: What a test has written to `std::cout` and `std::cerr` follows, inside the element for its end.
_END_WITH_OUTPUT = re.compile(r"<OverallResult [^<>]*(?<!/)>")
_END_OF_OUTPUT = "</OverallResult>"
#: Catch2 goes on to report the case's end, but the signal then kills the process in that case.
_FATAL_SIGNAL = "<FatalErrorCondition "
_MAY_FAIL = re.compile(r'tags="[^"]*\[!(?:mayfail|shouldfail)\]', re.IGNORECASE)

#: The start of an element that tells of a failure or a skip.
_MESSAGE = re.compile(r'<(Expression(?= success="false")|Failure|Exception|Skip) [^<>]*>')
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')
_EXPANSION_THAT_THREW = re.compile(r"<Expanded>[^<]*</Expanded>(?=\s*<Exception )")
_TAG = re.compile(r"<[^<>]*>")
_MAX_MESSAGE_LINES = 30


def without_markup(xml: str) -> str:
    return html.unescape(_TAG.sub("", xml))


class _Message:
    """One element that tells of a failure or a skip."""

    def __init__(self, start: re.Match[str]) -> None:
        self._element = start[1]
        self._attributes = dict(_ATTRIBUTE.findall(start[0]))
        self._lines: list[str] = []
        self.is_open = not start[0].endswith("/>")

    def add(self, line: str) -> None:
        content, end, _ = line.partition(f"</{self._element}>")
        if may_be_quoted(line) and len(self._lines) < _MAX_MESSAGE_LINES:
            self._lines.append(content)
        self.is_open = not end

    def text(self) -> str:
        """Return the message, such as `sum.cu:7: REQUIRE( a == b ) with expansion: 1 == 2`."""
        macro = self._attributes.get("type", "")
        xml = "\n".join(self._lines)
        xml = _EXPANSION_THAT_THREW.sub("threw:", xml)
        xml = xml.replace("<Original>", f"{macro}(").replace("</Original>", ")")
        xml = xml.replace("<Expanded>", "with expansion:")
        words = without_markup(xml).strip()
        if self._element == "Skip":
            return words
        file = base_name(html.unescape(self._attributes.get("filename", "")))
        return f"{file}:{self._attributes.get('line')}: {words or 'failed'}"


class Reader:
    """Reads events, and adds to a test's end the message of its first failure or of its skip."""

    def __init__(self) -> None:
        self._may_fail = False
        self._is_dying = False
        self._messages: dict[Outcome, _Message] = {}
        self._latest: _Message | None = None
        self._outcome = Outcome.UNKNOWN

    def __call__(self, line: str) -> TestEvent | None:
        if start := _START.search(line):
            self._may_fail = bool(_MAY_FAIL.search(line))
            self._is_dying = False
            self._messages = {}
            self._latest = None
            return Started(html.unescape(start[1]))
        self._is_dying = self._is_dying or _FATAL_SIGNAL in line
        if self._is_dying:
            return None
        if end := _END.search(line):
            self._outcome = _outcome_of(end)
            return None if _END_WITH_OUTPUT.search(line) else self._ended(self._outcome)
        if _END_OF_OUTPUT in line:
            return self._ended(self._outcome)
        if self._latest and self._latest.is_open:
            self._latest.add(line)
        elif element := _MESSAGE.search(line):
            self._latest = _Message(element)
            outcome = Outcome.SKIPPED if element[1] == "Skip" else Outcome.FAILED
            self._messages.setdefault(outcome, self._latest)
        return None

    def _ended(self, outcome: Outcome) -> Ended:
        if outcome is Outcome.PASSED:
            failed_as_allowed = self._may_fail and Outcome.FAILED in self._messages
            return Ended(None, outcome, ended_early=failed_as_allowed)
        message = self._messages.get(outcome)
        return Ended(None, outcome, (message and message.text()) or None)


def _outcome_of(end: re.Match[str]) -> Outcome:
    if end["success"] == "false":
        return Outcome.FAILED
    return Outcome.SKIPPED if int(end["skips"] or 0) else Outcome.PASSED
