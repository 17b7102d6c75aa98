"""Follows one stream of a saved log: which run of the sanitizer it is in, and which tests run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from cudasan_batch.workers.frameworks import catch2, gtest, pytests
from cudasan_batch.workers.frameworks.base import Ended, Started, TestEvent
from cudasan_batch.workers.model.attempt import Observation, Occurrence
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.launches import Launch, with_launch
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.flags import TOOLS
from cudasan_batch.workers.sanitizer.follow_on import is_fault
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import TextParser


@dataclass
class Session:
    """One run of the sanitizer, or a stretch of tests that ran without it."""

    tool: str | None = None
    #: In the order in which they started.
    tests: dict[str, Observation] = field(default_factory=dict)
    #: Its `unchecked_reason` holds for every test.
    outside: Observation = field(default_factory=lambda: Observation(Outcome.UNKNOWN))
    occurrences: dict[tuple[object, ...], Occurrence] = field(default_factory=dict)
    notices: set[Notice] = field(default_factory=set)

    @property
    def whole(self) -> bool:
        return Notice.SUMMARY in self.notices or Notice.NO_CUDA in self.notices

    @property
    def sanitized(self) -> bool:
        """Whether the sanitizer printed anything in it."""
        return bool(self.notices or self.occurrences)


@dataclass(frozen=True)
class Log:
    sessions: list[Session]
    gzipped: bytes
    lines_cut: int = 0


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

_END = re.compile(rf"\b({_OUTCOME})(?: \(.*\))? *+(?:\[ *\d+%\])?\s*+$")

_XDIST_END = re.compile(rf"\[gw\d+\] (?:\[ *\d+%\] )?({_OUTCOME}) (\S.*)")


def _started_node_id(line: str, alone: bool) -> str | None:
    """The test that `pytest -v` starts on this line. With `alone`, nothing may follow its id."""
    # Searching for the whole id would scan a long C++ name again from each of its characters.
    head, separator, tail = line[:_MAX_NODE_ID_CHARS].partition(".py::")
    name = _NAME.match(tail)
    if not name or (alone and tail[name.end() :].strip()):
        return None
    *before, file = (head + separator).rsplit(maxsplit=1)
    return None if before and _IN_SUMMARY.search(before[0][-40:]) else file + name[0]


class EventReader:
    """Reads GoogleTest, Catch2's XML reporter, our own pytest plugin and `pytest -v`."""

    def __init__(self) -> None:
        #: Whether tests overlap, as they do under pytest-xdist.
        self.parallel = False

    def read(self, line: str, running: Sequence[str]) -> list[TestEvent]:
        if "scheduling tests via " in line:
            self.parallel = True
        elif " test session starts " in line:
            self.parallel = False
        elif "[gw" in line and (end := _XDIST_END.search(line)):
            self.parallel = True
            return [Ended(end[2].rstrip(), _PYTEST_OUTCOMES[end[1]])]
        events: list[TestEvent] = []
        may_start = ".py::" in line and (self.parallel or not running)
        if may_start and (test := _started_node_id(line, alone=self.parallel)):
            events.append(Started(test))
            running = [test]
        if (" ] " in line or "<" in line or "##" in line) and (
            event := gtest.read_event(line) or pytests.read_event(line) or catch2.read_event(line)
        ):
            events.append(event)
        in_pytest = running and not self.parallel and "::" in running[0]
        if in_pytest and (end := _END.search(line[-300:])):
            events.append(Ended(None, _PYTEST_OUTCOMES[end[1]]))
        return events


#: The parser's `place` is the names of the running tests, joined by this.
_SEPARATOR = "\0"


def _tests_at(place: str | None) -> list[str]:
    return place.split(_SEPARATOR) if place else []


def _mark_unchecked(observation: Observation, reason: str | None) -> None:
    observation.unchecked_reason = observation.unchecked_reason or reason


