"""Lends the machine's spare cores to threads that compile kernels.

All processes of the machine borrow from one list of cores. A process may take only as many of the
first ones as are spare, so together they never take more than that.
"""

from __future__ import annotations

import os
from time import CLOCK_MONOTONIC, clock_gettime, thread_time

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Iterator

#: How many cores the sweep may use on this machine.
CORES_VARIABLE = "CUDASAN_COMPILE_CORES"
#: The directories of the control groups that may limit the sweep's memory, as in PATH.
CGROUPS_VARIABLE = "CUDASAN_MEMORY_CGROUPS"

#: The free memory that one compilation needs, with its ptxas and a wide margin.
_BYTES_PER_CORE = 2**30
#: A measurement of the machine is trusted for this long, or for 50 times its own CPU time.
_FRESH_SECONDS = 0.25
_FRESH_FACTOR = 50

_PROC = "/proc"
#: A core is held by binding a socket to its name. That leaves no file, and ends with the process.
#: Nothing listens on the socket.
_SOCKET_NAME = "\0cudasan-core-{}"


def _read(*path: str) -> str:
    """Read a file, or nothing if it is missing. Processes end, and versions of cgroups differ."""
    try:
        with open(os.path.join(*path), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _table(*path: str) -> dict[str, int]:
    rows = (line.split() for line in _read(*path).splitlines())
    return {name: int(value) for name, value, *_ in rows}


def _free_in_cgroup(directory: str) -> Iterator[int]:
    """Yield the bytes that are left under each limit. The kernel can drop its cache of files."""
    stat = _table(directory, "memory.stat")
    used = sum(stat.get(name, 0) for name in ("anon", "total_rss"))
    used += stat.get("total_shmem", stat.get("shmem", 0))
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        limit = _read(directory, name).strip()
        if limit.isdecimal():
            yield int(limit) - used
    if "hierarchical_memory_limit" in stat:
        yield stat["hierarchical_memory_limit"] - used


def _free_bytes() -> int:
    free = [_table(_PROC, "meminfo").get("MemAvailable:", 0) * 1024]
    for directory in filter(None, os.environ.get(CGROUPS_VARIABLE, "").split(os.pathsep)):
        free.extend(_free_in_cgroup(directory))
    return min(free)


def _others_running(cores: list[int]) -> int:
    """Count the processes that are running on these cores, other than this one and its ptxas.

    The load average would not do: it lags, and in a container it is that of the whole host.
    """
    own = str(os.getpid())
    running = 0
    for process in filter(str.isdecimal, os.listdir(_PROC)):
        name, _, rest = _read(_PROC, process, "stat").rpartition(")")
        fields = rest.split()
        if not fields or fields[0] != "R":
            continue
        parent = fields[1]
        last_core = int(fields[36])
        is_own = process == own or (parent == own and "ptxas" in name)
        if last_core in cores and not is_own:
            running += 1
    return running


def measure_spare_cores() -> list[int]:
    """Return as many of the first cores as no other process needs, and as memory allows."""
    cores = sorted(os.sched_getaffinity(0))
    allowed = min(len(cores), int(os.environ.get(CORES_VARIABLE, "0")))
    spare = min(allowed - _others_running(cores), _free_bytes() // _BYTES_PER_CORE)
    return cores[: max(0, spare)]


def _hold(core: int) -> socket | None:
    import _socket  # A plugin may forbid tests to use the module `socket`.

    holder = _socket.socket(_socket.AF_UNIX)
    try:
        holder.bind(_SOCKET_NAME.format(core))
    except OSError:
        holder.close()
        return None
    return holder


class Room:
    def __init__(self) -> None:
        self._spare: list[int] = []
        self._fresh_until = 0.0

    def take_core(self) -> socket | None:
        """Return what holds a spare core until it is closed, or None if there is no such core."""
        now = clock_gettime(CLOCK_MONOTONIC)
        if now >= self._fresh_until:
            cpu_before = thread_time()
            self._spare = measure_spare_cores()
            cpu_seconds = thread_time() - cpu_before
            self._fresh_until = now + max(_FRESH_SECONDS, _FRESH_FACTOR * cpu_seconds)
        return next(filter(None, map(_hold, self._spare)), None)

    def has_two_cores(self) -> bool:
        """Tell whether threads would gain anything. One core is what the process has anyway."""
        holders = [self.take_core(), self.take_core()]
        for holder in filter(None, holders):
            holder.close()
        return all(holders)
