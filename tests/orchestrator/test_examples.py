"""The settings in examples/, each on a small project of its shape."""

import shutil

import pytest

from cudasan_batch.orchestrator import events
from standins import projects
from standins.in_process import sweep
from standins.suites import CUDA_IN_PYTHON

PASSED, SKIPPED = ("passed", "clean"), ("skipped", "skipped")


def verdicts(swept, tool="memcheck"):
    return {(r.suite, r.test): (r.outcome, r.verdict) for r in swept.rows if r.tool == tool}


def idle_overrides(swept):
    return [note for note in swept.run.notes if "matches no test" in note]


def test_a_project_like_cudf(bench):
    projects.like_cudf(bench)
    swept = sweep(bench, settings=projects.example("cudf"))
    assert verdicts(swept) == {
        ("COPY_TEST", "Copy.Slice"): PASSED,
        ("COPY_TEST", "Copy.Gather"): ("passed", "findings"),
        ("COPY_TEST", "Copy.Split"): PASSED,
        ("STREAM_TEST", "Stream.Sort"): PASSED,
        ("ERROR_TEST", "Error.Throws"): SKIPPED,
        ("LARGE_STRINGS_TEST", "Large.One"): PASSED,
        ("LARGE_STRINGS_TEST", "Large.Two"): PASSED,
        ("libcudf", "generate_resource_spec"): SKIPPED,
    }
    assert ["Copy.Slice", "Copy.Gather", "Copy.Split"] in swept.batches
    assert not any(each.work.affinity for each in swept.of(events.BatchStarted))
    assert (swept.code, swept.run.problems, idle_overrides(swept)) == (1, [], [])


def test_a_project_like_cccl(bench):
    projects.like_cccl(bench)
    bench.env["CCCL_TEST_MODE"] = "compute-sanitizer-memcheck"
    swept = sweep(bench, settings=projects.example("cccl"), tools=("memcheck", "racecheck"))
    cases = ("small", "large")
    memcheck = {
        **{(f"cub.test.device_{n}", c): PASSED for n in ("scan", "segmented_sort") for c in cases},
        **{(f"cub.test.{n}", c): SKIPPED for n in ("debug", "cdp_variant_state") for c in cases},
        ("cccl", "cub.test.plain"): PASSED,
        ("libcudacxx.test.lit", "mini :: atomic.test"): PASSED,
        ("libcudacxx.test.lit", "mini :: span.test"): ("passed", "findings"),
    }
    assert verdicts(swept) == memcheck
    assert verdicts(swept, "racecheck") == {
        **memcheck,
        **{("cub.test.device_segmented_sort", case): SKIPPED for case in cases},
        ("cub.test.device_scan", "large"): SKIPPED,
        ("libcudacxx.test.lit", "mini :: span.test"): PASSED,
    }
    assert ["small", "large"] in swept.batches
    assert swept.run.problems == []
    assert not any(each.work.constraints.serial for each in swept.of(events.BatchStarted))
    assert (swept.code, idle_overrides(swept)) == (1, [])


def test_a_project_like_llama_cpp(bench):
    projects.like_llama(bench)
    swept = sweep(bench, settings=projects.example("llama.cpp"))
    assert verdicts(swept) == {
        ("backend-ops", "ADD"): PASSED,
        ("backend-ops", "MUL_MAT"): ("passed", "findings"),
        ("backend-ops", "ROPE"): ("failed", "clean"),
        ("backend-ops", "VIEW"): SKIPPED,
    }
    assert (swept.code, idle_overrides(swept)) == (1, [])


EXTENSION_TESTS = """
import os, pytest

@pytest.fixture(autouse=True)
def cuda(): os.write(int(os.environ["STANDIN_FD"]), b"@cuda\\n")

def test_deterministic(): assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
@pytest.mark.large
def test_large(): pass
@pytest.mark.slow
def test_slow(): pass
"""


def test_a_project_like_a_pytorch_extension(bench):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    bench.write("tests/test_ops.py", EXTENSION_TESTS)
    swept = sweep(bench, settings=projects.example("pytorch"), tools=("racecheck",))
    assert swept.verdicts == {
        "tests/test_ops.py::test_deterministic": PASSED,
        "tests/test_ops.py::test_large": SKIPPED,
    }
    assert swept.code == 0


#: It stands in for torchrun, since PyTorch is too large to install for the tests.
TWO_RANKS = """
while [ "${1#--}" != "$1" ]; do shift; done
RANK=1 WORLD_SIZE=2 "$@" &
RANK=0 WORLD_SIZE=2 "$@" && wait $!
"""


def test_a_project_like_vllm(bench):
    bench.env |= {"STANDIN_GPUS": "2", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    bench.script(".state/bin/torchrun", TWO_RANKS)
    tests = {
        "kernels/test_k.py": "def test_server(): cuda()",
        "distributed/test_d.py": "def test_tp2(): cuda(); assert ',' in os.environ[VISIBLE]",
        "torchrun/test_t.py": "def test_rank(): cuda(OVERRUN * int(os.environ['RANK']))",
    }
    names = "VISIBLE = 'CUDA_VISIBLE_DEVICES'\nOVERRUN = 'now memcheck.global_write'\n"
    for file, test in tests.items():
        bench.write(f"tests/{file}", CUDA_IN_PYTHON + names + test)
    swept = sweep(bench, settings=projects.example("vllm"))
    assert swept.not_clean == {"tests/torchrun/test_t.py::test_rank": ("passed", "findings")}
    assert (len(swept.rows), list(swept.findings[0].ranks), idle_overrides(swept)) == (3, [1], [])


WARP_TESTS = """
import unittest

def test_add(test, device): cuda()

class TestMath(unittest.TestCase):
    pass

for device in ("cpu", "cuda_0"):
    setattr(TestMath, f"test_add_{device}", lambda self, device=device: test_add(self, device))
"""


def test_a_project_like_warp(bench):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    bench.write("warp/tests/test_math.py", CUDA_IN_PYTHON + WARP_TESTS)
    swept = sweep(bench, settings=projects.example("warp"))
    assert swept.verdicts == {"warp/tests/test_math.py::TestMath::test_add_cuda_0": PASSED}


def rust_test(name, cue):
    says = f'std::io::stdout().write_all(b"\\n@cuda {cue}\\n").unwrap()'
    return f"#[test] fn {name}() {{ use std::io::Write; {says}; }}"


@pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo")
def test_a_rust_crate(bench):
    bench.env["CARGO_NET_OFFLINE"] = "true"
    bench.write("Cargo.toml", '[package]\nname = "kernels"\nversion = "1.0.0"\nedition = "2021"')
    bench.write("src/lib.rs", rust_test("unit", ""))
    bench.write("tests/whole.rs", rust_test("overruns", "now memcheck.global_write"))
    swept = sweep(bench, settings=projects.example("rust"))
    assert verdicts(swept) == {
        ("crate", "unit"): PASSED,
        ("crate", "overruns"): ("passed", "findings"),
    }
