"""Gives each ended process to its work's tracker, and announces the tests that it decides."""

import logging
from collections.abc import Mapping, Sequence

from cudasan_batch.orchestrator.events import Listener, TestsDecided
from cudasan_batch.orchestrator.judge.attribution import SearchBudget
from cudasan_batch.orchestrator.judge.facts import TestFacts
from cudasan_batch.orchestrator.judge.tracker import Tracker
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.orchestrator.schedule.scheduler import Ended, Scheduler

from .progress import Timekeeper
from .recorder import Recorder

_log = logging.getLogger(__name__)


class Trackers:
    """Holds a tracker for each piece of work, for as long as the scheduler has its queue."""

    def __init__(
        self, scheduler: Scheduler, recorder: Recorder, timekeeper: Timekeeper, emit: Listener
    ) -> None:
        self._scheduler = scheduler
        self._recorder = recorder
        self._timekeeper = timekeeper
        self._emit = emit
        self._trackers: dict[Work, Tracker] = {}
        self._search_budget = SearchBudget()

    def add(self, queues: Sequence[SuiteQueue]) -> None:
        for queue in queues:
            tracker = Tracker(queue, self._search_budget)
            tracker.search.per_process |= self._recorder.process_leaks[queue.work.suite]
            self._trackers[queue.work] = tracker
        self._scheduler.add_queues(queues)

    def undecided(self, work: Work) -> Mapping[str, TestFacts]:
        """Return what is known of the work's tests that have run and have no final result."""
        tracker = self._trackers.get(work)
        return tracker.undecided() if tracker else {}

    def on_ended(self, ended: Ended) -> None:
        for batch, result in ended:
            process = result.process
            _log.info(
                "batch %d ended %s after %d tests and %.1f s",
                batch.id,
                process.ending.name,
                len(process.tests),
                process.seconds,
            )
            self._timekeeper.on_process_ended(result)
            work = batch.queue.work
            if process.late_loss:
                self._recorder.store_late_loss(work.suite, process.late_loss)
            self._recorder.add_commands(work, result)
            tracker = self._trackers[work]
            tracker.on_result(result)
            self._announce_decided(work)
            self._recorder.store_troubled(work, tracker.troubled_in(process))

    def skip(self, work: Work, reason: str) -> None:
        if work in self._trackers:  # It may have been abandoned, if it needs one that was skipped.
            self._trackers[work].skip(reason)
            self._announce_decided(work)

    def _announce_decided(self, work: Work) -> None:
        tracker = self._trackers[work]
        tests, findings = tracker.take_decided()
        if tests or findings:
            self._timekeeper.on_tests_ended(work, tests)
            self._emit(TestsDecided(work, tests, findings))
        if tracker.queue.undecided:
            return
        del self._trackers[work]
        self._scheduler.remove_queue(work)
        if not tracker.queue.passed:
            self._abandon_all_that_needs(work)

    def _abandon_all_that_needs(self, setup: Work) -> None:
        reason = f"the fixture's setup {next(iter(setup.tests))} did not pass"
        dependants = [work for work in self._trackers if setup in work.needs]
        for work in dependants:
            if work in self._trackers:  # Abandoning one dependant may have abandoned another.
                self._trackers[work].abandon(reason)
                self._announce_decided(work)
