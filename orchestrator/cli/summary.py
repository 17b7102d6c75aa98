"""`summary`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.store.layout import Row

from .options import DEFAULT_STORE, Format, OutputFormat, Run, StorePath
from .output import open_store, print_lines, print_rows, tell, warn

if TYPE_CHECKING:
    from cudasan_batch.orchestrator.reports.overview import Overview

_COLUMNS = [
    "fingerprint",
    "status",
    "tool",
    "kind",
    "severity",
    "function",
    "kernel",
    "file",
    "line",
    "message",
    "tests",
    "occurrences",
    "attribution",
    "suppressed_by",
    "command",
    "nvidia_library",
    "repeat",
    "owner",
    "issue",
    "brought_by",
]


def overview_of(store: Path, run: str) -> "Overview":
    from cudasan_batch.orchestrator.reports.overview import Overview

    opened = open_store(store)
    return Overview(opened, opened.run(run))


def _rows(overview: "Overview") -> Iterator[Row]:
    from cudasan_batch.orchestrator.reports.follow_ups import FollowUps
    from cudasan_batch.orchestrator.runs.command_line import short_command

    follow_ups = FollowUps(overview.store, overview.run)
    for problem in follow_ups.problems:
        warn(problem)
    known = follow_ups.of([defect.fingerprint for defect in overview.defects])
    for defect in overview.defects:
        follow_up = known[defect.fingerprint]
        yield vars(defect) | {
            "status": overview.statuses[defect.fingerprint],
            "repeat": short_command(defect.command, overview.run.root, defect.kind),
            "owner": follow_up.owner,
            "issue": follow_up.issue,
            "brought_by": follow_up.commit,
        }


def print_summary(overview: "Overview", format: Format) -> None:
    from cudasan_batch.orchestrator.reports.summary import summary_lines

    if format is Format.TABLE:
        print_lines(summary_lines(overview))
        return
    print_rows(_COLUMNS, _rows(overview), format)
    # No rows does not mean that all is well.
    tell("\n".join([*overview.warnings, *overview.totals, *overview.problems, overview.headline]))


def summary(
    run: Run = "latest",
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
    suppressions: Annotated[
        bool, typer.Option("--suppressions", help="Print the settings that accept its defects.")
    ] = False,
) -> None:
    """A run's verdict, with one entry for each defect."""
    from cudasan_batch.orchestrator.reports.rule_blocks import suppress_blocks

    if not suppressions:
        print_summary(overview_of(store, run), format)
    elif format is not Format.TABLE:
        raise UsageError("--suppressions prints TOML, so it takes no --format")
    else:
        # Each begins on a new line, since the file that it is added to may not end in one.
        for block in suppress_blocks(overview_of(store, run)):
            print(f"\n{block}")
