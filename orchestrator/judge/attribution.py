"""Finds the test that each finding belongs to, by running tests again where that is in doubt."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cudasan_batch.orchestrator.schedule.queue import BatchResult, RunRequest
from cudasan_batch.queries.store.records import Attribution
from cudasan_batch.workers.model.attempt import Observation, Occurrence
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import Ending
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.follow_on import is_fault, is_memory_fault

from .facts import AttributedFinding, TestState

T = TypeVar("T")

Steps = Generator[Any, Any, T]

Resume = Callable[[Any], None]


def drive(steps: Steps[Any], run: Callable[[RunRequest, Resume], None], finish: Resume) -> None:
    """`run` is given each request, and what to call with its result."""

    def resume(answer: Any) -> None:
        try:
            wanted = steps.send(answer)
            while wanted == ():
                wanted = steps.send([])
        except StopIteration as end:
            finish(end.value)
            return
        if not isinstance(wanted, tuple):
            run(wanted, resume)
            return
        answers: dict[int, Any] = {}

        def collector(index: int) -> Resume:
            def collect(value: Any) -> None:
                answers[index] = value
                if len(answers) == len(wanted):
                    resume([answers[each] for each in range(len(wanted))])

            return collect

        for index, inner in enumerate(wanted):
            drive(inner, run, collector(index))

    resume(None)


_log = logging.getLogger(__name__)

#: Processes that may be spent on finding the test behind one fingerprint, and behind all of them.
PROCESSES_PER_FINGERPRINT = 48

PROCESSES_PER_RUN = 2_000

_SUSPECTS_AT_ONCE = 8

#: How often a process may end in each of these ways before the search makes do with its result.
#: Its tests have run before without the loss of a worker, so that is hardly their doing.
_TRIES = {Ending.LOST: 10, Ending.OUT_OF_MEMORY: 3, Ending.PREEMPTED: 3, Ending.BROKEN: 2}


@dataclass
class Budget:
    """What a whole run has spent on searches, and which fingerprints need none."""

    confirmed: set[str] = field(default_factory=set)
    spent: Counter[tuple[str, str]] = field(default_factory=Counter)
    processes: int = 0

    def afford(self, suite: str, fingerprints: Iterable[str], processes: int) -> bool:
        keys = {(suite, fingerprint) for fingerprint in fingerprints}
        open_ = [key for key in keys if self.spent[key] + processes <= PROCESSES_PER_FINGERPRINT]
        if not open_ or self.processes + processes > PROCESSES_PER_RUN:
            return False
        self.processes += processes
        self.spent.update(dict.fromkeys(open_, processes))
        return True


def _fingerprint(occurrence: Occurrence) -> str:
    return occurrence.finding.fingerprint


def _counts(result: BatchResult) -> Counter[str]:
    counts: Counter[str] = Counter()
    for occurrence in result.process.occurrences:
        counts[_fingerprint(occurrence)] += occurrence.count
    return counts


def _halves(tests: Sequence[str]) -> list[Sequence[str]]:
    return [half for half in (tests[: len(tests) // 2], tests[len(tests) // 2 :]) if half]


def may_be_per_process(occurrence: Occurrence) -> bool:
    """A leak or an API error from outside the tests, as a library's one-time set-up gives."""
    return occurrence.test is None and not occurrence.finding.record.device_stack


def _run(tests: Sequence[str], past_faults: bool = False) -> Steps[BatchResult]:
    endings: Counter[Ending] = Counter()
    while True:
        result: BatchResult = yield RunRequest(list(tests), past_faults=past_faults)
        endings[ending := result.process.ending] += 1
        if endings[ending] >= _TRIES.get(ending, 1):
            return result


def _run_to_the_end(tests: Sequence[str]) -> Steps[list[BatchResult]]:
    """A finding is no test's only if each has run again, in a process that got to its exit."""
    result = yield from _run(tests)
    parts: dict[tuple[bool, bool], list[str]] = defaultdict(list)
    for test in tests:
        observed = result.process.tests.get(test) or Observation()
        parts[observed.troubled, observed.outcome is Outcome.NOT_RUN].append(test)
    if result.process.ending is Ending.NORMAL or len(parts) < 2:
        return [result]
    more = yield tuple(map(_run_to_the_end, parts.values()))
    return [result, *(each for results in more for each in results)]


