"""The command `verify`."""

from typing import Annotated

import typer

from cudasan_batch.orchestrator.errors import Exit

from .options import (
    DEFAULT_STORE,
    Config,
    Fingerprint,
    Format,
    OutputFormat,
    SanitizerPath,
    StorePath,
)
from .output import open_store, print_lines, print_rows, tell
from .rerun_options import AnyGpu, Python, Repeat, Suites, Timeout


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
    """Run a defect's tests on today's build, to see whether it is gone. Nothing is stored.

    Exit codes: 0 gone, 1 still there, 2 bad usage, 3 cannot tell, 130 interrupted.
    """
    from cudasan_batch.orchestrator.fix.debugger import debug, locate_debugger
    from cudasan_batch.orchestrator.fix.verify import CannotCheck, Verification, Verifier
    from cudasan_batch.orchestrator.reports.verification import verification_lines, verification_row
    from cudasan_batch.orchestrator.settings.request import Flags
    from cudasan_batch.queries.read.defects import defect_detail

    debugger = locate_debugger() if gdb else None
    flags = Flags(suites=tuple(suites or ()), python=python, sanitizer=sanitizer, timeout=timeout)
    opened = open_store(store)
    defect = defect_detail(opened, fingerprint)
    verifier = Verifier(opened, defect, flags, config=config, repeat=repeat, any_gpu=any_gpu)
    try:
        result = verifier.verify(verifier.home, lambda n: tell(f"Try {n} of {verifier.tries}"))
    except CannotCheck as error:
        result = Verification(doubts=[str(error)])
    except KeyboardInterrupt:
        raise typer.Exit(Exit.INTERRUPTED) from None
    if format is Format.TABLE:
        print_lines(verification_lines(verifier, result))
    else:
        row = verification_row(verifier, result)
        print_rows(list(row), [row], format)
    if debugger and result.sighting:
        debug(debugger, result.sighting)
    raise typer.Exit(result.answer.exit_code)
