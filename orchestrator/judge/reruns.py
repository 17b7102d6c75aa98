"""Follows each test of one queue from its first process until nothing more can be learnt of it."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.schedule.queue import BatchResult, Need, RunRequest, SuiteQueue
from cudasan_batch.workers.model.attempt import BAD_OUTCOMES, Observation
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import Ending, ProcessResult
from cudasan_batch.workers.sanitizer.follow_on import is_fault

from .attribution import Budget, Resume, Search, drive, may_be_per_process
from .facts import Attempt, AttributedFinding, TestState, attempts_in

_SHARED = "outside the tests of a process that it shared, and not again"


class Breakages:
    """One that does not come again has no known cause. The last of its tests has to show it."""

    def __init__(self) -> None:
        #: Each with the tests of its batch that are not decided.
        self._open: list[tuple[Attempt, set[str]]] = []

    def add(self, result: BatchResult) -> None:
        process, outside = result.process, result.process.outside
        if process.ending is not Ending.BROKEN or len(result.tests) < 2:
            return
        if any(is_fault(each.finding.record) for each in process.occurrences):
            return  # That finding is stored.
        if outside.fault:
            observed = Observation(Outcome.PASSED, fault=f"{outside.fault}, {_SHARED}")
        elif outside.outcome in BAD_OUTCOMES:
            observed = Observation(outside.outcome, reason=f"{outside.reason}, {_SHARED}")
        else:
            return
        self._open.append((Attempt(observed, result, observed.reason), set(result.tests)))

    def if_stopped(self, states: Mapping[str, TestState]) -> dict[str, TestState]:
        """One undecided test for each, as it would have to be stored if the run ended now."""
        shown: dict[str, TestState] = {}
        for attempt, tests in self._open:
            state = shown.get(test := max(tests)) or states.get(test) or TestState()
            shown[test] = replace(state, attempts=[*state.attempts, attempt])
        return shown

    def settle(self, test: str, state: TestState) -> None:
        """Called as each test is decided."""
        if not self._open:
            return
        answers = any(each.observed.troubled for each in state.attempts) or all(
            each.missing for each in state.attempts
        )
        for attempt, tests in self._open:
            if test in tests and answers:
                tests.clear()
            elif tests == {test}:
                state.attempts.append(attempt)
            tests.discard(test)
        self._open = [each for each in self._open if each[1]]


_log = logging.getLogger(__name__)

#: Processes that one suite may spend, under one tool, on failures outside any test.
PROCESSES_PER_BREAKAGE = 48

#: Times that a test may have a GPU to itself and lose its worker.
MAX_LOSSES = 3

#: Tests that may time out with a GPU to themselves before a suite's other time-outs stand.
MAX_HANGS = 3

#: Times that a test's process may be cut short by others before the test gets one to itself.
_MAX_RECHECKS = 3


def _is_conclusive(attempt: Attempt) -> bool:
    """It ended well and was checked in full, or it ended after a device fault."""
    observed = attempt.observed
    if observed.fault:
        return observed.outcome is not Outcome.NOT_RUN and not observed.unchecked_reason
    return not (observed.troubled or attempt.missing)


class Attributor:
    def __init__(self, queue: SuiteQueue, budget: Budget) -> None:
        self.queue, self._work = queue, queue.work
        #: The tests that have run, and are not decided.
        self.tests: dict[str, TestState] = defaultdict(TestState)
        self.search = Search(self._work.suite, self._work.checks, self.tests, budget)
        self._decided: dict[str, TestState] = {}
        #: Their leaks may yet prove to be a library's, so they wait for the rest of the queue.
        self._held: list[str] = []
        self._breakage_budget = PROCESSES_PER_BREAKAGE
        self._breakages = Breakages()
        self._hangs = 0

    def take_decided(self) -> tuple[dict[str, TestState], list[AttributedFinding]]:
        """What has been decided since the last call: tests, and findings of no single test."""
        taken = self._decided, self.search.batch_findings
        self._decided, self.search.batch_findings = {}, []
        return taken

    def undecided(self) -> dict[str, TestState]:
        """With the crashes and faults that no test has answered for yet."""
        return {**self.tests, **self._breakages.if_stopped(self.tests)}

    def troubled_in(self, process: ProcessResult) -> dict[str, TestState]:
        """Those of `undecided` that this process has gone wrong in, or that show a breakage."""
        tests = (t for t, each in process.tests.items() if each.troubled and t in self.tests)
        return {**{t: self.tests[t] for t in tests}, **self._breakages.if_stopped(self.tests)}

    def abandon(self, reason: str) -> None:
        """None of the tests may run."""
        for test in self.queue.drain(Need.BATCH):
            self._give_up(test, Outcome.NOT_RUN, reason, None)

    def on_result(self, request: RunRequest, result: BatchResult) -> None:
        process = result.process
        if request.with_pools:
            result = replace(result, with_pools=True)
        if process.hit_hazard_cap:
            self.queue.over_hazard_cap.update(
                t
                for t, each in process.tests.items()
                if each.unchecked_reason or process.outside.unchecked_reason
            )
        if process.ending is not Ending.CHANGED:
            for test, attempt in attempts_in(result, self._work.checks):
                # How a test ends after its kernel was killed says nothing about it.
                if not (request.past_faults and attempt.observed.fault):
                    self.tests[test].attempts.append(attempt)
        if request.on_result:
            request.on_result(result)
        elif process.ending is Ending.CHANGED:
            for test in result.tests:
                reason = f"{process.changed_file} changed during the sweep"
                self._give_up(test, Outcome.NOT_RUN, reason, result)
        elif process.ending is Ending.LOST:
            self._after_loss(result)
        else:
            self._breakages.add(result)
            held = self._put_back_unstarted(request, result)
            drive(self.search.attribute(result), self._run, lambda _: self._after(held, result))

    def _run(self, request: RunRequest, resume: Resume) -> None:
        self.queue.add_request(replace(request, on_result=resume))

    def _after_loss(self, result: BatchResult) -> None:
        if len(result.tests) > 1:
            self.queue.add_parts(result.tests, 2)
            return
        state = self.tests[result.tests[0]]
        state.workers_lost += 1
        if state.workers_lost > MAX_LOSSES:
            cause = result.process.outside.reason
            reason = f"its worker died all {state.workers_lost} times: {cause}"
            self._give_up(result.tests[0], Outcome.CRASHED, reason, result)
        else:
            self.queue.add(result.tests, Need.EXCLUSIVE)

    def _put_back_unstarted(self, request: RunRequest, result: BatchResult) -> Sequence[str]:
        """They need not wait for a search. Returns the other tests."""
        process, started = result.process, result.process.tests
        interrupted = process.ending in (Ending.PREEMPTED, Ending.OUT_OF_MEMORY)
        if request.need is Need.BATCH:
            self.queue.count_process(len(started), process.ending is Ending.STOPPED)
        if process.ending is Ending.OUT_OF_MEMORY:
            self.tests[next(reversed(started), result.tests[0])].times_out_of_memory += 1
        if not started and (not interrupted or process.ending is Ending.OUT_OF_MEMORY):
            return result.tests
        # A test that was cut into goes with them, unless a search or its lack of memory holds it.
        held = (
            process.occurrences or process.ending is Ending.OUT_OF_MEMORY or len(result.tests) == 1
        )
        ran = {
            t
            for t, each in started.items()
            if held or each.outcome is not Outcome.NOT_RUN or each.troubled
        }
        rest = [test for test in result.tests if test not in ran]
        if result.parts:
            self.queue.add_parts(rest, result.parts)
        else:
            self.queue.add(rest, request.need)
        return [test for test in started if test in ran]

    def _after(self, tests: Sequence[str], result: BatchResult) -> None:
        process = result.process
        needs = {test: self._need_of(test) for test in tests}
        broken = process.ending is Ending.BROKEN and len(result.tests) == len(tests) > 1
        open_ = [test for test in tests if needs[test]]
        if broken and len(open_) > 1:
            self._after_breakage(open_, result)
            needs = {test: None for test in tests if not needs[test]}
        for need in Need:
            if again := [test for test, needed in needs.items() if needed is need]:
                _log.info("%s: %d tests wait for %s", self._work.suite, len(again), need.name)
                self.queue.add(again, need)
        self._conclude(test for test, need in needs.items() if need is None)
        if self._hangs >= MAX_HANGS:
            self._stop_retrying_time_outs()

    def _conclude(self, tests: Iterable[str]) -> None:
        """A test that has failed twice with a pool allocator off gets a last try with it on."""
        decided = []
        for test in tests:
            state = self.tests[test]
            if self._failures_with_pools_off(state) < 2:
                decided.append(test)
            else:
                need = Need.EXCLUSIVE if state.times_out_of_memory > 1 else Need.ALONE
                self.queue.add_request(RunRequest([test], need, with_pools=True))
        self._decide(decided)

    def _failures_with_pools_off(self, state: TestState) -> int:
        """How often it has run, if our switch for a pool allocator may be all that ails it."""
        for each in state.attempts:
            observed, batch = each.observed, each.batch
            failed = observed.outcome is Outcome.FAILED
            if not failed or observed.fault or observed.unchecked_reason or each.with_pools:
                return 0
            if not (batch and self._work.is_switched(batch.process.idle_variables)):
                return 0
        return len(state.attempts)

    def _need_of(self, test: str) -> Need | None:
        """What it must run in next, or None if that would tell nothing more."""
        need = self._need_for_evidence(state := self.tests[test])
        return Need.EXCLUSIVE if need and state.times_out_of_memory > 1 else need

    def _need_for_evidence(self, state: TestState) -> Need | None:
        attempts = state.attempts
        troubled = [each for each in attempts if each.observed.troubled]
        if any(_is_conclusive(each) or each.with_pools for each in attempts):
            return None
        if self._failures_with_pools_off(state) == 1:
            return Need.ALONE
        if state.ran_past_faults and not attempts:
            return Need.ALONE  # It has a fault of its own, which could strike the next test.
        if not troubled:
            rechecks = len(attempts)
            return (
                Need.ALONE if rechecks > _MAX_RECHECKS else Need.RECHECK if rechecks else Need.BATCH
            )
        last = troubled[-1]
        if last.observed.outcome is Outcome.TIMEOUT:
            # Contention slows a launch-bound test up to 25 times, so only a time-out alone is sure.
            crowded = bool(last.batch and last.batch.process.crowded)
            self._hangs += not crowded
            return Need.EXCLUSIVE if crowded and self._hangs < MAX_HANGS else None
        explained = last.observed.outcome is Outcome.FAILED and state.findings
        flooded = last.batch and last.batch.process.flooded and last.observed.unchecked_reason
        settled = any(not each.missing for each in troubled)
        if flooded or (
            settled and (len(troubled) > 1 or (explained and not last.unchecked_reason))
        ):
            return None
        return Need.ALONE

    def _stop_retrying_time_outs(self) -> None:
        waiting = self.queue.drain(Need.EXCLUSIVE)
        timed_out = {
            test
            for test in waiting
            if any(each.observed.outcome is Outcome.TIMEOUT for each in self.tests[test].attempts)
        }
        self.queue.add([test for test in waiting if test not in timed_out], Need.EXCLUSIVE)
        self._decide(test for test in waiting if test in timed_out)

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
            if self.tests[test].attempts:
                self._decide([test])
            else:
                self._give_up(test, Outcome.NOT_RUN, reason, result)

    def _give_up(self, test: str, outcome: Outcome, why: str, result: BatchResult | None) -> None:
        self.tests[test].attempts.append(
            Attempt(Observation(outcome, unchecked_reason=why), result)
        )
        self._decide([test])

    def _decide(self, tests: Iterable[str]) -> None:
        count = 0
        for test in tests:
            count += 1
            if self.tests[test].findings and self._may_have_a_process_leak(test):
                self._held.append(test)
            else:
                self._finish(test)
        if count and self._held and len(self._held) == self.queue.undecided:
            drive(self.search.compare_tests(self._held), self._run, self._finish_held)

    def _may_have_a_process_leak(self, test: str) -> bool:
        batches = (each.batch for each in self.tests[test].findings.values() if each.batch)
        return not self._work.isolate and any(
            may_be_per_process(each) for batch in batches for each in batch.process.occurrences
        )

    def _finish_held(self, _: object) -> None:
        for test in self._held:
            self.search.release_per_process(test)
            self._finish(test)

    def _finish(self, test: str) -> None:
        state = self._decided[test] = self.tests.pop(test)
        self._breakages.settle(test, state)
        self.queue.undecided -= 1
        self.queue.passed &= any(a.observed.outcome is Outcome.PASSED for a in state.attempts)
