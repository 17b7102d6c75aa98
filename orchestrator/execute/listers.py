"""Gets each suite's listing to the driver: from this machine, or from a node that has its files."""

import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.node.worker import masked_listings
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.suites.files import FileState, file_state, with_libraries
from cudasan_batch.workers.suites.listing import Listing
from cudasan_batch.workers.suites.model import Source

from .executor import Executor, Joined, Left, Updated, WorkerEvent

#: A suite that one node could not list waits this long for another node to join and try.
_GRACE_SECONDS = 15


def _differs_here(path: str, state: FileState) -> bool:
    """Return whether this machine has the file too, but with other content."""
    digest = file_state(path, state).digest
    return digest is not None and digest != state.digest


def _difference_from_ours(theirs: Mapping[str, FileState]) -> str | None:
    for path, state in with_libraries(theirs).items():
        if _differs_here(path, state):
            return f"{path} has other content there" if state.digest else f"{path} is missing there"
    return None


def was_rebuilt(path: str, files: Mapping[str, FileState]) -> bool:
    """Return whether a file that a worker has found changed has changed on this machine too."""
    return _differs_here(path, with_libraries(files)[path])


class Lister(ABC):
    #: Whether every suite's listing has been taken.
    done = False
    #: Whether a listing is being made.
    busy = False

    def on_event(self, event: WorkerEvent) -> str | None:
        """Take note of a worker's event. Returns why its node must be left out, if it must."""
        return None

    @abstractmethod
    def take(self, wait: float = 0) -> list[Listing]:
        """Return the listings that have become ready. Raises NotFound if a suite is missing."""


class _LocalLister(Lister):
    def __init__(self, listings: Iterator[Listing], pool: ThreadPoolExecutor) -> None:
        self._ready: queue.SimpleQueue[Listing] = queue.SimpleQueue()
        self._job = pool.submit(self._collect, listings)
        self.busy = True

    def _collect(self, listings: Iterator[Listing]) -> None:
        for listing in listings:
            self._ready.put(listing)

    def take(self, wait: float = 0) -> list[Listing]:
        time.sleep(wait)
        if self._job.done():
            self._job.result()  # This raises whatever the listing raised.
            self.done = True
            self.busy = False
        return [self._ready.get() for _ in range(self._ready.qsize())]


@contextmanager
def listing_here(sources: Sequence[Source], environment: Mapping[str, str]) -> Iterator[Lister]:
    with ThreadPoolExecutor(1) as pool, closing(Processes(environment)) as processes:
        yield _LocalLister(masked_listings(sources, processes), pool)


class ClusterLister(Lister):
    """Has one node list at a time. What that node cannot list, the next one tries."""

    def __init__(self, sources: Sequence[Source], executor: Executor) -> None:
        self._sources = sources
        self._executor = executor
        self._node_of_worker: dict[int, str] = {}
        self._tried_nodes: set[str] = set()
        self._listing_worker: int | None = None
        self._ready: list[Listing] = []
        #: How many candidates there are, and the indices of those that have been accepted whole.
        self._total = 0
        self._accepted: set[int] = set()
        #: For each candidate of which a part has been accepted, the worker that listed each suite.
        self._listed_by: dict[int, dict[str, int | None]] = {}
        #: The listings that failed, by index. They are accepted if no node does better.
        self._failed: dict[int, Listing] = {}
        self._first_error: NotFound | None = None
        self._grace_ends: float | None = None

    def on_event(self, event: WorkerEvent) -> str | None:
        match event:
            case Joined(id, _, node):
                self._node_of_worker[id] = node
            case Left(id):
                self._node_of_worker.pop(id, None)
                if id == self._listing_worker:
                    self._listing_worker = None
            case Updated(id, update) if id == self._listing_worker:
                for item in update.listings:
                    if not isinstance(item, Listing):
                        self._on_node_finished(id, error=item)
                    elif objection := self._on_listing(item):
                        return objection
        return None

    def _on_node_finished(self, worker: int, error: NotFound | None) -> None:
        self._tried_nodes.add(self._node_of_worker[worker])
        self._listing_worker = None
        self._first_error = self._first_error or error
        if self._grace_ends is None:
            self._grace_ends = time.monotonic() + _GRACE_SECONDS

    def _on_listing(self, listing: Listing) -> str | None:
        """Keep a listing, or return why its node must be left out."""
        if listing.total != self._total:
            if self._listed_by:
                return "it has other suites than the node that listed first"
            self._total = listing.total
            self._failed = {}
        if difference := _difference_from_ours(listing.files):
            return difference
        if listing.unlisted:
            self._failed.setdefault(listing.index, listing)
        else:
            self._accept(listing)
        return None

    def _accept(self, listing: Listing) -> None:
        """Pass a listing on, less the suites that a worker which has since left has listed."""
        if listing.index in self._accepted:
            return
        if listing.is_last:
            self._accepted.add(listing.index)
        listed_by = self._listed_by.setdefault(listing.index, {})
        worker = self._listing_worker
        for group in listing.groups:
            listed_by.setdefault(group.suite, worker)
        new = tuple(group for group in listing.groups if listed_by[group.suite] == worker)
        self._ready.append(replace(listing, groups=new))

    @property
    def _all_listed(self) -> bool:
        return self._total > 0 and len(self._accepted) == self._total

    @property
    def _in_grace_period(self) -> bool:
        return self._grace_ends is not None and time.monotonic() <= self._grace_ends

    def _try_next_node(self) -> None:
        """Ask a node that has not tried yet. If there is none to wait for, accept the failures."""
        for worker, node in self._node_of_worker.items():
            if node not in self._tried_nodes:
                self._listing_worker = worker
                self._executor.list_suites(worker, self._sources)
                return
        if not self._tried_nodes or (self._in_grace_period and self._executor.expecting):
            return
        if self._first_error and not self._total:
            raise self._first_error
        for listing in self._failed.values():
            self._accept(listing)

    def take(self, wait: float = 0) -> list[Listing]:
        if self._listing_worker is None and not self._all_listed:
            self._try_next_node()
        self.done = self._all_listed
        self.busy = not self.done and (self._listing_worker is not None or self._in_grace_period)
        ready = self._ready
        self._ready = []
        return ready
