"""One sweep, new or resumed, from its first row to its exit code."""

import importlib
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.events import Event, Incident, Listener, RunStarted, TestsDecided
from cudasan_batch.orchestrator.execute.listers import ClusterLister, Lister, listing_here
from cudasan_batch.orchestrator.execute.opening import open_executor
from cudasan_batch.orchestrator.execute.placement import Placement
from cudasan_batch.orchestrator.execute.ray_session import ClusterError
from cudasan_batch.orchestrator.execute.turns import Turns
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow, Verdict
from cudasan_batch.queries.store.writer import RunWriter, utc_now
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.secrets import MASK, is_secret

from .ci_run import current_ci_run
from .comparison import History
from .conclusion import RunFacts, conclude, gate_rules, stated_silences
from .loop import EarlyEnd, Loop, SweepState
from .planner import Planner, StoredPlan
from .progress import Timekeeper
from .provenance import repository_root
from .recorder import Recorder
from .stopping import Stop
from .submitted import submitted
from .trackers import Trackers

if TYPE_CHECKING:
    from .varied import VariedRun

_MAX_INCIDENTS = 20


def _recorded_environment(names: Sequence[str]) -> list[str]:
    return [
        f"{name}={MASK if is_secret(name) else os.environ[name]}"
        for name in names
        if name in os.environ
    ]


def first_row(request: ResolvedSettings) -> RunRow:
    return RunRow(
        started_at=utc_now(),
        label=request.label,
        source="sweep",
        root=repository_root(request.file.root),
        tools=request.tools,
        filter=request.narrowing,
        unsharded_filter=request.unsharded_narrowing,
        ci_run=current_ci_run(),
        shard=str(request.shard) if request.shard else None,
        baseline=request.flags.baseline,
        submitted=submitted(request),
        coverage=request.coverage,
        environment=_recorded_environment(request.settings.record_env),
        silenced=stated_silences(request.settings),
        vary=request.flags.vary,
        seed=request.flags.seed,
    )


def begin_run(store: Path, request: ResolvedSettings, run: RunRow | None = None) -> RunWriter:
    writer = RunWriter.create(store, run or first_row(request), request.secrets)
    writer.save_plan(vars(StoredPlan(request.to_json())))
    return writer


