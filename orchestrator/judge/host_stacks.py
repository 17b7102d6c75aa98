"""Gives the findings of a sweep with coverage the host stacks that they have without it.

The sanitizer takes a host stack for every record or for none, and taking one for each launch
makes a launch-bound suite over four times as slow. So a batch runs without them. If it prints a
finding, the tests concerned run again just as they do without coverage, and that process's
findings stand in its place. One that does not come again is kept, without a host stack.
"""

from collections.abc import Mapping, Sequence

from cudasan_batch.orchestrator.schedule.queue import BatchResult, RunRequest
from cudasan_batch.workers.model.attempt import Condition, Occurrence
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import CAUSED_BY_THE_SWEEP, Ending, ProcessResult, likeness
from cudasan_batch.workers.sanitizer.ownership import shows_source

from .facts import TestFacts
from .steps import Steps

_CUT_SHORT = "its process printed a record, and the run for its host stack was cut short"
_INTERRUPTED = CAUSED_BY_THE_SWEEP | {Ending.PREEMPTED, Ending.LOST, Ending.CHANGED}
#: For a repeat that times out. Other processes' device faults can hold it up for many seconds.
_TRIES = 3


def _timed_out(process: ProcessResult) -> set[str | None]:
    places = [(None, process.outside), *process.tests.items()]
    return {place for place, observed in places if observed.outcome is Outcome.TIMEOUT}


def _came_again(occurrence: Occurrence, repeat: ProcessResult) -> bool:
    """Without host stacks all leaks look alike, so only their number tells."""
    expected = occurrence.count if occurrence.finding.record.kind is Kind.LEAK else 1
    return repeat.printed[likeness(occurrence.finding, occurrence.test)] >= expected


def _selections(process: ProcessResult, started: list[str]) -> list[list[str]]:
    """Return the tests of each repeat to try. Those that printed a record may do by themselves."""
    printing = {each.test for each in process.occurrences}
    selections = [started] * _TRIES
    if not process.flooded and printing < set(started):
        selections.insert(0, [test for test in started if test in printing])
    return selections


def _mark_unchecked(result: BatchResult, facts: TestFacts) -> None:
    for attempt in facts.attempts:
        if attempt.process is result.info:
            attempt.observed.unchecked_reason = attempt.observed.unchecked_reason or _CUT_SHORT


def _without_the_unidentified(
    bare: Sequence[Occurrence], result: BatchResult, tests: Mapping[str, TestFacts]
) -> list[Occurrence]:
    """Drop the records that have no source line, and leave their tests unchecked.

    A rule may silence such a record by its host stack, so it can be neither kept nor forgotten.
    """
    places = {each.test for each in bare if not shows_source(each.finding.record)}
    for test in result.process.tests:
        if test in places or None in places:
            _mark_unchecked(result, tests[test])
    return [each for each in bare if shows_source(each.finding.record)]


def add_host_stacks(result: BatchResult, tests: Mapping[str, TestFacts]) -> Steps[None]:
    """Replace the occurrences of a process that ran without host stacks."""
    process = result.process
    started = list(process.tests) or [result.tests[0]]
    conditions = result.request.conditions | {Condition.HOST_STACKS}
    # A rule that needs host stacks may let a flooding test run on, and launch more kernels.
    if not process.flooded:
        conditions |= {Condition.NO_LAUNCHES}
    printing = {each.test for each in process.occurrences}
    waiting = [test for test in process.tests if test in printing or None in printing]
    for test in waiting:
        tests[test].awaits_host_stacks = True

    bare = process.occurrences
    found: dict[object, Occurrence] = {}
    for selection in _selections(process, started):
        answer: BatchResult = yield RunRequest(selection, conditions=conditions)
        repeat = answer.process
        for each in repeat.occurrences:
            found[each.test, each.suspects, each.finding.site] = each
        bare = [each for each in bare if not _came_again(each, repeat)]
        interrupted = repeat.ending in _INTERRUPTED
        held_up = bool(bare and _timed_out(repeat) - _timed_out(process))
        if not bare or interrupted or (selection is started and not held_up):
            break

    if interrupted or held_up:
        bare = _without_the_unidentified(bare, result, tests)
    elif process.flooded and not repeat.flooded:
        process.flooded = False
        for test in repeat.tests:
            tests[test].withdraw(result.info)
    process.occurrences = [*found.values(), *bare]
    for test in waiting:
        tests[test].awaits_host_stacks = False
