"""Starts and ends processes so that none outlives its owner."""

import contextlib
import os
import resource
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil

from cudasan_batch.workers.model.attempt import Pools
from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY
from cudasan_batch.workers.python.switches import switches_for

LISTING_TIMEOUT = 600

_OWNER_VARIABLE = "CUDASAN_OWNER"

_RLIMIT_LOCKS = 10


class Processes:
    """Everything is also killed after `heartbeat_timeout` seconds without a `heartbeat`."""

    def __init__(self, environment: Mapping[str, str], heartbeat_timeout: float = 0) -> None:
        self.environment = environment
        self._owner = 2**61 + secrets.randbits(61)
        self._groups: set[int] = set()
        self._lock = threading.RLock()
        guard = str(Path(__file__).with_name("guard.py"))
        self._guard = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                guard,
                _OWNER_VARIABLE,
                str(self._owner),
                str(heartbeat_timeout),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    @property
    def groups(self) -> list[int]:
        with self._lock:
            return list(self._groups)

    def heartbeat(self) -> None:
        with self._lock:
            assert self._guard.stdin
            self._guard.stdin.write(" ".join(map(str, self._groups)).encode() + b"\n")

    @contextlib.contextmanager
    def started(
        self,
        argv: Sequence[str],
        program: Program,
        output: int | IO[bytes],
        errors: int | IO[bytes],
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Run `argv` in the program's directory and environment, until the block ends."""
        # Ray blocks SIGINT in its workers, and a child would inherit that.
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, [])
        with self._lock:
            try:
                if self._guard.stdin is None or self._guard.stdin.closed:
                    raise InterruptedError("the run is ending")
                process = subprocess.Popen(
                    argv,
                    cwd=program.cwd,
                    env={
                        **environment_of(program, self.environment),
                        _OWNER_VARIABLE: str(self._owner),
                    },
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    start_new_session=True,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            with contextlib.suppress(OSError, ValueError):  # It may have ended already.
                resource.prlimit(process.pid, _RLIMIT_LOCKS, (self._owner, self._owner))
            self._groups.add(process.pid)
            self.heartbeat()
        with process:
            try:
                yield process
            finally:
                kill(process)
                with self._lock:
                    self._groups.discard(process.pid)

    def capture(self, program: Program) -> tuple[int, str, str]:
        """Run a program without the sanitizer, and return its exit status, output and errors."""
        # A library that is imported while tests are listed must not take most of a GPU.
        switches = switches_for(program, self.environment, Pools.KEPT, autotune=None)
        program = replace(program, env={**program.env, **switches.variables})
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                with self.started(program.argv, program, output, errors) as process:
                    status = process.wait(LISTING_TIMEOUT)
            except subprocess.TimeoutExpired:
                raise Unlistable(f"listing its tests took over {LISTING_TIMEOUT} s") from None
            except OSError as error:
                raise Unlistable(f"it cannot be started: {error.strerror}") from None
            output.seek(0)
            errors.seek(0)
            return (
                status,
                output.read().decode(errors="replace"),
                errors.read().decode(errors="replace"),
            )

    def close(self) -> None:
        """Returns once the guard has killed everything."""
        with self._lock:
            if self._guard.stdin and not self._guard.stdin.closed:
                self.heartbeat()
                self._guard.communicate()


def kill(process: "subprocess.Popen[bytes]") -> None:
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
    environment = program.environment(inherited)
    # Any program may start Python: a wrapper script does.
    paths = [PLUGIN_DIRECTORY, environment.get("PYTHONPATH")]
    return environment | {"PYTHONPATH": ":".join(filter(None, paths))}
