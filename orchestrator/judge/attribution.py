"""Finds the test that each finding belongs to, by running tests again where that is in doubt."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cudasan_batch.orchestrator.schedule.queue import BatchResult, RunRequest, SuiteQueue
from cudasan_batch.queries.store.records import Attribution
from cudasan_batch.workers.model.attempt import (
    USUAL,
    Condition,
    Conditions,
    Observation,
    Occurrence,
)
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import Ending
from cudasan_batch.workers.sanitizer.follow_on import is_fault, is_memory_fault

from .facts import AttributedFinding, TestFacts
from .host_stacks import add_host_stacks
from .reruns import may_be_unprepared
from .steps import Steps

_log = logging.getLogger(__name__)

#: Processes that may be spent on finding the test behind one fingerprint, and behind all of them.
PROCESSES_PER_FINGERPRINT = 48
PROCESSES_PER_RUN = 2_000
_SUSPECTS_AT_ONCE = 8

#: How often a process may end in each of these ways before the search makes do with its result.
#: Its tests have run before without the loss of a worker, so that is hardly their doing.
_TRIES = {
    Ending.LOST: 10,
    Ending.OUT_OF_MEMORY: 3,
    Ending.WRONG_CONDITIONS: 4,
    Ending.PREEMPTED: 3,
    Ending.BROKEN: 2,
}
_PAST_FAULTS: Conditions = frozenset({Condition.PAST_FAULTS})


@dataclass
class SearchBudget:
    """What a whole run has spent on searches, and which fingerprints need none."""

    confirmed: set[str] = field(default_factory=set)
    #: The processes so far, by suite and fingerprint.
    spent: Counter[tuple[str, str]] = field(default_factory=Counter)
    processes: int = 0

    def spend(self, suite: str, fingerprints: Iterable[str], processes: int) -> bool:
        """Count these processes, and return False instead if they cannot be afforded."""
        keys = {(suite, fingerprint) for fingerprint in fingerprints}
        limit = PROCESSES_PER_FINGERPRINT - processes
        affordable = [key for key in keys if self.spent[key] <= limit]
        if not affordable or self.processes + processes > PROCESSES_PER_RUN:
            return False
        self.processes += processes
        self.spent.update(dict.fromkeys(affordable, processes))
        return True


def _fingerprint(occurrence: Occurrence) -> str:
    return occurrence.finding.fingerprint


def _counts(result: BatchResult) -> Counter[str]:
    """Return how often a process printed each fingerprint."""
    counts: Counter[str] = Counter()
    for occurrence in result.process.occurrences:
        counts[_fingerprint(occurrence)] += occurrence.count
    return counts


def _parts_to_try(sought: Sequence[Occurrence], tests: Sequence[str]) -> list[Sequence[str]]:
    """Split the tests: those on the findings' host stacks each run alone, or else halves do."""
    specific = (each.suspects for each in sought if len(each.suspects) <= _SUSPECTS_AT_ONCE)
    named = dict.fromkeys(test for suspects in specific for test in suspects)
    suspects = [test for test in named if test in tests][:_SUSPECTS_AT_ONCE]
    parts: list[Sequence[str]]
    if suspects:
        parts = [[test] for test in suspects]
        parts.append([test for test in tests if test not in suspects])
    else:
        middle = len(tests) // 2
        parts = [tests[:middle], tests[middle:]]
    return [part for part in parts if part]


def _began_on_idle_gpu(test: str, result: BatchResult) -> bool:
    """Tell whether no earlier test can have left a kernel running when this one began."""
    pairs = itertools.pairwise(result.process.tests.items())
    return all(observed.waited_for_gpu for (_, observed), (later, _) in pairs if later == test)


def _is_of_none_that_ran(occurrence: Occurrence, result: BatchResult) -> bool:
    """Tell whether no test started, or the record is of a test that was not selected."""
    ran = result.process.tests.keys()
    names_another = bool(occurrence.suspects) and ran.isdisjoint(occurrence.suspects)
    return not ran or (names_another and not occurrence.test)


