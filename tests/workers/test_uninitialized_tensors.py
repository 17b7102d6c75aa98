"""An uninitialized read inside PyTorch is a defect of the Python line that led to it."""

import pytest

from cudasan_batch.orchestrator.reports.explanation import explain
from cudasan_batch.workers.python.empty_tensors import allocation_line
from standins.in_process import sweep
from standins.logs import findings, prefixed

TORCH = "/venv/lib/python3.12/site-packages/torch"
KERNEL = [
    "Uninitialized __global__ memory read of size 4 bytes",
    "    at void at::native::reduce_kernel<(int)512, at::native::SumOp<float>>(T2)+0x90",
]
COPY = [
    "Host API memory access error at host access to 0x7f0000000200 of size 128 bytes",
    "    Uninitialized access to 0x7f0000000200 on access by cudaMemcpy source",
]


def read(start, *callers, operator="isclose", library="libtorch_cuda.so"):
    frames = [
        "cudaLaunchKernel [0x1] in libcudart.so.13",
        f"at::native::launch(at::TensorIterator&) [0x1] in {library}",
        "at::_ops::eq_Tensor::call(at::Tensor const&) [0x1] in libtorch_cpu.so",
        f"at::_ops::{operator}::call(at::Tensor const&) [0x1] in libtorch_cpu.so",
        f"assert_close in {TORCH}/testing/_comparison.py:1500",
        *callers,
    ]
    return prefixed(*start, *(f"    Host Frame: {each}" for each in frames), "")


@pytest.mark.parametrize("start", [KERNEL, COPY])
def test_it_is_named_and_told_apart_by_the_users_line(start):
    (found,) = findings(read(start, "check in /src/a.py:12", "test_a in /src/test_a.py:3"))
    explanation = explain(found, "/src")
    assert explanation.headline == "read of an uninitialized tensor by PyTorch's `isclose`"
    assert explanation.place.startswith("in check at a.py:12")
    (same,) = findings(read(start, "check in /src/a.py:12", "test_b in b.py:3", operator="abs"))
    (other,) = findings(read(start, "verify in /src/a.py:20"))
    assert same.fingerprint == found.fingerprint != other.fingerprint


def test_a_kernel_of_the_project_or_one_with_no_python_caller_keeps_its_place():
    own = read(KERNEL, "check in /src/a.py:12", library="my_ops.so")
    for log in (own, read(KERNEL)):
        assert findings(log)[0].function == "at::native::reduce_kernel"


def test_an_overrun_in_pytorch_names_its_operator_and_the_users_line():
    overrun = ["Invalid __global__ read of size 4 bytes", KERNEL[1]]
    (found,) = findings(read(overrun, "check in /src/a.py:12"))
    assert explain(found, "/src").details == (
        "PyTorch's `isclose` was called in check at a.py:12.",
    )


SOURCE = """\
def test_sums(given):
    totals = torch.empty(8, device="cuda")
    spare = given.new_empty(8)
    again = torch.empty(8)
    again = given + 1
    assert_close(
        totals, given)
    spare.copy_(given)
    torch.add(given, 1, out=spare)
    spare[0] = totals.sum()
    totals + spare
    again.sum()
def other(totals):
    totals.sum()
"""


@pytest.mark.parametrize(
    ("line", "allocated"),
    [(6, 2), (8, None), (9, None), (10, 2), (11, None), (12, None), (14, None)],
)
def test_the_source_tells_where_the_tensor_was_allocated(tmp_path, line, allocated):
    (tmp_path / "a.py").write_text(SOURCE)
    assert allocation_line(str(tmp_path / "a.py"), line) == allocated


def test_a_sweep_gives_both_lines(bench):
    source = bench.write("a.py", SOURCE)
    log = bench.write("initcheck.torch.log", read(KERNEL, f"test_sums in {source}:6"))
    suite = bench.gtest({"A.Reads": f"@cuda now {log.with_suffix('')}"})
    (row,) = sweep(bench, suite, tools=("initcheck",)).findings
    sites = explain(row.finding).sites
    assert [(site.label, site.frame.line) for site in sites] == [("read", 6), ("allocated", 2)]
