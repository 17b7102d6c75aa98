"""The command that joins runs without a sweep: `merge`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.store.files import store_directory

from .options import (
    DEFAULT_STORE,
    Against,
    Config,
    Format,
    HtmlFile,
    JsonFile,
    JunitFile,
    MarkdownFile,
    NoUpload,
    OutputFormat,
    SarifFile,
    StorePath,
)
from .output import note, tell
from .reports import report_and_exit, report_files


def merge(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="SOURCE...",
            parser=store_directory,
            help="Stores. Each gives its latest run, and the other jobs of its sweep.",
        ),
    ],
    commit: Annotated[str | None, typer.Option(help="Take only runs of this commit.")] = None,
    label: Annotated[
        str | None,
        typer.Option(help="The merged run's label. A source that has such runs gives only those."),
    ] = None,
    fail_on: Annotated[
        Literal["any", "new", "never"] | None,
        typer.Option(help="Which findings exit 1. By default, the strictest that a part had."),
    ] = None,
    against: Against = None,
    config: Config = None,
    html: HtmlFile = None,
    junit: JunitFile = None,
    sarif: SarifFile = None,
    markdown: MarkdownFile = None,
    json: JsonFile = None,
    store: StorePath = DEFAULT_STORE,
    no_upload: NoUpload = False,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Join shards, or jobs split by tool or by suite, into one run.

    It exits as submit does. A missing job counts as unchecked, and no run at all as bad usage.
    """
    from cudasan_batch.orchestrator.runs import merge as merging
    from cudasan_batch.orchestrator.runs import storing
    from cudasan_batch.orchestrator.settings.loading import find_settings

    files = report_files(html=html, junit=junit, sarif=sarif, markdown=markdown, json=json)
    request = merging.MergeRequest(
        sources=sources,
        store=store,
        settings=find_settings(config),
        commit=commit,
        label=label,
        fail_on=fail_on,
        against=against,
    )
    storing.prepare(store, not no_upload)
    run = merging.merge(request, note)
    code = Exit(run.exit_code or 0)
    if not no_upload:
        code = storing.upload(store, run.run_id, code, lambda failure: tell(f"error: {failure}"))
    report_and_exit(code, store, run.run_id, format, files)
