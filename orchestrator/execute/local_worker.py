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

#: A worker that is told to end does so after its current poll, and the driver waits for that.
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Gone:
    """The worker has died, or could not be started on its GPU."""

    cause: str
    died: bool


Report = WorkerInfo | WorkerUpdate | Gone
Tell = Callable[[Report], None]


def start_worker(setup: Setup, gpu: str, tell: Tell) -> Worker | None:
    try:
        worker = Worker(setup, gpu, setup.environment or os.environ)
    except (GpuError, OptionError, SanitizerError) as error:
        tell(Gone(str(error), died=False))
        return None
    tell(worker.info())
    return worker


def poll_until(ended: threading.Event, worker: Worker, tell: Tell) -> None:
    while not ended.is_set():
        tell(worker.poll(_POLL_SECONDS))


def _obey(driver: Connection, worker: Worker, ended: threading.Event) -> None:
    """Carry out the driver's calls, until it sends None or is gone."""
    try:
        while call := driver.recv():
            method, *arguments = call
            getattr(worker, method)(*arguments)
    finally:
        ended.set()


def _serve(driver: Connection) -> None:
    setup, gpu = driver.recv()
    worker = start_worker(setup, gpu, driver.send)
    if not worker:
        return
    ended = threading.Event()
    threading.Thread(target=_obey, args=(driver, worker, ended), daemon=True).start()
    with closing(worker):
        poll_until(ended, worker, driver.send)


if __name__ == "__main__":
    gc.freeze()  # Otherwise Python walks every imported module at exit, while the driver waits.
    _serve(Connection(int(sys.argv[1])))
