"""Runs a sweep from Python, as `submit` and `resume` do. docs/reference/commands.md has more."""

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.orchestrator.execute.placement import Placement, choose_placement, with_engine
from cudasan_batch.orchestrator.plan.choice import check_reference
from cudasan_batch.orchestrator.runs.planner import read_plan
from cudasan_batch.orchestrator.runs.provenance import against, with_provenance
from cudasan_batch.orchestrator.runs.stopping import Stop
from cudasan_batch.orchestrator.runs.sweep import Sweep, begin_run, first_row
from cudasan_batch.orchestrator.settings.loading import find_settings
from cudasan_batch.orchestrator.settings.request import LARGEST_SEED, Resources, SweepRequest
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.store.files import store_directory
from cudasan_batch.queries.store.layout import run_directory
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.transfer import upload_was_begun
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.errors import NotFound, OptionError
from cudasan_batch.workers.model.variation import Mode

from .errors import Exit, UsageError
from .events import Event, Incident, Listener
from .git import Git
from .runs import storing
from .runs.likely import Guess, likely_batches, with_likely_batches

__all__ = [
    "Exit",
    "Resources",
    "RunResult",
    "SweepRequest",
    "UsageError",
    "resume_sweep",
    "run_sweep",
]


@dataclass(frozen=True)
class RunResult:
    store: Path
    run_id: str
    exit_code: Exit


_DEFAULT_RESOURCES = Resources()


def _ignore(event: Event) -> None:
    pass


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except (NotFound, OptionError) as error:
        raise UsageError(str(error)) from None


def _placement(resolved: ResolvedSettings, resources: Resources) -> Placement:
    return with_engine(choose_placement(resolved, resources.address, resources.gpus), resources)


def _open(store: Path, on_event: Listener) -> Store:
    return Store(store, lambda text: on_event(Incident(text)))


def _upload_and_return(
    store: Path, run_id: str, code: Exit, on_event: Listener, *, upload: bool
) -> RunResult:
    if upload:
        code = storing.upload(store, run_id, code, lambda failure: on_event(Incident(failure)))
    return RunResult(store, run_id, code)


def resolve(request: SweepRequest, on_event: Listener = _ignore) -> ResolvedSettings:
    """Check a request, find its settings, and resolve them against it."""
    request.check()
    cwd = Path(os.path.abspath(request.cwd))
    request = replace(request, cwd=str(cwd))
    if request.vary == Mode.SHAPES and not request.seed:
        request = replace(request, seed=random.randint(1, LARGEST_SEED))
    if request.baseline:  # A prefix or "latest" may mean another run by the time of a resume.
        store = _open(store_directory(request.store, cwd), on_event)
        request = replace(request, baseline=store.run(request.baseline).run_id)
    return ResolvedSettings(request, find_settings(request.config, cwd))


def new_run(resolved: ResolvedSettings, open_store: Callable[[], Store]) -> RunRow:
    """Return the row with which this sweep would begin."""
    flags = resolved.flags
    git = Git(resolved.file.root)
    if flags.changed and isinstance(flags.changed, str):
        check_reference(git, flags.changed)
    run = with_provenance(first_row(resolved), git, flags, resolved.settings.main_branches)
    if flags.against:
        return against(run, git, flags.against, lambda: open_store().runs)
    return run


@_usage_errors()
def run_sweep(
    request: SweepRequest, on_event: Listener = _ignore, stop: threading.Event | None = None
) -> RunResult:
    """Run a sweep, and return when it is stored.

    Raises UsageError for bad flags or settings, and StoreError if the store cannot be used.
    """
    return run_resolved(resolve(request, on_event), on_event, stop)


@_usage_errors()
def run_resolved(
    resolved: ResolvedSettings,
    on_event: Listener,
    stop: threading.Event | None,
    guess: Guess = likely_batches,
) -> RunResult:
    request = resolved.flags
    store = store_directory(request.store, Path(request.cwd))
    placement = _placement(resolved, request)
    placement = with_likely_batches(placement, resolved, guess)
    storing.prepare(store, upload=request.upload)
    run = new_run(resolved, lambda: _open(store, on_event))
    with closing(begin_run(store, resolved, run)) as writer:
        until = Stop(request.max_duration, stop)
        code = Sweep(writer, resolved, placement, on_event, until).run()
    return _upload_and_return(store, writer.run.run_id, code, on_event, upload=request.upload)


@_usage_errors()
def resume_sweep(
    store: Path | str,
    run: str = "latest",
    resources: Resources = _DEFAULT_RESOURCES,
    on_event: Listener = _ignore,
    stop: threading.Event | None = None,
) -> RunResult:
    """Run what a run still lacks. For a run that has finished, only return its result."""
    store = store_directory(store)
    stored = _open(store, on_event).run(run)
    directory = run_directory(store.absolute(), stored.run_id)
    if stored.status == "finished":
        code = Exit.UNCHECKED if stored.exit_code is None else Exit(stored.exit_code)
        upload = resources.upload and upload_was_begun(directory)
        return _upload_and_return(store, stored.run_id, code, on_event, upload=upload)
    plan = read_plan(directory)
    resolved = ResolvedSettings.from_json(plan.request)
    placement = _placement(resolved, resources)
    until = Stop(resources.max_duration, stop)
    with closing(RunWriter.reopen(directory, resolved.secrets)) as writer:
        code = Sweep(writer, resolved, placement, on_event, until, plan).run()
    upload = resources.upload and resolved.flags.upload
    return _upload_and_return(store, stored.run_id, code, on_event, upload=upload)
