"""One sweep, new or resumed, from its first row to its exit code."""

import importlib
import os
import signal
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.events import Event, Incident, Listener, RunStarted, TestsDecided
from cudasan_batch.orchestrator.execute.listers import ClusterLister, listing_here
from cudasan_batch.orchestrator.execute.opening import open_executor
from cudasan_batch.orchestrator.execute.ray_session import ClusterError
from cudasan_batch.orchestrator.execute.target import Placement
from cudasan_batch.orchestrator.execute.turns import Turns
from cudasan_batch.orchestrator.judge.gate import Tally, concluded, gating_defects
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.orchestrator.settings.rules import unused_notes
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow, Verdict
from cudasan_batch.queries.store.writer import RunWriter, utc_now
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.secrets import MASK, is_secret

from .comparison import failing_fingerprints, gate_rules, with_missing_suites
from .loop import Loop
from .planner import Planner, StoredPlan
from .provenance import repository_root
from .recorder import Recorder
from .stopping import BUDGET_SPENT, Stop
from .submitted import submitted

_MAX_INCIDENTS = 20


def first_row(request: Request) -> RunRow:
    settings = request.settings
    names = filter(os.environ.__contains__, settings.record_env)
    return RunRow(
        started_at=utc_now(),
        label=request.label,
        source="sweep",
        root=repository_root(request.file.root),
        tools=request.tools,
        filter=request.narrowing,
        shard=str(request.shard) if request.shard else None,
        baseline=request.flags.baseline,
        submitted=submitted(request),
        coverage=request.coverage,
        environment=[f"{name}={MASK if is_secret(name) else os.environ[name]}" for name in names],
    )


def begin_run(store: Path, request: Request, run: RunRow | None = None) -> RunWriter:
    writer = RunWriter.create(store, run or first_row(request))
    writer.save_plan(vars(StoredPlan(request.to_json())))
    return writer


