"""Autotuned Triton kernels, and TorchInductor's, under the real sanitizer."""

import importlib.util
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "triton"])),
        reason="needs PyTorch and Triton",
    ),
]
#: There is no mask, so a block of 256 overruns 128 numbers. The smaller blocks do not.
KERNEL = """
import torch, triton, triton.language as tl, triton.testing
def favours_the_first(launch, quantiles):
    launch()
    return [1.0 for _ in quantiles]
@triton.autotune([triton.Config({{"BLOCK": b}}) for b in (32, 64, 256)], key=["n"], {options})
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)
def check(n):
    out = torch.zeros(n, device="cuda")
    fill[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, n)
    assert out.sum().item() == n
"""
OVERRUNS = """
def test_overruns():
    check(128)
"""
FITS = """
def test_fits():
    check(256)
"""
BENCHMARKS = """
def test_benchmarks():
    a = torch.ones(256, device="cuda")
    assert triton.testing.do_bench_cudagraph(lambda: a * 2) > 0
"""
IN_PLACE = """
import torch, triton, triton.language as tl
@triton.autotune([triton.Config({}, num_warps=w) for w in (1, 2)], key=[])
@triton.jit
def increment(data):
    places = data + tl.arange(0, 128)
    tl.store(places, tl.load(places) + 1)
def test_increments():
    data = torch.zeros(128, device="cuda")
    increment[(1,)](data)
    assert data.tolist() == [1] * 128
"""
COMPILED = """
import torch
def test_compiles():
    a = torch.arange(4096.0, device="cuda")
    assert torch.equal(torch.compile(lambda a: a * 2 + 1)(a), a * 2 + 1)
"""
OVERRUN = ("test_a.py::test_overruns", "invalid-access", "fill")


@pytest.fixture
def caches(real):
    directory = real.path / "caches"
    real.env["TRITON_CACHE_DIR"] = str(directory / "triton")
    real.env["TORCHINDUCTOR_CACHE_DIR"] = str(directory / "inductor")
    return directory


def sweep(real, code=0):
    print(*real.run("submit", "test_a.py", "--python", sys.executable, code=code))


def run_without_sanitizer(real, test):
    command = [sys.executable, "-m", "pytest", "-q", f"test_a.py::{test}"]
    subprocess.run(command, cwd=real.path, env=real.env, check=True)


def contents(directory, pattern):
    return {path: path.read_bytes() for path in directory.rglob(pattern)}


def test_an_overrun_in_the_last_configuration_only_is_reported(real):
    real.write("test_a.py", KERNEL.format(options="") + FITS + OVERRUNS)
    sweep(real, code=1)
    assert real.latest("DISTINCT test, kind, function", "findings") == [OVERRUN]
    assert real.results()["test_a.py::test_fits"] == ("passed", "clean")


def test_benchmarks_in_cuda_graphs_are_clean(real):
    real.write("test_a.py", KERNEL.format(options="use_cuda_graph=True") + FITS + BENCHMARKS)
    sweep(real)
    assert real.latest("outcome, verdict", "results") == [("passed", "clean")] * 2


def test_tuning_leaves_the_result_of_an_in_place_kernel_right(real):
    real.write("test_a.py", IN_PLACE)
    sweep(real)
    assert real.latest("outcome, verdict", "results") == [("passed", "clean")]


def test_a_cached_choice_hides_nothing_and_stays_as_it_was(real, caches):
    kernel = KERNEL.format(options="cache_results=True, do_bench=favours_the_first")
    real.write("test_a.py", kernel + FITS + OVERRUNS)
    run_without_sanitizer(real, "test_overruns")  # PyTorch's pool hides the overrun here.
    before = contents(caches, "*.autotune.json")
    assert len(before) == 1

    sweep(real, code=1)
    assert real.latest("DISTINCT test, kind, function", "findings") == [OVERRUN]
    assert contents(caches, "*.autotune.json") == before


def test_inductor_keeps_compiled_kernels_and_no_choice(real, caches):
    real.write("test_a.py", COMPILED)
    sweep(real)
    assert real.latest("outcome, verdict", "results") == [("passed", "clean")]
    assert contents(caches, "*.cubin")
    assert not contents(caches, "*.best_config")

    run_without_sanitizer(real, "test_compiles")
    assert contents(caches, "*.best_config")
