"""The control groups that limit this process, and the cores that they leave it."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def read(file: Path) -> str:
    """Read a file, or nothing if it is missing. Each version of cgroups has its own files."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def numbers(cgroup: Path, *names: str) -> list[int]:
    """Return the numbers in these files. `max` and -1, which mean no limit, are left out."""
    words = [word for name in names for word in read(cgroup / name).split()]
    return [int(word) for word in words if word.isdecimal()]


def _own_cgroups() -> dict[str, Path]:
    """Return this process's cgroup for each controller. That of version 2 is under ""."""
    cgroups = {}
    for line in read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            cgroups[controller] = Path(path)
    return cgroups


def directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of those above it.

    Slurm and Kubernetes also set limits further up.
    """
    own_cgroups = _own_cgroups()
    for line in read(_PROCESS / "mountinfo").splitlines():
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
    for cgroup in directories("cpu"):
        match numbers(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores
