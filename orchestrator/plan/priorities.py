"""The order in which `--budget` spends its time."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from cudasan_batch.queries.read.past_tests import Launched

from .candidates import Candidates, Reason


def _greedily(
    costs: Mapping[int, float], gain: Callable[[int], int], take: Callable[[int], None]
) -> list[int]:
    """Takes the test that gains most for its cost, until none gains anything.

    A gain only ever falls, so it is worked out again only for the test that seems best.
    """
    heap = [(0.0, test) for test in sorted(costs)]
    taken = []
    while heap:
        _, test = heapq.heappop(heap)
        if not (gained := gain(test)):
            continue
        entry = costs[test] / gained, test
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            take(test)
            taken.append(test)
    return taken


def kernel_cover(tests: Mapping[int, Launched], costs: Mapping[int, float]) -> list[int]:
    def checked(test: int) -> list[int]:
        return [kernel for kernel, shapes in zip(*tests[test], strict=True) if shapes]

    launches: Counter[int] = Counter()
    taken = _greedily(
        {test: costs[test] for test in tests},
        lambda test: sum(kernel not in launches for kernel in checked(test)),
        lambda test: launches.update(checked(test)),
    )
    needed = set(taken)
    for test in sorted(taken, key=costs.__getitem__, reverse=True):
        if all(launches[kernel] > 1 for kernel in checked(test)):  # Later ones made it needless.
            launches.subtract(checked(test))
            needed.remove(test)
    return [test for test in taken if test in needed]


def shape_cover(
    tests: Mapping[int, Launched], costs: Mapping[int, float], chosen: list[int]
) -> list[int]:
    """What must be added to `chosen`."""
    seen: dict[int, int] = defaultdict(int)

    def gain(test: int) -> int:
        launched = zip(*tests[test], strict=True)
        return sum((shapes & ~seen[kernel]).bit_count() for kernel, shapes in launched)

    def take(test: int) -> None:
        for kernel, shapes in zip(*tests[test], strict=True):
            seen[kernel] |= shapes

    for test in chosen:
        take(test)
    return _greedily({test: costs[test] for test in tests}, gain, take)


#: So that a test with no time of its own, or one that must run anyway, is not quite free.
_LEAST_COST = 1e-6

#: More shapes get this share of the time that is left for them. The rest gets round the suite.
_FOR_SHAPES = 0.5


def by_priority(
    tests: Candidates, numbers: Sequence[int], gpu_seconds: float
) -> Iterator[tuple[Reason, list[int]]]:
    """Each of these tests comes once. `gpu_seconds` is what the whole budget buys."""
    last, given = tests.last, set[int]()

    def others(ordered: Sequence[int]) -> list[int]:
        new = [number for number in ordered if number not in given]
        given.update(new)
        return new

    def oldest_first(ordered: Sequence[int]) -> list[int]:
        """If a budget ends among these, the next one goes on from there."""
        return sorted(others(ordered), key=last.position.__getitem__)

    yield Reason.OPEN_DEFECT, oldest_first([n for n in numbers if last.has_open_defect[n]])
    # The suites take turns, so that one long suite does not keep the others waiting.
    unseen = others([n for n in numbers if not last.checked[n]])
    yield Reason.NOT_CHECKED, sorted(unseen, key=lambda n: n - tests.numbers[tests.work[n]].start)
    costs = {
        n: _LEAST_COST + (n not in given) * tests.cost(n, 1) for n in numbers if last.checked[n]
    }
    launched = tests.past.cover_candidates(costs)
    cover = kernel_cover(launched, costs)
    yield Reason.KERNELS, oldest_first(cover)
    room = _FOR_SHAPES * (gpu_seconds - sum(tests.cost(number) for number in given))
    shapes = sorted(shape_cover(launched, costs, cover), key=last.position.__getitem__)
    spent = accumulate(costs[number] for number in shapes)
    yield (
        Reason.SHAPES,
        others([n for n, total in zip(shapes, spent, strict=True) if total <= room]),
    )
    rest = [number for number in numbers if number not in given]
    yield Reason.LONGEST_UNCHECKED, sorted(rest, key=last.position.__getitem__)
