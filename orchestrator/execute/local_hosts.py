"""The two places where the local engine can keep a worker: a child process, or a thread."""

import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Protocol

from cudasan_batch.workers.node.worker import Setup

from . import local_worker
from .local_worker import Gone, Tell, start_worker

#: A process that has not ended this long after it was told to is killed.
_END_SECONDS = 5

_CAUSE_CHARS = 300


class Host(Protocol):
    def call(self, method: str, *arguments: object) -> None:
        """Call a method of the worker. Its answer is not waited for."""

    def end(self) -> None:
        """Have the worker end its processes, and then itself."""

    def kill(self) -> None:
        """End a worker that may not be listening."""

    def wait(self) -> None:
        """Wait until a worker that was ended or killed is gone."""


class ProcessHost:
    """Keeps a worker in a child process, which a test can kill without harm to the driver.

    The two talk over a pair of sockets that has no address. The child ends when the driver's
    socket closes, and its guard then ends the tests.
    """

    def __init__(self, setup: Setup, gpu: str, tell: Tell) -> None:
        self._tell = tell
        self._connection, childs_end = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  `_receive` closes it.
        with childs_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", local_worker.__name__, str(childs_end.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[childs_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                # A group of its own keeps the terminal's Ctrl-C away. It stays in our session, so
                # that Linux ends it if it is stopped when the driver dies.
                process_group=0,
            )
        # A thread sends these, since a frozen child would block whoever writes to it.
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(pickle.dumps((setup, gpu)))
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._sender.start()
        self._receiver.start()

    def call(self, method: str, *arguments: object) -> None:
        self._outbox.put(pickle.dumps((method, *arguments)))

    def end(self) -> None:
        self._outbox.put(None)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        self._receiver.join(_END_SECONDS)
        self.kill()

    def _send(self) -> None:
        with contextlib.suppress(OSError):  # The child has died, which `_receive` reports.
            while message := self._outbox.get():
                self._connection.send_bytes(message)
            self._connection.send(None)

    def _receive(self) -> None:
        with self._connection, self._output:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._tell(self._connection.recv())
            self._tell(Gone(self._cause_of_death(), died=True))
            self.end()
            self._sender.join()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status < 0:
            return f"its process died: {signal.strsignal(-status)}"
        self._output.seek(0)
        last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return last_line[:_CAUSE_CHARS] or f"its process exited with status {status}"


class ThreadHost:
    """Keeps a worker in the driver's process, so a test that kills the worker kills the driver."""

    def __init__(self, setup: Setup, gpu: str, tell: Tell) -> None:
        self.polled = start_worker(setup, gpu, tell)

    def call(self, method: str, *arguments: object) -> None:
        if self.polled:
            self.polled.call(method, *arguments)

    def end(self) -> None:
        if self.polled:
            self.polled.close()

    def kill(self) -> None:
        self.end()

    def wait(self) -> None:
        """There is nothing to wait for, since `end` returns once the processes are gone."""
