"""`--vary streams` reports the launches that ignore the current stream, and no others."""

from unittest.mock import Mock

import pytest

from cudasan_batch.workers.vary.streams.cudasan_markers import ON_DEFAULT_STREAM, ON_TEST_STREAM
from cudasan_batch.workers.vary.streams.watch import StreamsWatch
from standins.bench import CLEAN
from standins.commands import command_on
from standins.in_process import sweep
from standins.suites import with_bad_call, with_driver

TORCH = """
import sys, types
current = 0
def _set(handle): globals()["current"] = handle
class Stream:
    def __init__(self, handle=0x5000): self.cuda_stream = handle
_C = types.SimpleNamespace(_cuda_setStream=_set)
cuda = types.SimpleNamespace(
    is_available=lambda: True,
    Stream=Stream,
    ExternalStream=Stream,
    default_stream=lambda: Stream(0),
    current_stream=lambda: Stream(current),
    set_stream=lambda stream: _C._cuda_setStream(stream.cuda_stream),
)
"""
#: As in CuPy, the end of a `with` block returns to the last stream that was entered.
CUPY = """
import types
class Stream:
    def __init__(self, ptr=0x6000, non_blocking=False): self.ptr = ptr
    def use(self): globals()["current"] = self
    def __enter__(self): entered.append(self); globals()["current"] = self
    def __exit__(self, *error): entered.pop(); globals()["current"] = entered[-1]
class ExternalStream(Stream): pass
current = Stream.null = Stream(0)
entered = [current]
cuda = types.SimpleNamespace(
    is_available=lambda: True,
    Stream=Stream,
    ExternalStream=ExternalStream,
    get_current_stream=lambda: current,
)
"""
SUITE = """
import os, pytest, torch
from conftest import cuda

def launch(kernel, stream, *frames):
    cuda(f"on {stream or 0xdef0:#x} {kernel} {'|'.join(frames)}")

if "STANDIN_FD" in os.environ:
    launch("at_import", torch.current)

@pytest.fixture(scope="module")
def tensor():
    launch("in_fixture", torch.current)

def test_follows(tensor):
    launch("follows", torch.current)

def test_chooses_default():
    torch.cuda.set_stream(torch.cuda.default_stream())
    launch("chosen", torch.current)

def test_ignores():
    stream = torch.current if os.path.exists("fixed") else 0
    for _ in range(3):
        launch("_Z7ignoresPi", stream, "forward [0x1] in _C.so", "deform in /project/ops.py:7")

def test_calls_a_library():
    launch("_Z4gemmPf", 0, "cublasSgemm [0x1] in libcublas.so.13")

def test_has_a_failed_call():
    cuda(f"now {os.getcwd()}/memcheck.bad_call")

def test_overruns():
    cuda("now memcheck.global_write")

def test_imports_cupy():
    import cupy
    with cupy.cuda.Stream(0x7000):
        pass
    assert cupy.current.ptr == torch.current
    with cupy.cuda.Stream.null:
        launch("chosen_in_cupy", 0)
"""


@pytest.fixture
def project(bench):
    (bench.state / "2026.4").touch()
    with_driver(bench, ".")
    with_bad_call(bench)
    bench.write("torch.py", TORCH)
    bench.write("cupy.py", CUPY)
    bench.write("test_a.py", SUITE)
    return bench


def test_only_the_launch_that_ignores_the_current_stream_is_a_defect(project):
    swept = sweep(project, "test_a.py", project.gtest({"A.B": CLEAN}), vary="streams")
    (found,) = [row for row in swept.findings if not row.suppressed_by]
    assert (found.test, found.kind) == ("test_a.py::test_ignores", "default-stream")
    assert (found.kernel, found.attribution) == ("ignores", "confirmed")
    assert (swept.code, swept.run.label) == (1, "vary-streams")
    assert swept.not_clean == {
        "test_a.py::test_ignores": ("passed", "findings"),
        "test_a.py::test_overruns": ("passed", "findings"),
        "A.B": ("skipped", "skipped"),
    }
    assert swept.run.failing == [found.fingerprint]
    shown = command_on(project, "show", found.fingerprint)[0]
    assert "/project/ops.py:7" in shown
    assert "--dump-kernel-launches" in shown
    assert "-p cudasan_vary.streams.cudasan_streams" in shown

    command_on(project, "verify", found.fingerprint, code=1)
    project.write("fixed", "")
    command_on(project, "verify", found.fingerprint, code=0)


