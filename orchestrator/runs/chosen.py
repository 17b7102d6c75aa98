"""Gives a sweep with `--changed` or `--budget` its tests, and says what part of them it ran."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.events import TestsDecided
from cudasan_batch.orchestrator.judge.facts import TestFacts
from cudasan_batch.orchestrator.plan.candidates import Reason
from cudasan_batch.orchestrator.plan.choice import Choice
from cudasan_batch.orchestrator.plan.pacing import Pacing, Slices
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.queries.store.records import ChosenCount
from cudasan_batch.workers.model.note import Note, NoteKind

#: A hang must show as a time-out before the budget ends, or it would only be left out. So a test
#: gets half of the budget, but at least a minute, and this many times its usual seconds.
_SHORTEST_TIMEOUT, _TIMES_USUAL = 60, 4


def _solo_seconds(facts: TestFacts) -> float:
    return max((attempt.solo_seconds or 0 for attempt in facts.counted), default=0)


class ChosenTests:
    def __init__(
        self,
        choice: Choice,
        work: Sequence[Work],
        gpus: int,
        budget: float | None,
        seconds_left: Callable[[], float],
    ) -> None:
        self.choice, self._tests = choice, choice.tests
        self._budget, self._seconds_left = budget, seconds_left
        self._pacing, self._slices = Pacing(choice, gpus), Slices(work, choice.tests)
        #: Whether the GPUs have room that the tests taken so far cannot use.
        self.spare_room = False
        self._unpaced = [] if budget else list(choice.chosen)
        #: The numbers of the tests that are not decided yet.
        self._open: dict[Work, dict[str, int]] = {}
        self._reasons: Counter[Reason] = Counter()
        self._ran: Counter[str] = Counter()
        self._used_cuda: set[str] = set()

    def take(self) -> list[SuiteQueue]:
        """If nothing is running and this gives none, it never will."""
        numbers, self._unpaced = self._unpaced, []
        if self._budget:
            numbers = self._pacing.take(self._seconds_left(), self.spare_room)
        wanted, queues = self._slices.with_fixtures(numbers) if numbers else {}, []
        for work, part in self._slices.cut(wanted).items():
            history = self._tests.history(work, wanted[work])
            if self._budget:
                usual = _TIMES_USUAL * max(history.seconds.values(), default=0)
                longest = max(self._budget / 2, _SHORTEST_TIMEOUT, usual)
                part.checks = replace(part.checks, timeout=min(part.checks.timeout, longest))
            self._open[part] = {self._tests.names[number]: number for number in wanted[work]}
            queues.append(SuiteQueue(part, history))
        return queues

    def on_decided(self, event: TestsDecided) -> None:
        numbers = self._open.get(event.work, {})
        for test, state in event.tests.items():
            if (number := numbers.pop(test, None)) is None:
                continue
            self._pacing.decided(number, _solo_seconds(state))
            if not event.work.unrecorded:
                why = self.choice.chosen.get(number)
                self._reasons[why.reason if why else Reason.FIXTURE] += 1
                self._ran[event.work.suite] += 1
                if self._tests.last.used_cuda[number]:
                    self._used_cuda.add(event.work.suite)

    @property
    def decided(self) -> int:
        return self._ran.total()

    @property
    def exempt(self) -> set[str]:
        """Suites of which only a part ran, and none of it is known to use the GPU."""
        listed: Counter[str] = Counter()
        for work, numbers in self._tests.numbers.items():
            listed[work.suite] += len(numbers)
        return {suite for suite in listed - self._ran if suite not in self._used_cuda}

    def notes(self, finished: bool) -> Iterator[Note]:
        yield from self.choice.notes
        if long := self._pacing.too_long:
            yield Note(NoteKind.TOO_LONG_FOR_BUDGET, number=long)
        needed = sum(why.reason is Reason.KERNELS for why in self.choice.chosen.values())
        if finished and (missed := needed - self._reasons[Reason.KERNELS]):
            yield Note(NoteKind.KERNELS_OVER_BUDGET, number=missed)

    def counts(self, before: Sequence[ChosenCount]) -> list[ChosenCount]:
        """With those from before a `resume`."""
        reasons = self._reasons + Counter({Reason(each.reason): each.results for each in before})
        return [ChosenCount(reason=each, results=reasons[each]) for each in Reason if reasons[each]]
