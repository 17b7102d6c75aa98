"""The worker's side of one fork server, and of the process that it has forked.

The server itself is workers/python/hook/cudasan_fork_server.py. It and all of its processes run
under one sanitizer and write to one pipe, so it has only one process at a time.
"""

import codecs
import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from cudasan_batch.workers.frameworks.command import shell_output_after, shell_output_before
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.launches import Launch
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY
from cudasan_batch.workers.python.hook import cudasan_fork_output as words
from cudasan_batch.workers.python.report import REPORT_VARIABLE
from cudasan_batch.workers.sanitizer.notices import Notice, RecordCount
from cudasan_batch.workers.sanitizer.text import TextParser

from .batch import ForkEnding
from .launcher import Processes
from .monitor import PREFIX

_SERVER = os.path.join(PLUGIN_DIRECTORY, "cudasan_fork_server.py")
#: The server writes each such line at once, so a read never ends within one.
_SERVER_LINE = re.compile(rf"{words.MARK} (\S+) (.*)\n".encode())

#: A server that is not ready by then is given up for a plain start.
_IMPORT_SECONDS = 120
#: How long a killed process may take to end, or a sanitizer to print its summary.
_END_SECONDS = 8
_TICK = 0.02
#: The sanitizer may still print a killed process's last record this long after that has ended.
_LAST_RECORD_SECONDS = 0.25


class _LastWords:
    """Listens to what a sanitizer prints once its last process has ended."""

    def __init__(self) -> None:
        self.losses: list[str] = []

    def finding(self, finding: Finding, place: str | None) -> None:
        self.losses.append(f"a record of the kind {finding.record.kind}, after its process ended")

    def notice(self, notice: Notice, text: str, place: str | None) -> None:
        if notice.is_loss:
            self.losses.append(text)

    def output(self, line: str) -> None:
        pass

    def launch(self, launch: Launch, place: str | None) -> None:
        pass


def _members_of(session: int) -> set[psutil.Process]:
    """Return the processes of a session, and the descendants of its leader that have left it."""
    members = set()
    with contextlib.suppress(psutil.Error):
        members.update(psutil.Process(session).children(recursive=True))
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session:
                members.add(psutil.Process(pid))
    return members


