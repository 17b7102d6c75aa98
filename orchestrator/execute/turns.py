"""Lets the sweeps of one machine take turns on a GPU, though each has a Ray of its own.

A GPU runs one sweep's processes at a time. So all that a scheduler measures there is its own, and
a test that needs an empty GPU gets one.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from cudasan_batch.orchestrator.schedule.scheduler import Scheduler

#: Handing over waits for batches of up to two minutes to end, so a turn is well over that.
TURN_SECONDS = 300

LOCK_DIRECTORY = "CUDASAN_LOCK_DIR"


class _Lock:
    """The kernel frees it when its holder dies. A directory, since any user may lock that."""

    def __init__(self, name: str) -> None:
        # Not under $TMPDIR, which CI runners set for each job.
        path = Path(os.environ.get(LOCK_DIRECTORY) or "/tmp", name)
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

    def is_another_sweeps(self) -> bool:
        free = self.take()
        self.release()
        return not free

    def close(self) -> None:
        os.close(self._descriptor)


def in_use(uuid: str) -> bool:
    """Whether another sweep has this GPU."""
    with contextlib.suppress(OSError), contextlib.closing(_Lock(f"cudasan-{uuid}")) as lock:
        return lock.is_another_sweeps()
    return False


class Turns:
    """Each GPU has a lock for the sweep that uses it, and one for the sweep that is next."""

    def __init__(self, uuids: Sequence[str], say: Callable[[str], None]) -> None:
        self._opened = contextlib.ExitStack()
        self._locks: dict[str, tuple[_Lock, _Lock]] = {}
        self._turn_ends = 0.0
        try:
            for uuid in sorted(uuids):
                self._locks[uuid] = self._open(uuid), self._open(f"{uuid}.next")
            taken = self._exchange(busy=(), has_work=True)
        except OSError as error:
            self.close()
            self._locks, taken = {}, []
            say(
                f"warning: other sweeps may use the same GPUs, since these cannot be locked"
                f" ({error}): set {LOCK_DIRECTORY} to a local directory that has flock"
            )
        for uuid in taken:
            say(f"{uuid} is in use by another sweep, so the two will take turns")
        self.began_with_all = not taken

    def _open(self, name: str) -> _Lock:
        return self._opened.enter_context(contextlib.closing(_Lock(f"cudasan-{name}")))

    def _exchange(self, busy: Collection[str], has_work: bool) -> list[str]:
        """Returns the GPUs on which nothing may start."""
        taken = []
        for uuid, (using, next_up) in self._locks.items():
            if using.held:
                if time.monotonic() > self._turn_ends and next_up.is_another_sweeps():
                    taken.append(uuid)
                    if uuid not in busy:
                        using.release()
            elif has_work and next_up.take() and using.take():
                next_up.release()
                # One clock for all, or two sweeps that need a pair might swap halves for ever.
                self._turn_ends = time.monotonic() + TURN_SECONDS
            else:
                taken.append(uuid)
                if not has_work:
                    next_up.release()
        return taken

    def apply(self, scheduler: Scheduler) -> bool:
        """Tells the scheduler which GPUs it may use. Returns whether it must wait for any."""
        if not self._locks:
            return False
        gpus = {gpu.worker.gpu.uuid: gpu for gpu in scheduler.gpus.values()}
        busy = [uuid for uuid, gpu in gpus.items() if gpu.batches]
        taken = self._exchange(busy, any(queue.next_need for queue in scheduler.queues.values()))
        for uuid, gpu in gpus.items():
            gpu.ours = uuid not in taken
        return not gpus.keys().isdisjoint(taken)

    def close(self) -> None:
        self._opened.close()
