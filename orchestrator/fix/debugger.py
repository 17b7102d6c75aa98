"""Hands a defect's test to cuda-gdb."""

import os
import re
import signal
import subprocess

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.runs.command_line import split_env
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.launcher import environment_of
from cudasan_batch.workers.sanitizer.flags import find_cuda_program
from cudasan_batch.workers.suites.masking import as_listed

from .evidence import Sighting
from .request import with_switches


def locate_debugger() -> str:
    debugger = find_cuda_program("cuda-gdb", os.environ)
    if not debugger:
        raise UsageError("--gdb: cuda-gdb was not found on PATH or in a CUDA toolkit")
    return debugger


def _preparations(finding: Finding) -> list[str]:
    """Return the commands that stop cuda-gdb at a finding, since it makes no checks itself."""
    commands = ["set breakpoint pending on"]
    if finding.record.kind is Kind.API_ERROR:
        commands.append("set cuda api_failures stop")
    if finding.file and finding.line and re.fullmatch(r"[^'\0-\x1f]+", finding.file):
        commands.append(f"break '{finding.file}':{finding.line}")
    elif re.fullmatch(r"[\w:]+", finding.kernel or ""):
        commands.append(f"break {finding.kernel}")
    return commands


def _command(sighting: Sighting, program: Program) -> list[str]:
    """Return the command of the test that showed the defect, or else that of its whole suite."""
    work = sighting.work
    test = work.tests.get(sighting.test or "")
    if not test and len(work.tests) == 1:
        (test,) = work.tests.values()
    if not test:
        return list(program.argv)
    return framework(program.kind).repeat(program, as_listed(test))


def debug(debugger: str, sighting: Sighting) -> None:
    """Run the debugger until the user leaves it."""
    program = with_switches(sighting.work)
    variables, argv = split_env(_command(sighting, program))
    env = environment_of(program, os.environ) | variables
    options = []
    for command in _preparations(sighting.finding):
        options += ["-ex", command]
    # Ctrl-C is the debugger's. An ignored signal, unlike a handler, would be passed on to it.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        subprocess.run([debugger, "-q", *options, "--args", *argv], cwd=program.cwd, env=env)
    finally:
        signal.signal(signal.SIGINT, before)
