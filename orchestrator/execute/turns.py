"""Lets the sweeps of one machine take turns on a GPU, though each has workers of its own.

A GPU runs one sweep's processes at a time. So all that a scheduler measures there is its own, and
a test that needs an empty GPU gets one.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from cudasan_batch.orchestrator.schedule.scheduler import Scheduler

#: Handing over waits for batches of up to two minutes to end, so a turn is well over that.
TURN_SECONDS = 300

LOCK_DIRECTORY = "CUDASAN_LOCK_DIR"


class _Lock:
    """A lock that the kernel frees when its holder dies.

    It is a lock on a directory, since any user may take that.
    """

    def __init__(self, name: str) -> None:
        # All sweeps must find it, so it is not under $TMPDIR, which CI runners set for each job.
        path = Path(os.environ.get(LOCK_DIRECTORY) or "/tmp", f"cudasan-{name}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            path.chmod(0o755)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.held = False

    def take(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.held = True
        return self.held

    def release(self) -> None:
        if self.held:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self.held = False

    def is_held_by_another(self) -> bool:
        free = self.take()
        self.release()
        return not free

    def close(self) -> None:
        os.close(self._descriptor)


def in_use(uuid: str) -> bool:
    """Return whether another sweep has this GPU."""
    with contextlib.suppress(OSError), contextlib.closing(_Lock(uuid)) as lock:
        return lock.is_held_by_another()
    return False


@dataclass(frozen=True)
class _GpuLocks:
    #: The sweep that uses the GPU holds this.
    using: _Lock
    #: The sweep whose turn is next holds this, so that no sweep takes back what it has handed over.
    waiting: _Lock


class Turns:
    def __init__(self, uuids: Sequence[str], say: Callable[[str], None]) -> None:
        self._opened = contextlib.ExitStack()
        self._locks: dict[str, _GpuLocks] = {}
        self._turn_ends = 0.0
        try:
            for uuid in sorted(uuids):
                self._locks[uuid] = _GpuLocks(self._open(uuid), self._open(f"{uuid}.next"))
            unavailable = self._take_turns(busy=(), has_work=True)
        except OSError as error:
            self.close()
            self._locks = {}
            unavailable = []
            say(
                f"note: other sweeps may use the same GPUs, since these cannot be locked"
                f" ({error}): set {LOCK_DIRECTORY} to a local directory that has flock"
            )
        for uuid in unavailable:
            say(f"{uuid} is in use by another sweep, so the two will take turns")
        self.began_with_all = not unavailable

    def _open(self, name: str) -> _Lock:
        return self._opened.enter_context(contextlib.closing(_Lock(name)))

    def _take_turns(self, busy: Collection[str], has_work: bool) -> list[str]:
        """Take and hand over GPUs. Returns the UUIDs of those on which nothing may start."""
        unavailable = []
        for uuid, locks in self._locks.items():
            if locks.using.held:
                is_ours = self._keep(locks, is_busy=uuid in busy)
            else:
                is_ours = self._acquire(locks, has_work=has_work)
            if not is_ours:
                unavailable.append(uuid)
        return unavailable

    def _keep(self, locks: _GpuLocks, *, is_busy: bool) -> bool:
        """Return whether our turn goes on. If not, the GPU is handed over once it is idle."""
        if time.monotonic() <= self._turn_ends or not locks.waiting.is_held_by_another():
            return True
        if not is_busy:
            locks.using.release()
        return False

    def _acquire(self, locks: _GpuLocks, *, has_work: bool) -> bool:
        """Wait in line for a GPU while there is work for it. Returns whether our turn has come."""
        if not has_work:
            locks.waiting.release()
            return False
        if not (locks.waiting.take() and locks.using.take()):
            return False
        locks.waiting.release()
        # All GPUs share one clock, or two sweeps that need a pair might swap halves for ever.
        self._turn_ends = time.monotonic() + TURN_SECONDS
        return True

    def apply(self, scheduler: Scheduler) -> bool:
        """Tell the scheduler which GPUs it may use. Returns whether it must wait for any."""
        if not self._locks:
            return False
        gpus = {gpu.worker.gpu.uuid: gpu for gpu in scheduler.gpus.values()}
        busy = [uuid for uuid, gpu in gpus.items() if gpu.batches]
        has_work = any(queue.next_need for queue in scheduler.queues.values())
        unavailable = self._take_turns(busy, has_work=has_work)
        scheduler.set_unavailable(unavailable)
        return any(uuid in unavailable for uuid in gpus)

    def close(self) -> None:
        self._opened.close()
