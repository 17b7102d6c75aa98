"""`doctor`."""

import typer

from cudasan_batch.orchestrator.errors import Exit

from .options import DEFAULT_STORE, Format, OutputFormat, SanitizerPath, StorePath
from .output import column_names, print_rows


def doctor(
    sanitizer: SanitizerPath = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """What this machine can check. Runs the canaries, and exits 3 if a sweep could not work."""
    from cudasan_batch.orchestrator.runs.doctor import Check, check_up

    checks = list(check_up(sanitizer, store))
    print_rows(column_names(Check), map(vars, checks), format)
    raise typer.Exit(Exit.UNCHECKED if any(c.status == "failed" for c in checks) else Exit.OK)
