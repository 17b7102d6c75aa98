"""The `cudasan-batch` command.

Every start imports every command's module, so each command imports what is slow in its function.
"""

import gc
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cudasan_batch import __version__
from cudasan_batch.orchestrator.errors import Exit

from .close import close
from .demo import demo
from .failures import CommandFailed, OutputError, guard_streams, report_failure
from .fixing import bisect, verify
from .imports import import_logs
from .issues import issues
from .reports import coverage, diff, report, runs, show, summary
from .sql import query, sql
from .store import merge
from .sweeps import as_typer_takes_them, doctor, resume, submit
from .upkeep import prune, upload


def _point_to_suite_arguments(error: Any) -> None:
    """Add a hint about `--` to the error for an unknown option that is like none of ours."""
    # Typer does not export the class of this error.
    if type(error).__name__ == "NoSuchOption" and not error.possibilities:
        error.message += "\nPut an option of your tests after --, as in `submit tests -- -k name`."


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (EOFError, BrokenPipeError, SystemExit) as error:
            # Typer, or a library that exits, would give 1, which means findings.
            raise CommandFailed(error) from error
        except Exception as error:
            if ctx.invoked_subcommand == "submit":
                _point_to_suite_arguments(error)
            raise


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cudasan-batch {__version__}")
        raise typer.Exit


def _print_plugin_directory(asked: bool) -> None:
    if asked:
        from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY

        print(PLUGIN_DIRECTORY)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print the traceback of an internal error.")
    ] = False,
    plugin_directory: Annotated[
        bool,
        typer.Option(
            "--plugin-directory",
            callback=_print_plugin_directory,
            is_eager=True,
            help="Print the directory that some repeat commands put on PYTHONPATH.",
        ),
    ] = False,
) -> None:
    """Run CUDA test suites under compute-sanitizer, and query what it finds."""


for _command in (
    submit,
    resume,
    merge,
    runs,
    summary,
    diff,
    coverage,
    show,
    verify,
    bisect,
    close,
    report,
    issues,
    query,
    sql,
    prune,
    upload,
    doctor,
    demo,
):
    app.command()(_command)
app.command("import")(import_logs)


@cache
def _parser() -> Callable[..., Any]:
    return typer.main.get_command(app)  # Calling `app` would build this anew each time.


def run_command(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    # The flag may come before the command or, for a sweep, after it.
    verbose = "--verbose" in arguments or "-v" in arguments
    code: int = Exit.OK
    try:
        _parser()(as_typer_takes_them(arguments), prog_name="cudasan-batch")
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else Exit.UNCHECKED
    except Exception as error:
        code = report_failure(error, verbose)
    try:
        sys.stdout.flush()
    except OutputError as error:
        code = report_failure(CommandFailed(error, code), verbose)
    return code


def main() -> None:
    # Looking for garbage among imported modules, at first and at exit, is a quarter of a start.
    gc.set_threshold(20_000)
    guard_streams()
    code = run_command(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
