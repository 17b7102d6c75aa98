"""The argument and the launch behind a real record."""

import sys

import pytest

from cudasan_batch.orchestrator.reports.explanation import explain
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow

pytestmark = pytest.mark.gpu
OVERRUNS = """
import cupy, torch, triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 128, 4)], key=[])
@triton.jit
def double(values, totals, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(totals + rows, 2 * tl.load(values + rows))

def test_triton():
    grid = lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)
    double[grid](torch.ones(1024, device="cuda"), torch.empty(1000, device="cuda"))
    torch.cuda.synchronize()

SOURCE = 'extern "C" __global__ void shift(const int* from, int* to) { to[0] = from[-1]; }'

def test_raw():
    target = cupy.zeros(4, "int32")
    cupy.RawKernel(SOURCE, "shift")((1,), (1,), (cupy.zeros(100, "int32"), target))
    cupy.cuda.Device().synchronize()

def test_elementwise():
    ahead = cupy.ElementwiseKernel("raw float32 x", "float32 y", "y = x[i + 1]", "ahead")
    ahead(cupy.zeros(256, "float32"), cupy.zeros(256, "float32"))
    cupy.cuda.Device().synchronize()

def test_clean():
    squares = cupy.ReductionKernel("T x", "T y", "x * x", "a + b", "y = a", "0", "squares")
    assert squares(cupy.arange(4)) == 14
"""


def explanations(real, source, *flags):
    for library in ("torch", "triton", "cupy"):
        pytest.importorskip(library)
    real.write("test_a.py", source)
    print(*real.run("submit", "test_a.py", "--python", sys.executable, *flags, code=1))
    store = Store(real.store, pytest.fail)
    rows = store.only(store.catalog.runs).records(FindingRow, "FROM findings")
    return {row.test.partition("::")[2]: explain(row.finding, str(real.path)) for row in rows}


def test_an_overrun_names_its_argument_and_its_configuration(real):
    found = explanations(real, OVERRUNS)
    assert {test: each.headline for test, each in found.items()} == {
        "test_triton": "write past the end of `totals` (float32[1000]), at element 1000",
        "test_raw": "read before the start of `from` (int32[100]), at element -1",
        "test_elementwise": "read past the end of `x` (float32[256]), at element 256",
    }
    assert found["test_triton"].place == "in double at test_a.py:9, program 7 of 8, BLOCK=128"
    assert real.results()["test_a.py::test_clean"] == ("passed", "clean")


UNWRITTEN = """
import torch

def test_sums():
    totals = torch.empty(1000, device="cuda")
    totals.sum().item()
"""


def test_an_uninitialized_tensor_is_placed_at_the_users_lines(real):
    (found,) = explanations(real, UNWRITTEN, "--tool", "initcheck").values()
    assert found.headline.startswith("read of an uninitialized tensor by PyTorch's `sum")
    assert [site.frame.line for site in found.sites] == [6, 5]
