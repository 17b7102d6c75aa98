"""The last tries of a test that may have lacked GPUs, or collided with another test.

Each takes a whole node. So the tests share a process, and history remembers what it showed.
"""

from collections.abc import Sequence

from cudasan_batch.orchestrator.schedule.queue import BatchResult, SuiteQueue
from cudasan_batch.workers.model.attempt import Attempt, Condition
from cudasan_batch.workers.model.test import Outcome

from .facts import TestFacts

#: Processes that a suite may spend on an empty node without a test passing there. The tests that
#: are left get their turn in the next sweep.
MAX_FRUITLESS = 2


def _may_lack_gpus(attempt: Attempt) -> bool:
    """A test that exists only where there are several GPUs is not found, and nothing starts."""
    outcome = attempt.observed.outcome
    not_found = outcome is Outcome.NOT_RUN and attempt.process.outside.outcome is Outcome.NOT_RUN
    return outcome is Outcome.SKIPPED or not_found


def _may_have_collided(attempt: Attempt) -> bool:
    observed = attempt.observed
    explained = observed.fault or attempt.process.flooded
    return observed.outcome is Outcome.FAILED and attempt.process.shared_node and not explained


def outdated_by(latest: Attempt, earlier: Sequence[Attempt]) -> list[Attempt]:
    """Return the tries that one on a whole node shows to have lacked GPUs, or to have collided."""
    conditions = latest.process.conditions
    outcome = latest.observed.outcome
    if not latest.counts or outcome is Outcome.NOT_RUN:
        return []
    outdated: list[Attempt] = []
    if Condition.ALL_GPUS in conditions:
        with_fewer = (each for each in earlier if Condition.ALL_GPUS not in each.process.conditions)
        outdated += filter(_may_lack_gpus, with_fewer)
    if Condition.EMPTY_NODE in conditions and outcome is Outcome.PASSED:
        outdated += filter(_may_have_collided, earlier)
    return outdated


def _gpus_to_be_had(attempt: Attempt) -> int:
    worker = attempt.process.worker
    return worker.gpus_on_host if worker and not worker.gpu.is_slice else 1


class WholeNodeTries:
    def __init__(self, queue: SuiteQueue) -> None:
        self._work = queue.work
        self._history = queue.history
        self._tried: set[str] = set()
        self._fruitless = 0
        #: The tests that are queued for a try on an empty node, and have not had it.
        self.awaiting_empty_node: set[str] = set()

    @property
    def has_given_up(self) -> bool:
        """Whether no more failures are tried on an empty node."""
        return self._fruitless >= MAX_FRUITLESS

    def on_result(self, result: BatchResult) -> None:
        tests = result.process.tests
        if self.awaiting_empty_node.isdisjoint(result.tests):
            return
        self.awaiting_empty_node.difference_update(tests)
        if not any(each.outcome is Outcome.PASSED for each in tests.values()):
            self._fruitless += 1

    def condition_for(self, test: str, facts: TestFacts) -> Condition | None:
        """Return the condition of one more try, for a test whose result would otherwise stand."""
        attempts = facts.counted
        if not attempts or attempts[-1].observed.outcome is Outcome.PASSED or test in self._tried:
            return None
        if all(map(_may_lack_gpus, attempts)) and self._could_get_more_gpus(test, attempts[-1]):
            self._tried.add(test)
            return Condition.ALL_GPUS
        is_worthwhile = not (self.has_given_up or facts.findings or self._work.known_failure)
        is_new = test not in self._history.failed_alone
        if is_worthwhile and is_new and all(map(_may_have_collided, attempts)):
            self._tried.add(test)
            self.awaiting_empty_node.add(test)
            return Condition.EMPTY_NODE
        return None

    def _could_get_more_gpus(self, test: str, last: Attempt) -> bool:
        is_meant_to_skip = self._work.gpus_are_stated and last.observed.outcome is Outcome.SKIPPED
        if is_meant_to_skip or Condition.ALL_GPUS in last.process.conditions:
            return False
        had = max(last.process.gpus, self._gpus_of_same_skip(test, last))
        return _gpus_to_be_had(last) > had

    def _gpus_of_same_skip(self, test: str, last: Attempt) -> int:
        """Return with how many GPUs it has skipped for this reason in an earlier sweep, or 0."""
        gpus, reason = self._history.skipped_with_gpus.get(test, (0, None))
        is_same = last.observed.outcome is Outcome.SKIPPED and reason == last.observed.reason
        return gpus if is_same else 0

    def remember(self, test: str, facts: TestFacts) -> None:
        """Have a test's result store what these tries have shown, now or in an earlier sweep."""
        attempts = facts.counted
        if not attempts:
            return
        last = attempts[-1]
        conditions = last.process.conditions
        if Condition.ALL_GPUS in conditions:
            facts.tried_gpus = last.process.gpus
        elif last.observed.outcome is Outcome.SKIPPED:
            facts.tried_gpus = self._gpus_of_same_skip(test, last) or None
        failed = last.observed.outcome is Outcome.FAILED
        if Condition.EMPTY_NODE in conditions:
            facts.fails_alone = failed
        elif failed and test in self._history.failed_alone:
            facts.fails_alone = True
