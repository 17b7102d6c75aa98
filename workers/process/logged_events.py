"""Reads from a saved log when each test starts and ends, and why it failed or skipped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cudasan_batch.workers.frameworks import catch2_events, gtest, pytests
from cudasan_batch.workers.frameworks.base import Ended, EventReader, Started, TestEvent
from cudasan_batch.workers.model.test import Outcome

_MAX_NODE_ID_CHARS = 2_000

_PYTEST_OUTCOMES = {
    "PASSED": Outcome.PASSED,
    "XPASS": Outcome.PASSED,
    "XFAIL": Outcome.PASSED,
    "FAILED": Outcome.FAILED,
    "ERROR": Outcome.FAILED,
    "SKIPPED": Outcome.SKIPPED,
}

_OUTCOME = "|".join(_PYTEST_OUTCOMES)

_NAME = re.compile(r"\w[\w:]*+(?:\[.*\])?(?= )")

# pytest's closing summary names tests too, after how they ended or how long they took.
_IN_SUMMARY = re.compile(rf"(?:{_OUTCOME}|\ds \w+)$")

_END = re.compile(rf"\b({_OUTCOME})(?: \((.*)\))? *+(?:\[ *\d+%\])?\s*+$")

_XDIST_END = re.compile(rf"\[gw\d+\] (?:\[ *\d+%\] )?({_OUTCOME}) (\S.*)")

#: pytest's closing summary gives the first line of each failure after this.
_FAILURE_IN_SUMMARY = re.compile(r"\b(?:FAILED|ERROR) (\S+\.py::\w[\w:]*+(?:\[.*?\])?) - (?=\S)")

#: What a CI system, CTest or a launcher puts before each line: a time stamp, and then a label.
_MARGIN = re.compile(
    r"(?:(?:[^\t]*\t[^\t]*\t)?\[?\d{4}-\d\d-\d\dT[\d:.]+Z\]? |\[\d\d:\d\d:\d\d\] )?"
    r"(?:\d+: +|\[\d+,\d+\]<std\w+>: *|\[\d+\] +|\[rank\d+\]: *)?"
)


@dataclass(frozen=True)
class Explained:
    """A line says why a test that has already ended failed."""

    test: str
    reason: str


def _started_node_id(line: str, *, alone: bool) -> str | None:
    """Return the test that `pytest -v` starts on a line. With `alone`, nothing may follow it."""
    # Searching for the whole id would scan a long C++ name again from each of its characters.
    head, separator, tail = line[:_MAX_NODE_ID_CHARS].partition(".py::")
    name = _NAME.match(tail)
    if not name or (alone and tail[name.end() :].strip()):
        return None
    *before, file = (head + separator).rsplit(maxsplit=1)
    if before and _IN_SUMMARY.search(before[0][-40:]):
        return None
    return file + name[0]


class LoggedEvents:
    """Reads GoogleTest, Catch2's XML reporter, our own pytest plugin and `pytest -v`."""

    def __init__(self) -> None:
        #: Whether tests overlap, as they do under pytest-xdist.
        self.parallel = False
        self._readers: list[EventReader] = [
            gtest.Reader(),
            pytests.read_event,
            catch2_events.Reader(),
        ]
        #: The reader that saw the running test start. It needs every line, for the test's message.
        self._following: EventReader | None = None
        self._has_margin = False

    def read(self, line: str, running: Sequence[str]) -> list[TestEvent | Explained]:
        if "scheduling tests via " in line:
            self.parallel = True
        elif " test session starts " in line:
            self.parallel = False
        elif "[gw" in line and (end := _XDIST_END.search(line)):
            self.parallel = True
            return [Ended(end[2].rstrip(), _PYTEST_OUTCOMES[end[1]])]
        # Most lines report nothing, so each search comes after a cheap test for a substring.
        events: list[TestEvent | Explained] = []
        if ".py::" in line and (self.parallel or not running):
            failure = _FAILURE_IN_SUMMARY.search(line, 0, _MAX_NODE_ID_CHARS)
            if failure:
                return [Explained(failure[1], line[failure.end() :])]
            test = _started_node_id(line, alone=self.parallel)
            if test:
                events.append(Started(test))
                running = [test]
        event = self._read_framework(line)
        if event:
            events.append(event)
        if running and not self.parallel and "::" in running[0]:
            end = _END.search(line[-300:])
            if end:
                events.append(Ended(None, _PYTEST_OUTCOMES[end[1]], end[2]))
        return events

    def _read_framework(self, line: str) -> TestEvent | None:
        if " ] " in line or "<" in line or "##" in line:
            readers = self._readers
        elif self._following:
            readers = [self._following]
        else:
            return None
        text = _MARGIN.sub("", line, count=1) if self._has_margin else line
        for read in readers:
            event = read(text)
            if isinstance(event, Started):
                self._following = read
                self._has_margin = _MARGIN.sub("", line, count=1) != line
            elif isinstance(event, Ended):
                self._following = None
            if event:
                return event
        return None
