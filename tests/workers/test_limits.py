"""Cgroups as containers and Slurm lay them out, in a directory that stands for the root."""

import os
from types import SimpleNamespace

import psutil
import pytest

from cudasan_batch.workers import cgroups
from cudasan_batch.workers.node import limits
from standins.bench import CLEAN
from standins.in_process import sweep

GIB = 2**30
NO_LIMIT = 9223372036854771712
V2_MOUNT = "1 0 0:1 / {0}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "1 0 0:1 / {0} rw - tmpfs tmpfs rw,mode=755\n"
    "2 1 0:2 {1} {0}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "3 1 0:3 {1} {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "4 1 0:4 {1} {0}/memory rw master:9 - cgroup cgroup rw,memory\n"
)


def v2(cpu="max", limit="max", used=0, cached=0, high="max"):
    return {
        "cpu.max": f"{cpu} 100000",
        "memory.max": limit,
        "memory.high": high,
        "memory.current": used,
        "memory.stat": f"anon {used - cached}\ninactive_file {cached // 2}\n"
        f"active_file {cached // 2}",
    }


def v1_cpu(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}


def v1_memory(limit, used, cached=0, above=NO_LIMIT):
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": used,
        "memory.stat": f"inactive_file 0\nhierarchical_memory_limit {min(limit, above)}\n"
        f"total_inactive_file {cached}\ntotal_active_file 0",
    }


@pytest.fixture
def host(tmp_path, monkeypatch):
    """It has 64 cores and 500 GiB available."""
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))

    def lay_out(membership, mounts, groups, root="/"):
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(mounts.format(tmp_path, root))
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / group / name).write_text(f"{content}\n")

    return lay_out


LAYOUTS = {
    "no cgroups": (("", "", {}), 64, 500),
    "no limits": (("0::/user\n", V2_MOUNT, {"v2": {}, "v2/user": v2(used=GIB)}), 64, 500),
    "a pod, whose page cache is free": (
        ("0::/\n", V2_MOUNT, {"v2": v2(350000, 16 * GIB, used=15 * GIB, cached=12 * GIB)}),
        4,
        13,
    ),
    "a job whose other step uses memory too": (
        (
            "0::/job:7/step\n",
            V2_MOUNT,
            {
                "v2/job:7": v2(800000, 32 * GIB, used=30 * GIB),
                "v2/job:7/step": v2(limit=32 * GIB, used=GIB),
            },
        ),
        8,
        2,
    ),
    "a service past its MemoryHigh": (
        ("0::/unit\n", V2_MOUNT, {"v2/unit": v2(20000, high=GIB, used=2 * GIB)}),
        1,
        0,
    ),
    "limits above the host's": (("0::/\n", V2_MOUNT, {"v2": v2(9900000, 900 * GIB)}), 64, 500),
    "version 1 in a container, which mounts only its own group": (
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n2:cpuset:/other\n0::/\n",
            V1_MOUNTS + V2_MOUNT,
            {"cpu": v1_cpu(200000), "memory": v1_memory(8 * GIB, 5 * GIB, cached=2 * GIB)},
            "/docker/1",
        ),
        2,
        5,
    ),
    "version 1 with a limit above the mount": (
        (
            "4:memory:/task/1\n3:cpu,cpuacct:/task/1\n",
            V1_MOUNTS,
            {"cpu": v1_cpu(-1), "memory": v1_memory(NO_LIMIT, GIB, above=4 * GIB)},
            "/task/1",
        ),
        64,
        3,
    ),
    "a mount of some other group": (
        (
            "4:memory:/ours\n3:cpu,cpuacct:/ours\n",
            V1_MOUNTS,
            {"cpu": v1_cpu(100000), "memory": v1_memory(GIB, 0)},
            "/theirs",
        ),
        64,
        500,
    ),
}


@pytest.mark.parametrize(("layout", "cores", "gib"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_limit_counts(host, layout, cores, gib):
    host(*layout)
    assert (cgroups.usable_cores(), limits.HostMemory().available()) == (cores, gib * GIB)


def test_the_kernels_own_files_are_understood():
    assert 1 <= cgroups.usable_cores() <= os.cpu_count()
    assert 0 < limits.HostMemory().available() <= psutil.virtual_memory().total


def test_a_pod_gets_as_many_processes_as_its_cores(bench, host):
    host("0::/\n", V2_MOUNT, {"v2": v2(200000)})
    swept = sweep(bench, bench.gtest({"A.T": CLEAN}), procs_per_gpu=None)
    assert [tuning.procs for tuning in swept.run.tuning] == [[2]]


def test_a_pod_that_is_short_of_memory_runs_one_process_at_a_time(bench, host):
    host("0::/\n", V2_MOUNT, {"v2": v2(limit=4 * GIB, used=4 * GIB)})
    alone = [CLEAN, "sh mkdir running", "sleep 100", "sh rmdir running"]
    swept = sweep(
        bench, bench.gtest({"A.One": alone, "A.Two": alone}), isolate=True, procs_per_gpu=2
    )
    assert (swept.code, len(swept.batches)) == (0, 2)
