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

from .gpus import memory

_PROCESS = Path("/proc/self")


def _read(file: Path) -> str:
    """Each version of cgroups has its own files, and the root has few of them."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _numbers(group: Path, *names: str) -> list[int]:
    """`max` and -1, which mean no limit, are left out."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdecimal()]


def _cgroups(controller: str) -> Iterator[Path]:
    """Ours and those above it, since Slurm and Kubernetes also set limits further up."""
    paths: dict[str, Path] = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _read(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        # Version 2 has one hierarchy, which is listed without controllers.
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            with contextlib.suppress(KeyError, ValueError):  # This mount does not hold ours.
                ours = paths["" if kind == "cgroup2" else controller].relative_to(root)
                yield from (mount / each for each in (ours, *ours.parents))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


class HostMemory:
    def __init__(self) -> None:
        self._groups = list(_cgroups("memory"))

    def available(self) -> int:
        """Bytes. The page cache counts as free, since the kernel drops it before it kills."""
        free = psutil.virtual_memory().available
        for group in self._groups:
            lines = map(str.split, _read(group / "memory.stat").splitlines())
            stat = {name: int(value) for name, value in lines}
            limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
            if "hierarchical_memory_limit" in stat:  # It may be set above what we can see.
                limits.append(stat["hierarchical_memory_limit"])
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            # In version 1, only the totals include the groups below.
            for name in ("active_file", "inactive_file"):
                used -= stat.get(f"total_{name}", stat.get(name, 0))
            free = min([free, *(limit - used for limit in limits)])
        return max(0, free)


@dataclass(frozen=True)
class Usage:
    free: Memory
    #: By process group.
    held: dict[int, Memory]


class Meter:
    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu, self._host = gpu, HostMemory()
        self._free_when_idle = 0

    def read(self, groups: list[int]) -> Usage:
        free, users = memory(self._gpu) if self._gpu else (None, {})
        on_gpu: Counter[int] = Counter()
        on_host: Counter[int] = Counter()
        for pid in psutil.pids() if groups else []:
            with contextlib.suppress(OSError, psutil.Error):
                if (group := os.getsid(pid)) in groups:
                    on_gpu[group] += users.get(pid, 0)
                    on_host[group] += psutil.Process(pid).memory_info().rss
        if free is not None and not groups:
            self._free_when_idle = free
        elif free is not None and not on_gpu.total():
            # In a container, NVML gives the host's process ids, which match none of ours.
            on_gpu.update(dict.fromkeys(groups, max(0, self._free_when_idle - free) // len(groups)))
        return Usage(
            Memory(float("inf") if free is None else free, self._host.available()),
            {group: Memory(on_gpu[group], on_host[group]) for group in groups},
        )
