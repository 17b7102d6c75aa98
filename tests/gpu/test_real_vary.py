"""`--vary` with real PyTorch, Triton, CuPy and torchvision. It needs compute-sanitizer 2026.3."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

CUPY_PROJECT = """
import cupy
_fill = cupy.RawKernel('extern "C" __global__ void fill(int* p) { p[threadIdx.x] = 1; }', "fill")

def ones(**stream):
    values = cupy.empty(32, dtype="int32")
    _fill((1,), (32,), (values,), **stream)
    return values

def careless_ones():
    return ones(stream=cupy.cuda.Stream.null)
"""
CUPY_TESTS = """
import cupy, project

def test_follows():
    with cupy.cuda.Stream():
        pass
    assert int(cupy.sort(project.ones()).sum()) == 32

def test_chooses_the_default():
    with cupy.cuda.Stream.null:
        assert int(project.ones().sum()) == 32

def test_ignores():
    assert int(project.careless_ones().sum()) == 32
"""
TRITON_PROJECT = """
import torch, triton
import triton.language as tl

@triton.jit
def copy(source, target, size, MASKS: tl.constexpr):
    places = tl.program_id(0) * 32 + tl.arange(0, 32)
    if MASKS:
        tl.store(target + places, tl.load(source + places, places < size), places < size)
    else:
        tl.store(target + places, tl.load(source + places, places < size))

def clone(source, masks=True):
    target = torch.empty_like(source)
    copy[(triton.cdiv(source.numel(), 32),)](source, target, source.numel(), MASKS=masks)
    return target

class Clone(torch.autograd.Function):
    forward = staticmethod(lambda context, source: clone(source))
    backward = staticmethod(lambda context, gradient: clone(gradient.contiguous()))
"""
SOUND_TESTS = """
import concurrent.futures, pytest, torch, project

AT_IMPORT = project.clone(torch.ones(64, device="cuda")) if torch.cuda.is_available() else None

@pytest.fixture(scope="module")
def shared():
    return project.clone(AT_IMPORT)

def test_has_a_stream_and_older_tensors(shared):
    assert torch.cuda.current_stream() != torch.cuda.default_stream()
    assert project.clone(shared + AT_IMPORT).sum().item() == 128

def test_backward():
    project.Clone.apply(torch.ones(64, device="cuda", requires_grad=True)).sum().backward()

def test_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(project.clone, AT_IMPORT).result()

def test_chooses_the_default():
    with torch.cuda.stream(torch.cuda.default_stream()):
        total = project.Clone.apply(torch.ones(64, device="cuda", requires_grad=True)).sum()
    total.backward()

def test_enters_the_default():
    with torch.cuda.default_stream():
        project.clone(AT_IMPORT)

def test_libraries():
    square = torch.randn(16, 16, device="cuda")
    torch.linalg.svd(square @ square)
    torch.nn.Conv2d(4, 4, 3).cuda()(torch.zeros(1, 4, 8, 8, device="cuda"))
"""
TORCHVISION_TESTS = """
import torch, torchvision

def ones(*shape):
    return torch.ones(shape, device="cuda", requires_grad=True)

def test_deform_conv2d():
    result = torchvision.ops.deform_conv2d(ones(1, 2, 6, 6), ones(1, 18, 4, 4), ones(2, 2, 3, 3))
    result.sum().backward()

def test_roi_pool():
    boxes = torch.tensor([[0.0, 0, 0, 4, 4]], device="cuda")
    torchvision.ops.roi_pool(ones(1, 2, 6, 6), boxes, 2).sum().backward()
"""
SHAPES_TESTS = """
import os, pytest, torch, project

@pytest.mark.parametrize("shape", [(64,)])
def test_ragged(shape):
    source = torch.randn(shape, device="cuda")
    assert torch.equal(project.clone(source, masks=os.path.exists("fixed")), source)

@pytest.mark.parametrize("size", [64])
def test_sound(size):
    assert project.clone(torch.ones(size, device="cuda")).sum().item() == 64

@pytest.mark.parametrize("size", [64])
def test_has_an_index(size):
    torch.ones(size, device="cuda")[torch.tensor([63], device="cuda")].item()
"""


def submit(real, mode, tests, project="", code=0):
    real.write("project.py", project)
    real.write("test_a.py", tests)
    print(*real.run("submit", "test_a.py", "--python", sys.executable, "--vary", mode, code=code))


def reported(real, columns):
    return real.sql(f"SELECT DISTINCT {columns} FROM findings WHERE suppressed_by IS NULL")


def test_a_planted_launch_on_the_default_stream_is_found(real):
    pytest.importorskip("cupy")
    submit(real, "streams", CUPY_TESTS, CUPY_PROJECT, code=1)
    assert reported(real, "test, kind, kernel") == [
        ("test_a.py::test_ignores", "default-stream", "fill")
    ]
    assert {outcome for outcome, _ in real.results().values()} == {"passed"}
    ((fingerprint,),) = reported(real, "fingerprint")
    assert "project.py" in real.run("show", fingerprint)[0]


def test_sound_uses_of_streams_are_clean(real):
    pytest.importorskip("triton")
    submit(real, "streams", SOUND_TESTS, TRITON_PROJECT)
    assert set(real.results().values()) == {("passed", "clean")}


def test_torchvisions_deformable_convolution_ignores_the_current_stream(real):
    """This is pytorch/vision's issue 9513."""
    torchvision = pytest.importorskip("torchvision")
    if not torchvision.__version__.startswith("0.26."):
        pytest.skip("other releases may have the fix")
    submit(real, "streams", TORCHVISION_TESTS, code=1)
    assert reported(real, "test, kind") == [("test_a.py::test_deform_conv2d", "default-stream")]
    assert {kernel.rpartition("::")[2] for (kernel,) in reported(real, "kernel")} == {
        "deformable_im2col_kernel",
        "deformable_col2im_kernel",
        "deformable_col2im_coord_kernel",
    }


def test_a_planted_store_without_a_mask_is_found_with_another_size(real):
    pytest.importorskip("triton")
    submit(real, "shapes", SHAPES_TESTS, TRITON_PROJECT, code=1)
    (found,) = reported(real, "test, function, argument, variation.new, fingerprint, command")
    test, function, argument, size, fingerprint, command = found
    assert (test, function, argument) == ("test_a.py::test_ragged[shape0]", "copy", "target")
    assert size in (63, 65)
    assert real.results()["test_a.py::test_sound[64]"] == ("passed", "clean")
    repeated = subprocess.run(command, shell=True, env=real.env, capture_output=True, text=True)
    assert "Invalid __global__ write" in repeated.stdout
    real.run("verify", fingerprint, code=1)
    real.write("fixed", "")
    real.run("verify", fingerprint, code=0)
