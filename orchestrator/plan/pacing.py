"""Decides how many of the chosen tests a budget takes on next. It reads no clock.

No estimate is good enough to be trusted for a whole budget. So tests are taken on in slices. A
slice fills half of the time that is left, at the speed so far, and the next is taken on when half
of it is done.

The scheduler orders a slice by time alone. So the essential tests share no slice with the others,
which wait for room that the essential tests cannot use. With both in one slice, a budget on CuPy
ran 461 of the others and missed 24 kernels.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.workers.model.test import with_fixtures

from .candidates import Candidates
from .choice import Choice
from .timings import SuiteEstimate
from .work import SuiteKey, Work

#: A slice fills this share of the time that is left.
_SLICE_SHARE = 0.5

#: A short budget has time for only one round of process starts, and the kernels must be in it.
_ESSENTIAL_SLICE_SHARE = 0.8

#: A suite with no history has this many tests taken on, and as many more for each that ends.
_SAMPLE_TESTS = 8

#: The speed that history predicts counts for as much as this many seconds of the run itself.
_HISTORY_SECONDS = 5

#: A test is taken on only if it would end in time even at this many times its usual seconds.
_SAFETY_FACTOR = 2


def fits(estimate: SuiteEstimate, test_seconds: float, seconds_left: float) -> bool:
    return estimate.startup + _SAFETY_FACTOR * test_seconds <= seconds_left


@dataclass
class _Sample:
    """What this run has shown of a suite that has no history."""

    taken: int = 0
    ended: int = 0
    seconds: float = 0

    @property
    def mean_seconds(self) -> float:
        return self.seconds / max(1, self.ended)

    @property
    def is_full(self) -> bool:
        return self.taken >= _SAMPLE_TESTS * (1 + self.ended)


class Pacing:
    def __init__(self, choice: Choice, gpus: int) -> None:
        self._tests = choice.tests
        self._gpus = gpus
        self._waiting = deque(choice.chosen)
        #: How many of the waiting tests are essential. It is below 0 once others have been taken.
        self._essential_left = choice.essential
        #: The estimated cost of each test that has been taken on and is not decided.
        self._undecided: dict[int, float] = {}
        self._decided_cost = 0.0
        self._decided_since_last_slice = False
        #: The seconds that were left when the first slice was taken.
        self._total_seconds = 0.0
        self._samples: dict[SuiteKey, _Sample] = defaultdict(_Sample)
        #: How many tests were passed over because not even the whole budget has time for them.
        self.too_long = 0

    def _sample_of(self, number: int) -> _Sample | None:
        if self._tests.estimate(number).usual_seconds is None:
            return self._samples[self._tests.work[number].key]
        return None

    def decided(self, number: int, seconds: float) -> None:
        self._decided_since_last_slice = True
        cost = self._undecided.pop(number, None)
        if cost is None:  # A fixture may run without having been taken on.
            return
        if sample := self._sample_of(number):
            sample.ended += 1
            sample.seconds += seconds
            cost = self._tests.cost(number, default_seconds=seconds)
        self._decided_cost += cost

    def take(self, left: float, spare_room: bool) -> list[int]:
        """Return the numbers of the tests to take on, when the budget has `left` seconds to go.

        If this returns none while no test is undecided, it will never return any.
        """
        if not self._waiting:
            return []
        essentials_just_taken = self._essential_left == 0
        worth_a_look = spare_room if essentials_just_taken else self._decided_since_last_slice
        if self._undecided and not worth_a_look:
            return []
        self._decided_since_last_slice = False
        self._total_seconds = self._total_seconds or left
        speed = self._speed(elapsed=self._total_seconds - left)
        load = sum(self._undecided.values())
        half_a_slice = speed * left * _SLICE_SHARE / 2
        if self._undecided and not essentials_just_taken and load > half_a_slice:
            return []
        return list(self._slice(left, speed, load))

    def _speed(self, elapsed: float) -> float:
        """Return the estimated cost that the sweep gets through in a second."""
        predicted_cost = self._gpus * _HISTORY_SECONDS
        return (self._decided_cost + predicted_cost) / (elapsed + _HISTORY_SECONDS)

    def _slice(self, left: float, speed: float, load: float) -> Iterator[int]:
        """Take on waiting tests. `load` is the cost of those that are already undecided."""
        started: set[Work] = set()
        while self._waiting:
            number = self._waiting[0]
            work = self._tests.work[number]
            estimate = self._tests.estimate(number)
            sample = self._sample_of(number)
            seconds = sample.mean_seconds if sample else self._tests.seconds(number) or 0
            if fits(estimate, seconds, left):
                cost = estimate.test_cost(work, seconds)
                if work not in started:
                    cost += estimate.start_cost
                share = _ESSENTIAL_SLICE_SHARE if self._essential_left > 0 else _SLICE_SHARE
                if self._undecided and load + cost > share * speed * (left - estimate.startup):
                    return
                if sample:
                    if sample.is_full:
                        return
                    sample.taken += 1
                self._undecided[number] = cost
                load += cost
                started.add(work)
                yield number
            elif not fits(estimate, seconds, self._total_seconds):
                self.too_long += 1
            self._waiting.popleft()
            self._essential_left -= 1
            if self._essential_left == 0 and self._undecided:
                return


def _is_fixture(work: Work) -> bool:
    return bool(work.constraints.sets_up or work.constraints.cleans_up)


class Slices:
    """Turns the tests of a slice into new work, with the CTest fixtures that they need."""

    def __init__(self, work: Sequence[Work], tests: Candidates) -> None:
        self._tests = tests
        # The work of one CTest directory that has to do with fixtures shares one affinity.
        self._fixture_groups: dict[tuple[int, str], list[Work]] = defaultdict(list)
        for each in work:
            if each.affinity:
                self._fixture_groups[id(each.affinity), each.tool].append(each)
        self._fixtures_run: set[Work] = set()
        #: The work of earlier slices, by the id of its affinity.
        self._earlier: dict[int, list[Work]] = defaultdict(list)

    def with_fixtures(self, numbers: Iterable[int]) -> dict[Work, list[int]]:
        """Group tests by their work, and add the setups and cleanups, which run for each slice."""
        wanted: dict[Work, list[int]] = defaultdict(list)
        for number in sorted(numbers):
            wanted[self._tests.work[number]].append(number)
        for group in self._fixture_groups.values():
            chosen = {index for index, work in enumerate(group) if work in wanted}
            # Even a setup that was chosen for its own sake must be cleaned up.
            constraints = [
                replace(work.constraints, requires=work.constraints.fixtures) for work in group
            ]
            for index in with_fixtures(constraints, chosen):
                work = group[index]
                if _is_fixture(work):
                    wanted[work] = list(self._tests.numbers.get(work, ()))
        return wanted

    def cut(self, wanted: dict[Work, list[int]]) -> dict[Work, Work]:
        """Return, for each of this work, new work that has only the wanted tests."""
        sliced = {work: self._with_only(work, numbers) for work, numbers in wanted.items()}
        self._fixtures_run.update(work for work in wanted if _is_fixture(work))
        for work, new in sliced.items():
            new.needs = [sliced[each] for each in work.needs if each in sliced]
            new.after = [sliced[each] for each in work.after if each in sliced]
            if work.affinity:
                # An earlier slice must be done with a fixture before this one sets it up.
                new.after += self._earlier[id(work.affinity)]
        for new in sliced.values():
            if new.affinity:
                self._earlier[id(new.affinity)].append(new)
        return sliced

    def _with_only(self, work: Work, numbers: Sequence[int]) -> Work:
        # A fixture that already has its result has no numbers, and runs whole.
        names = [self._tests.names[number] for number in numbers] or work.tests
        return replace(
            work,
            tests={name: work.tests[name] for name in names},
            unrecorded=work.unrecorded or work in self._fixtures_run,
        )
