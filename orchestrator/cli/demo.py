"""The `demo` command."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.read.saved_queries import EXAMPLE_SQL

from .options import Format, OutputFormat, SanitizerPath
from .output import print_lines, print_rows, tell
from .reports import open_report, print_summary

if TYPE_CHECKING:
    from cudasan_batch.orchestrator.reports.report import Report


def _print_defects(report: "Report", format: Format) -> None:
    """Print the summary without its verdict, since to find defects is no failure of the demo."""
    from cudasan_batch.orchestrator.reports.defect_rows import COLUMNS, defect_rows
    from cudasan_batch.orchestrator.reports.summary import Request, list_lines

    if format is Format.TABLE:
        totals = [(line, "") for line in ["", *report.totals, ""]]
        print_lines([*totals, *list_lines(report, Request())])
    else:
        print_rows(COLUMNS, defect_rows(report, report.defects), format)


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
    from cudasan_batch.orchestrator.runs.demo.sweep import PLANTED, run_demo

    from .progress import progress_display

    # Not $CUDASAN_STORE: planted defects do not belong in a project's history.
    store = store or Path(os.getcwd(), ".cudasan-demo")
    with progress_display() as display:
        code, run_id = run_demo(store, sanitizer, tell, display)
    report = open_report(store, run_id)
    if code is not Exit.FINDINGS:
        print_summary(report, format)
        raise typer.Exit(code or Exit.UNCHECKED)
    _print_defects(report, format)
    found = len(PLANTED & {defect.kind for defect in report.defects})
    where = f"--store {shlex.quote(os.path.relpath(store))}"
    tell(
        f"The demo found {found} of the {len(PLANTED)} planted defects."
        " In your own tests, any of them would make `submit` exit 1. Next, try:\n"
        f"  cudasan-batch show {report.defects[0].fingerprint} {where}\n"
        f"  cudasan-batch report --html report.html {where}\n"
        f'  cudasan-batch sql "{EXAMPLE_SQL}" {where}'
    )
