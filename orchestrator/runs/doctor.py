"""What this machine can check."""

import os
import platform
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from cudasan_batch.orchestrator.execute.turns import in_use
from cudasan_batch.queries import StoreError
from cudasan_batch.queries.store.layout import check_format, run_directories
from cudasan_batch.workers.model.errors import GpuError, SanitizerError
from cudasan_batch.workers.model.gpu import Gpu
from cudasan_batch.workers.node.canary import CANARY_TIMEOUTS, canary_failure, run_canary
from cudasan_batch.workers.node.gpus import ExclusiveGpu, check_health, visible_gpus
from cudasan_batch.workers.node.limits import HostMemory, usable_cores
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.sanitizer.flags import TOOLS, Sanitizer, describe, locate
from cudasan_batch.workers.sanitizer.releases import remarks, why_unsupported


@dataclass(frozen=True)
class Check:
    check: str
    status: Literal["ok", "failed", "absent"]
    detail: str


def _described(gpu: Gpu) -> str:
    facts = [gpu.name, f"driver {gpu.driver_version}", f"CUDA {gpu.cuda_version}"]
    if gpu.capability:
        facts.append("compute capability {}.{}".format(*gpu.capability))
    if gpu.exclusive:
        facts.append("exclusive-process mode, so one process at a time")
    if in_use(gpu.uuid):
        facts.append("in use by a sweep")
    return ", ".join(facts)


def _gpu(gpu: Gpu, sanitizer: Sanitizer | None) -> Iterator[Check]:
    try:
        check_health(gpu)
    except GpuError as error:
        yield Check(gpu.uuid, "failed", str(error))
        return
    if sanitizer and (unsupported := why_unsupported(sanitizer.version, gpu)):
        yield Check(gpu.uuid, "failed", unsupported)
        return
    yield Check(gpu.uuid, "ok", _described(gpu))
    # There, a canary could take the GPU between two of the sweep's processes, and fail the second.
    if sanitizer and not (gpu.exclusive and in_use(gpu.uuid)):
        yield from _canaries(gpu, sanitizer)


def _canaries(gpu: Gpu, sanitizer: Sanitizer) -> Iterator[Check]:
    at_once = 1 if gpu.exclusive else len(TOOLS)
    with closing(Processes(os.environ)) as processes, ThreadPoolExecutor(at_once) as pool:

        def check(tool: str) -> Check:
            name = f"{tool} on {gpu.uuid[:12]}"
            result = run_canary(tool, sanitizer, gpu.uuid, processes, CANARY_TIMEOUTS[-1])
            if failure := canary_failure(tool, result):
                return Check(name, "failed", ExclusiveGpu(gpu).explain(failure))
            return Check(name, "ok", "found its canary")

        yield from pool.map(check, TOOLS)


def _store(store: Path) -> Check:
    try:
        check_format(store)
    except StoreError as error:
        return Check("store", "failed", str(error))
    nearest = next(each for each in (store, *store.absolute().parents) if each.exists())
    if not os.access(nearest, os.W_OK):
        return Check("store", "failed", f"{nearest} is not writable")
    free = shutil.disk_usage(nearest).free / 1e9
    return Check("store", "ok", f"{store}: {len(run_directories(store))} runs, {free:,.1f} GB free")


def check_up(stated_sanitizer: str | None, store: Path) -> Iterator[Check]:
    packages = [f"{name} {version(name)}" for name in ("ray", "duckdb", "pyarrow")]
    yield Check("packages", "ok", ", ".join([*packages, f"Python {platform.python_version()}"]))
    free = HostMemory().available() / 2**30
    yield Check("host", "ok", f"{usable_cores()} usable cores, {free:,.1f} GiB of memory available")
    yield _store(store)
    sanitizer = None
    try:
        sanitizer = describe([locate(stated_sanitizer, os.environ)], os.environ)
        found = f"{sanitizer.version} at {sanitizer.command[0]}"
        yield Check("compute-sanitizer", "ok", "; ".join([found, *remarks(sanitizer.version)]))
    except SanitizerError as error:
        yield Check("compute-sanitizer", "failed", str(error))
    try:
        for gpu in visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")):
            yield from _gpu(gpu, sanitizer)
    except GpuError as error:
        yield Check("GPUs", "failed", str(error))
    for names, use in [
        (["ctest"], "CTest directories"),
        (["cu++filt", "c++filt"], "mangled names"),
    ]:
        path = next(filter(None, map(shutil.which, names)), None)
        yield Check(names[0], "ok" if path else "absent", path or f"needed only for {use}")
