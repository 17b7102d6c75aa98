"""Runs one batch under the sanitizer."""

import codecs
import contextlib
import os
import select
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.frameworks.base import TOKENS
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.attempt import Condition
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.flags import Sanitizer
from cudasan_batch.workers.sanitizer.notices import CAP_VARIABLE, DEFAULT_CAP
from cudasan_batch.workers.sanitizer.text import DEFAULT_PREFIX

from .batch import Batch, Ending, ProcessResult
from .launcher import Processes, kill
from .libraries import ProcessLibraries
from .logs import CappedLog
from .monitor import PREFIX, OutputMonitor

#: Gives the output of a suite's copy the submitter's paths.
Restore = Callable[[bytes], bytes]

_TICK = 0.1
#: How much of the command its log shows. A selection of tests can be very long.
_COMMAND_CHARS = 4_000

#: Between a closed pipe and the exit that follows it.
_PAUSE = 0.002

_HAZARD_CAP_FACTOR, _HIGHEST_HAZARD_CAP = 10, 2**31 - 1


def _follow(
    process: "subprocess.Popen[bytes]", monitor: OutputMonitor, log: CappedLog, restore: Restore
) -> int:
    assert process.stdout
    pipe = process.stdout.fileno()
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(wait: float) -> bytes | None:
        data = os.read(pipe, 2**20) if readable.poll(wait * 1000) else None
        if data is not None and (output := restore(data)):
            log.write(output.replace(PREFIX.encode(), DEFAULT_PREFIX.encode()))
            monitor.parser.feed(decoder.decode(output))
        return data

    while not monitor.stopped:
        # Asked first, so that all it wrote is read. A daemon that it left may hold the pipe open.
        exited = process.poll() is not None
        if monitor.preempted and not exited:
            break
        data = read(0 if exited else _TICK)
        if exited and not data:
            kill(process)
            return process.wait()
        if time.monotonic() > monitor.deadline:
            monitor.time_out()
        elif data == b"":
            time.sleep(_PAUSE)
    read(0)
    monitor.stop(Ending.PREEMPTED)
    kill(process)
    read(0)
    return process.wait()


def _hazard_cap(batch: Batch, stated: str | None) -> int:
    cap = int(stated) if stated and stated.isdecimal() else DEFAULT_CAP
    if Condition.HIGHER_HAZARD_CAP in batch.checks.conditions:
        return min(max(cap, DEFAULT_CAP) * _HAZARD_CAP_FACTOR, _HIGHEST_HAZARD_CAP)
    return cap


def _variables(
    batch: Batch, gpus: Sequence[str], stated: Container[str], hazard_cap: int
) -> dict[str, str]:
    ours = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    if not batch.checks.reports_faults and "CUDA_LOG_FILE" not in stated:
        # These tools say nothing of a device fault, but the driver's own log does.
        ours["CUDA_LOG_FILE"] = "stderr"
    if Condition.HIGHER_HAZARD_CAP in batch.checks.conditions:
        ours[CAP_VARIABLE] = str(hazard_cap)
    return ours


def run_batch(
    batch: Batch,
    monitor: OutputMonitor,
    sanitizer: Sanitizer,
    gpus: Sequence[str],
    processes: Processes,
    restore: Restore = bytes,
) -> ProcessResult:
    started = time.monotonic()
    checks = batch.checks
    log = CappedLog(monitor.secrets.values, without_launches=checks.records_launches)
    runner = framework(batch.program.kind)
    with contextlib.ExitStack() as stack:
        try:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cudasan-")))
            inherited = processes.environment
            libraries = ProcessLibraries(batch.program, checks, sanitizer, inherited, scratch)
            monitor.uses_our_stream_order = libraries.uses_our_stream_order
            flags = sanitizer.flags(checks, libraries.kernel_exclusions)
            monitor.result.flags = tuple(flags)
            if runner.takes_tokens:
                stack.enter_context(monitor.tokens.offered_at(scratch / TOKENS))
            program = runner.select(libraries.program, batch.tests, scratch)
            cap = _hazard_cap(batch, program.environment(inherited).get(CAP_VARIABLE))
            monitor.parser.hazard_cap = cap
            env = {**program.env, **_variables(batch, gpus, program.env, cap)}
            reporting = sanitizer.stream_flags(checks, PREFIX)
            argv = [*sanitizer.command, *flags, *reporting, *program.argv]
            log.write(restore(f"$ {shlex.join(argv)[:_COMMAND_CHARS]}\n".encode(errors="replace")))
            pipes = subprocess.PIPE, subprocess.STDOUT
            with processes.started(argv, replace(program, env=env), *pipes) as process:
                monitor.group = process.pid
                status = _follow(process, monitor, log, restore)
        except OSError as error:
            monitor.abort(Outcome.NOT_RUN, f"the process could not be started: {error}")
            result = monitor.finish(0)
        else:
            result = monitor.finish(status)
            libraries.add_to(result)
    result.seconds = time.monotonic() - started
    result.log = log.gzipped()
    return result
