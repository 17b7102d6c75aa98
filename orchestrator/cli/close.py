"""The `close` command."""

from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import UsageError

from .options import DEFAULT_STORE, Fingerprint, Format, OutputFormat, StorePath
from .output import open_store, print_rows, tell


def close(
    fingerprint: Fingerprint,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why no run can show it fixed.")],
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """End a defect whose test or kernel is gone. It reopens if it is seen again."""
    from cudasan_batch.queries.read.defect_history import defect_detail
    from cudasan_batch.queries.store import closures
    from cudasan_batch.queries.store.writer import utc_now

    reason = reason.strip()
    if not reason:
        raise UsageError("--reason is empty: say why the defect is closed")
    if not fingerprint:
        raise UsageError("the fingerprint is empty: `cudasan-batch diff` lists the defects")
    opened = open_store(store)
    defect = defect_detail(opened, fingerprint)
    if defect.state == "fixed":
        raise UsageError(f"{defect.fingerprint} is fixed already")
    if defect.state is None:
        raise UsageError(f"{defect.fingerprint} is not open: no main branch has shown it")
    # What a live run goes on to show is seen again.
    ended = [run.run_id for run in opened.runs if run.status != "running"]
    closure = closures.Closure(defect.fingerprint, max([defect.last_run, *ended]))
    closures.save(opened.files, closure, reason, utc_now())
    row = {"fingerprint": defect.fingerprint, "status": "closed", "reason": reason}
    print_rows(list(row), [row], format)
    tell("It reopens if a later run shows it.")
