"""Chooses the sizes with which one test is called. It touches no process, file or clock."""

import math
import random
import re
from collections.abc import Callable, Generator, Mapping, Sequence

from cudasan_batch.workers.model.variation import Change

#: Yields each change, and is sent the fingerprints that its call showed.
Search = Generator[Change, frozenset[str], None]

MOST_CALLS = 16
_MOST_REDUCTIONS = 8

#: Blocks, warps and vectors are powers of two. These sizes keep the alignment that many projects
#: ask for, and still leave a block of 16 or more partly filled.
_ALIGNMENTS = (2, 8)

#: An input may be empty, but these are no amounts of data, and code divides by them.
_NEVER_ZERO = re.compile(r"stride|dilation|group|kernel|step|head|block", re.IGNORECASE)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % each for each in range(2, math.isqrt(number) + 1))


def other_sizes(old: int, chance: random.Random) -> list[int]:
    """Return the sizes to try in place of `old`. The largest of them is `old + 1`."""
    below = chance.randint(old // 2, old)
    prime = next(filter(_is_prime, range(below, 1, -1)), old)
    alignment = chance.choice(_ALIGNMENTS)
    odd_multiples = range(alignment, old, 2 * alignment)
    upper_half = odd_multiples[len(odd_multiples) // 2 :]
    aligned = chance.choice(upper_half or [old])
    distinct = dict.fromkeys([old - 1, old + 1, 1, prime, aligned])
    return [size for size in distinct if size != old]


def changes_to_try(sizes: Mapping[str, int], seed: str) -> list[Change]:
    """Return the changes in an order in which every size has one before any has a second."""
    chance = random.Random(seed)
    turns: list[tuple[int, float, Change]] = []
    for size, old in sizes.items():
        others = [new for new in other_sizes(old, chance) if new or not _NEVER_ZERO.search(size)]
        chance.shuffle(others)
        turns += [(turn, chance.random(), Change(size, new)) for turn, new in enumerate(others)]
    turns.sort(key=lambda each: each[:2])
    return [change for _, _, change in turns[:MOST_CALLS]]


def _reduce(hit: Change, old: int, sought: frozenset[str], clean: set[Change]) -> Search:
    """Move a change towards the old size, for as long as it shows the same defect."""
    shows = hit.new
    hides = old
    nearest = old + 1 if shows > old else old - 1
    for step in range(_MOST_REDUCTIONS):
        if abs(shows - hides) <= 1:
            return
        change = Change(hit.size, (shows + hides) // 2 if step else nearest)
        if change not in clean and sought & (yield change):
            shows = change.new
        else:
            hides = change.new


def search(
    sizes: Mapping[str, int],
    repeats: Sequence[Change],
    others: Sequence[Change],
    has_time: Callable[[], bool],
) -> Search:
    """Make every change that has shown a defect before, and then others until one shows any.

    A killed kernel may spoil what the test keeps between calls, so the first hit ends the search.
    """
    has_hit = False
    for change in repeats:
        if (yield change):
            has_hit = True
    clean = set(repeats)
    for change in others:
        if has_hit or not has_time():
            return
        if change in clean:
            continue
        shown = yield change
        if shown:
            has_hit = True
            yield from _reduce(change, sizes[change.size], shown, clean)
        clean.add(change)
