"""The commands that run one defect's tests again: `verify` and `bisect`."""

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

Suites = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SUITE...]",
        help="Where its tests are, as `submit` takes it. By default, where the sweep found them.",
    ),
]
Repeat = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=100_000,
        metavar="N",
        help="Try up to this many times. By default, enough for how often it used to show.",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(
        parser=seconds, metavar="TIME", help="The limit for each test. By default, as in the sweep."
    ),
]
Python = Annotated[
    str | None, typer.Option(metavar="PATH", help="The interpreter of pytest suites.")
]
AnyGpu = Annotated[
    bool, typer.Option("--any-gpu", help="Trust a model of GPU on which it has never shown.")
]


def verify(
    fingerprint: Fingerprint,
    suites: Suites = None,
    repeat: Repeat = None,
    gdb: Annotated[
        bool, typer.Option("--gdb", help="If it is still there, hand its test to cuda-gdb.")
    ] = False,
    any_gpu: AnyGpu = False,
    timeout: Timeout = None,
    python: Python = None,
    sanitizer: SanitizerPath = None,
    config: Config = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Check whether a defect is gone from today's build. Nothing is stored.

    Exit codes: 0 gone, 1 still there, 2 bad usage, 3 cannot tell, 130 interrupted.
    """
    from cudasan_batch.orchestrator.fix.debugger import debug, locate_debugger
    from cudasan_batch.orchestrator.fix.verify import CannotCheck, Verification, Verifier
    from cudasan_batch.orchestrator.reports.verification import verification_lines, verification_row
    from cudasan_batch.orchestrator.settings.request import SweepRequest
    from cudasan_batch.queries.read.defect_history import defect_detail

    debugger = locate_debugger() if gdb else None
    flags = SweepRequest(
        suites=tuple(suites or ()),
        python=python,
        sanitizer=sanitizer,
        timeout=timeout,
        config=config,
    )
    opened = open_store(store)
    defect = defect_detail(opened, fingerprint)
    verifier = Verifier(opened, defect, flags, repeat=repeat, any_gpu=any_gpu)
    try:
        result = verifier.verify(verifier.home, lambda n: tell(f"Try {n} of {verifier.tries}"))
    except CannotCheck as error:
        result = Verification(doubts=[str(error)])
    except KeyboardInterrupt:
        raise typer.Exit(Exit.INTERRUPTED) from None
    secrets = verifier.secrets()
    if format is Format.TABLE:
        print_lines(secrets.masked(list(verification_lines(verifier, result))))
    else:
        row = secrets.masked(verification_row(verifier, result))
        print_rows(list(row), [row], format)
    if debugger and result.sighting:
        debug(debugger, result.sighting)
    raise typer.Exit(result.answer.exit_code)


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
    """Find the commit that brought a defect. It builds in a git worktree of its own.

    Exit codes: 0 found, 2 bad usage, 3 not narrowed to one commit, 130 interrupted.
    """
    from cudasan_batch.orchestrator.fix.bisect import Bisector, commit_range
    from cudasan_batch.orchestrator.fix.verify import CannotCheck, Verifier
    from cudasan_batch.orchestrator.reports.verification import bisection_lines
    from cudasan_batch.orchestrator.settings.request import SweepRequest
    from cudasan_batch.queries.read import bisections
    from cudasan_batch.queries.read.defect_history import defect_detail

    if not build.strip():
        raise UsageError("--build is empty: give `true` if there is nothing to build")
    flags = SweepRequest(
        suites=tuple(suites or ()),
        python=python,
        sanitizer=sanitizer,
        timeout=timeout,
        config=config,
    )
    opened = open_store(store)
    defect = defect_detail(opened, fingerprint)
    verifier = Verifier(opened, defect, flags, repeat=repeat, any_gpu=any_gpu)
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
    bisections.save(opened, found, bisector.log)
    tell(f"Log: {opened.where(bisections.log_name(found.fingerprint))}")
    raise typer.Exit(Exit.OK if len(found.suspects) == 1 else Exit.UNCHECKED)
