"""Cuts one stream of a saved log into runs of the sanitizer, whose tests may overlap."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from cudasan_batch.workers.frameworks.base import Ended, Started
from cudasan_batch.workers.frameworks.reasons import as_reason
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.launches import Launch
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.checks import TOOLS
from cudasan_batch.workers.sanitizer.follow_on import is_fault
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import DEFAULT_PREFIX, TextParser

from .follower import Follower, Session, mark_unchecked, tests_at
from .logged_events import Explained, LoggedEvents


@dataclass(frozen=True)
class Log:
    sessions: list[Session]
    gzipped: bytes
    lines_cut: int = 0
    #: Whether it has no output of the program, like a file of `--log-file` or `--save`.
    sanitizer_only: bool = False


_NO_END = "the log does not show this test's end"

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


class SessionReader:
    """The parser's listener for one stream of a log. `sessions` is ready after `finish`."""

    def __init__(self, secrets: Sequence[str] = ()) -> None:
        self._secrets = Secrets(unnamed=secrets)
        self.parser = TextParser(self)
        self.sessions: list[Session] = []
        self.has_program_output = False
        self._events = LoggedEvents()
        #: The tool in the last command that the log echoed, which is the next session's tool.
        self._announced_tool: str | None = None
        self._begin_session()

    def _begin_session(self) -> None:
        self._session = Session()
        self.sessions.append(self._session)
        self._follower = Follower(self.parser, self._session)
        self._failed: set[str] = set()
        self._unended: set[str] = set()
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
                self._end(event)
            elif isinstance(event, Explained):
                self._explain(event)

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
        for test in self._unended:
            if not session.tests[test].fault:
                mark_unchecked(session.tests[test], _NO_END)
        if Notice.RETURNED_ERROR in session.notices and not self._explains_error():
            reason = "the program ended with an error, and the log does not show how far it got"
            mark_unchecked(session.outside, reason)
        if not session.whole:
            mark_unchecked(session.outside, "the log ends before the sanitizer's summary")

    def _explains_error(self) -> bool:
        """Tell whether the log shows where a program with a bad exit code stopped."""
        session = self._session
        if self._failed or self._unended or Notice.FAULT in session.notices:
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
        observation = self._observe(test)
        observation.reason = _NO_END
        observation.ended_early = False
        self._unended.add(test)
        self._tests_over = False
        self._follower.start(test, overlaps=parallel)

    def _end(self, ended: Ended) -> None:
        outcome = ended.outcome
        running = self._follower.running
        test = ended.test or next(iter(running), None)
        # pytest-xdist's start lines end in a space, and are not found once that is stripped.
        if test is None or not (test in running or self._events.parallel):
            return
        self._leave_ended_session()
        observation = self._observe(test)
        observation.outcome = Outcome.SKIPPED if outcome is Outcome.SKIPPED else Outcome.UNKNOWN
        reason = None if outcome is Outcome.PASSED else ended.reason
        observation.reason = as_reason(reason, self._secrets)
        observation.ended_early = outcome is Outcome.FAILED
        if outcome is Outcome.FAILED:
            self._failed.add(test)
        self._unended.discard(test)
        self._follower.end(test)

    def _explain(self, failure: Explained) -> None:
        if failure.test in self._failed:
            observation = self._session.tests[failure.test]
            observation.reason = observation.reason or as_reason(failure.reason, self._secrets)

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