class ForkServer:
    def __init__(
        self, processes: Processes, sanitized_python: Program, packages: Sequence[str]
    ) -> None:
        """Start it. Raises OSError if the sanitizer cannot be started."""
        self.packages = frozenset(packages)
        #: The records of all of its processes, which the sanitizer's summary will count.
        self.count = RecordCount()
        #: What it printed as it started. Its first process passes that on.
        self.first_output = b""
        #: Its own processes, with the sanitizer's.
        self._own: set[psutil.Process] = set()
        #: When one of its processes was last cut off. Such a one may have unprinted records.
        self.last_cut_off: float | None = None
        with contextlib.ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="cudasan-"))
            pipe = Path(directory, "requests")
            os.mkfifo(pipe)
            self._requests = stack.enter_context(open(pipe, "r+b", buffering=0))
            program = sanitized_python.with_arguments(_SERVER, str(pipe), *packages)
            # Each forked process has a report of its own.
            program = program.with_variables({REPORT_VARIABLE: os.devnull})
            self.sanitizer = stack.enter_context(processes.start(program))
            self._resources = stack.pop_all()

    def becomes_ready(self, is_cancelled: Callable[[], bool]) -> bool:
        """Wait for its imports, and tell whether it can fork."""
        deadline = time.monotonic() + _IMPORT_SECONDS
        while time.monotonic() < deadline and not is_cancelled():
            self.first_output += self.sanitizer.read(_TICK) or b""
            line = _SERVER_LINE.search(self.first_output)
            if line:
                self._own = _members_of(self.sanitizer.group)
                return line[1] == words.READY.encode()
            if self.sanitizer.exit_status() is not None:
                break
        return False

    def fork(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        self._requests.write(json.dumps([arguments, variables]).encode() + b"\n")

    def kill_forked(self) -> None:
        """Kill the forked process, and all that it has started."""
        for process in _members_of(self.sanitizer.group) - self._own:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def is_quiet(self) -> bool:
        """Tell whether it runs, and nothing has been printed since its last process ended."""
        last_record = (self.last_cut_off or 0) + _LAST_RECORD_SECONDS
        wait = max(0, last_record - time.monotonic())
        return not self.sanitizer.has_output(wait) and self.sanitizer.exit_status() is None

    def kill(self) -> None:
        self._resources.close()

    def end(self) -> list[str]:
        """Let its sanitizer end, and return what that says of defects that may have been missed."""
        last_words = _LastWords()
        with self._resources:
            if self.last_cut_off is not None:  # Its count would differ from ours.
                return []
            self._requests.close()
            parser = TextParser(last_words, PREFIX)
            parser.count = self.count
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            deadline = time.monotonic() + _END_SECONDS
            while time.monotonic() < deadline:
                exited = self.sanitizer.exit_status() is not None
                data = self.sanitizer.read(0 if exited else _TICK)
                if exited and not data:
                    break
                parser.feed(decoder.decode(data or b""))
            parser.close()
        return last_words.losses


class ForkedProcess:
    """A `Process` that a fork server starts. With `in_shell`, it prints what our shell would."""

    def __init__(
        self,
        server: ForkServer,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        *,
        in_shell: bool,
    ) -> None:
        self.group = server.sanitizer.group
        #: It is None while the process runs, and if it was killed or its sanitizer has died.
        self.ending: ForkEnding | None = None
        #: Whether the server has told of the process's end, and so could start another.
        self.is_over = False
        self._server = server
        self._in_shell = in_shell
        self._status: int | None = None
        self._used_cuda = False
        #: Whether some of its output may be missing, because it was killed or refused.
        self._is_cut_off = False
        self._unread = _SERVER_LINE.sub(b"", server.first_output)
        server.first_output = b""
        if in_shell:
            self._unread += shell_output_before()
        server.fork(arguments, variables)

    def has_output(self, wait: float) -> bool:
        return bool(self._unread) or (not self.is_over and self._server.sanitizer.has_output(wait))

    def read(self, wait: float) -> bytes | None:
        if not self._unread:
            self._receive(wait)
        data = self._unread
        self._unread = b""
        return data or None

    def exit_status(self) -> int | None:
        if self._status is None:
            return self._server.sanitizer.exit_status()
        return self._status

    def end(self) -> int:
        sanitizer = self._server.sanitizer
        if not self.is_over:
            self._is_cut_off = True
        deadline = time.monotonic() + _END_SECONDS
        self._server.kill_forked()
        while not self.is_over and sanitizer.exit_status() is None and time.monotonic() < deadline:
            self._receive(_TICK)
            self._server.kill_forked()  # It may only just have been forked.
        if self._is_cut_off:
            self._server.last_cut_off = time.monotonic()
        if self.is_over and self._status is not None:
            return self._status
        return sanitizer.end()

    def _receive(self, wait: float) -> None:
        if self.is_over:
            return
        data = self._server.sanitizer.read(wait) or b""
        position = 0
        for line in _SERVER_LINE.finditer(data):
            self._pass_on(data[position : line.start()])
            self._on_server_line(word=line[1].decode(errors="replace"), detail=line[2])
            position = line.end()
        self._pass_on(data[position:])

    def _pass_on(self, output: bytes) -> None:
        """Output after a refusal is dropped, since a test fails if its child is refused."""
        if self.ending is not ForkEnding.REFUSED:
            self._unread += output
        elif output:
            self._is_cut_off = True

    def _on_server_line(self, word: str, detail: bytes) -> None:
        match word:
            case words.USED_CUDA:
                self._used_cuda = True
            case words.REFUSED:
                self._pass_on(b"\ncudasan-batch cannot fork this process, since " + detail + b"\n")
                self.ending = ForkEnding.REFUSED
                self._status = 1
            case words.ENDED:
                self._on_ended(int(detail))

    def _on_ended(self, status: int) -> None:
        self.is_over = True
        self._status = status
        sanitizer_has_died = self._server.sanitizer.exit_status() is not None
        if self.ending or self._is_cut_off or sanitizer_has_died:
            return
        self.ending = ForkEnding.USED_CUDA if self._used_cuda else ForkEnding.NO_SIGN_OF_CUDA
        if self._in_shell:
            self._pass_on(shell_output_after(status))
            self._status = 0  # The shell itself would have ended well.
