"""Follows each test of one queue from its first process until nothing more can be learnt of it.

Every process that runs a test again is queued here, whether `reruns` or `attribution` asks for it.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.schedule.queue import BatchResult, Need, RunRequest, SuiteQueue
from cudasan_batch.workers.model.attempt import (
    BAD_OUTCOMES,
    NO_PROCESS,
    Attempt,
    Condition,
    Observation,
)
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import CAUSED_BY_THE_SWEEP, Ending, ProcessResult
from cudasan_batch.workers.sanitizer.follow_on import is_fault

from .attribution import Search, SearchBudget, may_be_per_process
from .facts import AttributedFinding, TestFacts, attempts_in
from .order import InOrderRounds
from .past_faults import PastFaults
from .reruns import (
    add_try,
    is_without_sanitizer,
    is_worth_a_try_without_sanitizer,
    may_be_unprepared,
    next_try,
    passed_at_once,
)
from .steps import Resume, drive
from .whole_node import WholeNodeTries

_log = logging.getLogger(__name__)

#: Processes that one suite may spend, under one tool, on failures outside any test.
PROCESSES_PER_BREAKAGE = 48
#: Times that a test may have a GPU to itself and lose its worker.
MAX_LOSSES = 3
#: Tests that may time out with a GPU to themselves before a suite's other time-outs stand.
MAX_HANGS = 3
#: After this many tests have used memory early only under our allocator, and none under its own,
#: the rest of the suite is no longer checked for that. Each such test costs two more processes.
MAX_CLEAN_CONTROLS = 3

#: At most this many tests get a try without the sanitizer.
MAX_COMPARISONS = 20

#: If one test needs such a condition, the other tests of its suite are likely to need it too.
_FOR_WHOLE_SUITE = (Condition.NO_GPU_WAIT, Condition.NO_FORK, Condition.ALL_FILES)
_NO_ENDING = (Outcome.CRASHED, Outcome.TIMEOUT, Outcome.NOT_RUN)
_SHARED = "outside the tests of a process that it shared, and not again"


def _satisfies_a_fixture(attempt: Attempt) -> bool:
    """As in CTest, a setup may skip by its own choice. One that the sweep skipped has not run."""
    outcome = attempt.observed.outcome
    chose_to_skip = outcome is Outcome.SKIPPED and attempt.process is not NO_PROCESS
    return outcome is Outcome.PASSED or chose_to_skip


@dataclass
class _OpenCrash:
    attempt: Attempt
    #: The tests of its process that are not decided.
    tests: set[str]


class _CrashesOutsideTests:
    """Follows the crashes and faults outside any test until a test answers for them.

    One that does not come again has no known cause, so the last of its tests has to show it.
    """

    def __init__(self) -> None:
        self._open: list[_OpenCrash] = []

    def add(self, result: BatchResult) -> None:
        process = result.process
        outside = process.outside
        if process.ending is not Ending.BROKEN or result.is_alone:
            return
        if any(is_fault(each.finding.record) for each in process.occurrences):
            return  # That finding is stored.
        if outside.fault:
            observed = Observation(Outcome.PASSED, fault=f"{outside.fault}, {_SHARED}")
        elif outside.outcome in BAD_OUTCOMES:
            observed = Observation(outside.outcome, reason=f"{outside.reason}, {_SHARED}")
        else:
            return
        attempt = Attempt(observed, result.info, missing=observed.reason)
        self._open.append(_OpenCrash(attempt, set(result.tests)))

    def if_stopped(self, tests: Mapping[str, TestFacts]) -> dict[str, TestFacts]:
        """Return one test for each crash, as it would have to be stored if the run ended now."""
        blamed: dict[str, TestFacts] = {}
        for crash in self._open:
            test = max(crash.tests)
            facts = blamed.get(test) or tests.get(test) or TestFacts()
            blamed[test] = replace(facts, attempts=[*facts.attempts, crash.attempt])
        return blamed

    def on_decided(self, test: str, facts: TestFacts) -> None:
        if not self._open:
            return
        went_wrong = any(each.observed.troubled for each in facts.counted)
        never_whole = all(each.missing for each in facts.counted)
        for crash in self._open:
            if test in crash.tests and (went_wrong or never_whole):
                crash.tests.clear()
            elif crash.tests == {test}:
                facts.attempts.append(crash.attempt)
            crash.tests.discard(test)
        self._open = [crash for crash in self._open if crash.tests]


class Tracker:
    def __init__(self, queue: SuiteQueue, budget: SearchBudget) -> None:
        self.queue = queue
        self._work = queue.work
        #: The tests that have run, and are not decided.
        self._tests: dict[str, TestFacts] = defaultdict(TestFacts)
        self.search = Search(queue, self._tests, budget)
        self._decided: dict[str, TestFacts] = {}
        #: Their leaks may yet prove to be a library's, so they wait for the rest of the queue.
        self._held: list[str] = []
        self._compared = False
        self._rounds = InOrderRounds(queue.order, len(self._work.tests))
        self._whole_node = WholeNodeTries(queue)
        self._breakage_budget = PROCESSES_PER_BREAKAGE
        self._crashes = _CrashesOutsideTests()
        self._past_faults = PastFaults()
        self._hung: set[str] = set()
        self._comparisons = 0
        #: For each control run so far, whether it faulted.
        self._controls: list[bool] = []

    def take_decided(self) -> tuple[dict[str, TestFacts], list[AttributedFinding]]:
        """Return the tests decided since the last call, and the findings of no single test."""
        taken = self._decided, self.search.batch_findings
        self._decided = {}
        self.search.batch_findings = []
        return taken

    def undecided(self) -> dict[str, TestFacts]:
        """Return the tests that have run, with the crashes that no test has answered for yet."""
        return {**self._tests, **self._crashes.if_stopped(self._tests)}

    def troubled_in(self, process: ProcessResult) -> dict[str, TestFacts]:
        """Return the part of `undecided` that went wrong in this process, or shows a crash."""
        troubled = {
            test: self._tests[test]
            for test, observed in process.tests.items()
            if observed.troubled and test in self._tests
        }
        return troubled | self._crashes.if_stopped(self._tests)

    def abandon(self, reason: str) -> None:
        """Give up all of the tests, none of which may run."""
        for test in self._drain_first_tries():
            self._give_up(test, Outcome.NOT_RUN, reason)

    def skip(self, reason: str) -> None:
        """Skip all of the tests, none of which has run."""
        for test in self._drain_first_tries():
            self._tests[test].attempts.append(Attempt(Observation(Outcome.SKIPPED, reason=reason)))
            self._finish(test)

    def _drain_first_tries(self) -> list[str]:
        return self.queue.drain(Need.BATCH) + self.queue.drain(Need.EXCLUSIVE)

    def on_result(self, result: BatchResult) -> None:
        process = result.process
        if process.ending is not Ending.CHANGED:
            self.search.clear_of_late_records(result)
            self._record(result)
            self._whole_node.on_result(result)
            if Condition.NO_SANITIZER not in result.request.conditions:
                self._adjust_conditions(result)
        if result.request.on_result:
            result.request.on_result(result)
        elif process.ending is Ending.CHANGED:
            reason = f"{process.changed_file} changed during the sweep"
            for test in result.tests:
                self._give_up(test, Outcome.NOT_RUN, reason, result)
        elif process.ending is Ending.LOST:
            self._after_loss(result)
        else:
            self._crashes.add(result)
            ran = self._put_back_unstarted(result)
            drive(self.search.examine(result), self._run, lambda _: self._after(ran, result))

    def _record(self, result: BatchResult) -> None:
        checks = self._work.checks.under(result.request.conditions)
        doubtful = self._past_faults.set_aside_doubtful(result.process)
        for test, attempt in attempts_in(result, checks):
            facts = self._tests[test]
            if test in doubtful or is_without_sanitizer(attempt):
                facts.attempts.append(replace(attempt, counts=False))
                continue
            if add_try(facts, attempt):
                self._rounds.on_changed_outcome()
            if may_be_unprepared(attempt):
                skipped = attempt.observed.outcome is Outcome.SKIPPED
                self.queue.order.note_ending(test, skipped=skipped)
                facts.order_is_ruled_out |= self._ran_in_order(test, result)
            if result.request.is_control:
                facts.awaits_control = False
                self._controls.append(bool(attempt.observed.fault))
            timed_out = attempt.counts and attempt.observed.outcome is Outcome.TIMEOUT
            if timed_out and not (attempt.process.crowded or checks.can_unblock_launches):
                self._hung.add(test)

    def _ran_in_order(self, test: str, result: BatchResult) -> bool:
        """Tell whether the tests before this one ran in its process, or are not meant to."""
        if self._work.isolate or Condition.IN_ORDER in result.request.conditions:
            return True
        observed = result.process.tests.get(test)
        if observed and observed.follows_fault:
            return False  # A killed kernel may be why it skipped.
        needed = self.queue.order.before(test)
        return all(each in result.process.tests or each in result.earlier_tests for each in needed)

    def _adjust_conditions(self, result: BatchResult) -> None:
        """Have later tries run under the conditions that this process has shown them to need."""
        process = result.process
        if process.hit_hazard_cap:
            for test, observed in process.tests.items():
                if observed.unchecked_reason or process.outside.unchecked_reason:
                    self.queue.require(test, Condition.HIGHER_HAZARD_CAP)
        if process.cuda_is_in_doubt:
            for test in result.tests:
                self.queue.require(test, Condition.NO_FORK)
        if process.needs in _FOR_WHOLE_SUITE:
            self.queue.conditions |= {process.needs}
        elif process.needs:
            self._require_of_last_tests(result, process.needs)
        if process.skipped_own_kernels:
            self.queue.conditions |= {Condition.LIBRARY_KERNELS}
        if len(self._controls) >= MAX_CLEAN_CONTROLS and not any(self._controls):
            self.queue.conditions |= {Condition.NO_ALLOCATION_ORDER}

    def _require_of_last_tests(self, result: BatchResult, condition: Condition) -> None:
        started = list(result.process.tests)
        is_early_use = condition is Condition.NO_ALLOCATION_ORDER
        # A record may come from a kernel that the test before did not wait for.
        last = started[-2:] if is_early_use else started[-1:]
        for test in last or result.tests:
            self.queue.require(test, condition)
        if is_early_use:
            for test in last or result.tests[:1]:
                self._tests[test].awaits_control = True

    def _run(self, request: RunRequest, resume: Resume) -> None:
        self.queue.add_request(replace(request, on_result=resume))

    def _after_loss(self, result: BatchResult) -> None:
        if len(result.tests) > 1:
            self.queue.add_parts(result.tests, 2)
            return
        test = result.tests[0]
        facts = self._tests[test]
        facts.workers_lost += 1
        if facts.workers_lost <= MAX_LOSSES:
            self.queue.add([test], Need.EXCLUSIVE)
            return
        reason = f"its worker died all {facts.workers_lost} times: {result.process.outside.reason}"
        self._give_up(test, Outcome.CRASHED, reason, result)

    def _put_back_unstarted(self, result: BatchResult) -> Sequence[str]:
        """Queue the tests that did not run, which need not wait for a search. Returns the rest."""
        process = result.process
        started = process.tests
        if result.request.need is Need.BATCH:
            self.queue.count_process(len(started), cut_short=process.ending is Ending.STOPPED)
        if process.ending is Ending.OUT_OF_MEMORY:
            last = next(reversed(started), result.tests[0])
            self._tests[last].times_out_of_memory += 1
        if result.is_alone or not (started or process.ending is Ending.PREEMPTED):
            return result.tests
        # A test that was cut into is put back too, unless a search or the ending bears on it.
        keeps_all = bool(process.occurrences) or process.ending in CAUSED_BY_THE_SWEEP
        ran = {
            test
            for test, observed in started.items()
            if keeps_all or observed.outcome is not Outcome.NOT_RUN or observed.troubled
        }
        rest = [test for test in result.tests if test not in ran]
        if result.split_into:
            self.queue.add_parts(rest, result.split_into)
        elif process.ending is Ending.NORMAL and self.queue.reuses_processes:
            # It could not find them. They would end each long-lived process that took them next.
            self.queue.add_parts(rest, 1)
        else:
            self.queue.add(rest, result.request.need)
        return [test for test in started if test in ran]

    def _after(self, tests: Sequence[str], result: BatchResult) -> None:
        """Decide or queue each of these tests, now that their process has been examined."""
        retries_time_outs = len(self._hung) < MAX_HANGS
        can_unblock = self._work.checks.can_unblock_launches
        decided: list[str] = []
        wanted = {}
        for test in tests:
            if passed_at_once(self._tests[test]):
                decided.append(test)
                continue
            again = next_try(
                self._tests[test], retries_time_outs=retries_time_outs, can_unblock=can_unblock
            )
            if not again and self._can_compare(test):
                self._try_without_sanitizer(test)
            elif not again:
                decided.append(test)
            elif again.lasting is Condition.IN_ORDER:
                self._rounds.waiting.append(test)
            else:
                wanted[test] = again

        broke_outside = result.process.ending is Ending.BROKEN and len(tests) == len(result.tests)
        if broke_outside and len(wanted) > 1:
            self._after_breakage(list(wanted), result)
            wanted = {}
        waiting: dict[Need, list[str]] = defaultdict(list)
        for test, again in wanted.items():
            if again.lasting:
                self.queue.require(test, again.lasting)
            if again.conditions or again.lasting:
                request = RunRequest([test], again.need, again.conditions, again.is_control)
                self.queue.add_request(request)
            else:
                waiting[again.need].append(test)
        for need, names in waiting.items():
            _log.info("%s: %d tests wait for %s", self._work.suite, len(names), need.name)
            self.queue.add(names, need)

        self._decide(decided)
        if not retries_time_outs:
            self._stop_retrying_time_outs()
        if self._whole_node.has_given_up and self._whole_node.awaiting_empty_node:
            self._stop_trying_on_empty_node()

    def _stop_trying_on_empty_node(self) -> None:
        awaiting = self._whole_node.awaiting_empty_node
        queued = self.queue.drain(Need.EXCLUSIVE)
        self.queue.add([test for test in queued if test not in awaiting], Need.EXCLUSIVE)
        standing = [test for test in queued if test in awaiting]
        awaiting.clear()
        self._decide(standing)

    def _can_compare(self, test: str) -> bool:
        is_affordable = self._comparisons < MAX_COMPARISONS
        return is_affordable and is_worth_a_try_without_sanitizer(self._tests[test])

    def _try_without_sanitizer(self, test: str) -> None:
        self._comparisons += 1
        request = RunRequest([test], Need.ALONE, frozenset({Condition.NO_SANITIZER}))
        self._run(request, lambda result: self._after([test], result))

    def _stop_retrying_time_outs(self) -> None:
        timed_out = []
        for test in self.queue.drain(Need.EXCLUSIVE):
            outcomes = (each.observed.outcome for each in self._tests[test].counted)
            if Outcome.TIMEOUT in outcomes:
                timed_out.append(test)
            else:
                self.queue.add([test], Need.EXCLUSIVE)
        self._decide(timed_out)

    def _after_breakage(self, tests: Sequence[str], result: BatchResult) -> None:
        """The process failed before its first test or after its last, so any test may be why."""
        outside = result.process.outside
        # Each try at a program that hangs costs a whole time-out.
        cost = PROCESSES_PER_BREAKAGE // 3 if outside.outcome is Outcome.TIMEOUT else 2
        if self._breakage_budget >= cost:
            self._breakage_budget -= cost
            self.queue.add_parts(tests, 2)
            return
        reason = outside.unchecked_reason or outside.reason or "a device fault before any test"
        for test in tests:
            if self._tests[test].counted:
                self._decide([test])
            else:
                self._give_up(test, Outcome.NOT_RUN, reason, result)

    def _give_up(
        self, test: str, outcome: Outcome, why: str, result: BatchResult | None = None
    ) -> None:
        observed = Observation(outcome, unchecked_reason=why)
        self._tests[test].attempts.append(Attempt(observed, result.info if result else NO_PROCESS))
        self._decide([test])

    def _decide(self, tests: Iterable[str]) -> None:
        for test in tests:
            if condition := self._whole_node.condition_for(test, self._tests[test]):
                self.queue.require(test, condition)
                self.queue.add([test], Need.EXCLUSIVE)
            elif self._tests[test].findings and self._may_have_a_process_leak(test):
                self._held.append(test)
            else:
                self._finish(test)
        waiting = self._rounds.waiting
        if waiting and len(waiting) + len(self._held) == self.queue.undecided:
            self._start_round()
        elif self._held and len(self._held) == self.queue.undecided and not self._compared:
            self._compared = True
            drive(self.search.compare_tests(self._held), self._run, self._finish_held)

    def _start_round(self) -> None:
        """All other tests have ended, so it is known which of them can run before these."""
        for test in self._held:
            self._leave_out_if_unfit(test)
        processes = self._rounds.next_round(self._tests)
        for tests in processes:
            for test in tests:
                self.queue.require(test, Condition.IN_ORDER)
            short_of_memory = any(self._tests[test].times_out_of_memory > 1 for test in tests)
            need = Need.EXCLUSIVE if short_of_memory else Need.RECHECK
            self.queue.add_request(RunRequest(tests, need))
        if not processes:
            standing = self._rounds.waiting
            self._rounds.waiting = []
            self._decide(standing)

    def _leave_out_if_unfit(self, test: str) -> None:
        """A test that hangs, crashes or faults would keep later tests from running."""
        tries = [each.observed for each in self._tests[test].counted]
        never_ends = all(each.outcome in _NO_ENDING for each in tries)
        if never_ends or any(each.fault for each in tries):
            self.queue.order.leave_out(test)

    def _may_have_a_process_leak(self, test: str) -> bool:
        batches = (each.batch for each in self._tests[test].findings.values() if each.batch)
        return not self._work.isolate and any(
            may_be_per_process(each) for batch in batches for each in batch.process.occurrences
        )

    def _finish_held(self, _: object) -> None:
        for test in self._held:
            self.search.release_per_process(test)
            self._finish(test)

    def _finish(self, test: str) -> None:
        if self._tests[test].has_evidence:
            self._leave_out_if_unfit(test)
        facts = self._tests.pop(test)
        self._whole_node.remember(test, facts)
        self._decided[test] = facts
        self._crashes.on_decided(test, facts)
        self.queue.undecided -= 1
        if self.queue.passed:
            self.queue.passed = any(map(_satisfies_a_fixture, facts.counted))
