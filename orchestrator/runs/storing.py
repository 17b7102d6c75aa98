"""What a store in a bucket needs before a run is written, and after."""

import shlex
from collections.abc import Callable
from pathlib import Path

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.store import transfer
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.files import bucket_of
from cudasan_batch.queries.store.layout import run_directory


def prepare(store: Path, upload: bool = True) -> None:
    bucket = bucket_of(store)
    if bucket:
        transfer.prepare(bucket, store, writing=upload)


def upload(store: Path, run_id: str, code: Exit, on_failure: Callable[[str], None]) -> Exit:
    """Upload a run if its store is in a bucket, and return the exit code that then holds.

    After a failed upload, history lacks the run, so the run must not pass.
    """
    run = run_directory(store, run_id)
    bucket = bucket_of(store)
    if not bucket or not transfer.awaits_upload(run):
        return code
    try:
        transfer.upload(bucket, run)
    except WriteError as error:
        on_failure(
            f"{error}\nRun {run_id} is kept in {store}."
            f" `cudasan-batch upload --store {shlex.quote(bucket.url)}` tries again."
        )
        return Exit.UNCHECKED if code in (Exit.OK, Exit.TEST_FAILED) else code
    return code
