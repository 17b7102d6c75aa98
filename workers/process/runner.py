"""Runs one batch under the sanitizer."""

import codecs
import contextlib
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.frameworks.base import TOKENS
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import framework, traits
from cudasan_batch.workers.model.attempt import Condition
from cudasan_batch.workers.model.test import Outcome, Program
from cudasan_batch.workers.sanitizer.flags import Sanitizer
from cudasan_batch.workers.sanitizer.notices import CAP_VARIABLE, DEFAULT_CAP
from cudasan_batch.workers.sanitizer.text import DEFAULT_PREFIX

from .batch import Batch, Ending, ProcessResult
from .launcher import Launcher, Process
from .libraries import ProcessLibraries
from .logs import CappedLog
from .monitor import PREFIX, OutputMonitor

#: Replaces the paths of a suite's copy, in its output, with the submitter's paths.
Restore = Callable[[bytes], bytes]

#: The longest wait for output, in seconds, before the time and the worker's wishes are checked.
_TICK = 0.1

#: How much of the command its log shows. A selection of tests can be very long.
_COMMAND_CHARS = 4_000

_HAZARD_CAP_FACTOR = 10
_HIGHEST_HAZARD_CAP = 2**31 - 1


def _follow(process: Process, monitor: OutputMonitor, log: CappedLog, restore: Restore) -> int:
    """Pass a process's output on until it exits or must stop, and return its exit status."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_on(data: bytes | None) -> None:
        output = None if data is None else restore(data)
        if output:
            log.write(output.replace(PREFIX.encode(), DEFAULT_PREFIX.encode()))
            monitor.parser.feed(decoder.decode(output))

    while not monitor.stopped:
        # This is asked before reading, so that all it wrote is read. The end of the pipe would not
        # do, since a daemon that it left may hold the pipe open.
        exited = process.exit_status() is not None
        if monitor.preempted and not exited:
            break
        data = process.read(0 if exited else _TICK)
        pass_on(data)
        if exited and not data:
            return process.end()
        monitor.check_time()
    pass_on(process.read(0))
    monitor.stop(Ending.PREEMPTED)
    status = process.end()
    pass_on(process.read(0))
    return status


def _hazard_cap(batch: Batch, stated: str | None) -> int:
    cap = int(stated) if stated and stated.isdecimal() else DEFAULT_CAP
    if Condition.HIGHER_HAZARD_CAP in batch.checks.conditions:
        return min(max(cap, DEFAULT_CAP) * _HAZARD_CAP_FACTOR, _HIGHEST_HAZARD_CAP)
    return cap


def _with_variables(
    program: Program, batch: Batch, gpus: Sequence[str], hazard_cap: int
) -> Program:
    env = {**program.env, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    if not batch.checks.reports_faults:
        # Such a tool says nothing of a device fault, but the driver's own log does.
        env.setdefault("CUDA_LOG_FILE", "stderr")
    if Condition.HIGHER_HAZARD_CAP in batch.checks.conditions:
        env[CAP_VARIABLE] = str(hazard_cap)
    return replace(program, env=env)


def run_batch(
    batch: Batch,
    monitor: OutputMonitor,
    sanitizer: Sanitizer,
    gpus: Sequence[str],
    launcher: Launcher,
    restore: Restore = bytes,
) -> ProcessResult:
    started = time.monotonic()
    checks = batch.checks
    inherited = launcher.environment
    adapter = framework(batch.program.kind)
    log = CappedLog(monitor.secrets.values, without_launches=checks.records_launches)
    with contextlib.ExitStack() as stack:
        try:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cudasan-")))
            if Trait.TAKES_TOKENS in traits(batch.program.kind):
                stack.enter_context(monitor.tokens.offered_at(scratch / TOKENS))
            libraries = ProcessLibraries(batch.program, checks, sanitizer, inherited, scratch)
            program = adapter.select(libraries.program, batch.tests, scratch)
            hazard_cap = _hazard_cap(batch, program.environment(inherited).get(CAP_VARIABLE))
            program = _with_variables(program, batch, gpus, hazard_cap)

            flags = sanitizer.flags(checks, libraries.kernel_exclusions)
            stream_flags = sanitizer.stream_flags(checks, PREFIX)
            argv = (*sanitizer.command, *flags, *stream_flags, *program.argv)
            command = monitor.secrets.mask(shlex.join(argv))[:_COMMAND_CHARS]
            log.write(restore(f"$ {command}\n".encode(errors="replace")))

            monitor.result.flags = tuple(flags)
            monitor.result.recorded_launches = checks.records_launches and sanitizer.dumps_launches
            monitor.parser.hazard_cap = hazard_cap
            monitor.uses_our_stream_order = libraries.uses_our_stream_order
            with launcher.start(replace(program, argv=argv)) as process:
                monitor.group = process.group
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
