"""`doctor`: finds out whether this machine can run a sweep."""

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

from cudasan_batch import __version__
from cudasan_batch.orchestrator.execute.turns import in_use
from cudasan_batch.queries import StoreError
from cudasan_batch.queries.store.layout import check_format, run_directories
from cudasan_batch.workers.cgroups import usable_cores
from cudasan_batch.workers.model.errors import GpuError, SanitizerError
from cudasan_batch.workers.model.gpu import Gpu
from cudasan_batch.workers.model.wording import count
from cudasan_batch.workers.node.canary import CANARY_TIMEOUTS, canary_failure, run_canary
from cudasan_batch.workers.node.gpus import ExclusiveGpu, check_health, visible_gpus
from cudasan_batch.workers.node.installation import source_digest
from cudasan_batch.workers.node.limits import HostMemory
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.sanitizer.checks import TOOLS
from cudasan_batch.workers.sanitizer.flags import Sanitizer, describe, locate
from cudasan_batch.workers.sanitizer.releases import remarks, why_unsupported


@dataclass(frozen=True)
class Check:
    check: str
    status: Literal["ok", "failed", "absent"]
    detail: str


def _describe_gpu(gpu: Gpu) -> str:
    facts = [gpu.name, f"driver {gpu.driver_version}", f"CUDA {gpu.cuda_version}"]
    if gpu.capability:
        major, minor = gpu.capability
        facts.append(f"compute capability {major}.{minor}")
    if gpu.exclusive:
        facts.append("exclusive-process mode, so one process at a time")
    if in_use(gpu.uuid):
        facts.append("in use by a sweep")
    return ", ".join(facts)


def _check_gpu(gpu: Gpu, sanitizer: Sanitizer | None) -> Iterator[Check]:
    try:
        check_health(gpu)
    except GpuError as error:
        yield Check(gpu.uuid, "failed", str(error))
        return
    if sanitizer and (unsupported := why_unsupported(sanitizer.version, gpu)):
        yield Check(gpu.uuid, "failed", unsupported)
        return
    yield Check(gpu.uuid, "ok", _describe_gpu(gpu))
    # On an exclusive GPU, a canary between two of a sweep's processes could make the second fail.
    if sanitizer and not (gpu.exclusive and in_use(gpu.uuid)):
        yield from _check_canaries(gpu, sanitizer)


def _check_canaries(gpu: Gpu, sanitizer: Sanitizer) -> Iterator[Check]:
    at_once = 1 if gpu.exclusive else len(TOOLS)
    with closing(Processes(os.environ)) as processes, ThreadPoolExecutor(at_once) as pool:

        def check(tool: str) -> Check:
            name = f"{tool} on {gpu.uuid[:12]}"
            result = run_canary(tool, sanitizer, gpu.uuid, processes, CANARY_TIMEOUTS[-1])
            if failure := canary_failure(tool, result):
                return Check(name, "failed", ExclusiveGpu(gpu).explain(failure))
            return Check(name, "ok", "found its canary")

        yield from pool.map(check, TOOLS)


def _check_store(store: Path) -> Check:
    try:
        check_format(store)
        runs = len(run_directories(store))
    except StoreError as error:
        return Check("store", "failed", str(error))
    nearest = next(path for path in (store, *store.absolute().parents) if path.exists())
    if not os.access(nearest, os.W_OK):
        return Check("store", "failed", f"{nearest} is not writable")
    free_gb = shutil.disk_usage(nearest).free / 1e9
    return Check("store", "ok", f"{store}: {count(runs, 'run')}, {free_gb:,.1f} GB free")


def _check_packages() -> Check:
    versions = [f"cudasan-batch {__version__} (source {source_digest()})"]
    versions += [f"{name} {version(name)}" for name in ("ray", "duckdb", "pyarrow")]
    versions.append(f"Python {platform.python_version()}")
    return Check("packages", "ok", ", ".join(versions))


def _check_host() -> Check:
    free_gib = HostMemory().available() / 2**30
    detail = f"{count(usable_cores(), 'usable core')}, {free_gib:,.1f} GiB of memory available"
    return Check("host", "ok", detail)


def _check_ctest() -> Check:
    path = shutil.which("ctest")
    if not path:
        return Check("ctest", "absent", "needed only for CTest directories")
    return Check("ctest", "ok", path)


def check_up(stated_sanitizer: str | None, store: Path) -> Iterator[Check]:
    yield _check_packages()
    yield _check_host()
    yield _check_store(store)
    sanitizer = None
    try:
        sanitizer = describe([locate(stated_sanitizer, os.environ)], os.environ)
        found = f"{sanitizer.version} at {sanitizer.command[0]}"
        yield Check("compute-sanitizer", "ok", "; ".join([found, *remarks(sanitizer.version)]))
    except SanitizerError as error:
        yield Check("compute-sanitizer", "failed", str(error))
    try:
        for gpu in visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")):
            yield from _check_gpu(gpu, sanitizer)
    except GpuError as error:
        yield Check("GPUs", "failed", str(error))
    yield _check_ctest()
