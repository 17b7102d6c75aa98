"""How many processes shared the GPU while each of one process's tests ran."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence


class Company:
    def __init__(self) -> None:
        #: Seconds by number of processes, since a test last ended.
        self._seconds: dict[int, float] = defaultdict(float)
        self._stretches: list[tuple[Sequence[str], dict[int, float]]] = []

    def add(self, processes: int, seconds: float) -> None:
        self._seconds[processes] += seconds

    def end(self, tests: Sequence[str]) -> None:
        self._stretches.append((tests, self._seconds))
        self._seconds = defaultdict(float)

    def discount(
        self, durations: Mapping[str, float], slowdown: Callable[[int], float]
    ) -> dict[str, float]:
        """Each moment of each test, divided by the slowdown for the processes of that moment."""
        shares: dict[str, float] = {}
        for tests, seconds in self._stretches:
            if total := sum(seconds.values()):
                alone = sum(each / slowdown(processes) for processes, each in seconds.items())
                shares |= dict.fromkeys(tests, alone / total)
        return {test: each * shares.get(test, 1) for test, each in durations.items()}
