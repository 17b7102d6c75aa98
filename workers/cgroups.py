"""The control groups that limit this process, and the cores that they leave it."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def read(file: Path) -> str:
    """Return a file's text, or none if it is missing: each version of cgroups has its own files."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def numbers(group: Path, *names: str) -> list[int]:
    """Return the numbers in these files of a group, without `max` and -1, which mean no limit."""
    words = [word for name in names for word in read(group / name).split()]
    return [int(word) for word in words if word.isdecimal()]


def _own_paths() -> dict[str, Path]:
    """Return this process's group for each controller. Version 2 lists it under an empty name."""
    paths: dict[str, Path] = {}
    for line in read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    return paths


def groups(controller: str) -> Iterator[Path]:
    """Yield this process's group and those above it, where Slurm and Kubernetes also set limits."""
    paths = _own_paths()
    for line in read(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            with contextlib.suppress(KeyError, ValueError):  # This mount does not hold our group.
                ours = paths["" if kind == "cgroup2" else controller].relative_to(root)
                yield from (mount / each for each in (ours, *ours.parents))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for group in groups("cpu"):
        match numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores
