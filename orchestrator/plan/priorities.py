"""The order in which `--budget` spends its time. Tests are known by their numbers."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from cudasan_batch.queries.read.past_tests import KernelShapes
from cudasan_batch.workers.frameworks.registry import function_of

from .candidates import Candidates, Reason
from .work import SuiteKey, Work

#: This is added to every cost, so that even among free tests the one that gains most comes first.
_LEAST_COST = 1e-6

#: More launch shapes get this share of the time that is left once every kernel is launched. The
#: rest goes to the tests that have been unchecked for longest.
_SHARE_FOR_SHAPES = 0.5


def _choose_greedily(
    tests: Iterable[int],
    costs: Mapping[int, float],
    gain: Callable[[int], int],
    take: Callable[[int], None],
) -> list[int]:
    """Take the test that gains most for its cost, again and again, until none gains anything.

    A gain only ever falls, so it is worked out again only for the test that seems best.
    """
    heap = [(0.0, test) for test in sorted(tests)]
    taken = []
    while heap:
        _, test = heapq.heappop(heap)
        gained = gain(test)
        if not gained:
            continue
        entry = (costs[test] / gained, test)
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            take(test)
            taken.append(test)
    return taken


def kernel_cover(launched: Mapping[int, KernelShapes], costs: Mapping[int, float]) -> list[int]:
    """Return a cheap set of tests that checks every kernel that any of these tests checks."""
    tests_per_kernel: Counter[int] = Counter()

    def checked_kernels(test: int) -> list[int]:
        return [kernel for kernel, shapes in launched[test].pairs() if shapes]

    def new_kernels(test: int) -> int:
        return sum(kernel not in tests_per_kernel for kernel in checked_kernels(test))

    def take(test: int) -> None:
        tests_per_kernel.update(checked_kernels(test))

    taken = _choose_greedily(launched, costs, new_kernels, take)
    # The tests that were taken later may have made an earlier one needless.
    needless = set()
    for test in sorted(taken, key=lambda test: costs[test], reverse=True):
        kernels = checked_kernels(test)
        if all(tests_per_kernel[kernel] > 1 for kernel in kernels):
            tests_per_kernel.subtract(kernels)
            needless.add(test)
    return [test for test in taken if test not in needless]


def shape_cover(
    launched: Mapping[int, KernelShapes], costs: Mapping[int, float], chosen: list[int]
) -> list[int]:
    """Return the tests to add to `chosen`, so that each kernel is checked in each of its shapes."""
    seen_shapes: dict[int, int] = defaultdict(int)

    def new_shapes(test: int) -> int:
        pairs = launched[test].pairs()
        return sum((shapes & ~seen_shapes[kernel]).bit_count() for kernel, shapes in pairs)

    def take(test: int) -> None:
        for kernel, shapes in launched[test].pairs():
            seen_shapes[kernel] |= shapes

    for test in chosen:
        take(test)
    return _choose_greedily(launched, costs, new_shapes, take)


def _as_many_as_fit(
    numbers: Iterable[int], costs: Mapping[int, float], gpu_seconds: float
) -> Iterator[int]:
    spent = 0.0
    for number in numbers:
        spent += costs[number]
        if spent > gpu_seconds:
            return
        yield number


def _one_case_of_each_first(tests: Candidates, unchecked: Sequence[int]) -> list[int]:
    """Order these tests so that every function has one case checked before any has a second.

    The cases that earlier runs checked count too, so the next budget goes on with other functions.
    """

    def function_key(number: int) -> tuple[SuiteKey, str]:
        work = tests.work[number]
        return work.key, function_of(work.program, work.tests[tests.names[number]])

    suites = {tests.work[number].key for number in unchecked}
    cases_so_far = Counter(
        function_key(number)
        for work, numbers in tests.numbers.items()
        if work.key in suites
        for number in numbers
        if tests.last.checked[number]
    )
    # The suites take turns in each round, so that one long suite does not keep the others waiting.
    turns_so_far: Counter[tuple[Work, int]] = Counter()
    places = {}
    for number in unchecked:
        function = function_key(number)
        cases_so_far[function] += 1
        work_and_round = (tests.work[number], cases_so_far[function])
        turns_so_far[work_and_round] += 1
        places[number] = (cases_so_far[function], turns_so_far[work_and_round])
    return sorted(unchecked, key=lambda number: places[number])


def by_priority(
    tests: Candidates, numbers: Sequence[int], gpu_seconds: float
) -> Iterator[tuple[Reason, list[int]]]:
    """Yield each reason with its tests, the most urgent first. Each test comes once.

    `gpu_seconds` is what the whole budget buys.
    """
    last = tests.last
    given: set[int] = set()

    def give(ordered: Iterable[int]) -> list[int]:
        new = [number for number in ordered if number not in given]
        given.update(new)
        return new

    def oldest_first(unordered: Iterable[int]) -> list[int]:
        """If a budget ends among these tests, the next budget goes on from there."""
        return sorted(unordered, key=lambda number: last.position[number])

    def added_cost(number: int) -> float:
        if number in given:
            return _LEAST_COST
        return _LEAST_COST + tests.cost(number, default_seconds=1)

    with_defects = (number for number in numbers if last.has_open_defect[number])
    yield Reason.OPEN_DEFECT, give(oldest_first(with_defects))

    never_checked = [number for number in numbers if not last.checked[number]]
    yield Reason.NOT_CHECKED, give(_one_case_of_each_first(tests, never_checked))

    costs = {number: added_cost(number) for number in numbers if last.checked[number]}
    launched = tests.past.cover_candidates(costs)
    for_kernels = kernel_cover(launched, costs)
    yield Reason.KERNELS, give(oldest_first(for_kernels))

    seconds_left = gpu_seconds - sum(tests.cost(number) for number in given)
    for_shapes = oldest_first(shape_cover(launched, costs, for_kernels))
    yield Reason.SHAPES, give(_as_many_as_fit(for_shapes, costs, _SHARE_FOR_SHAPES * seconds_left))

    rest = (number for number in numbers if number not in given)
    yield Reason.LONGEST_UNCHECKED, oldest_first(rest)