class SessionReader:
    """The parser's listener. `sessions` is ready after `finish`."""

    def __init__(self) -> None:
        self.parser = TextParser(self)
        self.sessions = [Session()]
        self._events = EventReader()
        self._announced_tool: str | None = None
        self._running: list[str] = []
        self._failed: set[str] = set()
        self._hazard_cap: str | None = None
        self._after_summary = False

    def output(self, line: str) -> None:
        if "--tool" in line:
            self._announced_tool = tool_in_command(line) or self._announced_tool
        for event in self._events.read(line, self._running):
            if isinstance(event, Started):
                self._start(event.test)
            elif isinstance(event, Ended):
                self._end(event.test, event.outcome)

    def finding(self, finding: Finding, place: str | None) -> None:
        occurrences, key = self._open_session().occurrences, (place, finding.site)
        if occurrence := occurrences.get(key):
            occurrence.count += 1
        else:
            occurrences[key] = Occurrence(finding, place)

    def launch(self, launch: Launch, place: str | None) -> None:
        """Where tests overlap, nothing tells whose it is."""
        session = self._open_session()
        session.notices.add(Notice.REMARK)
        observed = session.tests.get(place or "", session.outside)
        observed.launches = with_launch(observed.launches, launch)

    def notice(self, notice: Notice, text: str, place: str | None) -> None:
        if notice is Notice.BANNER:
            self._next_session()
            self.sessions[-1].tool, self._announced_tool = self._announced_tool, None
        elif notice is Notice.PROCESS_UNCHECKED:
            self._open_session()  # Under --quiet, this may be the first word of the next run.
        session = self.sessions[-1]
        session.notices.add(notice)
        if text.startswith("RACECHECK"):
            session.tool = "racecheck"
        if notice is Notice.HAZARD_CAP:
            self._hazard_cap = text
        # Where no test was running, it may have been any test's.
        affected = [session.tests[test] for test in _tests_at(place) if test in session.tests]
        if notice in (Notice.PROCESS_UNCHECKED, Notice.DIED) or not affected:
            affected.append(session.outside)
        unexplained_death = notice is Notice.DIED and not any(each.fault for each in affected)
        for observation in affected:
            if notice is Notice.FAULT:
                observation.fault = observation.fault or text
            elif notice.is_loss or unexplained_death:
                _mark_unchecked(observation, text)
        if session.whole:
            self._after_summary = True
            self._set_running([])

    def finish(self) -> None:
        """Settle the latest session, now that nothing more will come for it."""
        session = self.sessions[-1]
        for occurrence in session.occurrences.values():
            if len(tests := _tests_at(occurrence.test)) > 1:
                # A device fault fails its test. Nothing else tells overlapping tests apart.
                failed = [test for test in tests if test in self._failed]
                is_clear = len(failed) == 1 and is_fault(occurrence.finding.record)
                occurrence.test = failed[0] if is_clear else None
        for observation in session.tests.values():
            _mark_unchecked(observation, None if observation.fault else observation.reason)
        if not session.whole:
            _mark_unchecked(session.outside, "the log ends before the sanitizer's summary")

    def _next_session(self) -> None:
        self.finish()
        self.sessions.append(Session())
        self._failed, self._hazard_cap, self._after_summary = set(), None, False
        self._set_running([])

    def _open_session(self) -> Session:
        """What comes after the sanitizer's summary is no part of that run."""
        if self._after_summary:
            self._next_session()
        return self.sessions[-1]

    def _set_running(self, tests: list[str]) -> None:
        self._running = tests
        self.parser.place = _SEPARATOR.join(tests) or None

    def _observe(self, test: str) -> Observation:
        observation = self._open_session().tests.setdefault(test, Observation(Outcome.UNKNOWN))
        # The cap is not known to start afresh with each launch.
        _mark_unchecked(observation, self._hazard_cap)
        return observation

    def _start(self, test: str) -> None:
        parallel = self._events.parallel
        if parallel and test in self._open_session().tests:
            return  # pytest's list of warnings names tests in the same way.
        self._observe(test).reason = "the log does not show this test's end"
        self._set_running([*self._running, test] if parallel else [test])

    def _end(self, test: str | None, outcome: Outcome) -> None:
        test = test or next(iter(self._running), None)
        # pytest-xdist's start lines end in a space, and are not found once that is stripped.
        if test is None or not (test in self._running or self._events.parallel):
            return
        observation = self._observe(test)
        observation.outcome = Outcome.SKIPPED if outcome is Outcome.SKIPPED else Outcome.UNKNOWN
        observation.reason, observation.ended_early = None, outcome is Outcome.FAILED
        if outcome is Outcome.FAILED:
            self._failed.add(test)
        self._set_running([each for each in self._running if each != test])


_TOOL = re.compile("|".join(TOOLS))

_TOOL_FLAG = re.compile(rf"--tool[= ]({_TOOL.pattern})")

_TOOL_OF_KIND = {
    Kind.RACE: "racecheck",
    Kind.BARRIER: "synccheck",
    Kind.UNINITIALIZED_READ: "initcheck",
    Kind.UNUSED_MEMORY: "initcheck",
    Kind.OTHER: None,
}


def tool_in_command(line: str) -> str | None:
    flag = _TOOL_FLAG.search(line)
    return flag[1] if flag else None


def infer_tool(session: Session, file_name: str) -> str | None:
    """From the kinds of its findings, else from the file's name."""
    kinds = (each.finding.record.kind for each in session.occurrences.values())
    tools = filter(None, (_TOOL_OF_KIND.get(kind, "memcheck") for kind in kinds))
    named = _TOOL.search(PurePath(file_name).name)
    # The tools with kinds of their own go first: any of them may also print an API error.
    return min(tools, key="memcheck".__eq__, default=named[0] if named else None)
