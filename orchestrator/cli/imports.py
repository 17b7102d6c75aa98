"""The `import` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from cudasan_batch.orchestrator.errors import Exit

from .options import DEFAULT_STORE, Config, FailOnFlag, Format, Label, OutputFormat, StorePath
from .output import note, tell
from .reports import report_and_exit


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
    fail_on: FailOnFlag = None,
    config: Config = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Store existing text logs or XML reports as one run.

    It exits as submit does.
    """
    from cudasan_batch.orchestrator.runs import storing
    from cudasan_batch.orchestrator.runs.imports import first_row, store_logs
    from cudasan_batch.orchestrator.runs.log_files import read_logs
    from cudasan_batch.orchestrator.settings.loading import find_settings

    settings = find_settings(config).parse()
    run = first_row(settings, label=label, commit=commit, branch=branch, fail_on=fail_on)
    logs = read_logs(files, settings, note)
    storing.prepare(store)
    run = store_logs(store, logs, run, settings, suite, tool)
    code = Exit(run.exit_code or 0)
    code = storing.upload(store, run.run_id, code, lambda failure: tell(f"error: {failure}"))
    report_and_exit(code, store, run.run_id, format, {})
