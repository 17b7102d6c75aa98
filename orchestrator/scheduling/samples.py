"""A stretch of progress on GPUs, and the score by which two stretches are compared."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

#: A wait counts for at most this many times the one that a tenth of them exceed. A cap in seconds
#: would cut more from the slower of two samples, and hide the difference between them.
_CAP = 3


@dataclass(slots=True)
class Wait:
    """The GPU-seconds that one process took to end more tests, and their weight."""

    seconds: float = 0
    weight: float = 0
    #: Whether the GPU had about the intended number of processes throughout.
    steady: bool = True


@dataclass
class Sample:
    seconds: float = 0
    #: Of the tests that ended.
    weight: float = 0
    tests: int = 0
    #: The part that can be scored, by launch and the number of tests that it had ended.
    waits: dict[tuple[int, int], Wait] = field(default_factory=lambda: defaultdict(Wait))

    def add(self, other: "Sample", steady_only: bool = False) -> None:
        self.seconds += other.seconds
        self.weight += other.weight
        self.tests += other.tests
        for key, wait in other.waits.items():
            if wait.steady or not steady_only:
                self.waits[key].seconds += wait.seconds
                self.waits[key].weight += wait.weight

    def spans(self, seconds: float, tests: float) -> bool:
        scorable = (wait.seconds and wait.weight for wait in self.waits.values())
        return self.seconds >= seconds and self.tests >= tests and any(scorable)

    def score(self, timed: bool) -> tuple[float, float]:
        """Weight per GPU-second, and its relative standard error.

        Unless weights are `timed`, a few very long tests are kept from deciding it.
        """
        waits = [wait for wait in self.waits.values() if wait.seconds]
        ranked = sorted(wait.seconds for wait in waits)
        cap = math.inf if timed else _CAP * ranked[(len(ranked) - 1) * 9 // 10]
        weight = sum(wait.weight for wait in waits)
        score = weight / sum(min(seconds, cap) for seconds in ranked)
        misses = (wait.weight - score * min(wait.seconds, cap) for wait in waits)
        return score, math.hypot(*misses) / weight