def test_a_test_is_unchecked_if_the_streams_cannot_be_told_apart(project):
    project.env["STANDIN_ONE_STREAM"] = "1"
    swept = sweep(project, "test_a.py::test_ignores", vary="streams")
    (row,) = swept.rows
    assert (swept.code, row.verdict, swept.findings) == (3, "unchecked", [])
    assert "did not tell the default stream" in row.reason


def test_a_run_that_varies_nothing_does_not_pass(project):
    project.write("test_b.py", "def test_plain(): pass")
    swept = sweep(project, "test_b.py", vary="streams")
    assert swept.code == 3
    assert "--vary streams found no pytest test that it could vary" in swept.run.problems


def test_an_old_sanitizer_is_refused(project):
    (project.state / "2026.4").unlink()
    errors = command_on(project, "submit", "test_a.py", "--vary", "streams", code=2)[1]
    assert "--vary streams needs compute-sanitizer 2026.3" in errors


SITE = "/venv/lib/python3.12/site-packages"
PYTHON = "_PyEval_EvalFrameDefault [0x1db2ed] in /venv/bin/python3"
TRITON = [
    "launch [0x1d7e] in /cache/__triton_launcher.cpython-312-x86_64-linux-gnu.so",
    PYTHON,
    f"__call__ in {SITE}/triton/backends/nvidia/driver.py:713",
]
CUPY_LAUNCH = [f" [0x1] in {SITE}/cupy/cuda/function.cpython-312-x86_64-linux-gnu.so", PYTHON]
EXTENSION = [
    "cudaLaunchKernel [0x1] in libcudart.so.13",
    f" [0x2] in {SITE}/torchvision/_C.so",
    f"c10::Dispatcher::callBoxed [0x3] in {SITE}/torch/lib/libtorch_cpu.so",
]
OPERATOR = "softmax in /project/ops.py:7"
MAIN = "_run_module_as_main in <frozen runpy>:198"
TEST = ["test_a in /project/test_a.py:3", "pytest_pyfunc_call in python.py:167", MAIN]
BACKWARD = [f"torch::autograd::Engine::thread_main() [0x1] in {SITE}/torch/lib/libtorch_cpu.so"]


def reported(*stacks):
    """Return the findings that launches on the default stream, with these host stacks, make."""
    monitor = Mock()
    watch = StreamsWatch(monitor)
    launches = [(ON_DEFAULT_STREAM, "0x0", TEST), (ON_TEST_STREAM, "0x5000", TEST)]
    launches += [("_Z6kernelPf", "0x0", stack) for stack in stacks]
    for kernel, stream, stack in launches:
        frames = [f"        Host Frame: {each}" for each in stack]
        watch.on_launch(["Launch #1", f"  Kernel: {kernel}", f"  Stream: {stream}", *frames], "t")
    return monitor.finding.call_args_list


@pytest.mark.parametrize(
    ("frames", "is_defect"),
    [
        ([*EXTENSION, *TEST], True),
        ([*EXTENSION, *BACKWARD], True),
        ([*EXTENSION, *TEST[:2]], True),
        ([*TRITON, OPERATOR, *TEST], True),
        ([*CUPY_LAUNCH, OPERATOR, *TEST], True),
        ([f" [0x1] in {SITE}/cupy/cuda/thrust.cpython-312-x86_64-linux-gnu.so", *TEST], True),
        ([*CUPY_LAUNCH, *TEST], False),
        ([*TRITON, *TEST], False),
        ([*EXTENSION, "_bootstrap in /usr/lib/python3.12/threading.py:1030"], False),
        ([*EXTENSION, "<module> in child.py:1", MAIN], False),
        ([f" [0x1] in {SITE}/torch/lib/libtorch_cuda_linalg.so", OPERATOR, *TEST], False),
        ([" [0x1] in libcusolver.so.12", *EXTENSION, *TEST], False),
        (["cudaMemset [0x1] in _C.so", *EXTENSION, *TEST], False),
    ],
)
def test_whose_launch_it_is(frames, is_defect):
    assert len(reported(frames)) == is_defect


def test_a_backward_pass_may_follow_a_forward_pass_on_the_default_stream():
    in_a_thread = [*EXTENSION, "_bootstrap in threading.py:1030"]
    assert reported(in_a_thread, [*EXTENSION, *BACKWARD]) == []
