"""Ranks, GPU indices and killed children, with the real sanitizer."""

import os
import subprocess
import sys

import pytest

from cudasan_batch.workers.node.gpus import visible_gpus
from cudasan_batch.workers.node.indices import GpuNames

pytestmark = pytest.mark.gpu

RANKED = """
import torch, torch.distributed as dist, triton, triton.language as tl

dist.init_process_group("gloo")  # NCCL refuses two ranks on one GPU.

@triton.jit
def fill(out, count, BLOCK: tl.constexpr):
    rows = tl.arange(0, BLOCK)
    tl.store(out + rows, 1.0, mask=rows < count)

def fill_together(count):
    fill[(1,)](torch.empty(1000, device="cuda"), count, BLOCK=1024)
    torch.cuda.synchronize()
    dist.barrier()

def test_before(): fill_together(1000)
def test_overruns_on_rank_1(): fill_together(1024 if dist.get_rank() == 1 else 1000)
def test_after(): fill_together(1000)
"""

NOTES_ITS_GPU = """
import os, torch

def test_gpu():
    torch.ones(1, device="cuda")
    uuid = torch.cuda.get_device_properties(0).uuid
    with open("seen", "w") as file:
        print(int(os.environ["CUDA_VISIBLE_DEVICES"]), f"GPU-{uuid}", file=file)
"""

CHILDREN = """
import multiprocessing, subprocess, sys, torch

USES_CUDA = "import os, time, torch; torch.ones(1, device='cuda'); print(flush=True); "

def test_crashes():
    subprocess.run([sys.executable, "-c", USES_CUDA + "os.kill(os.getpid(), 11)"])

def test_is_ended():
    command = [sys.executable, "-c", USES_CUDA + "time.sleep(60)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.terminate()

def test_ends_a_pool_without_cuda():
    torch.ones(1, device="cuda")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(abs, [1])
"""


def test_an_overrun_of_one_torchrun_rank_is_shown_on_its_test(real):
    pytest.importorskip("triton")
    real.env["GLOO_SOCKET_IFNAME"] = "lo"
    real.write("test_ranks.py", RANKED)
    # The sweep gives torchrun a rendezvous on 127.0.0.1.
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    real.write("cudasan.toml", f'[[suite]]\npath = "test_ranks.py"\nlauncher = {launcher}')
    print(*real.run("submit", "--gpus", 1, "--python", sys.executable, "--timeout", 120, code=1))
    assert real.results() == {
        "test_ranks.py::test_before": ("passed", "clean"),
        "test_ranks.py::test_overruns_on_rank_1": ("passed", "findings"),
        "test_ranks.py::test_after": ("passed", "clean"),
    }
    assert real.latest("test, kind, function, ranks", "findings") == [
        ("test_ranks.py::test_overruns_on_rank_1", "invalid-access", "fill", [1])
    ]


def test_a_test_gets_the_index_of_its_workers_gpu(real):
    pytest.importorskip("torch")
    whole = [gpu.uuid for gpu in visible_gpus(None) if not gpu.is_slice]
    if not whole:
        pytest.skip("a MIG slice has no index")
    real.env["CUDA_VISIBLE_DEVICES"] = whole[-1]
    real.write("test_gpu.py", NOTES_ITS_GPU)
    real.run("submit", "test_gpu.py", "--python", sys.executable)
    (index,) = GpuNames(os.environ).of(whole[-1:])
    assert (real.path / "seen").read_text().split() == [index, whole[-1]]
    assert real.latest("gpu_uuid", "results") == [(whole[-1],)]


def test_cuda_names_a_gpu_as_nvml_does():
    """A sweep asks this only on a machine with several GPUs."""
    gpu = visible_gpus(None)[0]
    if gpu.is_slice:
        pytest.skip("a MIG slice has no index")
    probe = [sys.executable, "-m", "cudasan_batch.workers.node.device_at"]
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.uuid}
    assert subprocess.check_output(probe, env=variables, text=True).strip() == gpu.uuid


def test_only_a_killed_child_that_used_cuda_leaves_its_test_incomplete(real):
    pytest.importorskip("torch")
    real.write("test_a.py", CHILDREN)
    print(*real.run("submit", "test_a.py", "--python", sys.executable, code=None))
    assert dict(real.latest("test, complete", "results")) == {
        "test_a.py::test_crashes": False,
        "test_a.py::test_is_ended": False,
        "test_a.py::test_ends_a_pool_without_cuda": True,
    }
