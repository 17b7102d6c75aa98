"""Keeps a worker's fork servers, so that a new Python process need not import its libraries.

A server's sanitizer prints its summary only when the server ends. So a sweep ends its servers
before it concludes, and fails if the summary counts records that were not seen.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.workers.frameworks.command import IN_SHELL
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.forking import (
    can_be_forked,
    packages_to_preload,
    with_interpreter,
)
from cudasan_batch.workers.python.overheads import Activity, Overhead

from .batch import Batch
from .fork_server import ForkedProcess, ForkServer
from .launcher import Process, Processes
from .monitor import OutputMonitor

#: Once no process has been forked for this long, each plain start ends an idle server.
_UNUSED_SECONDS = 10


@dataclass(frozen=True)
class _Setting:
    """What all processes of one server have in common."""

    #: The sanitizer, its flags and the interpreter.
    command: tuple[str, ...]
    cwd: str
    variables: frozenset[tuple[str, str | None]]


@dataclass(frozen=True)
class _Request:
    setting: _Setting
    packages: tuple[str, ...]
    #: The sanitizer and the interpreter, with all of the process's variables.
    sanitized_python: Program
    arguments: Sequence[str]
    #: The variables that name the process's own files.
    own_variables: Mapping[str, str]
    in_shell: bool

    def fits(self, setting: _Setting, packages: frozenset[str]) -> bool:
        return setting == self.setting and packages.issuperset(self.packages)


def _request_for(
    batch: Batch, sanitizer: Sequence[str], program: Program, scratch: Path
) -> _Request | None:
    in_shell = program.argv[: len(IN_SHELL)] == IN_SHELL
    argv = program.argv[len(IN_SHELL) :] if in_shell else program.argv
    argv = with_interpreter(argv)
    if not (batch.checks.can_share_a_sanitizer and can_be_forked(argv, program.cwd)):
        return None
    if program.launcher:
        return None
    packages = packages_to_preload(batch.files)
    if not packages:
        return None
    own = {name: value for name, value in program.env.items() if value and str(scratch) in value}
    shared = frozenset(each for each in program.env.items() if each[0] not in own)
    command = (*sanitizer, argv[0])
    return _Request(
        setting=_Setting(command, program.cwd, shared),
        packages=packages,
        sanitized_python=replace(program, argv=command),
        arguments=argv[1:],
        own_variables=own,
        in_shell=in_shell,
    )


class ForkServers:
    """There are never more servers than there have been processes at one time."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._lock = threading.Lock()
        #: The servers without a process. The first has been idle for longest.
        self._idle: dict[ForkServer, _Setting] = {}
        #: The servers that were started before any batch, and may still be importing.
        self._ahead: dict[ForkServer, _Setting] = {}
        #: How many servers have been started, and have not ended.
        self._running = 0
        self._losses: list[str] = []
        #: When a forked process last ended.
        self._last_fork = time.monotonic()
        #: The packages that cannot be imported before a fork, each with its setting.
        self._refused: set[tuple[_Setting, tuple[str, ...]]] = set()

    def start(
        self,
        batch: Batch,
        sanitizer: Sequence[str],
        program: Program,
        scratch: Path,
        monitor: OutputMonitor,
    ) -> contextlib.AbstractContextManager[Process] | None:
        """Fork a batch's process, as `Launcher.start` would start it. None means a plain start."""
        request = _request_for(batch, sanitizer, program, scratch)
        if not request or (request.setting, request.packages) in self._refused:
            if self._has_long_been_unused():
                self._make_room()
            return None
        server = self._take_idle(request) or self._new_server(request, monitor)
        return self._forked(server, request, monitor) if server else None

    def start_ahead(
        self, likely: Batch, sanitizer: Sequence[str], program: Program, scratch: Path
    ) -> None:
        """Start a server for a batch that is yet to come. A wrong guess costs an idle process."""
        request = _request_for(likely, sanitizer, program, scratch)
        if request:
            server = ForkServer(self._processes, request.sanitized_python, request.packages)
            self._processes.idle_groups.add(server.sanitizer.group)
            self._ahead[server] = request.setting

    def news(self) -> tuple[bool, list[str]]:
        """Return whether any server is left, and the losses that ended ones have newly told of."""
        with self._lock:
            losses = self._losses
            self._losses = []
            return self._running > 0, losses

    def end_idle(self) -> None:
        while self._make_room():
            pass

    def close(self) -> None:
        with self._lock:
            for servers in (self._idle, self._ahead):
                while servers:
                    server, _ = servers.popitem()
                    server.kill()

    def _has_long_been_unused(self) -> bool:
        return time.monotonic() - self._last_fork > _UNUSED_SECONDS

    def _make_room(self) -> bool:
        """End one server that has no process, and tell whether there was one."""
        if unused := self._take(self._ahead):
            unused.kill()
        elif idle := self._take(self._idle):
            self._end_in_background(idle)
        else:
            return False
        return True

    def _take(
        self, servers: dict[ForkServer, _Setting], request: _Request | None = None
    ) -> ForkServer | None:
        """Take out the first of these servers, or the first that can serve a request."""
        with self._lock:
            for server, setting in servers.items():
                if request is None or request.fits(setting, server.packages):
                    del servers[server]
                    return server
        return None

    @contextlib.contextmanager
    def _forked(
        self, server: ForkServer, request: _Request, monitor: OutputMonitor
    ) -> Iterator[Process]:
        monitor.result.forked = True
        process = ForkedProcess(
            server, request.arguments, request.own_variables, in_shell=request.in_shell
        )
        try:
            yield process
        finally:
            self._last_fork = time.monotonic()
            if process.ending:
                monitor.on_fork_ended(process.ending)
            server.count.include(monitor.parser.count)
            if not process.is_over:
                server.kill()
                self._on_ended([])
            elif monitor.parser.hazards:  # racecheck's cap may be for all of its processes.
                self._end_in_background(server)
            else:
                with self._lock:
                    self._processes.idle_groups.add(server.sanitizer.group)
                    self._idle[server] = request.setting

    def _take_idle(self, request: _Request) -> ForkServer | None:
        while server := self._take(self._idle, request):
            if server.is_quiet():
                self._processes.idle_groups.discard(server.sanitizer.group)
                return server
            self._end_in_background(server)
        return None

    def _new_server(self, request: _Request, monitor: OutputMonitor) -> ForkServer | None:
        began = time.monotonic()
        server = self._take(self._ahead, request)
        if not server:
            self._make_room()
            server = ForkServer(self._processes, request.sanitized_python, request.packages)
        self._processes.idle_groups.discard(server.sanitizer.group)
        monitor.group = server.sanitizer.group
        is_ready = server.becomes_ready(is_cancelled=lambda: monitor.preempted)
        monitor.clock.restart()
        importing = Overhead(Activity.IMPORTS, in_test=False, seconds=time.monotonic() - began)
        monitor.result.overheads.append(importing)
        if not is_ready:
            server.kill()
            if not monitor.preempted:
                self._refused.add((request.setting, request.packages))
            return None
        with self._lock:
            self._running += 1
        return server

    def _end_in_background(self, server: ForkServer) -> None:
        threading.Thread(target=lambda: self._on_ended(server.end()), daemon=True).start()

    def _on_ended(self, losses: Sequence[str]) -> None:
        with self._lock:
            self._running -= 1
            self._losses += losses
