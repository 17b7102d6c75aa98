"""Starts and ends processes so that none outlives its owner.

`Launcher` and `Process` are all that the runner knows. `Processes` implements them with subprocess.
"""

import contextlib
import os
import resource
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol

import psutil

from cudasan_batch.workers.model.attempt import Pools
from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY
from cudasan_batch.workers.python.switches import switches_for

from .rank_commands import launched

LISTING_TIMEOUT = 600

_OWNER_VARIABLE = "CUDASAN_OWNER"

#: The limit on file locks, which `resource` has no name for. guard.py says what it is used for.
_RLIMIT_LOCKS = 10

_READ_BYTES = 2**20

#: The seconds that are allowed between a closed pipe and the exit that usually follows it.
_PAUSE = 0.002


class Process(Protocol):
    @property
    def group(self) -> int:
        """The id of its process group, by which its memory is measured."""

    def has_output(self, wait: float) -> bool:
        """Tell whether a read would return at once, after waiting for that at most so long."""

    def read(self, wait: float) -> bytes | None:
        """Return more of its output and errors, which is empty once they have ended.

        Return None if nothing comes within `wait` seconds.
        """

    def exit_status(self) -> int | None:
        """Return None while it runs, and minus the signal's number if a signal has killed it."""

    def end(self) -> int:
        """Kill whatever is left of it, and return its exit status. Its output can still be read."""


class Launcher(Protocol):
    @property
    def environment(self) -> Mapping[str, str]:
        """The variables that its programs inherit."""

    def start(self, program: Program) -> contextlib.AbstractContextManager[Process]:
        """Run a program until the block ends. Raises OSError if it cannot be started."""


class _Subprocess:
    """A child process whose output goes to a pipe."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout
        self.group = child.pid
        self._child = child
        self._pipe = child.stdout.fileno()
        self._readable = select.poll()
        self._readable.register(self._pipe, select.POLLIN)

    def has_output(self, wait: float) -> bool:
        return bool(self._readable.poll(wait * 1000))

    def read(self, wait: float) -> bytes | None:
        if not self.has_output(wait):
            return None
        data = os.read(self._pipe, _READ_BYTES)
        if wait and not data:  # A closed pipe is always ready, so the caller would spin.
            time.sleep(_PAUSE)
        return data

    def exit_status(self) -> int | None:
        return self._child.poll()

    def end(self) -> int:
        _kill(self._child)
        return self._child.wait()


class Processes:
    """Starts child processes, and has a guard process kill them once their owner is gone.

    The guard also kills them after `heartbeat_timeout` seconds without a `heartbeat`.
    """

    def __init__(self, environment: Mapping[str, str], heartbeat_timeout: float = 0) -> None:
        self.environment = environment
        self._owner = 2**61 + secrets.randbits(61)
        self._groups: set[int] = set()
        #: The groups that only wait for work, and hold no GPU.
        self.idle_groups: set[int] = set()
        self._lock = threading.RLock()
        guard = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
        self._guard = subprocess.Popen(
            [*guard, _OWNER_VARIABLE, str(self._owner), str(heartbeat_timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    @property
    def _is_closed(self) -> bool:
        return self._guard.stdin is None or self._guard.stdin.closed

    @property
    def groups(self) -> list[int]:
        """The process groups that are at work."""
        with self._lock:
            return list(self._groups - self.idle_groups)

    def heartbeat(self) -> None:
        with self._lock:
            assert self._guard.stdin
            self._guard.stdin.write(" ".join(map(str, self._groups)).encode() + b"\n")

    @contextlib.contextmanager
    def start(self, program: Program) -> Iterator[Process]:
        with self._guarded(program, subprocess.PIPE, subprocess.STDOUT) as child:
            yield _Subprocess(child)

    @contextlib.contextmanager
    def _guarded(
        self, program: Program, output: int | IO[bytes], errors: int | IO[bytes]
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Run a program in a process group that the guard knows, until the block ends."""
        environment = environment_of(program, self.environment)
        environment[_OWNER_VARIABLE] = str(self._owner)
        with self._lock:
            if self._is_closed:
                raise InterruptedError("the run is ending")
            with _signals_unblocked():
                child = subprocess.Popen(
                    program.argv,
                    cwd=program.cwd,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    start_new_session=True,
                )
            with contextlib.suppress(OSError, ValueError):  # It may have ended already.
                resource.prlimit(child.pid, _RLIMIT_LOCKS, (self._owner, self._owner))
            self._groups.add(child.pid)
            self.heartbeat()
        with child:
            try:
                yield child
            finally:
                _kill(child)
                with self._lock:
                    self._groups.discard(child.pid)
                    self.idle_groups.discard(child.pid)

    def capture(self, program: Program) -> tuple[int, str, str]:
        """Run a program without the sanitizer, and return its exit status, output and errors."""
        # A library that is imported while tests are listed must not take most of a GPU.
        switches = switches_for(program, self.environment, Pools.KEPT, autotune=None)
        program = replace(program, env={**program.env, **switches.variables})
        if program.launcher:
            program = launched(program)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                with self._guarded(program, output, errors) as child:
                    status = child.wait(LISTING_TIMEOUT)
            except subprocess.TimeoutExpired:
                raise Unlistable(f"listing its tests took over {LISTING_TIMEOUT} s") from None
            except OSError as error:
                raise Unlistable(f"it cannot be started: {error.strerror}") from None
            output.seek(0)
            errors.seek(0)
            return (
                status,
                output.read().decode("utf-8-sig", "replace"),
                errors.read().decode(errors="replace"),
            )

    def close(self) -> None:
        """Have the guard kill everything, and wait until it has."""
        with self._lock:
            if not self._is_closed:
                self.heartbeat()
                self._guard.communicate()


@contextlib.contextmanager
def _signals_unblocked() -> Iterator[None]:
    """Ray blocks SIGINT in its workers, and a child would inherit that."""
    blocked = signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """End a process, its group, and the descendants that left the group, as MPI ranks do."""
    descendants = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    for each in descendants:
        with contextlib.suppress(psutil.Error):
            each.kill()


def environment_of(program: Program, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return a program's whole environment, in which Python finds our start-up hook."""
    # A set must have one order, or `test[case0]` may get other parameters in each process.
    environment = {"PYTHONHASHSEED": "0"} | program.environment(inherited)
    # Any program may start Python: a wrapper script does.
    paths = [PLUGIN_DIRECTORY, environment.get("PYTHONPATH")]
    return environment | {"PYTHONPATH": ":".join(filter(None, paths))}
