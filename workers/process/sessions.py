"""Cuts one stream of a saved log into runs of the sanitizer, whose tests may overlap."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from cudasan_batch.workers.frameworks import catch2, gtest, pytests
from cudasan_batch.workers.frameworks.base import Ended, Started, TestEvent
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.launches import Launch
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.checks import TOOLS
from cudasan_batch.workers.sanitizer.follow_on import is_fault
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import DEFAULT_PREFIX, TextParser

from .follower import Follower, Session, mark_unchecked, tests_at


@dataclass(frozen=True)
class Log:
    sessions: list[Session]
    gzipped: bytes
    lines_cut: int = 0
    #: Whether it has no output of the program, like a file of `--log-file` or `--save`.
    sanitizer_only: bool = False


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


# GoogleTest's and pytest's last lines.
_TESTS_OVER = re.compile(r"\[==========\] \d+ tests? from .* ran|\d (?:passed|failed).{0,80} in \d")

_SANITIZER = "(?:compute-sanitizer|cuda-memcheck)"

# What shells, `env`, `timeout`, Docker, Python, CTest and scripts say when they cannot start it.
_NOT_STARTED = re.compile(
    rf"{_SANITIZER}\W{{1,3}}(?:command |executable file |was |is )?not (?:found|recognized)"
    rf"|{_SANITIZER}\W{{1,3}}(?:No such file or directory|Permission denied|cannot execute)"
    r"|(?:not found:|No such file or directory:|(?:not|Unable to) find(?: executable:?)?)"
    rf" \S{{0,200}}{_SANITIZER}\W?\s*$"
)


def _failure_to_start(line: str) -> str | None:
    """Return the words in which a line says that the sanitizer could not be started."""
    if "compute-sanitizer" not in line and "cuda-memcheck" not in line:
        return None
    if "echo " in line:  # A job's log may list its script, with a message that was never printed.
        return None
    found = _NOT_STARTED.search(line)
    return found[0].strip() if found else None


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
        # Most lines report nothing, so each search comes after a cheap test for a substring.
        events: list[TestEvent] = []
        if ".py::" in line and (self.parallel or not running):
            test = _started_node_id(line, alone=self.parallel)
            if test:
                events.append(Started(test))
                running = [test]
        if " ] " in line or "<" in line or "##" in line:
            event = gtest.read_event(line) or pytests.read_event(line) or catch2.read_event(line)
            if event:
                events.append(event)
        if running and not self.parallel and "::" in running[0]:
            end = _END.search(line[-300:])
            if end:
                events.append(Ended(None, _PYTEST_OUTCOMES[end[1]]))
        return events


class SessionReader:
    """The parser's listener for one stream of a log. `sessions` is ready after `finish`."""

    def __init__(self) -> None:
        self.parser = TextParser(self)
        self.sessions: list[Session] = []
        self.has_program_output = False
        self._events = EventReader()
        #: The tool in the last command that the log echoed, which is the next session's tool.
        self._announced_tool: str | None = None
        self._begin_session()

    def _begin_session(self) -> None:
        self._session = Session()
        self.sessions.append(self._session)
        self._follower = Follower(self.parser, self._session)
        self._failed: set[str] = set()
        #: The notice that the cap on hazards has been reached.
        self._hazard_cap: str | None = None
        self._tests_over = False
        self._after_summary = False

    def _next_session(self) -> None:
        self.finish()
        self._begin_session()

    def _leave_ended_session(self) -> None:
        """What comes after the sanitizer's summary is no part of that run."""
        if self._after_summary:
            self._next_session()

    def output(self, line: str) -> None:
        if not self.has_program_output:
            self.has_program_output = line.strip() not in ("", DEFAULT_PREFIX)
        failure = _failure_to_start(line)
        if failure:
            self.parser.recognised = True
            self.notice(Notice.PROCESS_UNCHECKED, f"the sanitizer did not start: {failure}", None)
        if (" ran" in line or " in " in line) and not self._follower.running:
            self._tests_over = self._tests_over or _TESTS_OVER.search(line) is not None
        if "--tool" in line:
            self._announced_tool = _tool_in_command(line) or self._announced_tool
        for event in self._events.read(line, self._follower.running):
            if isinstance(event, Started):
                self._start(event.test)
            elif isinstance(event, Ended):
                self._end(event.test, event.outcome)

    def finding(self, finding: Finding, place: str | None) -> None:
        self._leave_ended_session()
        self._follower.add_finding(finding, place)

    def launch(self, launch: Launch, place: str | None) -> None:
        self._leave_ended_session()
        self._session.notices.add(Notice.REMARK)  # It shows that the sanitizer ran.
        self._follower.add_launch(launch, place)

    def notice(self, notice: Notice, text: str, place: str | None) -> None:
        if notice is Notice.BANNER:
            self._next_session()
            self._session.tool = self._announced_tool
            self._announced_tool = None
        elif notice is Notice.PROCESS_UNCHECKED:
            self._leave_ended_session()  # Under --quiet, this may be the next run's first word.
        elif notice is Notice.HAZARD_CAP:
            self._hazard_cap = text
        elif notice is Notice.DIED:
            self._judge_death(text, place)
        self._follower.add_notice(notice, text, place)
        self._session.tool = _TOOL_OF_HEADING.get(text.partition(":")[0], self._session.tool)
        if self._session.whole:
            self._after_summary = True
            self._follower.end_all()

    def _judge_death(self, text: str, place: str | None) -> None:
        """Unless a fault explains the program's death, no test of its session counts as checked."""
        affected = [*self._follower.observations_at(place), self._session.outside]
        if not any(observation.fault for observation in affected):
            for observation in affected:
                mark_unchecked(observation, text)

    def finish(self) -> None:
        """Settle the latest session, now that nothing more will come for it."""
        session = self._session
        for occurrence in session.occurrences.values():
            tests = tests_at(occurrence.test)
            if len(tests) > 1:
                occurrence.test = self._culprit(occurrence.finding, tests)
        for observation in session.tests.values():
            if not observation.fault:
                # Only a test whose end is missing has a reason.
                mark_unchecked(observation, observation.reason)
        if Notice.RETURNED_ERROR in session.notices and not self._explains_error():
            reason = "the program ended with an error, and the log does not show how far it got"
            mark_unchecked(session.outside, reason)
        if not session.whole:
            mark_unchecked(session.outside, "the log ends before the sanitizer's summary")

    def _explains_error(self) -> bool:
        """Tell whether the log shows where a program with a bad exit code stopped."""
        session = self._session
        if self._failed or Notice.FAULT in session.notices:
            return True
        if any(test.reason for test in session.tests.values()):  # That test never ended.
            return True
        return bool(session.tests) and self._tests_over

    def _culprit(self, finding: Finding, tests: Sequence[str]) -> str | None:
        """A device fault fails its test. Nothing else tells overlapping tests apart."""
        failed = [test for test in tests if test in self._failed]
        return failed[0] if len(failed) == 1 and is_fault(finding.record) else None

    def _start(self, test: str) -> None:
        self._leave_ended_session()
        parallel = self._events.parallel
        if parallel and test in self._session.tests:
            return  # pytest's list of warnings names tests in the same way.
        self._observe(test).reason = "the log does not show this test's end"
        self._tests_over = False
        self._follower.start(test, overlaps=parallel)

    def _end(self, test: str | None, outcome: Outcome) -> None:
        running = self._follower.running
        test = test or next(iter(running), None)
        # pytest-xdist's start lines end in a space, and are not found once that is stripped.
        if test is None or not (test in running or self._events.parallel):
            return
        self._leave_ended_session()
        observation = self._observe(test)
        observation.outcome = Outcome.SKIPPED if outcome is Outcome.SKIPPED else Outcome.UNKNOWN
        observation.reason = None
        observation.ended_early = outcome is Outcome.FAILED
        if outcome is Outcome.FAILED:
            self._failed.add(test)
        self._follower.end(test)

    def _observe(self, test: str) -> Observation:
        observation = self._session.tests.setdefault(test, Observation(Outcome.UNKNOWN))
        # The cap is not known to start afresh with each launch.
        mark_unchecked(observation, self._hazard_cap)
        return observation


