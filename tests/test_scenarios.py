"""Each scenario is swept under the stand-in sanitizer and under the real one, with the same result.

Most tests rely on the stand-in, which is only a model. These show that the model is true.
"""

import json
import subprocess
from dataclasses import dataclass

import pytest

from standins.bench import CLEAN, DATA, OVERRUN, RACE, SANITIZER, Bench
from standins.in_process import sweep
from standins.planted import EXAMPLE

PASSED = ("passed", "clean")


@dataclass(frozen=True)
class Scenario:
    """The test `Buffers.Subject` runs between two innocent tests."""

    tool: str
    #: The subject's steps under the stand-in.
    cues: list
    #: The subject's body under the real tool. It can use `KERNELS` and the planted `Buffers`.
    cuda: str
    #: The subject's outcome and verdict.
    result: tuple
    #: The kind of its one defect.
    kind: str | None = None
    exit_code: int = 1
    timeout: int = 120


KERNELS = """
__global__ void write_at(int* out, int index) { out[index] = 1; }

__global__ void increment(int* values) { values[threadIdx.x] += 1; }

__global__ void reverse(int* out) {
  __shared__ int tile[kCount];
  tile[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = tile[kCount - 1 - threadIdx.x];
}

__global__ void half_barrier(int* out) {
  if (threadIdx.x < 16) __syncthreads();
  out[threadIdx.x] = 1;
}
"""
COUNT_UP = "count_up<<<1, kCount>>>(raw);"

SCENARIOS = {
    "clean": Scenario("memcheck", [CLEAN], COUNT_UP, PASSED, exit_code=0),
    "overrun": Scenario(
        "memcheck",
        [OVERRUN, "fail"],
        "write_at<<<1, 1>>>(zeroed, kCount);",
        ("failed", "findings"),
        "invalid-access",
    ),
    "race": Scenario(
        "racecheck", [RACE], "reverse<<<1, kCount>>>(raw);", ("passed", "findings"), "race"
    ),
    "uninitialized read": Scenario(
        "initcheck",
        ["@cuda now initcheck.uninit_read"],
        "increment<<<1, 2>>>(raw);",
        ("passed", "findings"),
        "uninitialized-read",
    ),
    "barrier": Scenario(
        "synccheck",
        ["@cuda now synccheck.bad_syncwarp", "fail"],
        "half_barrier<<<1, 64>>>(raw);",
        ("failed", "findings"),
        "barrier",
    ),
    "leak": Scenario(
        "memcheck",
        ["@cuda leak Buffers_Subject_Test::TestBody"],
        "void* scratch; cudaMalloc(&scratch, 640);",
        ("passed", "findings"),
        "leak",
    ),
    "hang": Scenario(
        "memcheck",
        [CLEAN, "hang"],
        "for (;;) pause();",
        ("timeout", "unchecked"),
        exit_code=3,
        timeout=6,
    ),
}


def cuda_source(scenario):
    bodies = {"Before": COUNT_UP, "Subject": scenario.cuda, "After": COUNT_UP}
    tests = [f"TEST_F(Buffers, {name}) {{ {body} }}" for name, body in bodies.items()]
    return "\n".join(["#include <unistd.h>", '#include "buffers.cuh"', KERNELS, *tests, ""])


def check_the_stored_run(bench, scenario):
    assert bench.results() == {
        "Buffers.Before": PASSED,
        "Buffers.Subject": scenario.result,
        "Buffers.After": PASSED,
    }
    defects = [("Buffers.Subject", scenario.kind)] if scenario.kind else []
    assert bench.latest("DISTINCT test, kind", "findings") == defects
    assert bench.latest("exit_code", "runs") == [(scenario.exit_code,)]


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_under_the_stand_in(bench, scenario):
    cases = {"Buffers.Before": CLEAN, "Buffers.Subject": scenario.cues, "Buffers.After": CLEAN}
    sweep(bench, bench.gtest(cases), tools=[scenario.tool], timeout=scenario.timeout)
    check_the_stored_run(bench, scenario)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_under_the_real_tool(tmp_path, scenario):
    bench = Bench(tmp_path, standins=False)
    source = bench.write("suite.cu", cuda_source(scenario))
    suite = bench.path / "suite"
    flags = ["-std=c++17", "-arch=native", "-lineinfo", "-g", "-I", EXAMPLE]
    subprocess.run(["nvcc", *flags, source, "-lgtest_main", "-lgtest", "-o", suite], check=True)
    options = ["--tool", scenario.tool, "--timeout", scenario.timeout, "--procs-per-gpu", 1]
    bench.run("submit", suite, *options, code=scenario.exit_code)
    check_the_stored_run(bench, scenario)


def last_lines(log):
    """Return the sanitizer's lines after its last record."""
    lines = [line.rstrip() for line in log.splitlines() if line.startswith("=========")]
    return "\n".join(lines[1:]).rpartition("=========\n")[2]


@pytest.mark.parametrize(
    ("recording", "script"),
    [
        ("memcheck.clean", "echo @cuda"),
        ("memcheck.exit_3", "echo @cuda; exit 3"),
        ("memcheck.segv", "echo @cuda; kill -SEGV $$"),
        ("memcheck.no_cuda", "true"),
        ("memcheck.gtest_no_match", "true"),
        ("memcheck.leak", "echo @cuda now memcheck.leak"),
        ("memcheck.device_leak", "echo @cuda now memcheck.device_leak"),
        ("memcheck.flood_then_second", "echo @cuda now memcheck.flood_no_limit"),
        ("racecheck.clean", "echo @cuda"),
        ("racecheck.race_read_write", "echo @cuda now racecheck.race_read_write"),
        ("racecheck.race_in_warp", "echo @cuda now racecheck.race_in_warp"),
        ("initcheck.uninit_read", "echo @cuda now initcheck.uninit_read"),
        ("synccheck.bad_syncwarp", "echo @cuda now synccheck.bad_syncwarp"),
    ],
)
def test_the_stand_in_ends_as_the_recordings_do(bench, recording, script):
    index = map(json.loads, (DATA / "recordings/index.jsonl").read_text().splitlines())
    words = next(entry for entry in index if entry["name"] == recording)["flags"].split()
    flags = [f"{name}={value}" for name, value in zip(words[::2], words[1::2], strict=True)]
    command = [*SANITIZER, f"--tool={recording.partition('.')[0]}", *flags, "sh", "-c", script]
    env = {**bench.env, "CUDA_VISIBLE_DEVICES": "0"}
    printed = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    recorded = (DATA / "recordings/2025.3" / f"{recording}.log").read_text()
    assert last_lines(printed) == last_lines(recorded) != ""
