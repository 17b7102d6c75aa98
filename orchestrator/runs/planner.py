"""Turns listings into queues as they arrive, and keeps the plan that `resume` needs."""

import json
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.events import Listener, SuitesListed, TestsDecided
from cudasan_batch.orchestrator.execute.listers import Lister
from cudasan_batch.orchestrator.judge.facts import TestFacts
from cudasan_batch.orchestrator.plan.contents import CompiledKernels, Contents
from cudasan_batch.orchestrator.plan.plan import Plan
from cudasan_batch.orchestrator.plan.timings import load_history
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.read.timings import LastSweep, last_sweep
from cudasan_batch.queries.store.layout import PLAN
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import KernelRow, RunRow, TestId
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.attempt import Attempt
from cudasan_batch.workers.suites.files import LoadedFile
from cudasan_batch.workers.suites.listing import Listing, in_order

from .builds import LoadedBuild
from .open_defects import find_open_defects, record_launches

if TYPE_CHECKING:
    from .chosen import ChosenTests
    from .varied import VariedRun


@dataclass(frozen=True)
class StoredPlan:
    """What an unfinished run keeps, so that `resume` can sweep the same tests."""

    request: dict[str, Any]
    #: The digests of what had been listed, or None if nothing had been.
    contents: dict[str, str | None] | None = None
    all_listed: bool = True
    #: The digests of the project's libraries and modules that its processes have loaded.
    loaded: dict[str, str | None] = field(default_factory=dict)


