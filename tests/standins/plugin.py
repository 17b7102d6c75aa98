"""Runs pytest with the entry point of `--cudasan`, whether or not that has been installed."""

import subprocess
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"

#: This needs a GPU. The store has no mask, so the last program writes past the end of `totals`.
TRITON_OVERRUN = """
import torch, triton
import triton.language as tl

@triton.jit
def fill(totals, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(totals + rows, 1.0)

def test_fills():
    totals = torch.zeros(1000, device="cuda")
    fill[(8,)](totals, BLOCK=128)
    assert totals.sum().item() == 1000
"""


def install_entry_point(directory):
    """Write the metadata by which pytest finds the plugin, if this directory is on its path."""
    entries = tomllib.loads(PYPROJECT.read_text())["project"]["entry-points"]["pytest11"]
    metadata = Path(directory, "cudasan_plugin-0.dist-info")
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cudasan-plugin\nVersion: 0\n")
    lines = [f"{name} = {module}" for name, module in entries.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[pytest11]", *lines]))


def environment_with_plugin(bench):
    site = bench.state / "site"
    install_entry_point(site)
    paths = ":".join(filter(None, [bench.env.get("PYTHONPATH"), str(site)]))
    return bench.env | {"PYTHONPATH": paths}


def start_pytest(bench, *arguments, program=(sys.executable, "-m", "pytest")):
    return subprocess.Popen(
        [*program, *arguments],
        cwd=bench.path,
        env=environment_with_plugin(bench),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_pytest(bench, *arguments, code, **options):
    with start_pytest(bench, *arguments, **options) as process:
        try:
            output, _ = process.communicate(timeout=480)
        finally:
            process.kill()
    assert process.returncode == code, output
    return output
