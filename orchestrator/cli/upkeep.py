"""The commands that look after a store: `prune` and `upload`."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.store.errors import StoreError, WriteError
from cudasan_batch.queries.store.files import Bucket, bucket_of
from cudasan_batch.workers.model.wording import count

from .options import DEFAULT_STORE, Format, OutputFormat, StorePath
from .output import open_store, print_rows, tell

if TYPE_CHECKING:
    from cudasan_batch.queries.store.catalog import StoredRun
    from cudasan_batch.queries.store.reader import Store


def _save_checkpoints(store: Path) -> None:
    """Compute the states of the defects now, or the next gate would have to read every run."""
    from cudasan_batch.queries.history.changes import defect_rows

    defect_rows(open_store(store))


def prune(
    older_than: Annotated[
        int | None,
        typer.Option(min=0, max=36500, metavar="DAYS", help="Only what is older than this."),
    ] = None,
    keep: Annotated[
        int | None,
        typer.Option(
            min=0, help="Spare this many runs of each label and main branch. [default: 1]"
        ),
    ] = None,
    runs: Annotated[
        bool, typer.Option("--runs", help="Remove whole runs, not only their logs.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Remove it. Without this, it is only shown.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Remove old logs or runs."""
    from cudasan_batch.queries.read.retention import latest_runs, needed_by_gate
    from cudasan_batch.queries.store.prune import choose, remove

    if older_than is None and keep is None:
        raise UsageError("say what is old, with --older-than DAYS or --keep N")
    opened = open_store(store)
    age = timedelta(days=older_than or 0)
    spared = latest_runs(opened, 1 if keep is None else keep)
    if runs and spared:
        spared |= needed_by_gate(opened, spared)
    targets = choose(opened, age, spared, whole_runs=runs)
    rows = [
        {"run_id": each.run_id, "removes": "run" if runs else "logs", "bytes": each.size}
        for each in targets
    ]
    print_rows(["run_id", "removes", "bytes"], rows, format)
    megabytes = f"{sum(each.size for each in targets) / 1e6:,.1f} MB"
    if not yes:
        tell(f"Nothing was removed. With --yes, this frees {megabytes}.")
        return
    remove(opened, targets)
    if runs and targets:
        _save_checkpoints(store)
    tell(f"Removed {megabytes}.")


def _source_of_upload(store: Path, named: str | None) -> "tuple[Store, str | None]":
    """Return the store whose runs are sent, and the id of the one run that was named, if any."""
    if named and Path(named, "runs").is_dir():
        return open_store(Path(named), refresh=False), None
    if named and (Path(named).exists() or "/" in named):
        raise UsageError(f"{named} is no store: it has no directory of runs")
    source = open_store(store, refresh=False, must_exist=False)
    return source, source.run(named).run_id if named else None


def _why_left_out(source: "Store", run: "StoredRun", *, is_named: bool) -> str | None:
    from cudasan_batch.queries.store.transfer import upload_was_begun

    if not run.files:
        return "it is running, or was killed and needs `resume`"
    if source.bucket and not (is_named or upload_was_begun(run.directory)):
        return "it was kept on this machine, as by --no-upload. Name it to send it"
    return None


def _send(bucket: Bucket, store: Path, named: str | None) -> None:
    from cudasan_batch.queries.store import transfer
    from cudasan_batch.queries.store.layout import TABLES

    transfer.prepare(bucket, store)
    source, named_run = _source_of_upload(store, named)
    is_own = source.path == store.absolute()
    sent = 0
    for run_id in [named_run] if named_run else list(source.catalog.runs):
        run = source.catalog.runs[run_id]
        if source.bucket and run.files and not transfer.awaits_upload(run.directory):
            continue
        reason = _why_left_out(source, run, is_named=run_id == named_run)
        if reason:
            tell(f"Run {run_id} is left out: {reason}.")
            continue
        for whole in source.catalog.load([run_id], TABLES):
            sent += transfer.upload(bucket, whole.directory, mark=is_own)
    tell(f"Uploaded {count(sent, 'run')} to {bucket.url}.")
    if sent:
        _save_checkpoints(store)
    if source.damaged and not named_run:
        raise WriteError(f"{count(len(source.damaged), 'damaged run')} could not be uploaded")


def upload(
    named: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR|RUN]",
            help="A store whose runs are to be copied, or one run of this machine. By default,"
            " the runs whose upload has failed.",
        ),
    ] = None,
    save_to: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="If this fails, copy the unsent runs to DIR, which another machine can upload.",
        ),
    ] = None,
    store: StorePath = DEFAULT_STORE,
) -> None:
    """Send runs to a store on S3. It is safe to repeat."""
    from cudasan_batch.queries.store.transfer import copy_unsent

    bucket = bucket_of(store)
    if not bucket:
        raise UsageError(f"upload needs --store s3://BUCKET/PREFIX, and {store} is a directory")
    try:
        _send(bucket, store, named)
    except StoreError:
        if save_to:
            tell(f"Saved {count(copy_unsent(store, save_to), 'run')} to {save_to}.")
        raise