class Sweep:
    def __init__(
        self,
        writer: RunWriter,
        request: Request,
        target: Placement,
        listener: Listener,
        stop: Stop,
        resumed: StoredPlan | None = None,
    ) -> None:
        self._writer, self._request, self._target = writer, request, target
        self._listener, self._stop, self._resumed = listener, stop, resumed
        self._recorder = Recorder(writer, request.suppressions)
        self._scheduler = Scheduler(request.procs_per_gpu)
        self._history, done = cache(self._open_store), self._recorder.done
        gpus = len(target.gpus) or target.limit
        self._intake = Planner(
            request, writer, done, self._history, self._emit, resumed, gpus, stop.budget_left
        )
        if request.flags.budget:
            stop.set_budget(request.flags.budget)
        self._loop = Loop(self._intake, self._scheduler, self._recorder, self._emit, stop)

    def _emit(self, event: Event) -> None:
        self._recorder(event)
        if self._intake.feed and isinstance(event, TestsDecided):
            self._intake.feed.on_decided(event)
        self._listener(event)

    def _open_store(self) -> Store:
        path = self._writer.directory.parents[1]
        return Store(path, lambda text: self._emit(Incident(f"warning: {text}")), refresh=False)

    def run(self) -> Exit:
        with self._stop.listening():
            self._emit(RunStarted(self._writer.run.run_id))
            try:
                obstacles = self._sweep()
            except NotFound:
                if not self._resumed:
                    self._writer.discard()
                raise
            except ClusterError as error:
                obstacles = [str(error)]
            except SystemExit:  # How Ray answers a SIGTERM that comes while it starts.
                self._stop.request(signal.SIGTERM)
                obstacles = [str(self._stop.reason)]
            return self._conclude(obstacles)

    def _sweep(self) -> list[str]:
        """Returns why work is left, if any is."""
        target, settings, sources = self._target, self._request.settings, self._request.sources()
        with ExitStack() as stack:
            lister = None
            if not target.address:  # It goes on while Ray starts.
                lister = stack.enter_context(listing_here(sources, target.setup.environment or {}))
            if lister and target.obstacles:
                while not (self._intake.complete or self._stop.reason):
                    self._intake.take(lister, wait=0.02)
                return list(target.obstacles)
            uuids = () if target.setup.replay else target.gpus
            turns = Turns(uuids, lambda message: self._emit(Incident(message)))
            stack.enter_context(closing(turns))
            if not turns.began_with_all:
                target = replace(target, setup=replace(target.setup, early_canaries=False))
            executor = stack.enter_context(open_executor(target, settings.node_timeout))
            self._stop.listen()
            # Publishing needs this, and it can load while the tests run.
            threading.Thread(target=importlib.import_module, args=["pyarrow.parquet"]).start()
            lister = lister or ClusterLister(sources, executor)
            obstacle = self._loop.run(
                executor, lister, turns, settings.gpu_wait, bool(target.address)
            )
        return [obstacle] if obstacle else []

    def _conclude(self, obstacles: list[str]) -> Exit:
        writer, recorder, request = self._writer, self._recorder, self._request
        plan, tally, settings = self._intake.plan, recorder.tally, request.settings
        recorder.flush()
        for work in plan.work if obstacles else []:
            undecided, why = self._loop.undecided(work), "; ".join(obstacles)
            recorder.store_unfinished(work, undecided, why, every=not request.flags.budget)
        obstacles = [each for each in obstacles if each != BUDGET_SPENT]
        if self._resumed:
            writer.withdraw()
        tally.add(*writer.standing())
        remarks = [Note(NoteKind.STOPPED, detail=each) for each in obstacles]
        if self._intake.complete:
            remarks += plan.problems
        incidents = list(dict.fromkeys(self._loop.incidents))[:_MAX_INCIDENTS]
        remarks += [Note(NoteKind.GPU_INCIDENT, detail=each) for each in incidents]
        earlier = [note for note in writer.run.remarks or () if not note.is_problem]
        remarks += [*recorder.notes, *plan.notes] if plan.size or plan.withheld else earlier
        if not (obstacles or request.choosing):
            remarks += unused_notes(settings.expect, tally.expected)
        run = replace(
            writer.run.with_remarks(remarks),
            status="interrupted" if obstacles else "finished",
            fail_on_flaky=settings.fail_on_flaky,
            gate=gate_rules(settings, request.fail_on),
        )
        excused = plan.exempt, plan.skipped_on_purpose
        if request.choosing:
            run, idle = as_part(run, request, self._intake, tally)
            excused = excused[0] | idle, excused[1]
        if request.shard:  # Only all shards together tell whether a suite used the GPU.
            run = replace(run, unexercised=tally.idle_suites(*excused))
        elif not obstacles:
            run = run.with_remarks([*(run.remarks or ()), *tally.unexercised(*excused)])
        if timing := self._loop.accounts.timing():
            tuners = self._scheduler.tuners.values()
            run = replace(run, timing=timing, tuning=[tuner.row() for tuner in tuners])
        try:
            if request.lists_everything and not (run.filter or obstacles):
                run = with_missing_suites(run, tally, self._history())
            failing = failing_fingerprints(run, tally, self._open_store)
        except WriteError as error:  # The store's server is away. `resume` asks it again.
            stopped = Note(NoteKind.STOPPED, detail=str(error))
            run = replace(run.with_remarks([*(run.remarks or ()), stopped]), status="interrupted")
            failing = set() if request.fail_on == "new" else gating_defects(run, tally)
        interrupted = bool(obstacles and self._stop.reason)
        uses = request.suppressions.uses(tally.suppressed)
        run = concluded(run, tally, uses, failing, interrupted=interrupted)
        writer.publish(run)
        return Exit(run.exit_code or 0)


def as_part(
    run: RunRow, request: Request, intake: Planner, tally: Tally
) -> tuple[RunRow, set[str]]:
    """With the suites that need not have used the GPU, since so little of them ran."""
    feed, plan, results = intake.feed, intake.plan, tally.verdicts.total()
    ran = results - tally.verdicts[Verdict.SKIPPED] or (feed and feed.decided)
    finished = run.status == "finished"
    if finished and not ran and (not feed or feed.choice.chosen):
        run = run.with_remarks([*(run.remarks or ()), Note(NoteKind.BUDGET_TOO_SHORT)])
    if not feed:
        return run, set()
    # What an interrupted `--changed` has not run is still planned.
    planned = results if request.flags.budget else plan.size
    run = replace(
        run,
        planned=planned,
        left_out=plan.size + plan.withheld - planned,
        chosen=feed.counts(run.chosen or ()),
        changed_since=feed.choice.since,
    ).with_remarks([*feed.notes(finished), *(run.remarks or ())])
    # A change may well touch no kernel, but a budget that did not reach the GPU checked nothing.
    return run, feed.exempt if tally.exercised or request.flags.changed or not ran else set()
