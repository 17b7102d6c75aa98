"""Stands in for PyTorch under the Triton test of recordings/test_frameworks.py.

Real Triton compiles that test's kernel. Unless the kernel's load has been given a mask, its launch
cues the recording at $STANDIN_OVERRUN. The tensor that it overran lies where it lay on the H100.
"""

import os
from pathlib import Path
from types import SimpleNamespace

from standins import triton_gpu

_SOURCE_ADDRESS = 0x7F78D8800000
_TARGET_ADDRESS = 0x7F78D8A00000

Tensor = triton_gpu.Tensor
cuda = SimpleNamespace(synchronize=lambda: None)


def _launch():
    is_masked = "mask=" in Path("test_frameworks.py").read_text()
    cue = "" if is_masked else f"now {os.environ['STANDIN_OVERRUN']}"
    os.write(int(os.environ["STANDIN_FD"]), f"@cuda {cue}\n".encode())


def ones(length, device):
    triton_gpu.use_real_launcher(_launch)
    return Tensor(_SOURCE_ADDRESS, length)


def empty(length, device):
    return Tensor(_TARGET_ADDRESS, length)
