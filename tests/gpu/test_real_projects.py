"""Ordinary PyTorch code, overruns inside Python's libraries, and NVIDIA's samples, on a real GPU.

$SANITIZER_SAMPLES is a built checkout of NVIDIA's compute-sanitizer-samples.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cudasan_batch.workers.sanitizer.flags import locate
from standins.bench import DATA

pytestmark = pytest.mark.gpu
SAMPLES = {
    "memcheck": ["memcheck_demo"],
    "racecheck": ["block_error", "warp_error"],
    "initcheck": ["memset_error"],
    "synccheck": ["divergent_threads", "illegal_syncwarp"],
}
#: What the sanitizer prints for each kind of defect in the samples.
PRINTED = {
    "misaligned-access": "is misaligned",
    "invalid-access": "is out of bounds",
    "leak": r"Leaked [\d,]+ bytes",
    "race": "Race reported",
    "uninitialized-read": "Uninitialized __global__",
    "barrier": "Barrier error",
}
#: An array of 128 numbers, and its address.
ARRAYS = {
    "torch": ("torch.zeros(128, device='cuda')", "a.data_ptr()"),
    "cupy": ("cupy.zeros(128, 'float32')", "a.data.ptr"),
    "jax": ("jax.numpy.zeros(128, 'float32').block_until_ready()", "a.unsafe_buffer_pointer()"),
}
WRITES = """
import cupy, pytest, {library}
SOURCE = 'extern "C" __global__ void store(float* p, int n) {{ p[n] = 1; }}'
@pytest.mark.parametrize("index", [127, 128])
def test_writes(index):
    a = {array}
    cupy.cuda.Device().synchronize()  # The sanitizer does not see how JAX waits for its stream.
    cupy.RawKernel(SOURCE, "store")((1,), (1,), (cupy.uint64({address}), cupy.int32(index)))
    cupy.cuda.Device().synchronize()
"""


def test_ordinary_pytorch_code_shows_only_its_deliberate_assert(real):
    pytest.importorskip("torch")
    suite = shutil.copy(DATA / "recordings/more/test_ordinary.py", real.path)
    asserts = "test_ordinary.py::test_device_assert_in_child"
    print(*real.run("submit", suite, "--python", sys.executable, code=1))
    assert real.latest("DISTINCT test, kind, function", "findings") == [
        (asserts, "hardware-exception", "at::_ops::index_Tensor")
    ]
    endings = "outcome, checked, flaky, needs_pools"
    assert real.latest(endings, "results") == [("passed", True, False, False)] * 14

    rule = f"[[expect]]\ntest = '{asserts}'\nerror = 'cudaErrorAssert'\nreason = 'on purpose'"
    real.write("cudasan.toml", rule)
    print(*real.run("submit", suite, "--python", sys.executable))
    assert real.latest("fingerprint", "findings") == []
    assert real.latest("outcome, complete", "results") == [("passed", True)] * 14


@pytest.mark.parametrize("library", ARRAYS)
def test_a_write_just_past_an_array_is_found(real, library):
    pytest.importorskip("cupy")
    pytest.importorskip(library)
    array, address = ARRAYS[library]
    real.write("test_a.py", WRITES.format(library=library, array=array, address=address))
    print(*real.run("submit", "test_a.py", "--python", sys.executable, code=1))
    assert real.latest("test, kind, function", "findings") == [
        ("test_a.py::test_writes[128]", "invalid-access", "store")
    ]
    assert real.results()["test_a.py::test_writes[127]"] == ("passed", "clean")


def test_ordinary_jax_code_is_clean(real):
    pytest.importorskip("jax")
    source = """
import jax, numpy
def test_computes():
    step = jax.jit(jax.grad(lambda a: jax.numpy.tanh(a @ a).sum()))
    for size in 33, 33, 65:
        a = jax.device_put(numpy.ones((size, size), "float32"))
        assert numpy.asarray(step(a) * 2).shape == (size, size)
"""
    real.write("test_a.py", source)
    print(*real.run("submit", "test_a.py", "--python", sys.executable))
    assert real.latest("verdict, needs_pools", "results") == [("clean", False)]


def test_cupy_can_allocate_while_it_captures_a_graph(real):
    pytest.importorskip("cupy")
    source = """
import cupy
def test_captures():
    a = cupy.ones(8)
    assert int((a * 2 + 1).sum()) == 24  # Compiles the kernels.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cupy.add(a * 2, 1, out=a)
        stream.end_capture().launch()
        stream.synchronize()
    assert int(a.sum()) == 24
"""
    real.write("test_a.py", source)
    print(*real.run("submit", "test_a.py", "--python", sys.executable))
    assert real.latest("verdict, needs_pools", "results") == [("clean", False)]


def kinds_printed(tool, program):
    flags = ["--destroy-on-device-error=kernel", "--leak-check=full"] * (tool == "memcheck")
    command = [locate(None, os.environ), f"--tool={tool}", *flags, program]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return {kind for kind, words in PRINTED.items() if re.search(words, log)}


def test_each_defect_in_nvidias_samples_has_a_fingerprint_of_its_own(real):
    if not (checkout := os.environ.get("SANITIZER_SAMPLES")):
        pytest.skip("needs $SANITIZER_SAMPLES")
    printed, found = set(), []
    for tool, names in SAMPLES.items():
        programs = [Path(checkout, tool.capitalize(), name).resolve() for name in names]
        printed |= {(each.name, kind) for each in programs for kind in kinds_printed(tool, each)}
        print(*real.run("submit", "--tool", tool, *programs, code=None))
        found += real.latest("DISTINCT suite, kind, fingerprint", "findings")
    assert {(suite, kind) for suite, kind, _ in found} == printed
    assert sum(suite == "memcheck_demo" for suite, _ in printed) == 3
    assert len({fingerprint for *_, fingerprint in found}) == len(found)
