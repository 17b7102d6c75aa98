"""The tests of one piece of work that are waiting for a process."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from cudasan_batch.orchestrator.plan.timings import MIN_STARTUP, SuiteHistory
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.batch import ProcessResult
from cudasan_batch.workers.sanitizer.checks import Checks

_MAX_BATCH = 50_000

#: GoogleTest copies its filter for every test. This many bytes in all took as long as a start.
_FILTER_COPIES = 6e9

#: A test this many times the mean goes first: on CuPy, a few long tests made a tail of 20 s in 100.
#: The rest keep their order, and so their fixtures.
_HEAVY = 4

#: Once processes are being cut short, a batch has this many times the tests that one gets through.
#: With 10% of 5,000 tests faulting, whole batches passed 1.26 million names to 1,002 processes.
_AHEAD, _FEWEST = 4, 16


class Need(Enum):
    """What kind of process a test is waiting for, in the order in which they are served."""

    BATCH = auto()
    #: It ended well in a process that did not, so the sanitizer's last checks are missing.
    RECHECK = auto()
    ALONE = auto()
    #: A GPU with no other process. These come last, when the GPUs empty anyway.
    EXCLUSIVE = auto()


@dataclass(frozen=True)
class BatchResult:
    """A process's result, with what only the driver knows about it."""

    tests: Sequence[str]
    process: ProcessResult
    worker: WorkerInfo
    log: str | None = None
    #: How many times as long its tests took for being beside others.
    slowdown: float = 1
    #: If it was preempted to share out its tests, into how many parts.
    parts: int = 0
    #: As in its request.
    with_pools: bool = False

    def solo_seconds(self, test: str) -> float:
        """With the GPU to itself, and without CUDA's start, for which the first test pays."""
        tests = self.process.tests
        seconds = tests[test].seconds
        if len(tests) > 1 and test == next(iter(tests)):
            second = next(islice(tests.values(), 1, None)).seconds
            seconds = max(seconds - 2 * MIN_STARTUP, min(seconds, second))
        return seconds / self.slowdown


@dataclass(frozen=True)
class RunRequest:
    tests: Sequence[str]
    need: Need = Need.BATCH
    #: Set if it runs to attribute a finding, and so must run as it is.
    on_result: Callable[[BatchResult], None] | None = None
    #: Whether a memory fault is to end only its kernel.
    past_faults: bool = False
    #: Whether its pool allocators are to be left on.
    with_pools: bool = False

    def program(self, work: Work) -> Program:
        return work.with_pools if self.with_pools and work.with_pools else work.program

    def checks(self, work: Work) -> Checks:
        return work.checks.past_faults() if self.past_faults else work.checks


class SuiteQueue:
    def __init__(self, work: Work, history: SuiteHistory) -> None:
        self.work, self.history = work, history
        usual = statistics.fmean(history.seconds.values() or [1])
        self._weights = {test: max(history.seconds.get(test, usual), 1e-5) for test in work.tests}
        heavy = _HEAVY * statistics.fmean(self._weights.values())

        def rank(test: str) -> tuple[bool, bool, float]:
            weight = self._weights[test]
            known = test not in history.ended_process, test not in history.had_findings
            return *known, -weight * (weight > heavy)

        #: Batches that are already made up. They go first.
        self.requests: deque[RunRequest] = deque()
        self.waiting: dict[Need, deque[str]] = {need: deque() for need in Need}
        self.waiting[Need.BATCH].extend(sorted(work.tests, key=rank))
        #: Of all that is waiting.
        self.weight = self.weigh(work.tests)
        #: Suites with findings go first, and then those with the longest tests.
        self.rank = not history.had_findings, -max(self._weights.values()), -self.weight
        self.undecided, self.passed = len(work.tests), True
        #: Tests that were running when racecheck reached its cap on hazards.
        self.over_hazard_cap: set[str] = set()
        mean_name = statistics.fmean(len(test) + 1 for test in work.tests)
        self._most_named = min(_MAX_BATCH, int(math.sqrt(_FILTER_COPIES / mean_name)))
        self._tests_run = self._cut_short = 0

    def weigh(self, tests: Iterable[str]) -> float:
        return sum(map(self._weights.__getitem__, tests))

    @property
    def next_need(self) -> Need | None:
        if self.requests:
            return self.requests[0].need
        # Many are checked again in one process, rather than a few after each fault.
        if len(self.waiting[Need.RECHECK]) >= self._most_named // 10:
            return Need.RECHECK
        return next((need for need, tests in self.waiting.items() if tests), None)

    def take(self, weight: float, most: int = _MAX_BATCH) -> RunRequest:
        """The next request, or else tests of about this weight: at least one, `most` at most."""
        need = self.next_need
        assert need
        request = self.requests.popleft() if self.requests else self._batch(need, weight, most)
        self.weight = self.weight - self.weigh(request.tests) if self.next_need else 0
        return request

    def _batch(self, need: Need, weight: float, most: int) -> RunRequest:
        tests = self.waiting[need]
        if not (len(tests) == self.work.program.listed <= most and weight >= self.weight):
            most = min(most, self._most_named)  # Only a whole program needs no names.
        if self._cut_short and need is Need.BATCH:
            most = min(most, max(_FEWEST, _AHEAD * self._tests_run // self._cut_short))
        if self.work.isolate or need is Need.ALONE or tests[0] in self.history.ended_process:
            most = 1
        batch = [tests.popleft()]
        taken = self._weights[batch[0]]
        while tests and len(batch) < most and taken + self._weights[tests[0]] / 2 <= weight:
            batch.append(tests.popleft())
            taken += self._weights[batch[-1]]
        return RunRequest(batch, need)

    def take_last_half(self) -> RunRequest:
        """The long tests and those with findings are at the front, so these are ordinary ones."""
        waiting = self.waiting[Need.BATCH]
        tests = [waiting.pop() for _ in range(min(len(waiting) // 2, self._most_named // 2))]
        self.weight -= self.weigh(tests)
        return RunRequest(tests[::-1])

    def add(self, tests: Sequence[str], need: Need) -> None:
        if need is Need.BATCH:
            self.waiting[need].extendleft(reversed(tests))
        else:
            self.waiting[need].extend(tests)
        self.weight += self.weigh(tests)

    def add_request(self, request: RunRequest) -> None:
        self.requests.append(request)
        self.weight += self.weigh(request.tests)

    def add_parts(self, tests: Sequence[str], count: int) -> None:
        """As that many batches."""
        count = min(count, len(tests))
        for part in range(count):
            start, end = (n * len(tests) // count for n in (part, part + 1))
            self.add_request(RunRequest(tests[start:end]))

    def drain(self, need: Need) -> list[str]:
        tests = list(self.waiting[need])
        self.waiting[need].clear()
        self.weight -= self.weigh(tests)
        return tests

    def count_process(self, tests_run: int, cut_short: bool) -> None:
        self._tests_run += tests_run
        self._cut_short += cut_short
