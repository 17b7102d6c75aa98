"""Triton and PyTorch code under the default settings, on a real GPU."""

import sys

import pytest

pytestmark = pytest.mark.gpu
READS_A_ROW = """
import pytest, torch, triton
import triton.language as tl

@triton.jit
def copy_row(source, target, row, WIDTH: tl.constexpr):
    columns = tl.arange(0, 32)
    tl.store(target + columns, tl.load(source + row * WIDTH + columns))

@pytest.mark.parametrize("row", [3, 5])
def test_reads(row):
    # Row 5 starts 4 KB past the end of a tensor, where the next one would lie.
    tensors = [torch.ones(4, 1024, device="cuda") for _ in range(3)]
    copy_row[(1,)](tensors[0], tensors[2], row, WIDTH=1024)
    torch.cuda.synchronize()
"""
USES_A_SIDE_STREAM = """
import torch
def test_fills():
    side = torch.cuda.Stream()
    fresh = torch.empty(1024, device="cuda")
    with torch.cuda.stream(side):
        fresh.fill_(1)
    torch.cuda.synchronize()
    assert fresh.sum().item() == 1024
"""
SHARES_A_TENSOR = """
import torch
def add_one(tensor):
    tensor.add_(1)
    torch.cuda.synchronize()

def test_shares():
    tensor = torch.zeros(1024, device="cuda")
    torch.cuda.synchronize()
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(tensor,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert tensor.sum().item() == 1024
"""
CONVOLVES = """
import pathlib, torch
def test_convolves():
    torch.backends.cudnn.benchmark = True
    free_before, total = torch.cuda.mem_get_info()
    torch.nn.Conv2d(16, 16, 3).cuda()(torch.ones(2, 16, 32, 32, device="cuda"))
    torch.cuda.synchronize()
    free_after, _ = torch.cuda.mem_get_info()
    with pathlib.Path(__file__).with_name("shares.txt").open("a") as shares:
        print((free_before - free_after) / total, file=shares)
"""
RACES_AND_MULTIPLIES = '''
import cupy, torch
SOURCE = """
extern "C" __global__ void reverse(int* out) {
  __shared__ int tile[128];
  tile[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = tile[127 - threadIdx.x];
}
"""
def test_races():
    cupy.RawKernel(SOURCE, "reverse")((1,), (128,), (cupy.empty(128, "int32"),))
    cupy.cuda.Device().synchronize()

def test_multiplies():
    matrix = torch.ones(1024, 1024, device="cuda", dtype=torch.half)
    assert torch.mm(matrix, matrix)[0, 0].item() == 1024
'''


@pytest.fixture(autouse=True)
def needs_pytorch():
    pytest.importorskip("torch")


def submit(real, source, *flags, code=0):
    real.write("test_a.py", source)
    print(*real.run("submit", "test_a.py", "--python", sys.executable, *flags, code=code))


def assert_one_fully_checked_test(real):
    ending = real.latest("outcome, verdict, checked, complete, flaky, needs_pools", "results")
    assert ending == [("passed", "clean", True, True, False, False)]


def test_a_read_a_whole_row_past_a_tensor_is_found(real):
    pytest.importorskip("triton")
    submit(real, READS_A_ROW, code=1)
    assert real.latest("test, kind, function", "findings") == [
        ("test_a.py::test_reads[5]", "invalid-access", "copy_row")
    ]
    assert real.results()["test_a.py::test_reads[3]"] == ("passed", "clean")


def test_a_side_stream_may_touch_a_fresh_tensor_without_waiting(real):
    submit(real, USES_A_SIDE_STREAM)
    assert_one_fully_checked_test(real)


def test_a_test_that_shares_a_tensor_with_a_child_passes_with_its_pool(real):
    submit(real, SHARES_A_TENSOR)
    ending = real.latest("outcome, verdict, checked, flaky, needs_pools", "results")
    assert ending == [("passed", "clean", True, False, True)]


def test_a_benchmarked_convolution_leaves_most_of_the_gpu_free(real):
    submit(real, CONVOLVES)
    assert_one_fully_checked_test(real)
    # Every try adds a line, so that a later one with PyTorch's own pool cannot hide the first.
    shares = [float(each) for each in (real.path / "shares.txt").read_text().split()]
    assert max(shares) < 0.5


def test_racecheck_finds_the_projects_race_beside_a_matrix_product(real):
    pytest.importorskip("cupy")
    submit(real, RACES_AND_MULTIPLIES, "--tool", "racecheck", code=1)
    assert real.latest("DISTINCT test, kind, function", "findings") == [
        ("test_a.py::test_races", "race", "reverse")
    ]
    assert real.results()["test_a.py::test_multiplies"] == ("passed", "clean")


def test_racecheck_leaves_out_the_kernels_of_a_matrix_product(real):
    """Only coverage shows which launches were left out. It needs compute-sanitizer 2026.3."""
    pytest.importorskip("cupy")
    submit(real, RACES_AND_MULTIPLIES, "--tool", "racecheck", "--coverage", code=1)
    assert real.latest("DISTINCT test, count > 0, excluded > 0", "launches") == [
        ("test_a.py::test_multiplies", False, True),
        ("test_a.py::test_races", True, False),
    ]
