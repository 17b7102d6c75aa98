"""The tests of one piece of work that are waiting for a process."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import islice

from cudasan_batch.orchestrator.plan.timings import MIN_STARTUP, SuiteHistory
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import function_of, traits
from cudasan_batch.workers.model.attempt import USUAL, Condition, Conditions, ProcessInfo
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.process.batch import ProcessResult

from .order import SuiteOrder

_MAX_BATCH = 50_000

#: GoogleTest copies its filter for every test. This many bytes in all took as long as a start.
_FILTER_COPIES = 6e9

#: A test this many times the mean goes first: on CuPy, a few long tests made a tail of 20 s in 100.
#: The rest keep their order, and so their fixtures.
_HEAVY = 4

#: Once processes are being cut short, a batch has this many times the tests that one gets through.
#: With 10% of 5,000 tests faulting, whole batches passed 1.26 million names to 1,002 processes.
_AHEAD = 4
_FEWEST_AHEAD = 16

#: So that a test which took no measurable time still weighs something.
_LIGHTEST = 1e-5

#: A process under one of these conditions has its node to itself.
ON_WHOLE_NODE: Conditions = frozenset({Condition.ALL_GPUS, Condition.EMPTY_NODE})
_NOT_SHARED = ON_WHOLE_NODE | {Condition.IN_ORDER}


class Need(Enum):
    """What kind of process a test is waiting for, in the order in which they are served."""

    BATCH = auto()
    #: It ended well in a process that did not, so the sanitizer's last checks are missing.
    RECHECK = auto()
    ALONE = auto()
    #: A GPU with no other process. These come last, when the GPUs empty anyway.
    EXCLUSIVE = auto()


@dataclass(frozen=True)
class RunRequest:
    """Asks for one process."""

    tests: Sequence[str]
    need: Need = Need.BATCH
    conditions: Conditions = USUAL
    #: Whether it only tells if a record also comes without our allocator.
    is_control: bool = False
    #: It is set if the process runs to attribute a finding, and so must run as it is.
    on_result: Callable[["BatchResult"], None] | None = None
    #: The other tests that run with them under `Condition.IN_ORDER`. The queue fills this in.
    preceding: frozenset[str] = frozenset()
    #: Whether the process may go on to other tests that wait for their first try.
    is_open_ended: bool = False


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    """A process's result, with what only the driver knows about it."""

    request: RunRequest
    #: The request's tests, less those that the process gave back.
    tests: Sequence[str]
    process: ProcessResult
    worker: WorkerInfo
    log: str | None = None
    #: How many times as long its tests took for being beside others.
    slowdown: float = 1
    #: The tests of its process's earlier parts.
    earlier_tests: Container[str] = ()
    #: If it was preempted to share out its tests, into how many batches.
    split_into: int = 0
    #: Whether other processes ran on its node at any time.
    shared_node: bool = False
    #: How many GPUs its process saw.
    gpus: int = 1

    @property
    def is_alone(self) -> bool:
        """Whether one test had the process to itself."""
        is_part = self.process.continues or self.process.is_later_part
        return len(self.tests) == 1 and not is_part

    @cached_property
    def info(self) -> ProcessInfo:
        return ProcessInfo(
            conditions=self.request.conditions,
            alone=self.is_alone,
            crowded=self.process.crowded,
            shared_node=self.shared_node,
            gpus=self.gpus,
            used_cuda=self.process.used_cuda,
            flooded=self.process.flooded,
            recorded_launches=self.process.recorded_launches,
            forked=self.process.forked,
            host=self.worker.host,
            gpu_uuid=self.worker.gpu.uuid,
            worker=self.worker,
            flags=self.process.flags,
            libraries=self.process.libraries,
            log=self.log,
            outside=self.process.outside,
        )

    def solo_seconds(self, test: str) -> float:
        """Estimate a test's time with the GPU to itself, and without the start of CUDA."""
        tests = self.process.tests
        seconds = tests[test].seconds
        pays_for_start = test == next(iter(tests)) and not self.process.is_later_part
        if pays_for_start and len(tests) > 1:
            second = next(islice(tests.values(), 1, None)).seconds
            seconds = max(seconds - 2 * MIN_STARTUP, min(seconds, second))
        return seconds / self.slowdown


