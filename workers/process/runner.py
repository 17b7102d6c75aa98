"""Runs one batch under the sanitizer."""

import codecs
import contextlib
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cudasan_batch.workers.frameworks.base import OPEN_ENDED, TOKENS
from cudasan_batch.workers.frameworks.registry import framework, takes_tokens
from cudasan_batch.workers.model.attempt import Condition
from cudasan_batch.workers.model.gpu import DRIVER_LOG_VARIABLE
from cudasan_batch.workers.model.test import Outcome, Program, Test
from cudasan_batch.workers.python.hook.cudasan_driver import NO_WAIT_VARIABLE
from cudasan_batch.workers.python.hook.cudasan_options import ALL_FILES_VARIABLE
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import Sanitizer
from cudasan_batch.workers.sanitizer.notices import CAP_VARIABLE, DEFAULT_CAP
from cudasan_batch.workers.sanitizer.text import DEFAULT_PREFIX
from cudasan_batch.workers.vary.modes import watching

from .arguments import LaunchFinder
from .batch import Batch, Ending, ProcessResult
from .forks import ForkServers
from .launcher import Launcher, Process
from .libraries import ProcessLibraries
from .logs import CappedLog
from .monitor import PREFIX, OutputMonitor
from .rank import GPUS_VARIABLE
from .rank_commands import launched
from .ranks import Job

#: Replaces the paths of a suite's copy, in its output, with the submitter's paths.
Restore = Callable[[bytes], bytes]

#: The longest wait for output, in seconds, before the time and the worker's wishes are checked.
_TICK = 0.1

#: How much of the command its log shows. A selection of tests can be very long.
_COMMAND_CHARS = 4_000

_HAZARD_CAP_FACTOR = 10
_HIGHEST_HAZARD_CAP = 2**31 - 1


def _as_logged(output: bytes) -> bytes:
    return output.replace(PREFIX.encode(), DEFAULT_PREFIX.encode())


class _Output:
    """Passes a process's output to its monitor, and keeps the log and the time of each part."""

    def __init__(self, batch: Batch, monitor: OutputMonitor, restore: Restore) -> None:
        self._monitor = monitor
        self._restore = restore
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._new_log = partial(
            CappedLog, monitor.secrets.values, without_launches=batch.checks.records_launches
        )
        self._log = self._new_log()
        self._heading = b""
        self._part_began = time.monotonic()

    def begin(self, argv: Sequence[str]) -> None:
        command = self._monitor.secrets.mask(shlex.join(argv))[:_COMMAND_CHARS]
        self._heading = self._restore(f"$ {command}\n".encode(errors="replace"))
        self._log.write(self._heading)

    def record(self, data: bytes) -> bytes:
        """Put output in the log, and return it as it is to be parsed."""
        output = self._restore(data)
        self._log.write(_as_logged(output))
        return output

    def pass_on(self, data: bytes | None) -> Iterator[ProcessResult]:
        """Read more output, and yield the part of the result that it completes, if any."""
        output = None if data is None else self.record(data)
        if not output:
            return
        self._monitor.parser.feed(self._decoder.decode(output))
        while self._monitor.parts.ready:
            yield self.completed(self._monitor.parts.ready.popleft())
            self._log = self._new_log()
            # The next part began within this output.
            self._log.write(self._heading + _as_logged(output))

    def completed(self, result: ProcessResult) -> ProcessResult:
        now = time.monotonic()
        result.seconds = now - self._part_began
        result.log = self._log.gzipped()
        self._part_began = now
        return result


def _follow(process: Process, monitor: OutputMonitor, output: _Output) -> Iterator[ProcessResult]:
    """Pass a process's output on until it has exited or is killed. Yields its result's parts."""
    while not monitor.stopped:
        # This is asked before reading, so that all it wrote is read. The end of the pipe would not
        # do, since a daemon that it left may hold the pipe open.
        exited = process.exit_status() is not None
        if monitor.preempted and not exited:
            break
        data = process.read(0 if exited else _TICK)
        yield from output.pass_on(data)
        if exited and not data:
            return
        monitor.check_time()
    yield from output.pass_on(process.read(0))
    monitor.stop(Ending.PREEMPTED)
    process.end()
    yield from output.pass_on(process.read(0))


def _hazard_cap(batch: Batch, stated: str | None) -> int:
    cap = int(stated) if stated and stated.isdecimal() else DEFAULT_CAP
    if Condition.HIGHER_HAZARD_CAP in batch.checks.conditions:
        return min(max(cap, DEFAULT_CAP) * _HAZARD_CAP_FACTOR, _HIGHEST_HAZARD_CAP)
    return cap