class Sweep:
    """Wires a sweep's parts together, runs its tests, and publishes its run."""

    def __init__(
        self,
        writer: RunWriter,
        request: ResolvedSettings,
        placement: Placement,
        listener: Listener,
        stop: Stop,
        resumed: StoredPlan | None = None,
    ) -> None:
        self._writer = writer
        self._request = request
        self._placement = placement
        self._listener = listener
        self._stop = stop
        self._is_resumed = resumed is not None
        if request.flags.budget:
            stop.set_budget(request.flags.budget)
        self._history = History(
            earlier_runs=cache(self._open_store), with_this_run=self._open_store
        )
        self._varied = self._varied_run()
        why_set_aside = self._varied.why_set_aside if self._varied else None
        self._recorder = Recorder(writer, request.suppressions, listener, why_set_aside)
        self._planner = Planner(
            request,
            writer,
            done=self._recorder.done,
            store=self._history.earlier_runs,
            emit=self._emit,
            resumed=resumed,
            gpus=len(placement.gpus) or placement.limit,
            budget_left=stop.budget_left,
            varied=self._varied,
        )
        scheduler = Scheduler(request.procs_per_gpu)
        timekeeper = Timekeeper()
        self._state = SweepState(
            planner=self._planner,
            scheduler=scheduler,
            trackers=Trackers(scheduler, self._recorder, timekeeper, self._emit),
            recorder=self._recorder,
            timekeeper=timekeeper,
            stop=stop,
            emit=self._emit,
        )

    def _varied_run(self) -> "VariedRun | None":
        if not self._request.vary:
            return None
        from .varied import VariedRun  # It loads Arrow, for which an ordinary sweep does not wait.

        rules = self._request.settings.suppress
        accepted = {rule.fingerprint for rule in rules if rule.fingerprint}
        return VariedRun(self._writer.run, self._history.earlier_runs, accepted)

    def _emit(self, event: Event) -> None:
        self._recorder(event)
        if self._planner.chosen and isinstance(event, TestsDecided):
            self._planner.chosen.on_decided(event)
        self._listener(event)

    def _report_incident(self, message: str) -> None:
        self._emit(Incident(message))

    def _open_store(self) -> Store:
        path = self._writer.store
        return Store(path, lambda text: self._report_incident(f"note: {text}"), refresh=False)

    def run(self) -> Exit:
        with self._stop.listening():
            self._emit(RunStarted(self._writer.run.run_id))
            try:
                early_ends = self._run_tests()
            except NotFound:
                if not self._is_resumed:
                    self._writer.discard()
                raise
            except ClusterError as error:
                early_ends = [EarlyEnd(str(error))]
            except SystemExit:  # This is how Ray answers a SIGTERM that comes while it starts.
                self._stop.request(signal.SIGTERM)
                early_ends = [EarlyEnd(str(self._stop.reason))]
            self._store_last_rows(early_ends)
            run = conclude(self._last_row(), self._facts(early_ends), self._history)
            self._writer.publish(run)
            return Exit(run.exit_code or 0)

    def _run_tests(self) -> list[EarlyEnd]:
        """Return the reasons why tests are left, if any are."""
        placement = self._placement
        settings = self._request.settings
        sources = self._request.sources()
        with ExitStack() as stack:
            lister = None
            if not placement.address:  # The listing goes on while the workers start.
                environment = placement.listing_environment()
                lister = stack.enter_context(listing_here(sources, environment))
                if placement.obstacles:
                    self._plan_only(lister)
                    return [EarlyEnd(reason) for reason in placement.obstacles]

            real_gpus = () if placement.setup.replay else placement.gpus
            turns = stack.enter_context(closing(Turns(real_gpus, self._report_incident)))
            if not turns.began_with_all:
                setup = replace(placement.setup, early_canaries=False)
                placement = replace(placement, setup=setup)
            executor = stack.enter_context(
                open_executor(placement, settings.node_timeout, self._report_incident)
            )
            self._stop.listen()
            # Publishing needs this module, which can load while the tests run.
            threading.Thread(target=importlib.import_module, args=["pyarrow.parquet"]).start()

            loop = Loop(
                self._state,
                executor,
                lister or ClusterLister(sources, executor),
                turns,
                gpu_wait=settings.gpu_wait,
                on_cluster=bool(placement.address),
            )
            early_end = loop.run()
        return [early_end] if early_end else []

    def _plan_only(self, lister: Lister) -> None:
        """List the tests although none can run, so that the run says what went unchecked."""
        while not (self._planner.all_listed or self._stop.reason):
            self._planner.take(lister, wait=0.02)

    def _store_last_rows(self, early_ends: Sequence[EarlyEnd]) -> None:
        """Store the tests that have no final result, and add them to the tally."""
        self._recorder.flush()
        if early_ends:
            why = "; ".join(each.reason for each in early_ends)
            has_budget = bool(self._request.flags.budget)
            for work in self._planner.plan.work:
                undecided = self._state.trackers.undecided(work)
                self._recorder.store_unfinished(
                    work, undecided, why, stores_every_test=not has_budget
                )
        if self._is_resumed:
            self._writer.withdraw()
        results, findings = self._writer.standing()
        self._recorder.tally.add(results, findings)

    def _last_row(self) -> RunRow:
        """Return the run's row with all that the sweep has measured, and no verdict yet."""
        settings = self._request.settings
        keeping_pools = (work.suite for work in self._planner.plan.work if work.checks.keep_pools)
        run = replace(
            self._writer.run,
            fail_on_flaky=settings.fail_on_flaky,
            pools_kept=sorted({*(self._writer.run.pools_kept or ()), *keeping_pools}),
            gate=gate_rules(settings, self._request.fail_on),
        )
        if self._planner.chosen:
            results = self._recorder.tally.verdicts.total()
            run = self._planner.chosen.with_counts(run, self._planner.plan, results)
        timing = self._state.timekeeper.timing()
        if timing:
            run = replace(run, timing=timing, tuning=self._state.scheduler.tunings())
        return run

    def _facts(self, early_ends: Sequence[EarlyEnd]) -> RunFacts:
        request = self._request
        obstacles = [each.reason for each in early_ends if not each.budget_spent]
        meets_every_error = not (request.unsharded_narrowing or request.vary)
        return RunFacts(
            tally=self._recorder.tally,
            notes=self._notes(finished=not obstacles),
            suppressions=request.suppressions.uses({}),
            expectations=request.settings.expect if meets_every_error else (),
            may_be_idle=self._suites_that_may_be_idle(),
            skipped_on_purpose=self._planner.plan.skipped_on_purpose,
            expects_every_suite=request.lists_everything,
            obstacles=obstacles,
            asked_to_stop=self._stop.reason is not None,
            can_resume=True,
        )

    def _notes(self, *, finished: bool) -> list[Note]:
        plan = self._planner.plan
        chosen = self._planner.chosen
        notes = list(chosen.notes(finished=finished)) if chosen else []
        if self._planner.all_listed:
            notes += plan.problems
        incidents = list(dict.fromkeys(self._state.incidents))[:_MAX_INCIDENTS]
        notes += [Note(NoteKind.GPU_INCIDENT, detail=each) for each in incidents]
        if plan.size or plan.withheld:
            notes += [*self._recorder.notes, *plan.notes]
        else:  # A resumed run that stopped before it planned anything keeps its earlier notes.
            notes += [note for note in self._writer.run.remarks or () if not note.is_problem]
        if finished and self._varied:
            findings = [row for _, rows in self._writer.rows() for row in rows]
            # Other shards, or other changes, may have tests to vary.
            may_have_none = bool(self._request.shard or self._request.flags.changed)
            any_ran = self._has_unskipped_result() or may_have_none
            notes += self._varied.notes(findings, any_test_ran=any_ran)
        if finished and self._budget_was_too_short():
            notes.append(Note(NoteKind.BUDGET_TOO_SHORT))
        return notes

    def _has_unskipped_result(self) -> bool:
        verdicts = self._recorder.tally.verdicts
        return verdicts.total() > verdicts[Verdict.SKIPPED]

    def _any_test_ran(self) -> bool:
        if self._has_unskipped_result():
            return True
        chosen = self._planner.chosen
        return chosen is not None and chosen.decided > 0

    def _budget_was_too_short(self) -> bool:
        if not self._request.choosing or self._any_test_ran():
            return False
        chosen = self._planner.chosen
        if not chosen:  # It ended before the suites were listed.
            return True
        return len(chosen.choice.chosen) > 0

    def _suites_that_may_be_idle(self) -> set[str]:
        if self._varied:  # A suite may have nothing to vary.
            return self._recorder.tally.suites if self._recorder.tally.exercised else set()
        exempt = self._planner.plan.exempt
        chosen = self._planner.chosen
        if not chosen:
            return exempt
        # A change may touch no kernel, but a budget that never reached the GPU checked nothing.
        never_reached_gpu = self._any_test_ran() and not self._recorder.tally.exercised
        if never_reached_gpu and not self._request.flags.changed:
            return exempt
        return exempt | chosen.exempt
