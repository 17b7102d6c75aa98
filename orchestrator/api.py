"""Runs a sweep from Python, as `submit` and `resume` do. docs/reference/python.md describes it."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from cudasan_batch.orchestrator.execute.target import Placement, choose_placement
from cudasan_batch.orchestrator.plan.choice import check_reference
from cudasan_batch.orchestrator.runs.planner import read_plan
from cudasan_batch.orchestrator.runs.provenance import against, with_provenance
from cudasan_batch.orchestrator.runs.stopping import Stop
from cudasan_batch.orchestrator.runs.sweep import Sweep, begin_run, first_row
from cudasan_batch.orchestrator.settings.loading import find_settings
from cudasan_batch.orchestrator.settings.request import Flags, Request
from cudasan_batch.orchestrator.settings.schema import FailOn
from cudasan_batch.queries.store.files import store_directory
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.errors import NotFound, OptionError
from cudasan_batch.workers.sanitizer.flags import TOOLS

from .errors import Exit, UsageError
from .events import Event, Incident, Listener
from .git import Git
from .runs import storing

__all__ = [
    "Exit",
    "Resources",
    "RunResult",
    "SweepRequest",
    "UsageError",
    "resume_sweep",
    "run_sweep",
]


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a sweep may use. A resumed one is given these anew."""

    address: str | None = None
    gpus: int | None = None
    max_duration: float | None = None
    #: Run this machine's workers in the calling process, without Ray.
    in_process: bool = False
    #: Whether the run is sent to a store on S3 when it ends.
    upload: bool = True


@dataclass(frozen=True, kw_only=True)
class SweepRequest(Flags, Resources):
    """The flags of `submit`. Relative paths start at `cwd`."""

    config: Path | None = None
    #: A directory, or s3://BUCKET/PREFIX.
    store: Path | str = Path(".cudasan")


@dataclass(frozen=True)
class RunResult:
    store: Path
    run_id: str
    exit_code: Exit


def _ignore(event: Event) -> None:
    pass


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except (NotFound, OptionError) as error:
        raise UsageError(str(error)) from None


def _check(request: SweepRequest) -> None:
    """What the command line's parser would have refused."""
    for name in ("suites", "tools", "exclude", "sanitizer_args"):
        if isinstance(getattr(request, name), str):
            raise UsageError(f"{name} must be a list or a tuple, not a string")
    if unknown := [tool for tool in request.tools if tool not in (*TOOLS, "all")]:
        raise UsageError(f"there is no tool {unknown[0]!r}, only {', '.join(TOOLS)} and all")
    if request.fail_on not in (None, *get_args(FailOn)):
        raise UsageError(f"fail_on must be one of {', '.join(get_args(FailOn))}")
    if not re.fullmatch(r"None|auto|0*[1-9]\d*", str(request.procs_per_gpu)):
        raise UsageError("procs_per_gpu must be auto or a whole number above 0")
    if request.budget is not None and not 0 < request.budget < float("inf"):
        raise UsageError("budget must be a number of seconds above 0")
    if request.baseline and request.against:
        raise UsageError("--baseline and --against both say what is new: give one of them")


def _target(request: Request, resources: Resources) -> Placement:
    target = choose_placement(request, resources.address, resources.gpus)
    if resources.in_process and target.address:
        raise UsageError("in_process runs on this machine, so it takes no address")
    return replace(target, in_process=resources.in_process)


def _open(store: Path, on_event: Listener) -> Store:
    return Store(store, lambda text: on_event(Incident(text)))


def _result(
    store: Path, run_id: str, code: Exit, resources: Resources, on_event: Listener
) -> RunResult:
    if resources.upload and (failure := storing.upload(store, run_id)):
        on_event(Incident(failure))
        code = storing.without_upload(code)
    return RunResult(store, run_id, code)


def resolve(request: SweepRequest, on_event: Listener = _ignore) -> Request:
    """With its settings, and its baseline as a whole id."""
    _check(request)
    request = replace(request, cwd=os.path.abspath(request.cwd))
    if request.baseline:
        store = _open(store_directory(request.store, Path(request.cwd)), on_event)
        request = replace(request, baseline=store.run(request.baseline).run_id)
    return Request(request, find_settings(request.config, Path(request.cwd)))


def new_run(request: Request, store: Callable[[], Store]) -> RunRow:
    """The row with which this sweep would begin."""
    flags, git = request.flags, Git(request.file.root)
    if flags.changed and isinstance(flags.changed, str):
        check_reference(git, flags.changed)
    run = with_provenance(first_row(request), git, flags, request.settings.main_branches)
    return against(run, git, flags.against, lambda: store().runs) if flags.against else run


@_usage_errors()
def run_sweep(
    request: SweepRequest, on_event: Listener = _ignore, stop: threading.Event | None = None
) -> RunResult:
    """Raises UsageError for bad flags or settings, and StoreError if the store cannot be used."""
    resolved, store = resolve(request, on_event), store_directory(request.store, Path(request.cwd))
    target = _target(resolved, request)
    storing.prepare(store, request.upload)
    run = new_run(resolved, lambda: _open(store, on_event))
    with closing(begin_run(store, resolved, run)) as writer:
        code = Sweep(writer, resolved, target, on_event, Stop(request.max_duration, stop)).run()
    return _result(store, writer.run.run_id, code, request, on_event)


@_usage_errors()
def resume_sweep(
    store: Path | str,
    run: str = "latest",
    resources: Resources = Resources(),
    on_event: Listener = _ignore,
    stop: threading.Event | None = None,
) -> RunResult:
    """For a run that has finished, this only returns its result."""
    store = store_directory(store)
    stored = _open(store, on_event).run(run)
    if stored.status == "finished":
        code = Exit.UNCHECKED if stored.exit_code is None else Exit(stored.exit_code)
        return _result(store, stored.run_id, code, resources, on_event)
    directory = store.absolute() / "runs" / stored.run_id
    plan = read_plan(directory)
    request = Request.from_json(plan.request)
    target, until = _target(request, resources), Stop(resources.max_duration, stop)
    with closing(RunWriter.reopen(directory)) as writer:
        code = Sweep(writer, request, target, on_event, until, plan).run()
    return _result(store, stored.run_id, code, resources, on_event)
