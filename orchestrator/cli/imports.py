"""The `import` command."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from cudasan_batch.queries.store.errors import WriteError

from .options import DEFAULT_STORE, Config, Format, Label, OutputFormat, StorePath
from .output import warn
from .reports import open_report, print_summary


def import_logs(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Logs, XML reports, gzip files, directories, or -."),
    ],
    label: Label = None,
    suite: Annotated[
        str | None, typer.Option(help="The suite's name. By default, each file's.")
    ] = None,
    tool: Annotated[
        Literal["memcheck", "racecheck", "initcheck", "synccheck"] | None,
        typer.Option(help="The tool that wrote them. By default, what each log or its name tells."),
    ] = None,
    commit: Annotated[str | None, typer.Option(help="The commit that they checked.")] = None,
    branch: Annotated[str | None, typer.Option(help="Its branch.")] = None,
    config: Config = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Store existing text logs or XML reports as one run."""
    from cudasan_batch.orchestrator.runs import storing
    from cudasan_batch.orchestrator.runs.ci_run import current_ci_run
    from cudasan_batch.orchestrator.runs.imports import read_logs, store_logs
    from cudasan_batch.orchestrator.runs.provenance import repository_root
    from cudasan_batch.orchestrator.settings.loading import find_settings
    from cudasan_batch.queries.store.records import RunRow
    from cudasan_batch.queries.store.writer import utc_now

    settings = find_settings(config).parse()
    run = RunRow(
        started_at=utc_now(),
        ci_run=current_ci_run(),
        label=label or settings.label,
        git_commit=commit,
        git_branch=branch,
        main_branches=list(settings.main_branches) or None,
        root=repository_root(os.getcwd()),
    )
    logs = read_logs(files, settings, warn)
    storing.prepare(store)
    run_id = store_logs(store, logs, run, settings, suite, tool)
    failure = storing.upload(store, run_id)
    if failure:
        raise WriteError(failure)
    print_summary(open_report(store, run_id), format)
