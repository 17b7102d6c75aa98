"""The tests that a run may choose from, what each would cost, and why one is chosen."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from cudasan_batch.queries.history.changes import open_tests
from cudasan_batch.queries.read.past_tests import PastTests
from cudasan_batch.queries.read.timings import recent_tunings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow, TuningRow

from .timings import TRUSTED_RUNS, Rate, SuiteHistory, rate_of
from .work import SuiteKey, Work


class Reason(StrEnum):
    """Each is a phrase that can follow a number of tests."""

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
    #: Such as the kernel or the file.
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class Candidates:
    def __init__(self, work: Sequence[Work], store: Store, runs: Sequence[RunRow]) -> None:
        """`runs` are the history to go by, oldest first."""
        own = [each for each in work if not each.unrecorded]
        #: By number.
        self.work = [each for each in own for _ in each.tests]
        self.names = [test for each in own for test in each.tests]
        #: The numbers of each piece of work, fixtures that already have their results aside.
        self.numbers: dict[Work, range] = {}
        for each in own:
            start = next(reversed(self.numbers.values()), range(0)).stop
            self.numbers[each] = range(start, start + len(each.tests))
        listed = [(each.tool, each.suite, each.tests) for each in own]
        self.past = PastTests(store, runs, listed, open_tests(store, runs))
        self.last = self.past.last
        self._tunings: dict[SuiteKey, list[TuningRow]] = defaultdict(list)
        for tuning in recent_tunings(store, TRUSTED_RUNS):
            self._tunings[tuning.suite, tuning.tool].append(tuning)
        timed: dict[SuiteKey, list[float]] = defaultdict(list)
        for each, numbers in self.numbers.items():
            timed[each.key] += filter(None, self.last.seconds[numbers.start : numbers.stop])
        #: The mean seconds of each suite that has any.
        self.usual = {key: statistics.fmean(each) for key, each in timed.items() if each}
        keys = {each.key for each in work}
        self._rates = {key: rate_of(self._tunings[key]) for key in keys}

    def __len__(self) -> int:
        return len(self.names)

    def rate(self, work: Work) -> Rate:
        return self._rates[work.key]

    def seconds(self, number: int) -> float | None:
        """Its own, or else what is usual in its suite."""
        return self.last.seconds[number] or self.usual.get(self.work[number].key)

    def cost(self, number: int, seconds: float | None = None) -> float:
        """In seconds of a whole GPU. `seconds` stands in where history has none."""
        work = self.work[number]
        return self.rate(work).cost(work, self.seconds(number) or seconds or 0)

    def history(self, work: Work, numbers: Iterable[int]) -> SuiteHistory:
        """What the scheduler needs to know of these tests of it."""
        history = SuiteHistory(tunings=self._tunings[work.key])
        for number in numbers:
            name = self.names[number]
            if seconds := self.seconds(number):
                history.seconds[name] = seconds
            if self.last.had_findings[number]:
                history.had_findings.add(name)
            if self.last.ended_process[number]:
                history.ended_process.add(name)
        return history