def read_plan(run: Path) -> StoredPlan:
    try:
        return StoredPlan(**json.loads((run / PLAN).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        cause = f"its plan cannot be read: {error}"
        raise UsageError(f"run {run.name} cannot be resumed, since {cause}") from None


def expected_gpus(last: LastSweep | None) -> int:
    """Guess from the last sweep how many GPUs a cluster will grant."""
    return max(1, last.gpus) if last else 1


class Planner:
    """Plans each suite as its listing arrives, and hands its queues to the sweep."""

    def __init__(
        self,
        request: ResolvedSettings,
        writer: RunWriter,
        *,
        done: Container[TestId],
        store: Callable[[], Store],
        emit: Listener,
        resumed: StoredPlan | None,
        gpus: int | None,
        budget_left: Callable[[], float],
        varied: "VariedRun | None",
    ) -> None:
        self._varied = varied
        self._request = request
        self._writer = writer
        self._store = store
        self._emit = emit
        self._resumed = resumed
        self._gpus = gpus
        self._budget_left = budget_left
        self.plan = Plan(request, done)
        #: Whether every suite has been listed and planned.
        self.all_listed = False
        self.share_listed = 1.0
        #: With `--changed` or `--budget`, this is set once every suite has been listed.
        self.chosen: ChosenTests | None = None
        self.build = LoadedBuild(resumed.loaded if resumed else {})
        self._open_defects = find_open_defects(writer.store, writer.run)
        self._contents = Contents()
        self._compiled = CompiledKernels()
        self._unplanned: list[Listing] = []
        #: How much has been listed of each candidate, by its index.
        self._shares: dict[int, float] = {}

    def take(self, lister: Lister, wait: float = 0) -> list[SuiteQueue]:
        """Return a queue for each piece of work that has become ready since the last call."""
        queues = self._take(lister, wait)
        if queues:
            record_launches(queues, self._open_defects.result())
        if self._varied:
            self._varied.add_repeats(queues)
        return queues

    def _take(self, lister: Lister, wait: float) -> list[SuiteQueue]:
        if self.all_listed:
            return self._take_chosen()
        for listing in lister.take(wait):
            self._receive(listing)
        if not (lister.done or self._can_plan_early()):
            return []
        # The search for open defects reads the same runs, which should be fetched only once.
        self._open_defects.result()
        if self._resumed:
            self._check_unchanged(self._resumed)
            self._writer.withdraw()
        listings = in_order(self._unplanned)
        self._unplanned = []
        self.all_listed = lister.done
        self._save_plan()
        new_work = self._add_to_plan(listings)
        return self._take_chosen() if self.chosen else self._queues_for(new_work)

    def add_loaded(self, loaded: Sequence[LoadedFile]) -> str | None:
        """Keep what a process loaded for `resume`. Returns a file that has been rebuilt, if any."""
        known_before = len(self.build.files)
        rebuilt = self.build.add(loaded)
        if len(self.build.files) > known_before:
            self._save_plan()
        return rebuilt

    def _save_plan(self) -> None:
        request = self._request.to_json()
        stored = StoredPlan(request, self._contents.digests, self.all_listed, self.build.digests)
        self._writer.save_plan(vars(stored))

    def _receive(self, listing: Listing) -> None:
        self._contents.add(listing)
        self._compiled.add(listing)
        self._unplanned.append(listing)
        self._shares[listing.index] = listing.share
        self.share_listed = sum(self._shares.values()) / listing.total

    def _can_plan_early(self) -> bool:
        """Return whether some suite can be planned while others are still being listed."""
        # A resumed run must know that its suites are unchanged, and a choice is among all tests.
        if self._resumed or self._request.choosing:
            return False
        return bool(self._unplanned) and not self._unplanned[-1].continues

    def _check_unchanged(self, before: StoredPlan) -> None:
        all_listed = before.all_listed and before.contents is not None
        changed = self._contents.changes_since(before.contents or {}, all_listed)
        changed = sorted({*changed, *self.build.rebuilt_here()})
        if changed:
            named = ", ".join(changed[:5])
            raise UsageError(f"the suites have changed since this run began: {named}")

    def _add_to_plan(self, listings: list[Listing]) -> list[Work]:
        added = self.plan.add(listings)
        kernels = self._compiled.rows() if self.all_listed else []
        if self._request.choosing:
            self.chosen = self._choose(listings, kernels)
        run = self._run_with_counts()
        if self.all_listed:
            run = replace(run, content=self._contents.content, listing=self._contents.listing)
            self.plan.note(self._compiled.notes)
            if self._request.coverage:
                self._writer.add_rows({"kernels": kernels})
        self._writer.update(run)
        for work, test, observed in added.settled:
            self._emit(TestsDecided(work, {test: TestFacts([Attempt(observed)])}))
        if self.all_listed:
            self._announce_listed()
        return added.work

    def _announce_listed(self) -> None:
        tests = sum(len(work.tests) for work in self.plan.work)
        if self.chosen:
            tests += len(self.chosen.choice.chosen)
        has_budget = bool(self._request.flags.budget)
        self._emit(SuitesListed(tests, self._request.tools, at_most=has_budget))

    def _choose(self, listings: list[Listing], kernels: list[KernelRow]) -> "ChosenTests":
        # These load Arrow, for which an ordinary sweep does not wait.
        from cudasan_batch.orchestrator.plan.choice import Listed, choose

        from .chosen import ChosenTests

        store = self._store()
        work = self.plan.withhold()
        gpus = self._gpus or expected_gpus(last_sweep(store))
        groups = [group for listing in listings for group in listing.groups]
        choice = choose(self._request, Listed(work, groups, kernels), store, self._writer.run, gpus)
        return ChosenTests(choice, work, gpus, self._request.flags.budget, self._budget_left)

    def _run_with_counts(self) -> RunRow:
        left_out = self.plan.withheld if self.chosen else None
        return replace(self._writer.run, planned=self.plan.size, left_out=left_out)

    def _take_chosen(self) -> list[SuiteQueue]:
        queues = self.chosen.take() if self.chosen else []
        if queues:
            self.plan.admit([queue.work for queue in queues])
            self._writer.update(self._run_with_counts())
        return queues

    def _queues_for(self, new_work: list[Work]) -> list[SuiteQueue]:
        if not new_work:
            return []
        histories = load_history(self._store(), {work.key for work in new_work})
        return [SuiteQueue(work, histories[work.key]) for work in new_work]
