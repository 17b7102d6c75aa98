"""Gives the findings of a sweep with coverage the host stacks that they have without it.

The sanitizer takes a host stack for every record or for none, and taking one for each launch
makes a launch-bound suite over four times as slow. So a batch runs without them. If it prints a
finding, the tests concerned run again just as they do without coverage, and that process's
findings stand in its place. One that does not come again is kept, without a host stack.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from cudasan_batch.workers.model.attempt import Occurrence
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.test import Outcome

from .batch import Batch, Ending, ProcessResult
from .monitor import OutputMonitor

RunProcess = Callable[[Batch, OutputMonitor], ProcessResult]
_NO_STACKS = "its process printed a record, and the run for its host stack was cut short"
_INTERRUPTED = (Ending.PREEMPTED, Ending.OUT_OF_MEMORY)
#: For a repeat that times out. Other processes' device faults can hold it up for many seconds.
_TRIES = 3


def _likeness(finding: Finding, test: str | None) -> tuple[object, ...]:
    """What a record has both with and without its host stack."""
    record = finding.record
    return test, record.kind, record.subtype, record.device_stack[:1], record.other_access[:1]


def _timed_out(result: ProcessResult) -> set[str | None]:
    places = [(None, result.outside), *result.tests.items()]
    return {place for place, observed in places if observed.outcome is Outcome.TIMEOUT}


class _Repeat(OutputMonitor):
    """Follows a further process of a batch. The worker knows only the first monitor."""

    def __init__(self, batch: Batch, first: OutputMonitor) -> None:
        self._first = first
        super().__init__(batch, first.secrets)
        #: Every record, even one that its host stack silences.
        self._printed: Counter[object] = Counter()

    @property
    def preempted(self) -> bool:
        return self._first.preempted

    @preempted.setter
    def preempted(self, value: bool) -> None:
        """An earlier order was for the first process. A run that is stopping repeats its order."""
        self._first.preempted = value

    @property
    def group(self) -> int:
        return self._first.group

    @group.setter
    def group(self, value: int) -> None:
        self._first.group = value

    def _out_of_memory(self, place: str | None) -> bool:
        self.result.crowded = self._first.result.crowded
        return super()._out_of_memory(place)

    def finding(self, finding: Finding, place: str | None) -> None:
        self._printed[_likeness(finding, place)] += 1
        super().finding(finding, place)

    def lacks(self, occurrence: Occurrence) -> bool:
        """Without host stacks all leaks look alike, so only their number tells."""
        expected = occurrence.count if occurrence.finding.record.kind is Kind.LEAK else 1
        return self._printed[_likeness(occurrence.finding, occurrence.test)] < expected


def _repeat(
    batch: Batch, tests: Collection[str | None], first: OutputMonitor, run: RunProcess
) -> _Repeat:
    batch = replace(batch, tests=tuple(test for test in batch.tests if test.name in tests))
    run(batch, repeat := _Repeat(batch, first))
    result, idle = first.result, repeat.result.idle_variables
    result.log += repeat.result.log
    result.seconds += repeat.result.seconds
    result.idle_variables = tuple(each for each in result.idle_variables if each in idle)
    return repeat


def _names_its_source(occurrence: Occurrence) -> bool:
    return any(frame.file for frame in occurrence.finding.record.device_stack)


def _mark_unchecked(result: ProcessResult, lost: list[Occurrence]) -> None:
    """A rule may silence these by their host stacks, so they can be neither kept nor forgotten."""
    tests = {each.test for each in lost}
    for test, observed in result.tests.items():
        if test in tests or None in tests:
            observed.unchecked_reason = observed.unchecked_reason or _NO_STACKS


def with_host_stacks(batch: Batch, monitor: OutputMonitor, run: RunProcess) -> ProcessResult:
    result = run(batch, monitor)
    if not (batch.checks.defers_host_stacks and (bare := result.occurrences)):
        return result
    started: set[str | None] = {*result.tests} or {batch.tests[0].name}
    concerned = {each.test for each in bare}
    checks, tries = replace(batch.checks, coverage=False), [started] * _TRIES
    if result.flooded:  # Rules that need host stacks may let the test run on, and launch more.
        options = (*batch.checks.options, ("show-backtrace", "yes"))
        checks = replace(batch.checks, options=options)
    if not (result.flooded or None in concerned or concerned == started):
        tries.insert(0, concerned)
    found: dict[object, Occurrence] = {}
    announced: list[Occurrence] = []
    for tests in tries:
        repeat = _repeat(replace(batch, checks=checks), tests, monitor, run)
        found |= {(o.test, o.suspects, o.finding.site): o for o in repeat.result.occurrences}
        announced += repeat.progress().occurrences
        bare = list(filter(repeat.lacks, bare))
        interrupted = repeat.result.ending in _INTERRUPTED
        held_up = bool(bare and _timed_out(repeat.result) - _timed_out(result))
        if not bare or interrupted or (tests is started and not held_up):
            break
    if interrupted or held_up:
        _mark_unchecked(result, [each for each in bare if not _names_its_source(each)])
        bare = list(filter(_names_its_source, bare))
    elif result.flooded and not repeat.result.flooded:
        result.tests, result.outside = repeat.result.tests, repeat.result.outside
        result.ending, result.flooded = repeat.result.ending, False
    kept = set(map(id, bare))
    monitor.announce([*announced, *(each for each in monitor.withheld if id(each) in kept)])
    result.occurrences = [*found.values(), *bare]
    return result
