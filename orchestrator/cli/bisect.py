"""The command `bisect`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import Exit, UsageError

from .options import (
    DEFAULT_STORE,
    Config,
    Fingerprint,
    Format,
    OutputFormat,
    SanitizerPath,
    StorePath,
    seconds,
)
from .output import open_store, print_lines, print_rows, tell
from .rerun_options import AnyGpu, Python, Repeat, Suites, Timeout


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM and SIGHUP act as Ctrl-C does, so that the build ends and the worktree goes."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(Exit.INTERRUPTED) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def bisect(
    fingerprint: Fingerprint,
    build: Annotated[
        str,
        typer.Option(
            metavar="COMMAND", help="A shell command that builds the tests, from a checkout's root."
        ),
    ],
    suites: Suites = None,
    good: Annotated[
        str | None,
        typer.Option(metavar="REF", help="A commit without it. By default, from its history."),
    ] = None,
    bad: Annotated[
        str | None,
        typer.Option(metavar="REF", help="A commit with it. By default, from its history."),
    ] = None,
    build_timeout: Annotated[
        float | None,
        typer.Option(parser=seconds, metavar="TIME", help="Skip a commit that builds for longer."),
    ] = None,
    repeat: Repeat = None,
    any_gpu: AnyGpu = False,
    timeout: Timeout = None,
    python: Python = None,
    sanitizer: SanitizerPath = None,
    config: Config = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Find the commit that brought a defect, in a git worktree of its own.

    Exit codes: 0 found, 2 bad usage, 3 not narrowed to one commit, 130 interrupted.
    """
    from cudasan_batch.orchestrator.fix.bisect import Bisector, commit_range
    from cudasan_batch.orchestrator.fix.verify import CannotCheck, Verifier
    from cudasan_batch.orchestrator.reports.verification import bisection_lines
    from cudasan_batch.orchestrator.settings.request import Flags
    from cudasan_batch.queries.read import bisections
    from cudasan_batch.queries.read.defects import defect_detail

    if not build.strip():
        raise UsageError("--build is empty: give `true` if there is nothing to build")
    flags = Flags(suites=tuple(suites or ()), python=python, sanitizer=sanitizer, timeout=timeout)
    opened = open_store(store)
    defect = defect_detail(opened, fingerprint)
    verifier = Verifier(opened, defect, flags, config=config, repeat=repeat, any_gpu=any_gpu)
    bisector = Bisector(verifier, build, build_timeout, tell)
    try:
        with _interruptible():
            good, bad = commit_range(opened, verifier, good, bad)
            found = bisector.run(good, bad)
    except CannotCheck as error:
        tell(f"error: nothing can be checked here: {error}")
        raise typer.Exit(Exit.UNCHECKED) from None
    # Printed first, so that a store that cannot be written loses no answer.
    if format is Format.TABLE:
        print_lines(bisection_lines(found))
    else:
        row = asdict(found)
        print_rows(list(row), [row], format)
    bisections.save(opened, found, "\n".join(bisector.log))
    tell(f"Log: {opened.where(bisections.log_name(found.fingerprint))}")
    raise typer.Exit(Exit.OK if len(found.suspects) == 1 else Exit.UNCHECKED)
