"""The memory that a node's processes may use, and how much each holds."""

import contextlib
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from cudasan_batch.workers import cgroups
from cudasan_batch.workers.model.gpu import Gpu, Memory

from .gpus import GpuMemory, memory


def _free_in_cgroup(cgroup: Path) -> int | None:
    """Return the bytes that a cgroup may still take, or None if it has no limit."""
    stat = {}
    for line in cgroups.read(cgroup / "memory.stat").splitlines():
        name, value = line.split()
        stat[name] = int(value)
    limits = cgroups.numbers(cgroup, "memory.max", "memory.high", "memory.limit_in_bytes")
    if "hierarchical_memory_limit" in stat:  # This may be set in a cgroup that we cannot see.
        limits.append(stat["hierarchical_memory_limit"])
    if not limits:
        return None
    used = sum(cgroups.numbers(cgroup, "memory.current", "memory.usage_in_bytes"))
    # The page cache counts as free, since the kernel drops it before it kills. In version 1, only
    # the totals include the cgroups below.
    page_cache = sum(
        stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
    )
    return min(limits) - used + page_cache


class HostMemory:
    def __init__(self) -> None:
        self._cgroups = list(cgroups.directories("memory"))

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
        free_on_gpu = math.inf if gpu.free is None else gpu.free
        return Usage(
            free=Memory(gpu=free_on_gpu, host=self._host.available()),
            held={group: Memory(gpu=on_gpu[group], host=on_host[group]) for group in groups},
        )
