"""The product on a real GPU, with nothing standing in."""

import gzip
import importlib.util
import re
import shutil
import subprocess
import sys

import pynvml
import pytest

from cudasan_batch.workers.node.canary import PROBE_COMMAND
from standins.bench import DATA, wait_until
from standins.cluster import running_cluster
from standins.planted import EXAMPLE, SWEEP

pytestmark = pytest.mark.gpu
IDENTITIES = "DISTINCT tool, test, fingerprint"
# These have no finding to show under some tools, and must then be unchecked.
MISBEHAVING = {"Buffers.Hangs", "Buffers.Segfaults", "Buffers.Faults", "Careless.FaultsAndPasses"}


def planted():
    return {
        (*match.groups(), source.name, number)
        for source in EXAMPLE.glob("*.cu")
        for number, line in enumerate(source.read_text().splitlines(), 1)
        if (match := re.search(r"// planted: (\S+) (\S+) (\S+)", line))
    }


def test_every_planted_defect_is_pinned_on_its_test_and_line(batched):
    assert (
        set(batched.latest("tool, kind, test, parse_filename(file), line", "findings")) == planted()
    )


def test_no_innocent_test_is_unchecked_or_fails(batched):
    print(*batched.sql("SELECT tool, test, reason FROM results WHERE reason IS NOT NULL"), sep="\n")
    rows = batched.latest("tool, test, outcome, verdict", "results")
    assert {test for _, test, _, verdict in rows if verdict == "unchecked"} == MISBEHAVING
    guilty = MISBEHAVING | {test for _, _, test, _, _ in planted()}
    assert {outcome for _, test, outcome, _ in rows if test not in guilty} == {"passed", "skipped"}


def test_isolation_finds_the_same(batched, build, real):
    real.run("submit", *SWEEP, "--isolate", "--procs-per-gpu", "6", build / "*_test", code=1)
    assert real.latest(IDENTITIES, "findings") == batched.latest(IDENTITIES, "findings")


def test_the_ctest_directory_finds_the_same(batched, build, real):
    real.run("submit", *SWEEP, build, code=1)
    assert real.latest(IDENTITIES, "findings") == batched.latest(IDENTITIES, "findings")
    assert real.latest("tool, suite, test", "results") == batched.latest(
        "tool, suite, test", "results"
    )


def test_a_repeat_command_repeats_the_finding(batched):
    (command,) = batched.sql(
        "SELECT command FROM findings WHERE test = 'Buffers.WritesPastTheEnd'"
    )[0]
    assert (
        "defects_test.cu:6"
        in subprocess.run(command, shell=True, capture_output=True, text=True).stdout
    )


def test_overruns_inside_python_pools_are_found(real):
    if not all(map(importlib.util.find_spec, ["torch", "triton", "cupy"])):
        pytest.skip("needs PyTorch, Triton and CuPy")
    suite = shutil.copy(DATA / "recordings" / "test_frameworks.py", real.path)
    print(
        *real.run("submit", suite, "--python", sys.executable, "--filter", "*::test_[!n]*", code=1)
    )
    assert {test.partition("::")[2]: verdict for test, (_, verdict) in real.results().items()} == {
        "test_cupy_clean": "clean",
        "test_cupy_past_end": "findings",
        "test_torch_clean": "clean",
        "test_triton_past_end": "findings",
        "test_bindings_init": "clean",
    }
    assert real.latest("DISTINCT kind, function", "findings") == [
        ("invalid-access", "bump"),
        ("invalid-access", "copy"),
    ]


def test_doctor_and_demo_use_the_gpu(real):
    assert sum(row["detail"] == "found its canary" for row in real.json("doctor")) >= 4
    errors = real.run("demo", "--store", real.store)[1]
    assert "runs on this machine's GPU" in errors
    assert "found 5 of the 5" in errors
    assert not real.sql("FROM findings WHERE command IS NOT NULL")
    assert real.latest("source", "runs") == [("sweep",)]
    assert len(real.latest("fingerprint", "findings")) == 5


def test_a_killed_sweep_on_a_separate_head_resumes_to_the_same_findings(batched, build, real):
    def on_the_gpu():
        return pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))

    def stored():
        return real.sql("SELECT count(*) FROM results")[0][0]

    before, total = len(on_the_gpu()), len(batched.latest("test", "results"))
    with running_cluster(real) as cluster:
        cluster.add_node([0])
        with real.start("submit", *SWEEP, "--address", cluster.address, build / "*_test") as driver:
            wait_until(lambda: stored() >= total / 2 and len(on_the_gpu()) > before)
            driver.kill()
        wait_until(lambda: not real.test_processes() and len(on_the_gpu()) <= before, 30)
        assert stored() < total
        print(f"killed at {stored()} of {total} results")
        real.run("resume", "latest", "--address", cluster.address, code=1)
        assert not real.test_processes()
    assert real.latest(IDENTITIES, "findings") == batched.latest(IDENTITIES, "findings")
    assert real.latest("tool, test, outcome", "results") == batched.latest(
        "tool, test, outcome", "results"
    )
    assert len(on_the_gpu()) <= before


def test_a_program_whose_first_cuda_call_comes_after_a_minute_is_checked(real):
    run = f"runpy.run_path({PROBE_COMMAND[-1]!r}, run_name='__main__')"
    real.write("late.py", f"import runpy, time\ntime.sleep(70)\n{run}")
    command = f"{sys.executable} late.py --gtest_filter=Demo.ReversesWithoutABarrier"
    # After an overrun it would be run again past its fault, and sleep twice.
    real.run("submit", command, "--tool", "racecheck", "--timeout", "120", code=1)
    assert real.latest("kind, function", "findings") == [("race", "reverse")]
    assert real.latest("checked", "results") == [(True,)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_tests_that_do_not_fit_side_by_side_are_clean(real, tool):
    pytest.importorskip("cupy")
    real.write(
        "test_large.py",
        """
import time, cupy, pytest
@pytest.mark.parametrize("n", range(4))
def test_large(n):
    held = cupy.cuda.alloc(cupy.cuda.Device().mem_info[1] * 2 // 5)
    time.sleep(1.5)
""",
    )
    errors = real.run("submit", "test_large.py", "--tool", tool, "--python", sys.executable, "-v")[
        1
    ]
    assert "memory ran out" in errors and "api-error" not in errors
    assert real.latest("outcome, verdict, flaky", "results") == [("passed", "clean", False)] * 4


def test_a_race_behind_the_cap_on_hazards_is_found(real):
    source = """
#define RACES(name) __global__ void name(int* out) { \\
  __shared__ int tile[128]; \\
  tile[threadIdx.x] = threadIdx.x; \\
  out[threadIdx.x] = tile[127 - threadIdx.x]; }
RACES(first)
RACES(second)
int main() {
  int* out;
  cudaMalloc(&out, 128 * sizeof(int));
  first<<<1, 128>>>(out);
  second<<<1, 128>>>(out);
  return cudaFree(out);
}
"""
    build = ["nvcc", "-arch=native", real.write("races.cu", source), "-o", real.path / "races"]
    subprocess.run(build, check=True)
    real.env["NV_COMPUTE_SANITIZER_MAX_RACECHECK_HAZARDS"] = "100"  # Each kernel has 512.
    real.run("submit", "./races", "--tool", "racecheck", code=1)
    logs = [gzip.decompress(path.read_bytes()) for path in real.store.rglob("*.log.gz")]
    assert any(b"[100 hazards]" in log for log in logs)
    assert real.latest("verdict, complete", "results") == [("findings", True)]
    assert real.latest("DISTINCT function", "findings") == [("first",), ("second",)]
