"""The commands that run tests on GPUs: `submit`, `resume` and `doctor`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

from cudasan_batch.orchestrator.errors import Exit

from .options import (
    DEFAULT_STORE,
    Address,
    Against,
    Config,
    EngineFlag,
    FailOnFlag,
    Format,
    Gpus,
    HtmlFile,
    JsonFile,
    JunitFile,
    Label,
    MarkdownFile,
    MaxDuration,
    NoUpload,
    OutputFormat,
    Run,
    SanitizerPath,
    SarifFile,
    StorePath,
    Verbose,
    seconds,
)
from .output import column_names, open_store, print_rows, tell
from .reports import report_and_exit, report_files

if TYPE_CHECKING:
    from cudasan_batch.orchestrator.api import SweepRequest
    from cudasan_batch.queries.store.reader import Store


class Tool(StrEnum):
    MEMCHECK = "memcheck"
    RACECHECK = "racecheck"
    INITCHECK = "initcheck"
    SYNCCHECK = "synccheck"
    ALL = "all"


def _procs(text: str) -> str:
    is_valid_number = text.isdecimal() and 0 < int(text) <= 1024
    if text != "auto" and not is_valid_number:
        raise typer.BadParameter(f"{text!r} is neither auto nor a number from 1 to 1024")
    return text


def as_typer_takes_them(arguments: Sequence[str]) -> list[str]:
    """Make an `--arg` of each word after `submit ... --`, which Typer would take for a suite."""
    command = next((word for word in arguments if not word.startswith("-")), None)
    if command != "submit" or "--" not in arguments:
        return _with_optional_values(arguments)
    end = arguments.index("--")
    passed_on = [f"--arg={word}" for word in arguments[end + 1 :]]
    return [*_with_optional_values(arguments[:end]), *passed_on]


def _with_optional_values(arguments: Sequence[str]) -> list[str]:
    """Give a bare `--changed` an empty value, since Typer lets no option omit its value."""
    following = [*arguments[1:], "-"]
    return [
        "--changed=" if word == "--changed" and after.startswith("-") else word
        for word, after in zip(arguments, following, strict=False)
    ]


def _request_from(parameters: Mapping[str, Any]) -> "SweepRequest":
    """Build a sweep's request from the parameters of `submit`, which are named as its fields."""
    from cudasan_batch.orchestrator.git import Git
    from cudasan_batch.orchestrator.settings.request import SweepRequest

    names = {field.name for field in fields(SweepRequest)}
    values = {name: value for name, value in parameters.items() if name in names}
    values["tools"] = [tool.value for tool in parameters["tools"] or ()]
    values["upload"] = not parameters["no_upload"]
    changed = parameters["changed"]
    if changed == "":
        values["changed"] = True
    elif changed and os.path.exists(changed) and not Git(".").resolve(changed):
        # In `submit --changed build`, the word after the flag is a suite.
        values["changed"] = True
        values["suites"] = [changed, *(parameters["suites"] or ())]
    return SweepRequest.from_values(values)


def _dry_run(flags: "SweepRequest", store: "Store", format: Format) -> NoReturn:
    from cudasan_batch.orchestrator.api import new_run, resolve
    from cudasan_batch.orchestrator.runs.preview import (
        ChosenTest,
        PlannedSuite,
        preview,
        preview_choice,
    )

    request = resolve(flags)
    if request.choosing:
        run = new_run(request, lambda: store)
        plan, tests, forecast = preview_choice(request, store, run, flags.gpus)
        print_rows(column_names(ChosenTest), map(vars, tests), format)
    else:
        plan, suites, forecast = preview(request, store, flags.gpus)
        print_rows(column_names(PlannedSuite), map(vars, request.secrets.masked(suites)), format)
    tell("\n".join([*(note.sentence for note in plan.notes), forecast]))
    for problem in plan.problems:
        tell(f"error: {problem.sentence}")
    raise typer.Exit(Exit.UNCHECKED if plan.problems else Exit.OK)