class SuiteQueue:
    def __init__(self, work: Work, history: SuiteHistory) -> None:
        self.work = work
        self.history = history
        self.order = SuiteOrder(work)
        #: Whether one process can run batch after batch.
        takes_more = Trait.TAKES_MORE_TESTS in traits(work.program.kind)
        self.reuses_processes = takes_more and not (work.isolate or work.program.launcher)
        usual = statistics.fmean(history.seconds.values() or [1])
        self._weights = {t: max(history.seconds.get(t, usual), _LIGHTEST) for t in work.tests}
        #: Batches that are already made up. They go first.
        self.requests: deque[RunRequest] = deque()
        self.waiting: dict[Need, deque[str]] = {need: deque() for need in Need}
        self._own_conditions: dict[str, Conditions] = {}
        self._queue_first_tries()
        #: The weight of all that is waiting.
        self.weight = self.weigh(work.tests)
        #: Suites with findings go first, and then those with the longest tests.
        self.rank = not history.had_findings, -max(self._weights.values()), -self.weight
        self.undecided = len(work.tests)
        #: Whether every test that is decided has passed, or has chosen to skip.
        self.passed = True
        #: The conditions that every further process gets.
        self.conditions = work.checks.conditions
        mean_name = statistics.fmean(len(test) + 1 for test in work.tests)
        self._most_named = min(_MAX_BATCH, int(math.sqrt(_FILTER_COPIES / mean_name)))
        self._tests_run = 0
        self._processes_cut_short = 0

    def _queue_first_tries(self) -> None:
        needed_all_gpus = () if self.work.gpus_are_stated else self.history.needed_all_gpus
        for test in self._in_order(self.work.tests):
            if test in needed_all_gpus:
                self.require(test, Condition.ALL_GPUS)
                self.waiting[Need.EXCLUSIVE].append(test)
            else:
                self.waiting[Need.BATCH].append(test)

    def _in_order(self, tests: Iterable[str]) -> list[str]:
        """Put first the tests that ended their process, then those with findings or long ones."""
        history = self.history
        if not (history.seconds or history.had_findings or history.ended_process):
            return self._first_cases_first(tests)
        heavy = _HEAVY * statistics.fmean(self._weights.values())

        def rank(test: str) -> tuple[bool, bool, float]:
            weight = self._weights[test]
            return (
                test not in history.ended_process,
                test not in history.had_findings,
                -weight if weight > heavy else 0,
            )

        return sorted(tests, key=rank)

    def function_of_test(self, test: str) -> str:
        return function_of(self.work.program, self.work.tests[test])

    def _first_cases_first(self, tests: Iterable[str]) -> list[str]:
        """One case of each function reaches most of a suite's kernels, and so of its defects."""
        first_cases: dict[str, str] = {}
        other_cases = []
        for test in tests:
            if first_cases.setdefault(self.function_of_test(test), test) is not test:
                other_cases.append(test)
        return [*first_cases.values(), *other_cases]

    def weigh(self, tests: Iterable[str]) -> float:
        return sum(map(self._weights.__getitem__, tests))

    def require(self, test: str, condition: Condition) -> None:
        """Have every later try of this test run under a condition."""
        self._own_conditions[test] = self._own_conditions.get(test, USUAL) | {condition}

    @property
    def next_need(self) -> Need | None:
        if self.requests:
            return self.requests[0].need
        # Many are checked again in one process, rather than a few after each fault.
        if len(self.waiting[Need.RECHECK]) >= self._most_named // 10:
            return Need.RECHECK
        return next((need for need, tests in self.waiting.items() if tests), None)

    @property
    def next_conditions(self) -> Conditions:
        """The conditions that the tests of the next process have of their own."""
        need = self.next_need
        if not (need and self._own_conditions):
            return USUAL
        tests = self.requests[0].tests if self.requests else [self.waiting[need][0]]
        with_own = self._own_conditions.keys() & tests
        return USUAL.union(*(self._own_conditions[test] for test in with_own))

    def take(self, weight: float, most: int = _MAX_BATCH) -> RunRequest:
        """Return the next request, or else from one to `most` tests of about this weight."""
        need = self.next_need
        assert need
        request = self.requests.popleft() if self.requests else self._batch(need, weight, most)
        self.weight = self.weight - self.weigh(request.tests) if self.next_need else 0
        return self._with_conditions(request)

    @property
    def conditions_to_share(self) -> Conditions | None:
        """The conditions under which a long-lived process could take the next first try, if any."""
        waiting = self.waiting[Need.BATCH]
        if not (self.reuses_processes and waiting) or waiting[0] in self.history.ended_process:
            return None
        conditions = self._conditions_of(waiting[0])
        return None if conditions & _NOT_SHARED else conditions

    def _conditions_of(self, test: str) -> Conditions:
        return self.conditions | self._own_conditions.get(test, USUAL)

    def take_functions(self, weight: float, most: int) -> RunRequest:
        """Return from one to `most` first tries of about this weight, for a long-lived process.

        A function's cases stay together, so that one process compiles their kernel.
        """
        waiting = self.waiting[Need.BATCH]
        tests = list(self._batch(Need.BATCH, weight, most).tests)
        function = self.function_of_test(tests[-1])
        conditions = self._conditions_of(tests[-1])
        while waiting and len(tests) < min(most, self._most_named):
            if (self.function_of_test(waiting[0]), self._conditions_of(waiting[0])) != (
                function,
                conditions,
            ):
                break
            tests.append(waiting.popleft())
        self.weight = self.weight - self.weigh(tests) if self.next_need else 0
        return self._with_conditions(RunRequest(tests, is_open_ended=bool(waiting)))

    def _with_conditions(self, request: RunRequest) -> RunRequest:
        conditions = request.conditions | self.conditions
        for test in self._own_conditions.keys() & request.tests if self._own_conditions else ():
            conditions |= self._own_conditions[test]
        if Condition.IN_ORDER not in conditions:
            tests = self.order.sorted_within_files(request.tests)
            return replace(request, tests=tests, conditions=conditions)
        tests = self.order.sorted(request.tests)
        preceding = self.order.before_any(tests)
        return replace(request, tests=tests, conditions=conditions, preceding=preceding)

    def _most_tests(self, need: Need, weight: float, most: int) -> int:
        tests = self.waiting[need]
        if self.work.isolate or need is Need.ALONE or tests[0] in self.history.ended_process:
            return 1
        is_whole_program = len(tests) == self.work.program.listed <= most and weight >= self.weight
        if not is_whole_program:  # Only a whole program needs no names.
            most = min(most, self._most_named)
        if self._processes_cut_short and need is Need.BATCH:
            ahead = _AHEAD * self._tests_run // self._processes_cut_short
            most = min(most, max(_FEWEST_AHEAD, ahead))
        return most

    def _batch(self, need: Need, weight: float, most: int) -> RunRequest:
        """Take tests from the front, as long as they need the same conditions as the first."""
        most = self._most_tests(need, weight, most)
        tests = self.waiting[need]
        conditions = self._own_conditions.get(tests[0])
        taken = self._weights[tests[0]]
        batch = [tests.popleft()]
        while tests and len(batch) < most:
            next_weight = self._weights[tests[0]]
            if taken + next_weight / 2 > weight or self._own_conditions.get(tests[0]) != conditions:
                break
            taken += next_weight
            batch.append(tests.popleft())
        return RunRequest(batch, need)

    def take_last_half(self) -> RunRequest:
        """The long tests and those with findings are at the front, so these are ordinary ones."""
        waiting = self.waiting[Need.BATCH]
        tests = [waiting.pop() for _ in range(min(len(waiting) // 2, self._most_named // 2))]
        self.weight -= self.weigh(tests)
        return self._with_conditions(RunRequest(tests[::-1]))

    def add(self, tests: Sequence[str], need: Need) -> None:
        if need is Need.BATCH:
            self.waiting[need].extendleft(reversed(tests))
        elif need is Need.ALONE and self.reuses_processes:
            # One retry may lead to another, and each has a slow start. So they do not wait.
            self.requests.extend(RunRequest([test], need) for test in tests)
        else:
            self.waiting[need].extend(tests)
        self.weight += self.weigh(tests)

    def add_request(self, request: RunRequest) -> None:
        self.requests.append(request)
        self.weight += self.weigh(request.tests)

    def add_parts(self, tests: Sequence[str], count: int) -> None:
        """Queue these tests as that many batches."""
        count = min(count, len(tests))
        for part in range(count):
            start = part * len(tests) // count
            end = (part + 1) * len(tests) // count
            self.add_request(RunRequest(tests[start:end]))

    def drain(self, need: Need) -> list[str]:
        tests = list(self.waiting[need])
        self.waiting[need].clear()
        self.weight -= self.weigh(tests)
        return tests

    def count_process(self, tests_run: int, *, cut_short: bool) -> None:
        self._tests_run += tests_run
        if cut_short:
            self._processes_cut_short += 1
