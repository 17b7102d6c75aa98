"""Tunes a Triton matrix product for an H100 with a cold cache, with and without compiling ahead.

Last, two processes tune it at once, as two tests of one kernel would.
It needs Triton, and no GPU. The argument is the number of configurations, at most 216.
"""

import hashlib
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time

import common  # noqa: F401 It makes the stand-ins importable.
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from cudasan_batch.workers.cgroups import usable_cores
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY
from standins.triton_gpu import Driver, Pointer

SIZE = 4096


@triton.jit
def product(a, b, c, size, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    row = tl.program_id(0) * M
    column = tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for step in range(0, size, K):
        total = tl.dot(a.load([row, step]), b.load([step, column]), total)
    c.store([row, column], total.to(tl.float16))


def set_block_shapes(arguments):
    for name, axes in {"a": "MK", "b": "KN", "c": "MN"}.items():
        arguments[name].block_shape = [arguments[axis] for axis in axes]


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def tune(count):
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    sizes = (32, 64, 128)
    grid = itertools.product((*sizes, 256), sizes, sizes, (2, 3, 4), (4, 8))
    configs = [
        triton.Config({"M": m, "N": n, "K": k}, warps, stages, pre_hook=set_block_shapes)
        for m, n, k, stages, warps in itertools.islice(grid, count)
    ]
    matrices = [
        TensorDescriptor(Pointer(tl.float16), [SIZE, SIZE], [SIZE, 1], [32, 32]) for _ in "abc"
    ]
    triton.runtime.cache.triton_key()  # This reads all of Triton, once in each process.
    began = time.monotonic()
    cpu_before = cpu_seconds()
    triton.autotune(configs, key=["size"])(product)[(1,)](*matrices, SIZE)
    seconds = time.monotonic() - began
    digest = hashlib.sha256(b"".join(driver.launches)).hexdigest()[:12]
    print(f"{seconds:.1f} s, {cpu_seconds() - cpu_before:.1f} s of CPU time, ", end="")
    print(f"{len(driver.launches)} launches of binaries with the digest {digest}")


def main(count):
    for processes, cores in [(1, 1), (1, usable_cores()), (2, usable_cores())]:
        print(f"Processes: {processes}. Cores: {cores}.", flush=True)
        with tempfile.TemporaryDirectory() as cache:
            variables = {
                "PYTHONPATH": f"{PLUGIN_DIRECTORY}:{os.environ.get('PYTHONPATH', '')}",
                "TRITON_CACHE_DIR": cache,
                "CUDASAN_AUTOTUNE": "all",
                "CUDASAN_COMPILE_CORES": str(cores),
                "CUDASAN_REPORT": os.devnull,
            }
            command = [sys.executable, __file__, count]
            started = [
                subprocess.Popen(command, env=os.environ | variables) for _ in range(processes)
            ]
            assert [each.wait() for each in started] == [0] * processes


if __name__ == "__main__":
    count = sys.argv[1] if sys.argv[1:] else "216"
    if "CUDASAN_AUTOTUNE" in os.environ:
        tune(int(count))
    else:
        main(count)
