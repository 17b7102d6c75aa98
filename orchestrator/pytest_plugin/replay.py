"""Gives pytest the reports of tests that ran in other processes, as pytest-xdist does.

The terminal, `--junitxml`, `--lf`, `-x` and the exit code all follow from those reports.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import pytest

from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.python.hook import cudasan_saved_reports

from .messages import Decision, End, Showing

#: What is wrong with the run as a whole is reported as a test of this name.
_THE_RUN = "cudasan-batch"

_Phase = Literal["setup", "call", "teardown"]


@dataclass(frozen=True)
class _Crash:
    message: str

    def __str__(self) -> str:
        return self.message


class _FailureText:
    """pytest prints this in place of a traceback, and takes its one line from `reprcrash`."""

    def __init__(self, summary: str, text: str) -> None:
        self.reprcrash = _Crash(summary)
        self._text = text or summary

    def __str__(self) -> str:
        return self._text

    def toterminal(self, writer: Any) -> None:
        writer.line(self._text)


@dataclass(frozen=True)
class _Subject:
    """Makes the reports of one test."""

    nodeid: str
    location: tuple[str, int | None, str]
    keywords: Mapping[str, Literal[1]]
    #: What plugins have added to the test's own reports, and may expect on each of ours.
    additions: Mapping[str, Any] = field(default_factory=dict)

    def report(
        self, when: _Phase, outcome: Any = "passed", longrepr: Any = None, **more: Any
    ) -> pytest.TestReport:
        report = pytest.TestReport(
            self.nodeid, self.location, self.keywords, outcome, longrepr, when, **more
        )
        for name, value in self.additions.items():
            vars(report).setdefault(name, value)
        return report


def _additions_to(ran: Sequence[pytest.TestReport]) -> dict[str, Any]:
    """Return the attributes that all of a test's reports have. `wasxfail` would excuse a defect."""
    if not ran:
        return {}
    shared = (name for name in vars(ran[-1]) if all(hasattr(each, name) for each in ran))
    return {name: getattr(ran[-1], name) for name in shared if name != "wasxfail"}


def _own_reports(
    subject: _Subject, decision: Decision, ran: Sequence[pytest.TestReport]
) -> list[pytest.TestReport]:
    """Make the reports of a test whose own do not tell its verdict. They keep its output."""
    subject = replace(subject, additions=_additions_to(ran))
    last = ran[-1] if ran else None
    kept: dict[str, Any] = {
        "sections": list(last.sections) if last else [],
        "user_properties": last.user_properties if last else [],
    }
    own_failure = next((each for each in ran if each.failed), None)
    if own_failure:
        kept["sections"].insert(0, ("The test's own failure", own_failure.longreprtext))

    def main(when: _Phase, outcome: str, longrepr: object = None, **more: str) -> pytest.TestReport:
        return subject.report(when, outcome, longrepr, duration=decision.seconds, **kept, **more)

    failure = _FailureText(decision.summary, decision.text)
    teardown = subject.report("teardown", **kept)
    if decision.showing is Showing.ERROR:  # To pytest, an error is a failure outside the call.
        return [main("setup", "failed", failure), teardown]
    if decision.showing is Showing.EXCUSED:
        call = main("call", "skipped", failure, wasxfail=decision.summary)
    elif decision.showing is Showing.FAILURE or decision.outcome is Outcome.FAILED:
        call = main("call", "failed", failure)
    elif decision.outcome is Outcome.SKIPPED:
        file, line, _ = subject.location
        call = main("call", "skipped", (file, (line or 0) + 1, decision.summary))
    else:
        call = main("call", "passed")
    return [subject.report("setup"), call, teardown]


def _print_output(ran: Sequence[pytest.TestReport]) -> None:
    """Under `-s`, a test's output is printed, and is no part of its reports."""
    sys.stdout.write(ran[-1].capstdout)
    sys.stderr.write(ran[-1].capstderr)
    for report in ran:
        report.sections = [each for each in report.sections if "Captured std" not in each[0]]


class Replay:
    def __init__(
        self, session: pytest.Session, items: Mapping[str, pytest.Item], saved: Path
    ) -> None:
        self._session = session
        self._saved = saved
        #: The items that have not been reported, by the names of their tests.
        self._waiting = dict(items)
        self._positions = {test: position for position, test in enumerate(items)}

    @property
    def _must_stop(self) -> bool:
        return bool(self._session.shouldfail or self._session.shouldstop)

    def report(self, decisions: Sequence[Decision]) -> None:
        for decision in sorted(decisions, key=lambda each: self._positions.get(each.test, 0)):
            if self._must_stop:
                return
            item = self._waiting.pop(decision.test, None)
            if item:
                subject = _Subject(item.nodeid, item.location, dict.fromkeys(item.keywords, 1))
                self._log(item.ihook, subject, self._reports(subject, decision))

    def conclude(self, end: End) -> None:
        """See to it that pytest passes only if the run has, and every test has a result."""
        missing = "the sweep ended without a result for this test"
        self.report(
            [Decision(test, Showing.ERROR, Outcome.NOT_RUN, missing) for test in self._waiting]
        )
        is_unexplained = not end.passed and not self._session.testsfailed
        if self._must_stop or not (end.trouble or is_unexplained):
            return
        text = end.trouble or "\n".join(end.lines)
        decision = Decision(_THE_RUN, Showing.ERROR, Outcome.NOT_RUN, text.partition("\n")[0], text)
        subject = _Subject(_THE_RUN, (_THE_RUN, None, "the run as a whole"), {})
        self._session.testscollected += 1  # pytest's percentage is taken from this.
        self._log(self._session.ihook, subject, _own_reports(subject, decision, []))

    def _reports(self, subject: _Subject, decision: Decision) -> list[pytest.TestReport]:
        config = self._session.config
        ran = cudasan_saved_reports.take(config, str(self._saved), decision.test, decision.outcome)
        if ran and config.getoption("capture", None) == "no":
            _print_output(ran)
        if ran and decision.showing is Showing.AS_IT_RAN:
            return ran
        return _own_reports(subject, decision, ran)

    def _log(self, hook: Any, subject: _Subject, reports: Sequence[pytest.TestReport]) -> None:
        hook.pytest_runtest_logstart(nodeid=subject.nodeid, location=subject.location)
        for report in reports:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=subject.nodeid, location=subject.location)