class Search:
    """For one suite under one tool."""

    def __init__(
        self, suite: str, checks: Checks, tests: Mapping[str, TestState], budget: Budget
    ) -> None:
        self._suite, self._checks, self._tests, self._budget = suite, checks, tests, budget
        #: How often each of these fingerprints comes in a process, whichever tests it runs.
        self.per_process: dict[str, int] = {}
        #: Findings of no single test, for the attributor to pass on.
        self.batch_findings: list[AttributedFinding] = []

    def attribute(self, result: BatchResult) -> Steps[None]:
        counts, process = _counts(result), result.process
        own = []
        for occurrence in process.occurrences:
            usual = self.per_process.get(_fingerprint(occurrence), 0)
            if not process.tests or counts[_fingerprint(occurrence)] <= usual:
                self._on_the_batch(occurrence, result)
            else:
                own.append(occurrence)
        if len(result.tests) == 1:
            for occurrence in own:
                self._tests[result.tests[0]].add(occurrence, Attribution.CONFIRMED, result)
            self._budget.confirmed.update(map(_fingerprint, own))
            yield tuple(self._rerun(test, True) for test in self._cut_short_by_fault(own, result))
            return
        stray = [each for each in own if not each.in_test]
        # Before any rerun, or a stop in the meantime would store the fault against the wrong test.
        for occurrence in stray:
            if occurrence.test:
                self._void_if_fault(occurrence, result)
        yield from self._confirm([each for each in own if each.in_test], result)
        if stray:
            found = yield from self._locate(stray, list(process.tests), result)
            for occurrence in stray:
                if _fingerprint(occurrence) not in found:
                    self._give_up(occurrence, result)

    def _cut_short_by_fault(self, own: list[Occurrence], result: BatchResult) -> set[str]:
        """The tests that may show more if their fault ends only its kernel."""
        checks, process = self._checks, result.process
        if checks.tool != "memcheck" or not checks.past_faults().runs_past_faults:
            return set()
        alone = result.tests[0] if len(result.tests) == 1 else None
        timed_out = Outcome.TIMEOUT in (each.outcome for each in process.tests.values())
        if process.flooded or timed_out or (alone and checks.runs_past_faults):
            return set()
        return {
            test
            for each in own
            if is_memory_fault(each.finding.record)
            and (test := alone or each.in_test)
            and not (self._tests[test].ran_past_faults or checks.expects(test, each.finding))
        }

    def _confirm(self, placed: list[Occurrence], result: BatchResult) -> Steps[None]:
        """For each new fingerprint, one of the tests during which it came runs alone.

        So does every test that a memory fault has cut short.
        """
        doubted: dict[str, Occurrence] = {}
        faulted = self._cut_short_by_fault(placed, result)
        for occurrence in placed:
            ends_test = occurrence.test in faulted and is_memory_fault(occurrence.finding.record)
            if ends_test or _fingerprint(occurrence) not in self._budget.confirmed:
                doubted.setdefault(_fingerprint(occurrence), occurrence)
        tests = list(dict.fromkeys(str(each.test) for each in doubted.values()))
        reruns = yield tuple(self._rerun(test, test in faulted) for test in tests)
        for test, repeated in zip(tests, reruns, strict=True):
            late = [
                each
                for fingerprint, each in doubted.items()
                if each.test == test and fingerprint not in repeated and self._may_be_late(each)
            ]
            ran = list(result.process.tests)
            if late and (earlier := ran[: ran.index(test)]):
                moved = yield from self._locate(late, earlier, result)
                for each in late:
                    if _fingerprint(each) in moved:
                        self._tests[test].cleared |= {_fingerprint(each)}
                        self._void_if_fault(each, result)
        for occurrence in placed:
            state = self._tests[str(occurrence.test)]
            if _fingerprint(occurrence) not in state.cleared:
                state.add(occurrence, Attribution.STREAM, result)

    def _may_be_late(self, occurrence: Occurrence) -> bool:
        """Whether it may come from a kernel that an earlier test did not wait for."""
        record = occurrence.finding.record
        return not self._checks.blocks_launches and bool(record.device_stack or is_fault(record))

    def _void_if_fault(self, another_tests: Occurrence, result: BatchResult) -> None:
        """The test that was running when another's fault struck has to run again."""
        if is_fault(another_tests.finding.record):
            state = self._tests[str(another_tests.test)]
            state.attempts = [each for each in state.attempts if each.batch is not result]

    def _rerun(self, test: str, past_faults: bool) -> Steps[Counter[str]]:
        self._tests[test].ran_past_faults |= past_faults
        result = yield from _run([test], past_faults)
        yield from self.attribute(result)
        return _counts(result)

    def _locate(
        self, sought: list[Occurrence], tests: Sequence[str], whole: BatchResult
    ) -> Steps[set[str]]:
        """Runs these tests again in parts. Returns the fingerprints that came again."""
        named = (
            t for each in sought if len(each.suspects) <= _SUSPECTS_AT_ONCE for t in each.suspects
        )
        suspects = [test for test in dict.fromkeys(named) if test in tests][:_SUSPECTS_AT_ONCE]
        parts = _halves(tests)
        if suspects:
            rest = [test for test in tests if test not in suspects]
            parts = [*([test] for test in suspects), *([rest] if rest else [])]
        if not self._budget.afford(self._suite, map(_fingerprint, sought), len(parts)):
            return set()
        _log.info("%s: %d tests run in %d parts, to attribute", self._suite, len(tests), len(parts))
        results = [each for ran in (yield tuple(map(_run_to_the_end, parts))) for each in ran]
        if len(results) == len(parts):
            yield from self._compare(filter(may_be_per_process, sought), whole, results)
        yield tuple(map(self.attribute, results))
        return {fingerprint for result in results for fingerprint in _counts(result)}

    def _compare(
        self, sought: Iterable[Occurrence], whole: BatchResult, parts: list[BatchResult]
    ) -> Steps[None]:
        """Tests' own leaks add up to the whole's. A library's handle comes again in every part."""
        runs = [whole, *(each for each in parts if each.process.used_cuda)]
        if len(runs) < 3 or any(each.process.ending is not Ending.NORMAL for each in runs):
            return
        counts, shared = list(map(_counts, runs)), {}
        for fingerprint in set(map(_fingerprint, sought)) - self.per_process.keys():
            in_whole, *in_parts = (each[fingerprint] for each in counts)
            each_time, rest = divmod(sum(in_parts) - in_whole, len(in_parts) - 1)
            if not rest and 0 < each_time <= min(in_parts):
                shared[fingerprint] = each_time
        # A leak that comes only sometimes could give those counts by chance, but hardly twice.
        again = yield tuple(_run(each.tests) for each in runs if shared)
        for fingerprint, each_time in shared.items():
            if [_counts(each)[fingerprint] for each in again] == [c[fingerprint] for c in counts]:
                _log.info("%s: %s comes in every process", self._suite, fingerprint)
                self.per_process[fingerprint] = each_time

    def compare_tests(self, tests: Iterable[str]) -> Steps[None]:
        """Tests that each ran alone may all have been charged with what any process does once."""
        shown_by: dict[str, dict[str, BatchResult]] = defaultdict(dict)
        for test in tests:
            for found in self._tests[test].findings.values():
                ordinary = not found.finding.after_fault
                if found.attribution is Attribution.CONFIRMED and found.batch and ordinary:
                    for each in filter(may_be_per_process, found.batch.process.occurrences):
                        shown_by[_fingerprint(each)][test] = found.batch
        pairs = {
            tuple(alone)[:2]: list(alone.values())[:2]
            for fingerprint, alone in shown_by.items()
            if len(alone) > 1 and fingerprint not in self.per_process
        }
        yield tuple(self._compare_pair(pair, alone) for pair, alone in pairs.items())

    def _compare_pair(self, pair: Sequence[str], alone: list[BatchResult]) -> Steps[None]:
        both = yield from _run(pair)
        yield from self._compare(filter(may_be_per_process, both.process.occurrences), both, alone)

    def release_per_process(self, test: str) -> None:
        """Moves from the test to the batch what has since been shown to come in every process."""
        findings = self._tests[test].findings
        for site, found in list(findings.items()):
            usual = self.per_process.get(found.finding.fingerprint, 0)
            if found.batch and _counts(found.batch)[found.finding.fingerprint] <= usual:
                del findings[site]
                self._on_the_batch(Occurrence(found.finding, None, (), found.count), found.batch)

    def _on_the_batch(self, occurrence: Occurrence, result: BatchResult) -> None:
        usual = self.per_process.get(_fingerprint(occurrence), 0)
        per_process = _counts(result)[_fingerprint(occurrence)] <= usual
        found = occurrence.finding, occurrence.count, Attribution.BATCH, result, per_process
        self.batch_findings.append(AttributedFinding(*found))

    def _give_up(self, occurrence: Occurrence, result: BatchResult) -> None:
        """It did not come again, or the budget is spent."""
        ran = result.process.tests
        suspects = [test for test in occurrence.suspects if test in ran]
        if len(suspects) == 1:
            self._tests[suspects[0]].add(occurrence, Attribution.STREAM, result)
            return
        self._on_the_batch(occurrence, result)
        for test in suspects or ran:
            self._tests[test].suspected = True