_TOOL = re.compile("|".join(TOOLS))

_TOOL_FLAG = re.compile(rf"--tool[= ]({_TOOL.pattern})")

_TOOL_OF_HEADING = {"RACECHECK SUMMARY": "racecheck"}

#: Most kinds are the default tool's. These are another tool's, or say nothing of the tool.
_DEFAULT_TOOL = "memcheck"
_TOOL_OF_KIND = {
    Kind.RACE: "racecheck",
    Kind.BARRIER: "synccheck",
    Kind.UNINITIALIZED_READ: "initcheck",
    Kind.UNUSED_MEMORY: "initcheck",
    Kind.OTHER: None,
}


def _tool_in_command(line: str) -> str | None:
    flag = _TOOL_FLAG.search(line)
    return flag[1] if flag else None


def infer_tool(session: Session, file_name: str) -> str | None:
    """Tell a session's tool from the kinds of its findings, or else from the name of its file."""
    kinds = [each.finding.record.kind for each in session.occurrences.values()]
    # The tools with kinds of their own go first, since any of them may also print an API error.
    for kind in kinds:
        if tool := _TOOL_OF_KIND.get(kind):
            return tool
    if any(kind not in _TOOL_OF_KIND for kind in kinds):
        return _DEFAULT_TOOL
    named = _TOOL.search(PurePath(file_name).name)
    return named[0] if named else None
