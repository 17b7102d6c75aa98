"""The time that a Python process spends on other things than running its tests' code."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from .hook import cudasan_report as events


class Activity(StrEnum):
    """Each value is the name of a part of a run's timing."""

    STARTS_AND_EXITS = "process starts and exits"
    IMPORTS = "imports"
    COMPILING = "compiling"


@dataclass(frozen=True)
class Overhead:
    activity: Activity
    #: Whether these seconds are also among the seconds of a test.
    in_test: bool
    seconds: float


@dataclass(frozen=True)
class Span:
    """A stretch of time that the start-up hook has noted, on the machine's monotonic clock."""

    event: str
    began: float
    ended: float
    in_test: bool


def _covered(spans: Iterable[Span], since: float) -> dict[bool, float]:
    """Return the seconds that the spans cover, in tests and outside. A moment counts once."""
    seconds: dict[bool, float] = defaultdict(float)
    reached = since
    for span in sorted(spans, key=lambda span: span.began):
        if span.ended > reached:
            seconds[span.in_test] += span.ended - max(span.began, reached)
            reached = span.ended
    return seconds


def seconds_compiling(spans: Iterable[Span], since: float) -> float:
    compiles = (span for span in spans if span.event == events.COMPILING)
    return sum(_covered(compiles, since).values())


def _start_and_exit(spans: Sequence[Span], seconds: float) -> float:
    """Return how much of a script's time lay before its start-up hook, or after its exit handlers.

    The first interpreter to start is the script's own. It notes no end if it is killed.
    """
    running = [span for span in spans if span.event == events.RUNNING]
    own = [span for span in running if span.began == running[0].began]
    ran = max((span.ended - span.began for span in own), default=0)
    return seconds - ran if ran else 0


class OverheadCounter:
    """Turns the spans of one process and its children into overheads that do not overlap."""

    def __init__(self) -> None:
        self._counted_until = 0.0

    def count(self, spans: Sequence[Span], script_seconds: float | None = None) -> list[Overhead]:
        """Count spans that are new. `script_seconds` is the time of a test that is one script."""
        timed = [span for span in spans if span.event != events.RUNNING]
        compiles = [span for span in timed if span.event == events.COMPILING]
        in_either = _covered(timed, self._counted_until)
        compiling = _covered(compiles, self._counted_until)
        self._counted_until = max([self._counted_until, *(span.ended for span in timed)])

        overheads = []
        for in_test, seconds in in_either.items():
            # What is compiled during an import, or imported by a compiler, counts as compiling.
            overheads.append(Overhead(Activity.IMPORTS, in_test, seconds - compiling[in_test]))
            overheads.append(Overhead(Activity.COMPILING, in_test, compiling[in_test]))
        if script_seconds is not None:
            seconds = _start_and_exit(spans, script_seconds)
            overheads.append(Overhead(Activity.STARTS_AND_EXITS, True, seconds))
        return [each for each in overheads if each.seconds > 0]