def submit(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE...]",
            help="Test binaries, directories, globs, Python scripts, pytest files or node ids,"
            " CTest build directories, quoted commands, or names that --dry-run lists. By"
            " default, all in cudasan.toml.",
        ),
    ] = None,
    args: Annotated[
        list[str] | None,
        typer.Option(
            "--arg", metavar="ARG", help="Passed to every suite, as is each word after --."
        ),
    ] = None,
    tools: Annotated[
        list[Tool] | None,
        typer.Option(
            "--tool",
            metavar="TOOL",
            help="memcheck (the default), racecheck, initcheck, synccheck or all. Repeatable.",
        ),
    ] = None,
    filter: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Only tests whose whole name matches. Repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="No tests whose whole name matches. Repeatable."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            parser=seconds, metavar="TIME", help="The limit for each test. [default: 15m]"
        ),
    ] = None,
    isolate: Annotated[
        bool, typer.Option("--isolate", help="Give every test its own process.")
    ] = False,
    procs_per_gpu: Annotated[
        str | None,
        typer.Option(
            parser=_procs, metavar="N|auto", help="Processes on each GPU. [default: auto]"
        ),
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="gtest, catch2, pytest, script, ctest, lit, command, or an installed framework."
            " By default, this is detected.",
        ),
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The interpreter of pytest and of scripts.")
    ] = None,
    sanitizer: SanitizerPath = None,
    sanitizer_args: Annotated[
        list[str] | None,
        typer.Option("--sanitizer-arg", metavar="ARG", help="Passed to the sanitizer. Repeatable."),
    ] = None,
    label: Label = None,
    fail_on: FailOnFlag = None,
    against: Against = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="RUN", help="Fail only on what is new since this run.")
    ] = None,
    commit: Annotated[
        str | None,
        typer.Option(metavar="C", help="The commit that is checked, if git and CI do not tell."),
    ] = None,
    branch: Annotated[str | None, typer.Option(metavar="B", help="That commit's branch.")] = None,
    base: Annotated[
        str | None, typer.Option(metavar="COMMIT", help="Where that branch left a main branch.")
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Run only part I of N. `merge` joins the parts."),
    ] = None,
    coverage: Annotated[
        bool | None,
        typer.Option("--coverage/--no-coverage", help="Record which kernels each test launches."),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            parser=seconds, metavar="TIME", help="Run the most useful tests that fit in this time."
        ),
    ] = None,
    changed: Annotated[
        str | None,
        typer.Option(
            metavar="[REF]",
            help="Run the tests that the changes since this branch or commit can touch."
            " By default, since this branch left a main branch.",
        ),
    ] = None,
    vary: Annotated[
        Literal["streams", "shapes"] | None,
        typer.Option(help="Run pytest's tests on another stream, or with other sizes too."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="Chooses the sizes of --vary shapes. [default: a new one]"),
    ] = None,
    address: Address = None,
    engine: EngineFlag = "auto",
    gpus: Gpus = None,
    max_duration: MaxDuration = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan. Needs no GPU.")
    ] = False,
    config: Config = None,
    verbose: Verbose = False,
    html: HtmlFile = None,
    junit: JunitFile = None,
    sarif: SarifFile = None,
    markdown: MarkdownFile = None,
    json: JsonFile = None,
    store: StorePath = DEFAULT_STORE,
    no_upload: NoUpload = False,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Run test suites under compute-sanitizer on every GPU at hand.

    Exit codes: 0 passed, 1 findings, 2 bad usage, 3 not everything was checked,
    4 a test failed with no device fault to explain it, 130 interrupted.
    """
    parameters = dict(locals())  # This comes first, so that it holds no other name.

    from cudasan_batch.orchestrator.api import run_sweep

    from .progress import progress_display

    files = report_files(html=html, junit=junit, sarif=sarif, markdown=markdown, json=json)
    request = _request_from(parameters)
    if dry_run:
        _dry_run(request, open_store(store, must_exist=False), format)
    with progress_display(verbose) as display:
        result = run_sweep(request, display)
    report_and_exit(result.exit_code, store, result.run_id, format, files, verbose=verbose)


def resume(
    run: Run = "latest",
    address: Address = None,
    engine: EngineFlag = "auto",
    gpus: Gpus = None,
    max_duration: MaxDuration = None,
    verbose: Verbose = False,
    html: HtmlFile = None,
    junit: JunitFile = None,
    sarif: SarifFile = None,
    markdown: MarkdownFile = None,
    json: JsonFile = None,
    store: StorePath = DEFAULT_STORE,
    no_upload: NoUpload = False,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Finish a stopped or killed sweep. It keeps the flags and settings that it began with."""
    from cudasan_batch.orchestrator.api import Resources, resume_sweep

    from .progress import progress_display

    files = report_files(html=html, junit=junit, sarif=sarif, markdown=markdown, json=json)
    stored = open_store(store).run(run)
    if stored.status == "finished":
        tell(f"Run {stored.run_id} has already finished.")
    resources = Resources(
        address=address, engine=engine, gpus=gpus, max_duration=max_duration, upload=not no_upload
    )
    with progress_display(verbose) as display:
        result = resume_sweep(store, stored.run_id, resources, display)
    report_and_exit(result.exit_code, store, result.run_id, format, files, verbose=verbose)


def doctor(
    sanitizer: SanitizerPath = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Check this machine's GPUs and sanitizer. It exits 3 if a sweep could not work."""
    from cudasan_batch.orchestrator.runs.doctor import Check, check_up

    checks = list(check_up(sanitizer, store))
    print_rows(column_names(Check), map(vars, checks), format)
    any_failed = any(check.status == "failed" for check in checks)
    raise typer.Exit(Exit.UNCHECKED if any_failed else Exit.OK)
