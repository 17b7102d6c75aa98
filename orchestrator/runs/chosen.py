"""Gives a sweep with `--changed` or `--budget` its tests, and says what part of them it ran."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.events import TestsDecided
from cudasan_batch.orchestrator.judge.facts import TestFacts
from cudasan_batch.orchestrator.plan.candidates import Reason
from cudasan_batch.orchestrator.plan.choice import Choice
from cudasan_batch.orchestrator.plan.pacing import Pacing, Slices
from cudasan_batch.orchestrator.plan.plan import Plan
from cudasan_batch.orchestrator.plan.timings import SuiteHistory
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.queries.store.records import ChosenCount, RunRow
from cudasan_batch.workers.model.note import Note, NoteKind

#: A hang must show as a time-out before the budget ends, or it would only be left out. So a test
#: gets half of the budget, but at least a minute, and at least four times its usual duration.
_SHORTEST_TIMEOUT = 60
_TIMES_USUAL_DURATION = 4


def _timeout_within(budget: float, history: SuiteHistory) -> float:
    longest_usual = max(history.seconds.values(), default=0)
    return max(budget / 2, _SHORTEST_TIMEOUT, _TIMES_USUAL_DURATION * longest_usual)


def _solo_seconds(facts: TestFacts) -> float:
    return max((attempt.solo_seconds or 0 for attempt in facts.counted), default=0)


class ChosenTests:
    """Hands out the chosen tests. A test is known by its number among the choice's candidates."""

    def __init__(
        self,
        choice: Choice,
        work: Sequence[Work],
        gpus: int,
        budget: float | None,
        seconds_left: Callable[[], float],
    ) -> None:
        self.choice = choice
        self._candidates = choice.tests
        self._budget = budget
        self._seconds_left = seconds_left
        self._pacing = Pacing(choice, gpus)
        self._slices = Slices(work, choice.tests)
        #: Whether the GPUs have room that the tests taken so far cannot use.
        self.spare_room = False
        self._taken_before = False
        #: The numbers of the tests that have been taken and are not decided yet.
        self._undecided: dict[Work, dict[str, int]] = {}
        self._decided_by_reason: Counter[Reason] = Counter()
        self._decided_by_suite: Counter[str] = Counter()
        #: The suites with a decided test that used CUDA when it last ran.
        self._used_cuda: set[str] = set()

    def take(self) -> list[SuiteQueue]:
        """Return the next queues. If there are none while nothing runs, there never will be."""
        numbers = self._next_numbers()
        if not numbers:
            return []
        wanted = self._slices.with_fixtures(numbers)
        return [
            self._queue(whole, sliced, wanted[whole])
            for whole, sliced in self._slices.cut(wanted).items()
        ]

    def _next_numbers(self) -> list[int]:
        if self._budget:
            return self._pacing.take(self._seconds_left(), self.spare_room)
        if self._taken_before:  # Without a budget, all tests are taken at once.
            return []
        self._taken_before = True
        return list(self.choice.chosen)

    def _queue(self, whole: Work, sliced: Work, numbers: list[int]) -> SuiteQueue:
        history = self._candidates.history(whole, numbers)
        if self._budget:
            timeout = min(sliced.checks.timeout, _timeout_within(self._budget, history))
            sliced.checks = replace(sliced.checks, timeout=timeout)
        self._undecided[sliced] = {self._candidates.names[number]: number for number in numbers}
        return SuiteQueue(sliced, history)

    def on_decided(self, event: TestsDecided) -> None:
        work = event.work
        undecided = self._undecided.get(work, {})
        for test, facts in event.tests.items():
            number = undecided.pop(test, None)
            if number is None:
                continue
            self._pacing.decided(number, _solo_seconds(facts))
            if not work.unrecorded:
                self._count(work.suite, number)

    def _count(self, suite: str, number: int) -> None:
        why = self.choice.chosen.get(number)
        self._decided_by_reason[why.reason if why else Reason.FIXTURE] += 1
        self._decided_by_suite[suite] += 1
        if self._candidates.last.used_cuda[number]:
            self._used_cuda.add(suite)

    @property
    def decided(self) -> int:
        return self._decided_by_suite.total()

    @property
    def exempt(self) -> set[str]:
        """The suites of which only some tests ran, and none that is known to use the GPU."""
        listed: Counter[str] = Counter()
        for work, numbers in self._candidates.numbers.items():
            listed[work.suite] += len(numbers)
        ran_in_part = listed - self._decided_by_suite
        return ran_in_part.keys() - self._used_cuda

    def notes(self, *, finished: bool) -> Iterator[Note]:
        yield from self.choice.notes
        if self._pacing.too_long:
            yield Note(NoteKind.TOO_LONG_FOR_BUDGET, number=self._pacing.too_long)
        if not (finished and self._budget):
            return
        chosen = Counter(why.reason for why in self.choice.chosen.values())
        missed = chosen - self._decided_by_reason
        if self.choice.needs_all and missed:
            yield Note(NoteKind.CHANGE_OVER_BUDGET, f"{missed.total():,}", number=chosen.total())
        elif missed[Reason.KERNELS]:
            how_many = f"{missed[Reason.KERNELS]:,}"
            yield Note(NoteKind.KERNELS_OVER_BUDGET, how_many, number=chosen[Reason.KERNELS])

    def with_counts(self, run: RunRow, plan: Plan, results: int) -> RunRow:
        """Return the run's row with how many tests it left out, and why it has the others."""
        # What an interrupted `--changed` has not run is still planned.
        planned = results if self._budget else plan.size
        before_resuming = Counter({Reason(each.reason): each.results for each in run.chosen or ()})
        counts = self._decided_by_reason + before_resuming
        return replace(
            run,
            planned=planned,
            left_out=plan.size + plan.withheld - planned,
            chosen=[
                ChosenCount(reason=each, results=counts[each]) for each in Reason if counts[each]
            ],
            changed_since=self.choice.since,
        )
