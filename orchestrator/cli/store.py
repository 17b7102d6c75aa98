"""The commands that change a store without a sweep: `merge`, `prune` and `upload`."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import Exit, UsageError
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.files import bucket_of, store_directory
from cudasan_batch.workers.model.wording import count

from .options import (
    DEFAULT_STORE,
    Against,
    Config,
    FailOnFlag,
    Format,
    HtmlFile,
    JunitFile,
    MarkdownFile,
    NoUpload,
    OutputFormat,
    SarifFile,
    StorePath,
)
from .output import open_store, print_rows, tell, warn
from .reports import report_and_exit, report_files


def merge(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="SOURCE...",
            parser=store_directory,
            help="Stores. Each gives its latest run, and any other shards of that run.",
        ),
    ],
    commit: Annotated[str | None, typer.Option(help="Take only runs of this commit.")] = None,
    label: Annotated[
        str | None,
        typer.Option(help="The merged run's label. A source that has such runs gives only those."),
    ] = None,
    fail_on: FailOnFlag = None,
    against: Against = None,
    config: Config = None,
    html: HtmlFile = None,
    junit: JunitFile = None,
    sarif: SarifFile = None,
    markdown: MarkdownFile = None,
    store: StorePath = DEFAULT_STORE,
    no_upload: NoUpload = False,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Join shards, or jobs split by tool or by suite, into one run.

    It exits as submit does, and with 3 if a shard is missing.
    """
    from cudasan_batch.orchestrator.runs import merge as merging
    from cudasan_batch.orchestrator.runs import storing
    from cudasan_batch.orchestrator.settings.loading import find_settings

    files = report_files(html=html, junit=junit, sarif=sarif, markdown=markdown)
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
    run = merging.merge(request, warn)
    code = Exit(run.exit_code or 0)
    failure = None if no_upload else storing.upload(store, run.run_id)
    if failure:
        tell(f"error: {failure}")
        code = storing.exit_after_failed_upload(code)
    report_and_exit(code, store, run.run_id, format, files)


def _save_checkpoints(store: Path) -> None:
    """Compute the states of the defects now, or the next gate would have to read every run."""
    from cudasan_batch.queries.history.changes import defect_rows

    defect_rows(open_store(store))


def prune(
    older_than: Annotated[
        int | None,
        typer.Option(min=0, max=36500, metavar="DAYS", help="Only what is older than this."),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=0, help="Spare this many of the latest runs. [default: 1]")
    ] = None,
    runs: Annotated[
        bool, typer.Option("--runs", help="Remove whole runs, not only their logs.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Remove it. Without this, it is only shown.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Remove old logs or runs."""
    from cudasan_batch.queries.store.prune import choose, remove

    if older_than is None and keep is None:
        raise UsageError("say what is old, with --older-than DAYS or --keep N")
    opened = open_store(store)
    age = timedelta(days=older_than or 0)
    spared = 1 if keep is None else keep
    targets = choose(opened, age, spared, runs)
    rows = [
        {"run_id": each.run_id, "removes": "run" if runs else "logs", "bytes": each.size}
        for each in targets
    ]
    print_rows(["run_id", "removes", "bytes"], rows, format)
    megabytes = f"{sum(each.size for each in targets) / 1e6:,.1f} MB"
    if not yes:
        tell(f"Nothing was removed. With --yes, this frees {megabytes}.")
        return
    remove(opened, targets)
    if runs and targets:
        _save_checkpoints(store)
    tell(f"Removed {megabytes}.")


def upload(
    directory: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]",
            help="A store whose runs are to be copied. By default, the runs that this machine"
            " has made for the bucket and not yet uploaded.",
        ),
    ] = None,
    store: StorePath = DEFAULT_STORE,
) -> None:
    """Send runs to a store on S3. It is safe to repeat."""
    from cudasan_batch.queries.store import transfer
    from cudasan_batch.queries.store.layout import TABLES

    bucket = bucket_of(store)
    if not bucket:
        raise UsageError(f"upload needs --store s3://BUCKET/PREFIX, and {store} is a directory")
    if directory and not (directory / "runs").is_dir():
        raise UsageError(f"{directory} is no store: it has no directory of runs")
    transfer.prepare(bucket, store)
    source = open_store(directory or store, refresh=False)
    sent = 0
    for run_id, run in list(source.catalog.runs.items()):
        if not run.files:
            tell(f"Run {run_id} is left out: it is running, or was killed and needs `resume`.")
        elif not source.bucket or transfer.awaits_upload(run.directory):
            for whole in source.catalog.load([run_id], TABLES):
                sent += transfer.upload(bucket, whole.directory, mark=not directory)
    tell(f"Uploaded {count(sent, 'run')} to {bucket.url}.")
    if sent:
        _save_checkpoints(store)
    if source.damaged:
        raise WriteError(f"{count(len(source.damaged), 'damaged run')} could not be uploaded")
