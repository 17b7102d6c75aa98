"""Gets each suite's listing to the driver: from this machine, or from a node that has its files."""

import queue
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.node.worker import masked_listings
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.suites.files import FileState, file_state, with_libraries
from cudasan_batch.workers.suites.listing import Listing
from cudasan_batch.workers.suites.model import Source

from .executor import Executor, Joined, Left, Updated, WorkerEvent


def difference_from_ours(theirs: Mapping[str, FileState]) -> str | None:
    for path, state in with_libraries(theirs).items():
        if file_state(path, state).digest not in (None, state.digest):
            return f"{path} {'has other content' if state.digest else 'is missing'} there"
    return None


def was_rebuilt(path: str, files: Mapping[str, FileState]) -> bool:
    """For a file that a worker has found changed: whether it has changed here too."""
    listed = with_libraries(files)[path]
    return file_state(path, listed).digest not in (None, listed.digest)


#: How long a flawed listing waits for a node that can do better.
_GRACE_SECONDS = 15


class Lister:
    #: Whether every suite's listing has been taken.
    done = False
    #: Whether one is being made.
    busy = False

    def on_event(self, event: WorkerEvent) -> str | None:
        """Returns why that worker's node must be left out, if it must."""
        return None

    def take(self, wait: float = 0) -> list[Listing]:
        """The listings that have become ready. Raises NotFound."""
        raise NotImplementedError


class _LocalLister(Lister):
    def __init__(self, listings: Iterator[Listing], pool: ThreadPoolExecutor) -> None:
        self._ready: queue.SimpleQueue[Listing] = queue.SimpleQueue()
        self._job = pool.submit(lambda: list(map(self._ready.put, listings)))
        self.busy = True

    def take(self, wait: float = 0) -> list[Listing]:
        time.sleep(wait)
        if self._job.done():
            self._job.result()
            self.done, self.busy = True, False
        return [self._ready.get() for _ in range(self._ready.qsize())]


@contextmanager
def listing_here(sources: Sequence[Source], environment: Mapping[str, str]) -> Iterator[Lister]:
    with ThreadPoolExecutor(1) as pool, closing(Processes(environment)) as processes:
        yield _LocalLister(masked_listings(sources, processes), pool)


class ClusterLister(Lister):
    """One node lists at a time. What it cannot list, the next one tries."""

    def __init__(self, sources: Sequence[Source], executor: Executor) -> None:
        self._sources, self._executor = sources, executor
        self._nodes: dict[int, str] = {}
        self._tried: set[str] = set()
        self._lister: int | None = None
        self._ready: list[Listing] = []
        self._sound: set[int] = set()
        self._flawed: dict[int, Listing] = {}
        self._total = 0
        self._error: NotFound | None = None
        self._first_end = 0.0

    def on_event(self, event: WorkerEvent) -> str | None:
        match event:
            case Joined(id, _, node):
                self._nodes[id] = node
            case Left(id):
                self._nodes.pop(id, None)
                self._lister = None if id == self._lister else self._lister
            case Updated(id, update) if id == self._lister:
                for item in update.listings:
                    if not isinstance(item, Listing):
                        self._tried.add(self._nodes[id])
                        self._lister, self._error = None, self._error or item
                        self._first_end = self._first_end or time.monotonic()
                    elif fault := self._adopt(item):
                        return fault
        return None

    @property
    def _all_listed(self) -> bool:
        return 0 < self._total == len(self._sound)

    def _adopt(self, listing: Listing) -> str | None:
        if not self._sound and listing.total != self._total:
            self._total, self._flawed = listing.total, {}
        if listing.total != self._total:
            return "it has other suites than the node that listed first"
        if fault := difference_from_ours(listing.files):
            return fault
        if listing.unlisted:
            self._flawed.setdefault(listing.index, listing)
        elif listing.index not in self._sound:
            self._sound.add(listing.index)
            self._ready.append(listing)
        return None

    def take(self, wait: float = 0) -> list[Listing]:
        untried = [id for id, node in self._nodes.items() if node not in self._tried]
        waited = self._first_end and time.monotonic() - self._first_end > _GRACE_SECONDS
        if self._lister is None and not self._all_listed:
            if untried:
                self._lister = untried[0]
                self._executor.list_suites(self._lister, self._sources)
            elif self._tried and (waited or not self._executor.expecting):
                if self._error and not self._total:
                    raise self._error
                self._ready += [each for i, each in self._flawed.items() if i not in self._sound]
                self._sound |= self._flawed.keys()
        self.done = self._all_listed
        self.busy = not self.done and (self._lister is not None or bool(self._tried and not waited))
        ready, self._ready = self._ready, []
        return ready
