"""Coverage on a real GPU. It needs compute-sanitizer 2026.3 or later, and cuobjdump."""

import subprocess
from pathlib import Path

import pytest

from standins.bench import Bench
from standins.kernel_project import PLANTED, TESTS, KernelProject

pytestmark = pytest.mark.gpu
EXAMPLE = Path(__file__).parents[2] / "examples" / "planted"
FINDINGS = "tool, suite, test, fingerprint, kind, file, line, device_stack, host_stack"


@pytest.fixture
def real(tmp_path):
    return Bench(tmp_path, standins=False)


def test_the_example_has_one_unlaunched_kernel_and_the_same_findings_with_coverage(real):
    build = real.path / "build"
    configure = ["cmake", "-S", EXAMPLE, "-B", build, "-DCMAKE_CUDA_ARCHITECTURES=native"]
    subprocess.run(configure, check=True)
    subprocess.run(["cmake", "--build", build, "-j"], check=True)
    sweep = ["submit", "--tool", "all", "--timeout", "6", build / "*_test"]
    real.run(*sweep, code=1)
    plain = real.latest(FINDINGS, "findings"), real.latest("tool, test, verdict", "results")
    real.run(*sweep, "--coverage", code=1)
    assert real.latest(FINDINGS, "findings") == plain[0]
    assert real.latest("tool, test, verdict", "results") == plain[1]
    unlaunched = real.json("coverage", "--list", "unlaunched")
    assert [row["kernel"] for row in unlaunched] == ["negate(int*)"]
    assert not [row for row in real.json("coverage") if not row["libraries"]]
    assert "Host.NeedsNoGpu" in [row["test"] for row in real.json("coverage", "--list=idle-tests")]


def test_changed_finds_a_defect_in_a_kernel_in_a_header_and_in_host_code(real):
    project, ran = KernelProject(real, "native"), {}
    real.run("submit", "build/kernels_test", "--coverage")
    for defect in PLANTED:
        project.plant(defect)
        real.run("submit", "build/kernels_test", "--against", "main", "--changed", code=1)
        assert ("invalid-access",) in real.latest("DISTINCT kind", "findings")
        ran[defect] = len(real.results())
    print(f"tests run, of {TESTS}: {ran}")
    assert ran["kernel"] < TESTS / 5
