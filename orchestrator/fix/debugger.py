"""Hands a defect's test to cuda-gdb."""

import os
import re
import shutil
import signal
import subprocess

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.runs.command_line import split_env
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.process.launcher import environment_of


def locate_debugger() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    for directory in [None, *(f"{home}/bin" for home in homes if home)]:
        if found := shutil.which("cuda-gdb", path=directory):
            return os.path.abspath(found)
    raise UsageError("--gdb: cuda-gdb was not found on PATH or in a CUDA toolkit")


def _preparations(finding: FindingRow) -> list[str]:
    """cuda-gdb does not make the sanitizer's checks, so it has to be told where to stop."""
    commands = ["set breakpoint pending on"]
    if finding.kind == Kind.API_ERROR:
        commands.append("set cuda api_failures stop")
    if finding.file and finding.line and re.fullmatch(r"[^'\0-\x1f]+", finding.file):
        commands.append(f"break '{finding.file}':{finding.line}")
    elif re.fullmatch(r"[\w:]+", finding.kernel or ""):
        commands.append(f"break {finding.kernel}")
    return commands


def debug(debugger: str, finding: FindingRow, work: Work) -> None:
    """Returns when the user leaves it."""
    program = work.program
    test = work.tests.get(finding.test or "")
    if not test and len(work.tests) == 1:
        (test,) = work.tests.values()
    words = framework(program.kind).repeat(program, test) if test else list(program.argv)
    _, variables, argv = split_env(words)
    options = [word for command in _preparations(finding) for word in ("-ex", command)]
    env = environment_of(program, os.environ) | variables
    # Ctrl-C is the debugger's. An ignored signal, unlike a handler, would be passed on to it.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        subprocess.run([debugger, "-q", *options, "--args", *argv], cwd=program.cwd, env=env)
    finally:
        signal.signal(signal.SIGINT, before)
