"""What a store in a bucket needs before a run is written, and after."""

import shlex
from pathlib import Path

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.store import transfer
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.files import bucket_of


def prepare(store: Path, upload: bool = True) -> None:
    bucket = bucket_of(store)
    if bucket:
        transfer.prepare(bucket, store, writing=upload)


def upload(store: Path, run_id: str) -> str | None:
    """Upload a run if its store is in a bucket. Returns a message if that fails."""
    run = store / "runs" / run_id
    bucket = bucket_of(store)
    if not bucket or not transfer.awaits_upload(run):
        return None
    try:
        transfer.upload(bucket, run)
    except WriteError as error:
        return (
            f"{error}\nRun {run_id} is kept in {store}."
            f" `cudasan-batch upload --store {shlex.quote(bucket.url)}` tries again."
        )
    return None


def exit_after_failed_upload(code: Exit) -> Exit:
    """Return the exit code after a failed upload. History lacks the run, so it must not pass."""
    return Exit.UNCHECKED if code in (Exit.OK, Exit.TEST_FAILED) else code
