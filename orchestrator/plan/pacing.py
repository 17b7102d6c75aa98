"""How many of the chosen tests a budget takes on next. It is told the time, and reads no clock.

No estimate is good enough to be trusted for a whole budget. So tests are taken on in slices, each
for half of the time that is left at the speed so far, and the next when half of that is done.

The scheduler orders a slice by time alone. So the essential tests share no slice with the rest,
which wait for room that those cannot use. With both in one slice, a budget on CuPy ran 461 of the
rest and missed 24 kernels.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudasan_batch.workers.model.test import with_fixtures

from .candidates import Candidates
from .choice import Choice
from .timings import Rate
from .work import SuiteKey, Work

_SHARE = 0.5

#: A short budget has time for only one round of process starts, and the kernels must be in it.
_ESSENTIAL_SHARE = 0.8

#: A suite with no history has this many tests taken on, and as many more for each that ends.
_SAMPLE = 8

#: Until the run's own speed outweighs it, history counts as this many seconds of it.
_TRUST_SECONDS = 5

#: A test is taken on only if it would end in time at this many times its usual seconds.
_MARGIN = 2


def fits(rate: Rate, seconds: float, left: float) -> bool:
    return rate.startup + _MARGIN * seconds <= left


class Pacing:
    def __init__(self, choice: Choice, gpus: int) -> None:
        self._tests, self._gpus = choice.tests, gpus
        self._waiting, self._essential = deque(choice.chosen), choice.essential
        #: The estimated cost of each test that has been taken on and is not decided.
        self._open: dict[int, float] = {}
        self._done = 0.0
        self._first_left: float | None = None
        self._news = False
        #: For the suites with no history: tests taken on, tests ended, and their seconds.
        self._taken: Counter[SuiteKey] = Counter()
        self._ended: Counter[SuiteKey] = Counter()
        self._seconds: dict[SuiteKey, float] = {}
        #: Tests that were passed over because they take too long.
        self.too_long = 0

    def decided(self, number: int, seconds: float) -> None:
        estimate, key = self._open.pop(number, None), self._tests.work[number].key
        self._news = True
        if estimate is not None and key not in self._tests.usual:
            self._ended[key] += 1
            self._seconds[key] = self._seconds.get(key, 0) + seconds
            estimate = self._tests.cost(number, seconds)
        self._done += estimate or 0

    def _usual(self, key: SuiteKey) -> float:
        return self._seconds.get(key, 0) / max(1, self._ended[key])

    def _slice(self, left: float, speed: float, load: float) -> Iterable[int]:
        tests, started = self._tests, set[Work]()
        while self._waiting:
            work = tests.work[number := self._waiting[0]]
            rate, key = tests.rate(work), work.key
            seconds = tests.seconds(number) or self._usual(key)
            if fits(rate, seconds, left):
                cost = tests.cost(number, seconds) + rate.start_cost * (work not in started)
                share = _ESSENTIAL_SHARE if self._essential > 0 else _SHARE
                full = self._open and load + cost > share * speed * (left - rate.startup)
                sampled = key not in tests.usual
                if full or (sampled and self._taken[key] >= _SAMPLE * (1 + self._ended[key])):
                    return
                self._open[number], load = cost, load + cost
                self._taken[key] += 1
                started.add(work)
                yield number
            else:
                self.too_long += not fits(rate, seconds, self._first_left or 0)
            self._essential -= 1
            self._waiting.popleft()
            if self._essential == 0 and self._open:
                return

    def take(self, left: float, spare_room: bool) -> list[int]:
        """`left` is the seconds that the budget still has. With nothing open, none means never."""
        rest_is_next = self._essential == 0
        if not self._waiting or (self._open and not (spare_room if rest_is_next else self._news)):
            return []
        self._news, self._first_left = False, self._first_left or left
        elapsed, load = self._first_left - left, sum(self._open.values())
        speed = (self._done + self._gpus * _TRUST_SECONDS) / (elapsed + _TRUST_SECONDS)
        if self._open and not rest_is_next and load > speed * left * _SHARE / 2:
            return []
        return list(self._slice(left, speed, load))


class Slices:
    def __init__(self, work: Sequence[Work], tests: Candidates) -> None:
        self._tests = tests
        #: For each tool, the work of one CTest directory that has to do with fixtures.
        self._fixtures: dict[tuple[int, str], list[Work]] = defaultdict(list)
        for each in work:
            if each.affinity:
                self._fixtures[id(each.affinity), each.tool].append(each)
        self._set_up: set[Work] = set()
        self._earlier: dict[int, list[Work]] = defaultdict(list)

    def with_fixtures(self, numbers: Iterable[int]) -> dict[Work, list[int]]:
        """A setup or a cleanup runs whole, and again for each slice."""
        tests, wanted = self._tests, defaultdict[Work, list[int]](list)
        for number in sorted(numbers):
            wanted[tests.work[number]].append(number)
        for related in self._fixtures.values():
            needing = {index for index, each in enumerate(related) if each in wanted}
            # Even a setup that was chosen for its own sake must be cleaned up.
            rules = [replace(w.constraints, requires=w.constraints.fixtures) for w in related]
            for index in with_fixtures(rules, needing):
                if (each := related[index]).constraints.sets_up or each.constraints.cleans_up:
                    wanted[each] = list(tests.numbers.get(each, ()))
        return wanted

    def cut(self, wanted: dict[Work, list[int]]) -> dict[Work, Work]:
        """The new work, by the work that it is a part of."""
        parts = {}
        for work, numbers in wanted.items():
            names = [self._tests.names[number] for number in numbers] or work.tests
            again = work.unrecorded or work in self._set_up
            tests = {name: work.tests[name] for name in names}
            parts[work] = replace(work, tests=tests, unrecorded=again)
            if work.constraints.sets_up or work.constraints.cleans_up:
                self._set_up.add(work)
        for work, part in parts.items():
            part.needs = [parts[each] for each in work.needs if each in parts]
            part.after = [parts[each] for each in work.after if each in parts]
            # An earlier slice must be done with a fixture before this one sets it up.
            part.after += self._earlier[id(work.affinity)] if work.affinity else []
        for part in (each for each in parts.values() if each.affinity):
            self._earlier[id(part.affinity)].append(part)
        return parts
