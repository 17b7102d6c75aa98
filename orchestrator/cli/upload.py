"""`upload`."""

from pathlib import Path
from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import UsageError

from .options import DEFAULT_STORE, StorePath
from .output import open_store, tell


def upload(
    directory: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]",
            help="A store whose runs are to be copied. By default, the runs that this machine"
            " has made for the bucket and not yet uploaded.",
        ),
    ] = None,
    store: StorePath = DEFAULT_STORE,
) -> None:
    """Send runs to a store on S3. It is safe to repeat."""
    from cudasan_batch.queries.history.changes import defect_rows
    from cudasan_batch.queries.store import transfer
    from cudasan_batch.queries.store.errors import WriteError
    from cudasan_batch.queries.store.files import bucket_of
    from cudasan_batch.queries.store.layout import TABLES
    from cudasan_batch.workers.model.wording import count

    if not (bucket := bucket_of(store)):
        raise UsageError(f"upload needs --store s3://BUCKET/PREFIX, and {store} is a directory")
    if directory and not (directory / "runs").is_dir():
        raise UsageError(f"{directory} is no store: it has no directory of runs")
    transfer.prepare(bucket, store)
    source, sent = open_store(directory or store, refresh=False), 0
    for id, run in list(source.catalog.runs.items()):
        if not run.files:
            tell(f"Run {id} is left out: it is running, or was killed and needs `resume`.")
        elif not source.bucket or transfer.awaits_upload(run.directory):
            for whole in source.catalog.load([id], TABLES):
                sent += transfer.upload(bucket, whole.directory, mark=not directory)
    tell(f"Uploaded {count(sent, 'run')} to {bucket.url}.")
    if sent:  # Or the next gate would have to read every run.
        defect_rows(open_store(store))
    if source.damaged:
        raise WriteError(f"{count(len(source.damaged), 'damaged run')} could not be uploaded")
