"""Turns listings into queues as they arrive, and keeps the plan that `resume` needs."""

import json
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.events import Listener, SuitesListed, TestsDecided
from cudasan_batch.orchestrator.execute.listers import Lister
from cudasan_batch.orchestrator.judge.facts import TestFacts
from cudasan_batch.orchestrator.plan.contents import CompiledKernels, Contents
from cudasan_batch.orchestrator.plan.plan import Plan
from cudasan_batch.orchestrator.plan.timings import load_history
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.queries.read.timings import last_sweep
from cudasan_batch.queries.store.layout import PLAN
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import KernelRow, RunRow, TestId
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.attempt import Attempt
from cudasan_batch.workers.suites.listing import Listing

if TYPE_CHECKING:
    from .chosen import ChosenTests


@dataclass(frozen=True)
class StoredPlan:
    request: dict[str, Any]
    contents: dict[str, str | None] | None = None
    all_listed: bool = True


def read_plan(run: Path) -> StoredPlan:
    try:
        return StoredPlan(**json.loads((run / PLAN).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        cause = f"its plan cannot be read: {error}"
        raise UsageError(f"run {run.name} cannot be resumed, since {cause}") from None


class Planner:
    def __init__(
        self,
        request: Request,
        writer: RunWriter,
        done: Container[TestId],
        store: Callable[[], Store],
        emit: Listener,
        resumed: StoredPlan | None,
        gpus: int | None,
        budget_left: Callable[[], float],
    ) -> None:
        self._request, self._writer, self._store, self._emit = request, writer, store, emit
        self._resumed, self._gpus, self._budget_left = resumed, gpus, budget_left
        self.plan = Plan(request, done)
        #: Whether every suite has been listed and planned.
        self.complete = False
        self.share_listed = 1.0
        #: With `--changed` or `--budget`, once every suite has been listed.
        self.feed: ChosenTests | None = None
        self._contents, self._compiled = Contents(), CompiledKernels()
        self._held: list[Listing] = []
        self._listed = 0

    def take(self, lister: Lister, wait: float = 0) -> list[SuiteQueue]:
        if self.complete:
            return self._fed()
        for listing in lister.take(wait):
            self._contents.add(listing)
            self._compiled.add(listing)
            self._held.append(listing)
            self._listed += 1
            self.share_listed = self._listed / listing.total
        # A resumed run must know that its suites are unchanged, and a choice is among all tests.
        waits = self._resumed or self._request.choosing
        if not (lister.done or (self._held and not (waits or self._held[-1].continues))):
            return []
        if self._resumed:
            self._check_unchanged(self._resumed)
            self._writer.withdraw()
        listings, self._held, self.complete = self._held, [], lister.done
        plan = StoredPlan(self._request.to_json(), self._contents.digests, self.complete)
        self._writer.save_plan(vars(plan))
        return self._queues(listings)

    def _check_unchanged(self, before: StoredPlan) -> None:
        all_listed = before.all_listed and before.contents is not None
        if changed := self._contents.changes_since(before.contents or {}, all_listed):
            named = ", ".join(changed[:5])
            raise UsageError(f"the suites have changed since this run began: {named}")

    def _choose(self, listings: list[Listing], kernels: list[KernelRow]) -> None:
        # These load Arrow, for which an ordinary sweep does not wait.
        from cudasan_batch.orchestrator.plan.choice import Listed, choose

        from .chosen import ChosenTests

        request, store, work = self._request, self._store(), self.plan.withhold()
        gpus = self._gpus or max(1, last.gpus if (last := last_sweep(store)) else 1)
        listed = Listed(work, [group for each in listings for group in each.groups], kernels)
        choice = choose(request, listed, store, self._writer.run, gpus)
        self.feed = ChosenTests(choice, work, gpus, request.flags.budget, self._budget_left)

    def _counted(self) -> RunRow:
        left_out = self.plan.withheld if self.feed else None
        return replace(self._writer.run, planned=self.plan.size, left_out=left_out)

    def _fed(self) -> list[SuiteQueue]:
        if queues := self.feed.take() if self.feed else []:
            self.plan.admit([queue.work for queue in queues])
            self._writer.update(self._counted())
        return queues

    def _queues(self, listings: list[Listing]) -> list[SuiteQueue]:
        part = self.plan.add(listings)
        kernels = self._compiled.rows() if self.complete else []
        if self._request.choosing:
            self._choose(listings, kernels)
        run = self._counted()
        if self.complete:
            run = replace(run, content=self._contents.content, listing=self._contents.listing)
            self.plan.note(self._compiled.notes)
            if self._request.coverage:
                self._writer.add_rows({"kernels": kernels})
        self._writer.update(run)
        for work, test, observed in part.settled:
            self._emit(TestsDecided(work, {test: TestFacts([Attempt(observed)])}))
        if self.complete:
            tests = sum(len(work.tests) for work in self.plan.work)
            tests += len(self.feed.choice.chosen) if self.feed else 0
            self._emit(SuitesListed(tests, self._request.tools, bool(self._request.flags.budget)))
        if self.feed:
            return self._fed()
        new = part.work
        histories = load_history(self._store(), {work.key for work in new}) if new else {}
        return [SuiteQueue(work, histories[work.key]) for work in new]
