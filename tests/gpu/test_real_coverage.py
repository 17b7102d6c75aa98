"""Coverage on a real GPU. It needs compute-sanitizer 2026.3 or later, and cuobjdump."""

import pytest

from standins.kernel_project import PLANTED, TESTS, KernelProject
from standins.planted import SWEEP

pytestmark = pytest.mark.gpu
FINDINGS = "tool, suite, test, fingerprint, kind, file, line, device_stack, host_stack"
#: Whether a test without CUDA is `clean` or `no-cuda` depends on its batch.
ENDINGS = "tool, test, outcome, checked"


def test_the_example_has_one_unlaunched_kernel_and_the_same_findings_with_coverage(
    batched, build, real
):
    print(*real.run("submit", *SWEEP, "--coverage", build / "*_test", code=1))
    assert real.latest(FINDINGS, "findings") == batched.latest(FINDINGS, "findings")
    assert real.latest(ENDINGS, "results") == batched.latest(ENDINGS, "results")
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
