"""The options that several commands share."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from cudasan_batch.orchestrator.reports.formatting import printable
from cudasan_batch.orchestrator.settings.durations import seconds_in
from cudasan_batch.queries.store.files import store_directory
from cudasan_batch.queries.store.location import STORE_NAME, holds_store, project_store


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"


def seconds(text: str) -> float:
    duration = seconds_in(text)
    if not duration:
        raise typer.BadParameter(f"{text!r} is not a duration above 0, such as 90, 15m or 6h")
    return duration


#: This very object stands for a store that was not named. `--store .cudasan` is another.
DEFAULT_STORE = Path(STORE_NAME)


def _store(stated: str | Path) -> Path:
    if stated is not DEFAULT_STORE:
        return store_directory(stated)
    store = store_directory(None)
    usual = project_store(Path.cwd())
    if store != usual and holds_store(usual):
        note = f"note: the store in this directory is used, and not the project's {usual}"
        print(printable(note), file=sys.stderr)
    return Path(os.path.relpath(store))


StorePath = Annotated[
    Path,
    typer.Option(
        "--store",
        envvar="CUDASAN_STORE",
        parser=_store,
        show_default=".cudasan beside the settings",
        metavar="DIR|URL",
        help="Where runs are kept: a directory, or s3://BUCKET/PREFIX.",
    ),
]
OutputFormat = Annotated[Format, typer.Option("--format", help="How rows are printed.")]
Run = Annotated[
    str, typer.Argument(metavar="[RUN]", help="An id, a unique prefix of one, or latest.")
]
Fingerprint = Annotated[str, typer.Argument(help="A fingerprint, or a unique prefix of one.")]
Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Settings. By default, the nearest cudasan.toml or pyproject.toml."
    ),
]
Label = Annotated[
    str | None,
    typer.Option(metavar="L", help="Names a series of runs. Each label has its own history."),
]
SanitizerPath = Annotated[
    str | None, typer.Option(metavar="PATH", help="The compute-sanitizer to use.")
]
Parameters = Annotated[
    list[str] | None,
    typer.Option("--param", "-p", metavar="NAME=VALUE", help="A value for $NAME. Repeatable."),
]
OutputFile = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="FILE", help="Write the rows to a .csv or .parquet file."
    ),
]


def _report(what: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        metavar="FILE", help=f"Write {what}.", rich_help_panel="Reports"
    )
    return option


HtmlFile = Annotated[Path | None, _report("one self-contained page")]
JunitFile = Annotated[Path | None, _report("JUnit XML")]
SarifFile = Annotated[Path | None, _report("SARIF 2.1.0")]
MarkdownFile = Annotated[Path | None, _report("Markdown for a CI job's summary")]
JsonFile = Annotated[Path | None, _report("the whole report as one JSON document")]
Address = Annotated[
    str | None,
    typer.Option(
        envvar="RAY_ADDRESS",
        metavar="A",
        help="A Ray cluster to use, instead of this machine's GPUs.",
    ),
]
EngineFlag = Annotated[
    Literal["auto", "ray", "local"],
    typer.Option(
        envvar="CUDASAN_ENGINE",
        help="What runs the workers. auto is Ray, unless there is just one GPU, on this machine.",
    ),
]
Gpus = Annotated[int | None, typer.Option(min=1, metavar="N", help="Use at most this many GPUs.")]
MaxDuration = Annotated[
    float | None,
    typer.Option(
        parser=seconds, metavar="TIME", help="Stop after this long, leaving a run to resume."
    ),
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Log each decision, and print every note.")
]
FailOnFlag = Annotated[
    Literal["any", "new", "never"] | None,
    typer.Option(help="Which findings exit 1. By default, as the settings say, else any."),
]
Against = Annotated[
    str | None,
    typer.Option(metavar="REF", help="Fail only on what is new since this branch or commit."),
]
NoUpload = Annotated[
    bool, typer.Option("--no-upload", help="Read a store on S3, but keep the run on this machine.")
]
