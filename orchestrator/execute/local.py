"""Runs this machine's workers in the driver's own process, which spares the start of Ray.

Nothing replaces a worker here, so a test that kills its worker kills the driver.
"""

import os
import queue
import socket
import threading
from collections.abc import Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.schedule.scheduler import Order
from cudasan_batch.workers.model.errors import GpuError, OptionError, SanitizerError
from cudasan_batch.workers.node.worker import Setup, Worker
from cudasan_batch.workers.suites.model import Source

from .executor import Joined, Left, Updated, WorkerEvent, worker_call

_POLL_SECONDS = 0.1


class InProcessExecutor:
    can_grow = False
    sending_suites = False

    def __init__(self, setup: Setup, gpus: Sequence[str]) -> None:
        self._events: queue.SimpleQueue[WorkerEvent] = queue.SimpleQueue()
        self._workers: dict[int, Worker] = {}
        self._threads: list[threading.Thread] = []
        self.expecting = True
        for id, gpu in enumerate(gpus):
            self._start_worker(id, gpu, setup, gpus_on_host=len(gpus))

    def _start_worker(self, id: int, gpu: str, setup: Setup, gpus_on_host: int) -> None:
        name = f"{socket.gethostname()} GPU {gpu}"
        try:
            worker = Worker(setup, gpu, setup.environment or os.environ)
        except (GpuError, OptionError, SanitizerError) as error:
            self._events.put(Left(id, name, str(error), died=False))
            return
        self._workers[id] = worker
        info = replace(worker.info(), gpus_on_host=gpus_on_host)
        self._events.put(Joined(id, name, "here", info))
        thread = threading.Thread(target=self._poll, args=(id, name, worker))
        self._threads.append(thread)
        thread.start()

    def _poll(self, id: int, name: str, worker: Worker) -> None:
        try:
            while id in self._workers:
                update = worker.poll(_POLL_SECONDS)
                if update.unfit:
                    self._events.put(Left(id, name, update.unfit, died=False))
                    return
                self._events.put(Updated(id, update))
        finally:
            worker.close()

    def listen(self, timeout: float) -> list[WorkerEvent]:
        self.expecting = False
        try:
            events = [self._events.get(timeout=timeout)]
        except queue.Empty:
            return []
        return events + [self._events.get() for _ in range(self._events.qsize())]

    def send(self, order: Order) -> None:
        method, *arguments = worker_call(order)
        getattr(self._workers[order.worker], method)(*arguments)

    def list_suites(self, id: int, sources: Sequence[Source]) -> None:
        self._workers[id].list_suites(sources)

    def retire(self, id: int) -> None:
        del self._workers[id]

    def close(self) -> None:
        self._workers.clear()
        for thread in self._threads:
            thread.join()