def may_be_per_process(occurrence: Occurrence) -> bool:
    """Tell whether it is a leak or an API error outside the tests, as a library's set-up gives."""
    return occurrence.test is None and not occurrence.finding.record.device_stack


class Search:
    """Attributes the findings of one suite under one tool."""

    def __init__(
        self, queue: SuiteQueue, tests: Mapping[str, TestFacts], budget: SearchBudget
    ) -> None:
        self._queue = queue
        self._suite = queue.work.suite
        self._checks = queue.work.checks
        self._tests = tests
        self._budget = budget
        #: How often each of these fingerprints comes in a process, whichever tests it runs.
        self.per_process: dict[str, int] = {}
        #: The fingerprints that have come in processes without preceding tests.
        self._printed: set[str] = set()
        #: The fingerprints for which some test has been sent to run alone.
        self._being_confirmed: set[str] = set()
        #: The fingerprints that have been printed after their own test had ended.
        self._displaced: set[str] = set()
        #: The findings of no single test, for the tracker to pass on.
        self.batch_findings: list[AttributedFinding] = []

    def examine(self, result: BatchResult) -> Steps[None]:
        """Give each finding of a process that has ended to a test, or to its batch."""
        yield from self._with_host_stacks(result)
        yield from self._attribute(result)

    def _with_host_stacks(self, result: BatchResult) -> Steps[None]:
        if result.process.occurrences and self._checks.defers_host_stacks:
            yield from add_host_stacks(result, self._tests)
        if result.request.preceding:
            self._set_aside_records_of_preceding(result)
        else:
            self._printed.update(_counts(result))

    def clear_of_late_records(self, result: BatchResult) -> None:
        """Clear the tests that skipped or crashed again of what preceding tests left behind.

        This concerns preceding tests of another shard, or from before a `resume`. They answer for
        their records in their own tries, of which this search knows nothing.
        """
        if result.request.preceding <= self._queue.work.tests.keys():
            return
        process = result.process
        none_got_further = all(self._ended_as_before(*each) for each in process.tests.items())
        own = []
        for occurrence in process.occurrences:
            test = occurrence.test or ""
            names_none = not any(each in process.tests for each in occurrence.suspects)
            if test in result.request.preceding or (not test and names_none and none_got_further):
                continue
            observed = process.tests.get(test)
            may_be_theirs = self._may_be_late(occurrence) and test not in occurrence.suspects
            if observed and may_be_theirs and self._ended_as_before(test, observed):
                self._tests[test].cleared |= {_fingerprint(occurrence)}
                observed.fault = None
            else:
                own.append(occurrence)
        process.occurrences = own

    def _ended_as_before(self, test: str, observed: Observation) -> bool:
        """A failure does not tell, since it is also how a test ends after a fault of its own."""
        before = {each.observed.outcome for each in self._tests[test].counted}
        return observed.outcome in before & {Outcome.SKIPPED, Outcome.CRASHED}

    def _set_aside_records_of_preceding(self, result: BatchResult) -> None:
        """Those tests answer for their records in their own tries. A new record is still kept."""
        preceding = result.request.preceding
        own = []
        for occurrence in result.process.occurrences:
            fingerprint = _fingerprint(occurrence)
            is_known = fingerprint in self._printed
            if occurrence.test in preceding:
                if not (is_known or self._checks.accepts(occurrence.test, occurrence.finding)):
                    self._give_to_the_batch(occurrence, result)
                continue
            may_be_theirs = not occurrence.in_test or fingerprint in self._displaced
            # A fault has cut the running test short, and must not be lost.
            if is_fault(occurrence.finding.record) or not (is_known and may_be_theirs):
                own.append(occurrence)
        result.process.occurrences = own

    def _run(self, tests: Sequence[str], conditions: Conditions = USUAL) -> Steps[BatchResult]:
        endings: Counter[Ending] = Counter()
        while True:
            result: BatchResult = yield RunRequest(list(tests), conditions=conditions)
            ending = result.process.ending
            endings[ending] += 1
            if endings[ending] >= _TRIES.get(ending, 1):
                yield from self._with_host_stacks(result)
                return result

    def _run_to_the_end(self, tests: Sequence[str]) -> Steps[list[BatchResult]]:
        """A finding is no test's only if each has run again, in a process that got to its exit."""
        result = yield from self._run(tests)
        alike: dict[tuple[bool, bool], list[str]] = defaultdict(list)
        for test in tests:
            observed = result.process.tests.get(test) or Observation()
            alike[observed.troubled, observed.outcome is Outcome.NOT_RUN].append(test)
        if result.process.ending is Ending.NORMAL or len(alike) < 2:
            return [result]
        more = yield tuple(self._run_to_the_end(part) for part in alike.values())
        return [result, *(each for results in more for each in results)]

    def _comes_in_every_process(self, fingerprint: str, counts: Counter[str]) -> bool:
        return counts[fingerprint] <= self.per_process.get(fingerprint, 0)

    def _attribute(self, result: BatchResult) -> Steps[None]:
        process = result.process
        counts = _counts(result)
        of_tests = []
        for occurrence in process.occurrences:
            is_shared = self._comes_in_every_process(_fingerprint(occurrence), counts)
            if is_shared or _is_of_none_that_ran(occurrence, result):
                self._give_to_the_batch(occurrence, result)
            else:
                of_tests.append(occurrence)
        if result.is_alone:
            yield from self._attribute_alone(of_tests, result)
            return

        placed = [each for each in of_tests if each.in_test]
        stray = [each for each in of_tests if not each.in_test]
        # Before any rerun, or a stop in the meantime would store the fault against the wrong test.
        for occurrence in stray:
            self._displaced.add(_fingerprint(occurrence))
            self._withdraw_if_fault(occurrence, result)
        yield from self._confirm(placed, result)
        if stray:
            found = yield from self._locate(stray, list(process.tests), result)
            for occurrence in stray:
                if _fingerprint(occurrence) not in found:
                    self._give_up(occurrence, result)

    def _attribute_alone(self, own: Sequence[Occurrence], result: BatchResult) -> Steps[None]:
        test = result.tests[0]
        for occurrence in own:
            self._tests[test].add(occurrence, Attribution.CONFIRMED, result)
            self._budget.confirmed.add(_fingerprint(occurrence))
        if self._checks.runs_past_faults:
            return
        if any(self._may_hide_more(test, each, result) for each in own):
            yield from self._rerun(test, result.info.allocator | _PAST_FAULTS)

    def _may_hide_more(self, test: str, occurrence: Occurrence, result: BatchResult) -> bool:
        """Tell whether a test may show more defects if this fault ends only its kernel."""
        finding = occurrence.finding
        if not is_memory_fault(finding.record) or self._tests[test].ran_past_faults:
            return False
        if result.process.ran_past_faults and _began_on_idle_gpu(test, result):
            return False
        can_run_past = self._checks.under(_PAST_FAULTS).runs_past_faults
        timed_out = any(each.outcome is Outcome.TIMEOUT for each in result.process.tests.values())
        never_ends = result.process.flooded or timed_out
        return can_run_past and not (never_ends or self._checks.expects(test, finding))

    def _confirm(self, placed: Sequence[Occurrence], result: BatchResult) -> Steps[None]:
        """For each new fingerprint, one of the tests during which it came runs alone.

        So does every test that a memory fault has cut short.
        """
        doubted: dict[str, Occurrence] = {}
        faulted = set()
        for occurrence in placed:
            test = str(occurrence.test)
            cut_short = self._may_hide_more(test, occurrence, result)
            if cut_short:
                faulted.add(test)
            if cut_short or not self._needs_no_confirming(occurrence, result):
                doubted.setdefault(_fingerprint(occurrence), occurrence)
        self._being_confirmed.update(doubted)

        tests = list(dict.fromkeys(str(each.test) for each in doubted.values()))
        conditions = {test: _PAST_FAULTS if test in faulted else USUAL for test in tests}
        reruns = yield tuple(self._rerun(test, conditions[test]) for test in tests)
        for test, repeated in zip(tests, reruns, strict=True):
            not_repeated = [
                each
                for fingerprint, each in doubted.items()
                if each.test == test and fingerprint not in repeated
            ]
            yield from self._seek_in_earlier_tests(test, not_repeated, result)
            sought = set(map(_fingerprint, not_repeated))
            yield from self._confirm_in_order(test, sought, conditions[test])

        for occurrence in placed:
            facts = self._tests[str(occurrence.test)]
            if _fingerprint(occurrence) not in facts.cleared:
                facts.add(occurrence, Attribution.STREAM, result)

    def _needs_no_confirming(self, occurrence: Occurrence, result: BatchResult) -> bool:
        fingerprint = _fingerprint(occurrence)
        if fingerprint in self._budget.confirmed:
            return True
        is_placed_for_certain = _began_on_idle_gpu(str(occurrence.test), result)
        return (
            self._checks.python and is_placed_for_certain and fingerprint in self._being_confirmed
        )

    def _seek_in_earlier_tests(
        self, test: str, occurrences: Sequence[Occurrence], result: BatchResult
    ) -> Steps[None]:
        """Clear a test of the records that came from kernels which earlier tests left running."""
        late = [each for each in occurrences if self._may_be_late(each)]
        if not late:
            return
        ran = list(result.process.tests)
        earlier = ran[: ran.index(test)]
        if not earlier:
            return
        found = yield from self._locate(late, earlier, result)
        for occurrence in late:
            if _fingerprint(occurrence) in found:
                self._displaced.add(_fingerprint(occurrence))
                self._tests[test].cleared |= {_fingerprint(occurrence)}
                self._withdraw_if_fault(occurrence, result)

    def _may_be_late(self, occurrence: Occurrence) -> bool:
        record = occurrence.finding.record
        return not self._checks.blocks_launches and bool(record.device_stack or is_fault(record))

    def _withdraw_if_fault(self, of_another_test: Occurrence, result: BatchResult) -> None:
        """The test that was running when another's fault struck has to run again."""
        if of_another_test.test and is_fault(of_another_test.finding.record):
            self._tests[of_another_test.test].withdraw(result.info)

    def _rerun(self, test: str, conditions: Conditions) -> Steps[Counter[str]]:
        """Run one test alone, and return how often it printed each fingerprint."""
        self._tests[test].ran_past_faults |= Condition.PAST_FAULTS in conditions
        result = yield from self._run([test], conditions)
        yield from self._attribute(result)
        return _counts(result)

    def _confirm_in_order(self, test: str, sought: set[str], conditions: Conditions) -> Steps[None]:
        """A test that skipped or failed alone may get to its records after the tests before it."""
        facts = self._tests[test]
        if not facts.attempts:
            return
        alone = facts.attempts[-1]
        has_had_them = facts.order_is_ruled_out or Condition.IN_ORDER in alone.process.conditions
        if sought - facts.cleared and may_be_unprepared(alone) and not has_had_them:
            self._queue.require(test, Condition.IN_ORDER)
            yield from self._rerun(test, conditions)

    def _locate(
        self, sought: Sequence[Occurrence], tests: Sequence[str], whole: BatchResult
    ) -> Steps[set[str]]:
        """Run these tests again in parts, and return the fingerprints that came again."""
        parts = _parts_to_try(sought, tests)
        if not self._budget.spend(self._suite, map(_fingerprint, sought), len(parts)):
            return set()
        _log.info("%s: %d tests run in %d parts, to attribute", self._suite, len(tests), len(parts))
        by_part = yield tuple(self._run_to_the_end(part) for part in parts)
        results = [result for of_part in by_part for result in of_part]
        if len(results) == len(parts):
            yield from self._find_per_process(sought, whole, results)
        yield tuple(self._attribute(result) for result in results)
        return {fingerprint for result in results for fingerprint in _counts(result)}

    def _find_per_process(
        self, sought: Sequence[Occurrence], whole: BatchResult, parts: Sequence[BatchResult]
    ) -> Steps[None]:
        """Tests' own leaks add up to the whole's. A library's handle comes again in every part."""
        runs = [whole, *(each for each in parts if each.process.used_cuda)]
        if len(runs) < 3 or any(each.process.ending is not Ending.NORMAL for each in runs):
            return
        counts = [_counts(each) for each in runs]
        candidates = {_fingerprint(each) for each in sought if may_be_per_process(each)}
        shared = {}
        for fingerprint in candidates - self.per_process.keys():
            in_whole, *in_parts = (each[fingerprint] for each in counts)
            each_time, remainder = divmod(sum(in_parts) - in_whole, len(in_parts) - 1)
            if not remainder and 0 < each_time <= min(in_parts):
                shared[fingerprint] = each_time
        if not shared:
            return
        # A leak that comes only sometimes could give those counts by chance, but hardly twice.
        again = yield tuple(self._run(each.tests) for each in runs)
        pairs = list(zip(counts, map(_counts, again), strict=True))
        for fingerprint, each_time in shared.items():
            if all(first[fingerprint] == second[fingerprint] for first, second in pairs):
                _log.info("%s: %s comes in every process", self._suite, fingerprint)
                self.per_process[fingerprint] = each_time

    def compare_tests(self, tests: Iterable[str]) -> Steps[None]:
        """Tests that each ran alone may all have been charged with what any process does once."""
        shown_by: dict[str, dict[str, BatchResult]] = defaultdict(dict)
        for test in tests:
            for found in self._tests[test].findings.values():
                confirmed = found.attribution is Attribution.CONFIRMED
                if found.batch and confirmed and not found.finding.after_fault:
                    for each in filter(may_be_per_process, found.batch.process.occurrences):
                        shown_by[_fingerprint(each)][test] = found.batch
        pairs = {
            tuple(alone)[:2]: list(alone.values())[:2]
            for fingerprint, alone in shown_by.items()
            if len(alone) > 1 and fingerprint not in self.per_process
        }
        yield tuple(self._compare_pair(pair, alone) for pair, alone in pairs.items())

    def _compare_pair(self, pair: Sequence[str], alone: Sequence[BatchResult]) -> Steps[None]:
        both = yield from self._run(pair)
        yield from self._find_per_process(both.process.occurrences, both, alone)

    def release_per_process(self, test: str) -> None:
        """Move from the test to the batch what has since been shown to come in every process."""
        findings = self._tests[test].findings
        for site, found in list(findings.items()):
            finding = found.finding
            if found.batch and self._comes_in_every_process(
                finding.fingerprint, _counts(found.batch)
            ):
                del findings[site]
                self._give_to_the_batch(Occurrence(finding, None, count=found.count), found.batch)

    def _give_to_the_batch(self, occurrence: Occurrence, result: BatchResult) -> None:
        found = AttributedFinding(
            finding=occurrence.finding,
            count=occurrence.count,
            attribution=Attribution.BATCH,
            batch=result,
            per_process=self._comes_in_every_process(_fingerprint(occurrence), _counts(result)),
        )
        self.batch_findings.append(found)

    def _give_up(self, occurrence: Occurrence, result: BatchResult) -> None:
        """Place a finding that did not come again, or for which the budget is spent."""
        ran = result.process.tests
        suspects = [test for test in occurrence.suspects if test in ran]
        if len(suspects) == 1:
            self._tests[suspects[0]].add(occurrence, Attribution.STREAM, result)
            return
        self._give_to_the_batch(occurrence, result)
        for test in suspects or ran:
            self._tests[test].suspected = True
