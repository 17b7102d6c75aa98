"""`demo`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.read.saved_queries import EXAMPLE_SQL

from .options import Format, OutputFormat, SanitizerPath
from .output import tell
from .summary import overview_of, print_summary


def demo(
    store: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the demo's runs are kept. [default: .cudasan-demo]"
        ),
    ] = None,
    sanitizer: SanitizerPath = None,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Sweep a bundled suite with planted defects. Without a GPU, replay recordings of that."""
    from cudasan_batch.orchestrator.runs.demo.sweep import run_demo

    from .progress import progress_display

    # Not $CUDASAN_STORE: planted defects do not belong in a project's history.
    store = store or Path(os.getcwd(), ".cudasan-demo")
    with progress_display() as display:
        code, run_id = run_demo(store, sanitizer, tell, display)
    print_summary(overview := overview_of(store, run_id), format)
    if code is not Exit.FINDINGS:
        raise typer.Exit(code or Exit.UNCHECKED)
    where = f"--store {shlex.quote(os.path.relpath(store))}"
    tell(
        "\nThose defects were planted, so the demo has worked. Next, try:\n"
        f"  cudasan-batch show {overview.defects[0].fingerprint} {where}\n"
        f"  cudasan-batch report --html report.html {where}\n"
        f'  cudasan-batch sql "{EXAMPLE_SQL}" {where}'
    )