def _with_variables(
    program: Program, batch: Batch, gpus: Sequence[str], hazard_cap: int
) -> Program:
    env = {**program.env, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    if program.launcher:
        env[GPUS_VARIABLE] = ",".join(gpus)
    if not batch.checks.reports_faults:
        # Such a tool says nothing of a device fault, but the driver's own log does.
        env.setdefault(DRIVER_LOG_VARIABLE, "stderr")
    if Condition.HIGHER_HAZARD_CAP in batch.checks.conditions:
        env[CAP_VARIABLE] = str(hazard_cap)
    if Condition.NO_GPU_WAIT in batch.checks.conditions:
        env[NO_WAIT_VARIABLE] = "1"
    if Condition.ALL_FILES in batch.checks.conditions:
        env[ALL_FILES_VARIABLE] = "1"
    return replace(program, env=env)


def _sanitizer_command(
    sanitizer: Sanitizer, checks: Checks, flags: Sequence[str]
) -> tuple[str, ...]:
    """Return the words that go before a program's own."""
    if not checks.is_sanitized:
        return ()
    return (*sanitizer.command, *flags, *sanitizer.stream_flags(checks, PREFIX))


def _run_job(
    batch: Batch,
    program: Program,
    monitor: OutputMonitor,
    output: _Output,
    launcher: Launcher,
    scratch: Path,
) -> ProcessResult:
    """Have a program's launcher start its ranks. Its `argv` begins with the sanitizer."""
    pipes = scratch / "ranks"
    pipes.mkdir()
    with launcher.start(launched(program, str(pipes))) as process:
        monitor.group = process.group
        return Job(batch, monitor, pipes, output.record).run(process)


def start_server_ahead(
    likely: Batch, sanitizer: Sanitizer, gpu: str, launcher: Launcher, forks: ForkServers
) -> None:
    """Start the fork server that `run_batch` would start for a batch like this one."""
    checks = likely.checks
    with tempfile.TemporaryDirectory(prefix="cudasan-") as directory:
        scratch = Path(directory)
        inherited = launcher.environment
        libraries = ProcessLibraries(likely.program, checks, sanitizer, inherited, scratch)
        program = framework(likely.program.kind).select(libraries.program, likely.tests, scratch)
        program = _with_variables(program, likely, [gpu], DEFAULT_CAP)
        flags = sanitizer.flags(checks, libraries.kernel_exclusions)
        forks.start_ahead(likely, _sanitizer_command(sanitizer, checks, flags), program, scratch)


def run_batch(
    batch: Batch,
    monitor: OutputMonitor,
    sanitizer: Sanitizer,
    gpus: Sequence[str],
    launcher: Launcher,
    restore: Restore = bytes,
    forks: ForkServers | None = None,
) -> Iterator[ProcessResult]:
    """Run one process, and yield its result. Only an open-ended batch gives several parts."""
    checks = batch.checks
    inherited = launcher.environment
    adapter = framework(batch.program.kind)
    output = _Output(batch, monitor, restore)
    with contextlib.ExitStack() as stack:
        try:
            for file in batch.program.awaited_files:
                Path(batch.program.cwd, file).stat()
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cudasan-")))
            libraries = ProcessLibraries(batch.program, checks, sanitizer, inherited, scratch)

            def select(tests: Sequence[Test]) -> Program:
                return adapter.select(libraries.program, tests, scratch)

            if takes_tokens(batch.program):
                stack.enter_context(monitor.tokens.offered_at(scratch / TOKENS, select))
            if batch.is_open_ended:
                (scratch / OPEN_ENDED).touch()
            program = select(batch.tests)
            hazard_cap = _hazard_cap(batch, program.environment(inherited).get(CAP_VARIABLE))
            program = _with_variables(program, batch, gpus, hazard_cap)

            flags = sanitizer.flags(checks, libraries.kernel_exclusions)
            sanitized = _sanitizer_command(sanitizer, checks, flags)
            argv = (*sanitized, *program.argv)
            output.begin((*program.launcher, *argv))

            monitor.result.flags = tuple(flags)
            monitor.result.recorded_launches = checks.records_launches and sanitizer.dumps_launches
            monitor.parser.hazard_cap = hazard_cap
            monitor.launch_finder = LaunchFinder(scratch, checks.padding)
            monitor.clock.compiling_since = libraries.compiling_since
            monitor.uses_our_stream_order = libraries.uses_our_stream_order
            if checks.vary:
                watch = stack.enter_context(watching(checks.vary, monitor, scratch, checks.timeout))
                monitor.watch = watch
                monitor.parser.on_launch_lines = watch.on_launch
            fork = forks and forks.start(batch, sanitized, program, scratch, monitor)
            program = replace(program, argv=argv)
            if program.launcher:
                result = _run_job(batch, program, monitor, output, launcher, scratch)
            else:
                with fork or launcher.start(program) as process:
                    monitor.group = process.group
                    for part in _follow(process, monitor, output):
                        libraries.add_to(part)
                        yield part
                    status = process.end()
                result = monitor.finish(status)
        except OSError as error:
            monitor.abort(Outcome.NOT_RUN, f"the process could not be started: {error}")
            result = monitor.finish(0)
        else:
            libraries.add_to(result)
    yield output.completed(result)
