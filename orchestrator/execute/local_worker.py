"""Starts and polls a `Worker` for the local engine. Run as a program, it is a worker's process.

Every sweep waits for this module to load, so it imports nothing else of the orchestrator.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection

from cudasan_batch.workers.model.errors import GpuError, OptionError, SanitizerError
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.node.worker import Setup, Worker, WorkerUpdate

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Gone:
    """The worker has died, or could not be started on its GPU."""

    cause: str
    died: bool


Report = WorkerInfo | WorkerUpdate | Gone
Tell = Callable[[Report], None]


class PolledWorker:
    """A worker, and the thread that passes on its updates."""

    def __init__(self, worker: Worker, tell: Tell) -> None:
        self.worker = worker
        self._tell = tell
        self._is_closed = False
        tell(worker.info())
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        try:
            while not self._is_closed:
                self._tell(self.worker.poll(_POLL_SECONDS))
        except Exception as error:  # Otherwise the driver would wait for an update for ever.
            if not self._is_closed:
                self._tell(Gone(f"internal error: {error!r}", died=True))
                raise

    def call(self, method: str, *arguments: object) -> None:
        getattr(self.worker, method)(*arguments)

    def close(self) -> None:
        """End the worker's processes. The last poll is not waited for, and may fail."""
        self._is_closed = True
        self.worker.close()


def start_worker(setup: Setup, gpu: str, tell: Tell) -> PolledWorker | None:
    try:
        worker = Worker(setup, gpu, setup.environment or os.environ)
    except (GpuError, OptionError, SanitizerError) as error:
        tell(Gone(str(error), died=False))
        return None
    return PolledWorker(worker, tell)


def _serve(driver: Connection) -> None:
    """Carry out the driver's calls, until it sends None or is gone."""
    setup, gpu = driver.recv()
    worker = start_worker(setup, gpu, driver.send)
    if worker:
        with closing(worker):
            while call := driver.recv():
                worker.call(*call)


if __name__ == "__main__":
    gc.freeze()  # Otherwise Python walks every imported module at exit, while the driver waits.
    _serve(Connection(int(sys.argv[1])))
