"""The tests that a run may choose from, what each would cost, and why one is chosen."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from cudasan_batch.queries.history.changes import open_tests
from cudasan_batch.queries.read.past_tests import ListedTests, PastTests
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .timings import SuiteEstimate, SuiteHistory, estimate_suite, load_tunings
from .work import SuiteKey, Work


class Reason(StrEnum):
    """Why a test is chosen. Each value is a phrase that can follow a number of tests."""

    KERNEL_CHANGED = "with a changed kernel"
    FILE_CHANGED = "in a changed file"
    NO_RECORD = "with no record of launches"
    CANNOT_TELL = "that a change may touch"
    OPEN_DEFECT = "with an open defect"
    NOT_CHECKED = "not checked before"
    KERNELS = "to launch every kernel"
    SHAPES = "for more launch shapes"
    LONGEST_UNCHECKED = "longest unchecked"
    FIXTURE = "needed as a fixture"


class Why(NamedTuple):
    reason: Reason
    #: What the reason is about, such as the kernel or the file.
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class Candidates:
    """There may be a million tests, so each is known by its number, which indexes plain lists."""

    def __init__(self, work: Sequence[Work], store: Store, runs: Sequence[RunRow]) -> None:
        """`runs` are the history to go by, oldest first."""
        #: The name of each test, and the work that it belongs to.
        self.names: list[str] = []
        self.work: list[Work] = []
        #: The numbers of each work's tests. Fixtures that already have their results have none.
        self.numbers: dict[Work, range] = {}
        for each in work:
            if not each.unrecorded:
                first = len(self.names)
                self.names.extend(each.tests)
                self.work.extend(each for _ in each.tests)
                self.numbers[each] = range(first, len(self.names))
        listed = [ListedTests(each.tool, each.suite, each.tests) for each in self.numbers]
        self.past = PastTests(store, runs, listed, open_tests(store, runs))
        self.last = self.past.last
        self._tunings = load_tunings(store)
        seconds = self._seconds_by_suite()
        keys = {each.key for each in work}
        self._estimates = {key: estimate_suite(seconds[key], self._tunings[key]) for key in keys}

    def _seconds_by_suite(self) -> defaultdict[SuiteKey, list[float]]:
        by_suite: defaultdict[SuiteKey, list[float]] = defaultdict(list)
        for work, numbers in self.numbers.items():
            last_seconds = self.last.seconds[numbers.start : numbers.stop]
            by_suite[work.key] += [seconds for seconds in last_seconds if seconds is not None]
        return by_suite

    def __len__(self) -> int:
        return len(self.names)

    @property
    def lack_launch_records(self) -> bool:
        """Whether there are tests, and no earlier run recorded the launches of any of them."""
        return bool(self.names) and all(each is None for each in self.last.recorded)

    def estimate(self, number: int) -> SuiteEstimate:
        """Return the estimate of a test's suite."""
        return self._estimates[self.work[number].key]

    def seconds(self, number: int) -> float | None:
        """Return how long a test will take, or None if its suite has no history."""
        return self.estimate(number).test_seconds(self.last.seconds[number])

    def cost(self, number: int, default_seconds: float = 0) -> float:
        """Return a test's cost. `default_seconds` is its time if its suite has no history."""
        estimate = self.estimate(number)
        seconds = estimate.test_seconds(self.last.seconds[number])
        if seconds is None:
            seconds = default_seconds
        return estimate.test_cost(self.work[number], seconds)

    def history(self, work: Work, numbers: Iterable[int]) -> SuiteHistory:
        """Return what the scheduler needs to know about these tests of `work`."""
        history = SuiteHistory(tunings=self._tunings[work.key])
        for number in numbers:
            history.add(
                self.names[number],
                self.seconds(number),
                had_findings=self.last.had_findings[number],
                ended_process=self.last.ended_process[number],
            )
        return history
