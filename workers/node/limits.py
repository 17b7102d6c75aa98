"""The cores and memory that a node's processes may use, and how much each holds."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from cudasan_batch.workers.model.gpu import Gpu, Memory

from .gpus import GpuMemory, memory

_PROCESS = Path("/proc/self")


def _read(file: Path) -> str:
    """Read a file, or nothing if it is missing. Each version of cgroups has its own files."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """Return the numbers in these files. `max` and -1, which mean no limit, are left out."""
    words = [word for name in names for word in _read(cgroup / name).split()]
    return [int(word) for word in words if word.isdecimal()]


def _own_cgroups() -> dict[str, Path]:
    """Return this process's cgroup for each controller. That of version 2 is under ""."""
    cgroups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            cgroups[controller] = Path(path)
    return cgroups


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of those above it.

    Slurm and Kubernetes also set limits further up.
    """
    own_cgroups = _own_cgroups()
    for line in _read(_PROCESS / "mountinfo").splitlines():
        fields = line.split(" ")
        mounted_root, mount_point = fields[3:5]
        file_system, _, options = fields[-3:]
        if file_system == "cgroup2":
            own = own_cgroups.get("")
        elif file_system == "cgroup" and controller in options.split(","):
            own = own_cgroups.get(controller)
        else:
            continue
        if own and own.is_relative_to(mounted_root):
            relative = own.relative_to(mounted_root)
            yield from (mount_point / each for each in (relative, *relative.parents))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for cgroup in _cgroups("cpu"):
        match _numbers(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _free_in_cgroup(cgroup: Path) -> int | None:
    """Return the bytes that a cgroup may still take, or None if it has no limit."""
    stat = {}
    for line in _read(cgroup / "memory.stat").splitlines():
        name, value = line.split()
        stat[name] = int(value)
    limits = _numbers(cgroup, "memory.max", "memory.high", "memory.limit_in_bytes")
    if "hierarchical_memory_limit" in stat:  # This may be set in a cgroup that we cannot see.
        limits.append(stat["hierarchical_memory_limit"])
    if not limits:
        return None
    used = sum(_numbers(cgroup, "memory.current", "memory.usage_in_bytes"))
    # The page cache counts as free, since the kernel drops it before it kills. In version 1, only
    # the totals include the cgroups below.
    page_cache = sum(
        stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
    )
    return min(limits) - used + page_cache


class HostMemory:
    def __init__(self) -> None:
        self._cgroups = list(_cgroups("memory"))

    def available(self) -> int:
        """Return the bytes that are free under the tightest limit."""
        free = psutil.virtual_memory().available
        for cgroup in self._cgroups:
            free_there = _free_in_cgroup(cgroup)
            if free_there is not None:
                free = min(free, free_there)
        return max(0, free)


@dataclass(frozen=True)
class Usage:
    free: Memory
    #: The memory that each process group holds.
    held: dict[int, Memory]


class Meter:
    """Measures the memory of a worker's GPU and host. Without a GPU, it measures only the host."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._host = HostMemory()
        self._gpu_free_when_idle = 0

    def read(self, groups: list[int]) -> Usage:
        """Measure what is free, and what these process groups hold."""
        gpu = memory(self._gpu) if self._gpu else GpuMemory(free=None, used_by_pid={})
        on_gpu: Counter[int] = Counter()
        on_host: Counter[int] = Counter()
        for pid in psutil.pids() if groups else []:
            with contextlib.suppress(OSError, psutil.Error):  # The process may have ended.
                group = os.getsid(pid)
                if group in groups:
                    on_gpu[group] += gpu.used_by_pid.get(pid, 0)
                    on_host[group] += psutil.Process(pid).memory_info().rss
        if gpu.free is not None:
            if not groups:
                self._gpu_free_when_idle = gpu.free
            elif not on_gpu.total():
                # In a container, NVML gives the host's process ids, which match none of ours.
                even_share = max(0, self._gpu_free_when_idle - gpu.free) // len(groups)
                on_gpu = Counter(dict.fromkeys(groups, even_share))
        return Usage(
            free=Memory(
                gpu=math.inf if gpu.free is None else gpu.free, host=self._host.available()
            ),
            held={group: Memory(gpu=on_gpu[group], host=on_host[group]) for group in groups},
        )
