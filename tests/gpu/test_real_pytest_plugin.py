"""`pytest --cudasan` on a Triton kernel, with the real sanitizer."""

import subprocess
import sys

import pytest

from standins.plugin import TRITON_OVERRUN, environment_with_plugin, run_pytest

pytestmark = pytest.mark.gpu


def test_an_overrun_fails_its_test_and_a_mask_cures_it(real):
    pytest.importorskip("torch")
    real.write("test_fill.py", TRITON_OVERRUN)
    output = run_pytest(real, "--cudasan", "test_fill.py", code=1)
    assert "past the end of" in output and "test_fill.py:8" in output
    assert "1 failed" in output and not real.store.exists()

    real.write("test_fill.py", TRITON_OVERRUN.replace("1.0)", "1.0, mask=rows < 1000)"))
    assert "1 passed" in run_pytest(real, "--cudasan", "test_fill.py", code=0)


def test_a_pytest_that_the_sanitizer_runs_starts_no_sweep(real):
    real.write("test_a.py", "def test_a(): pass")
    command = ["compute-sanitizer", "--require-cuda-init=no", sys.executable, "-m", "pytest"]
    ran = subprocess.run(
        [*command, "--cudasan"],
        cwd=real.path,
        env=environment_with_plugin(real),
        capture_output=True,
        text=True,
    )
    assert "1 passed" in ran.stdout and "= cudasan-batch =" not in ran.stdout
