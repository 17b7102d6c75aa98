"""The local engine: keeps a worker on each of this machine's GPUs, without Ray."""

import itertools
import queue
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.schedule.orders import Order
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.node.worker import Setup, WorkerUpdate
from cudasan_batch.workers.suites.model import Source

from .executor import MAX_START_FAILURES, Joined, Left, Updated, WorkerEvent, worker_call
from .local_hosts import Host
from .local_worker import Gone, Report, Tell


@dataclass
class _Worker:
    id: int
    gpu: str
    host: Host
    #: How many workers in a row have died on its GPU before they joined.
    start_failures: int
    #: This is None until it has joined.
    last_heard: float | None = None

    @property
    def name(self) -> str:
        return f"{socket.gethostname()} GPU {self.gpu}"


class LocalExecutor:
    can_grow = False
    sending_suites = False

    def __init__(
        self,
        setup: Setup,
        gpus: Sequence[str],
        new_host: Callable[[Setup, str, Tell], Host],
        node_timeout: float,
    ) -> None:
        self._setup = setup
        self.largest_node = len(gpus)
        self._new_host = new_host
        self._node_timeout = node_timeout
        self._ids = itertools.count()
        self._reports: queue.SimpleQueue[tuple[int, Report]] = queue.SimpleQueue()
        #: The workers that are starting or working. Reports from any other are dropped.
        self._workers: dict[int, _Worker] = {}
        self._hosts: list[Host] = []
        self._last_listened = time.monotonic()
        for gpu in gpus:
            self._start(gpu, start_failures=0)

    @property
    def expecting(self) -> bool:
        return any(worker.last_heard is None for worker in self._workers.values())

    def listen(self, timeout: float) -> list[WorkerEvent]:
        events = [
            self._on_report(self._workers[id], report)
            for id, report in self._take_reports(timeout)
            if id in self._workers
        ]
        return [*events, *self._lose_silent_workers()]

    def send(self, order: Order) -> None:
        self._workers[order.worker].host.call(*worker_call(order))

    def list_suites(self, id: int, sources: Sequence[Source]) -> None:
        self._workers[id].host.call("list_suites", sources)

    def retire(self, id: int) -> None:
        if worker := self._workers.pop(id, None):
            worker.host.end()

    def close(self) -> None:
        for id in list(self._workers):
            self.retire(id)
        for host in self._hosts:
            host.wait()

    def _start(self, gpu: str, start_failures: int) -> None:
        id = next(self._ids)
        host = self._new_host(self._setup, gpu, lambda report: self._reports.put((id, report)))
        self._hosts.append(host)
        self._workers[id] = _Worker(id, gpu, host, start_failures)

    def _take_reports(self, timeout: float) -> list[tuple[int, Report]]:
        """Wait for one report, and then take all that have come."""
        try:
            first = self._reports.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(self._reports.get() for _ in range(self._reports.qsize()))]

    def _on_report(self, worker: _Worker, report: Report) -> WorkerEvent:
        match report:
            case Gone(cause, died):
                return self._lose(worker, cause) if died else self._leave_out(worker, cause)
            case WorkerInfo():
                worker.last_heard = time.monotonic()
                info = replace(report, gpus_on_host=self.largest_node)
                return Joined(worker.id, worker.name, "here", info)
            case WorkerUpdate():
                if report.unfit:
                    return self._leave_out(worker, report.unfit)
                worker.last_heard = time.monotonic()
                return Updated(worker.id, report)

    def _leave_out(self, worker: _Worker, cause: str) -> Left:
        self.retire(worker.id)
        return Left(worker.id, worker.name, cause, died=False)

    def _lose(self, worker: _Worker, cause: str) -> Left:
        """Give up a worker that has died or hangs. Its replacement runs the canaries again."""
        del self._workers[worker.id]
        worker.host.kill()
        start_failures = worker.start_failures + 1 if worker.last_heard is None else 0
        if start_failures < MAX_START_FAILURES:
            self._start(worker.gpu, start_failures)
        return Left(worker.id, worker.name, cause, died=True)

    def _lose_silent_workers(self) -> list[Left]:
        now = time.monotonic()
        driver_stood_still = now - self._last_listened > self._node_timeout / 2
        self._last_listened = now
        lost = []
        for worker in list(self._workers.values()):
            if worker.last_heard is None:
                continue
            if driver_stood_still:  # The worker may have been suspended with it.
                worker.last_heard = now
            elif now - worker.last_heard > self._node_timeout:
                lost.append(self._lose(worker, f"no answer for {self._node_timeout:g} s"))
        return lost
