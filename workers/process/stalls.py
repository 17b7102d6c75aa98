"""Notices a Python process whose threads are deadlocked on the interpreter's lock.

The sanitizer takes that lock within CUDA calls, to save Python's stack. One thread may then hold
the lock of PyTorch's allocator and wait for Python's, while another does the opposite. Without its
pool, the allocator makes such a call for every tensor.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

#: A test is first looked at after this long, and then this often.
_INTERVAL_SECONDS = 1.0
_STALLED_INTERVALS = 3
#: A thread that waits for Python's lock wakes every 5 ms. One that polls is seldom that quick.
_WAKES_PER_SECOND = 110
#: Those wakes take next to none of a core.
_BUSY_SHARE = 0.1


@dataclass(frozen=True)
class _Sample:
    moment: float
    cpu_seconds: float
    #: How often each thread that now waits for a lock has gone to sleep, by its id.
    sleeps: dict[int, int]


def _sample(root: int, now: float) -> _Sample:
    cpu_seconds = 0.0
    sleeps = {}
    with contextlib.suppress(psutil.Error, OSError):
        for process in psutil.Process(root).children(recursive=True):
            times = process.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            for thread in process.threads():
                if "futex" in Path(f"/proc/{thread.id}/wchan").read_text():
                    sleeps[thread.id] = psutil.Process(thread.id).num_ctx_switches().voluntary
    return _Sample(now, cpu_seconds, sleeps)


def _is_stalled(earlier: _Sample, later: _Sample) -> bool:
    seconds = later.moment - earlier.moment
    is_idle = later.cpu_seconds - earlier.cpu_seconds < _BUSY_SHARE * seconds
    waiting = earlier.sleeps.keys() & later.sleeps.keys()
    wakes = (later.sleeps[thread] - earlier.sleeps[thread] for thread in waiting)
    return is_idle and max(wakes, default=0) > _WAKES_PER_SECOND * seconds


class StallWatch:
    """Watches one test, or the time between two tests."""

    def __init__(self) -> None:
        self._last: _Sample | None = None
        self._stalled_intervals = 0

    def sees_deadlock(self, root: int, seconds: float) -> bool:
        """Look at the descendants of a process, whose test has run for this many seconds."""
        if seconds - (self._last.moment if self._last else 0) >= _INTERVAL_SECONDS:
            sample = _sample(root, seconds)
            is_stalled = self._last is not None and _is_stalled(self._last, sample)
            self._stalled_intervals = self._stalled_intervals + 1 if is_stalled else 0
            self._last = sample
        return self._stalled_intervals >= _STALLED_INTERVALS
