"""`pytest --cudasan` against `compute-sanitizer pytest`, on one small Triton test with an overrun.

It needs a GPU, PyTorch and Triton. With `--standins` it needs none of them: the sanitizer is
then the tests' stand-in, and importing PyTorch is four seconds of sleep.
It also measures what the plugin costs a pytest that is not given the flag.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time

from common import scratch_bench

from standins.bench import compiled
from standins.plugin import TRITON_OVERRUN, environment_with_plugin

ENTRY = "cudasan_batch.orchestrator.pytest_plugin.entry"
PYTEST = [sys.executable, "-m", "pytest"]
IMPORT_SECONDS = 4
SLOW_TORCH = f"import ctypes, time; time.sleep({IMPORT_SECONDS})"
STAND_IN = """
import os, torch

def test_fills():
    torch.ctypes.CDLL(os.environ["STANDIN_DRIVER"])
    os.write(int(os.environ["STANDIN_FD"]), b"@cuda now memcheck.global_write\\n")
"""


def run(bench, command):
    """Return a command's seconds and its output."""
    began = time.monotonic()
    ended = subprocess.run(
        command,
        cwd=bench.path,
        env=environment_with_plugin(bench),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return time.monotonic() - began, ended.stdout


def medians(bench, commands, repeats):
    """Return each command's median seconds and last output. A first round fills the caches."""
    rounds = [[run(bench, each) for each in commands] for _ in range(repeats + 1)][1:]
    return [
        (statistics.median(seconds for seconds, _ in runs), runs[-1][1])
        for runs in zip(*rounds, strict=True)
    ]


def use_stand_in_for_torch(bench):
    (bench.state / "2026.4").touch()
    bench.write("site-packages/torch/__init__.py", SLOW_TORCH)
    bench.env["PYTHONPATH"] += f":{bench.path / 'site-packages'}"
    driver = compiled("libcuda.cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
    bench.env["STANDIN_DRIVER"] = str(driver)


def with_the_flag(standins, repeats):
    with scratch_bench(standins) as bench:
        bench.write("test_fill.py", STAND_IN if standins else TRITON_OVERRUN)
        bare = ["compute-sanitizer", "--tool=memcheck", *PYTEST, "test_fill.py"]
        if standins:
            use_stand_in_for_torch(bench)
            bare = ["env", "CUDA_VISIBLE_DEVICES=0", *bare]
        commands = [bare, [*PYTEST, "--cudasan", "test_fill.py"]]
        (theirs, their_output), (ours, our_output) = medians(bench, commands, repeats)
    print(our_output)
    assert "1 failed" in our_output and "past the end" in our_output
    found = "found" if "Invalid __global__ write" in their_output else "missed"
    print(f"compute-sanitizer pytest: {theirs:.2f} s, and it {found} the overrun")
    print(f"pytest --cudasan: {ours:.2f} s, which is {ours - theirs:.2f} s more")


def without_the_flag():
    with scratch_bench(standins=False) as bench:
        bench.write("test_a.py", "def test_a(): pass")
        (off, _), (on, _) = medians(bench, [[*PYTEST, "-p", "no:cudasan"], PYTEST], repeats=30)
        _, times = run(bench, [sys.executable, "-X", "importtime", "-c", f"import pytest, {ENTRY}"])
    microseconds = int(re.findall(rf"(\d+) \| {ENTRY}", times)[-1])
    print(f"pytest without the plugin: {1000 * off:.0f} ms, and with it: {1000 * on:.0f} ms")
    print(f"importing the plugin: {microseconds / 1000:.1f} ms")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--standins", action="store_true")
parser.add_argument("--repeats", type=int, default=3)
options = parser.parse_args()
with_the_flag(options.standins, options.repeats)
without_the_flag()
