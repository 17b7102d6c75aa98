"""Follows the tests in the sanitizer's output, whether that comes from a process or from a log."""

from dataclasses import dataclass, field

from cudasan_batch.workers.model.attempt import Observation, Occurrence
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.launches import Launch, with_launch
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import TextParser

#: A place is the names of the running tests, joined by this. It is None where no test runs.
_SEPARATOR = "\0"


def tests_at(place: str | None) -> list[str]:
    return place.split(_SEPARATOR) if place else []


def mark_unchecked(observation: Observation, reason: str | None) -> None:
    """Give a reason why a defect may have been missed. The first reason is the one that stays."""
    observation.unchecked_reason = observation.unchecked_reason or reason


@dataclass
class Session:
    """One run of the sanitizer, or a stretch of a log in which tests ran without it."""

    #: The tool, where a log tells it.
    tool: str | None = None
    #: The tests, in the order in which they started.
    tests: dict[str, Observation] = field(default_factory=dict)
    #: What happened outside any test. Its `unchecked_reason` holds for every test.
    outside: Observation = field(default_factory=lambda: Observation(Outcome.UNKNOWN))
    occurrences: dict[tuple[object, ...], Occurrence] = field(default_factory=dict)
    notices: set[Notice] = field(default_factory=set)

    @property
    def whole(self) -> bool:
        """Whether the sanitizer printed its last line."""
        return Notice.SUMMARY in self.notices or Notice.NO_CUDA in self.notices

    @property
    def sanitized(self) -> bool:
        """Whether the sanitizer printed anything."""
        return bool(self.notices or self.occurrences)


class Follower:
    """Keeps track of the running tests, and files what the sanitizer prints under them.

    The parser is told the current place. It hands each record back with the place at which that
    record began, since a test may end before its last record does.
    """

    def __init__(self, parser: TextParser, session: Session) -> None:
        self.session = session
        self._parser = parser
        self._set_running([])

    def _set_running(self, tests: list[str]) -> None:
        self.running = tests
        self._parser.place = _SEPARATOR.join(tests) or None

    def start(self, test: str, *, overlaps: bool = False) -> Observation:
        """Start a test. It replaces the running tests, unless it overlaps with them."""
        observation = self.session.tests.get(test)
        if observation is None:
            observation = self.session.tests[test] = Observation()
        self._set_running([*self.running, test] if overlaps else [test])
        return observation

    def end(self, test: str) -> None:
        self._set_running([each for each in self.running if each != test])

    def end_all(self) -> None:
        self._set_running([])

    def observation_at(self, place: str | None) -> Observation:
        """Return the observation of the one test at a place, or else the one outside all tests."""
        return self.session.tests.get(place or "", self.session.outside)

    def observations_at(self, place: str | None) -> list[Observation]:
        """Return the observation of each test at a place, or else the one outside all tests."""
        tests = self.session.tests
        return [tests[test] for test in tests_at(place) if test in tests] or [self.session.outside]

    def add_finding(
        self, finding: Finding, place: str | None, body: str | None = None, *, counts: bool = True
    ) -> tuple[Occurrence, bool]:
        """Return the occurrence that a record belongs to, and whether that occurrence is new.

        `body` is the test function on the record's host stack. A repeat adds to the count only if
        it `counts`.
        """
        key = (place, body, finding.site)
        occurrence = self.session.occurrences.get(key)
        if occurrence is None:
            occurrence = self.session.occurrences[key] = Occurrence(finding, place)
            return occurrence, True
        occurrence.finding = occurrence.finding.or_nearer(finding)
        if counts:
            occurrence.count += 1
        return occurrence, False

    def add_launch(self, launch: Launch, place: str | None) -> None:
        observation = self.observation_at(place)
        observation.launches = with_launch(observation.launches, launch)

    def add_notice(self, notice: Notice, text: str, place: str | None) -> None:
        self.session.notices.add(notice)
        if notice is Notice.FAULT:
            for observation in self.observations_at(place):
                observation.fault = observation.fault or text
        elif notice is Notice.PROCESS_UNCHECKED:
            mark_unchecked(self.session.outside, text)
        elif notice.is_loss:
            for observation in self.observations_at(place):
                mark_unchecked(observation, text)
