"""Needs a GPU and PyTorch. A pytest suite through `submit`, against a process for each test."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from common import all_clean, measure, scratch_bench, timed, timing

from cudasan_batch.orchestrator.settings.request import POOLS_OFF

CASES, SAMPLE, AT_ONCE = 2_000, 40, 16
SUITE = f"""
import pytest, torch

@pytest.mark.parametrize("size", range(1, {CASES // 4} + 1))
@pytest.mark.parametrize("operation", ["sum", "relu", "cumsum", "softmax"])
def test_matches_the_cpu(operation, size):
    values = torch.linspace(-1, 2, size)
    arguments = [0] if operation in ("cumsum", "softmax") else []
    on_gpu = getattr(values.cuda(), operation)(*arguments).cpu()
    torch.testing.assert_close(on_gpu, getattr(values, operation)(*arguments), atol=1e-3, rtol=1e-3)
"""

with scratch_bench(standins=False) as bench:
    suite = bench.write("test_operations.py", SUITE)
    timed(
        [[sys.executable, "-c", "import torch"]]
    )  # Neither side should pay for a cold file cache.
    ours = measure(bench, "submit", suite, "--python", sys.executable).seconds
    all_clean(bench, CASES)
    print(f"submit: {CASES} tests in {ours:.1f} s, {CASES / ours:.1f} a second", timing(bench))
    rows = bench.latest("test, sanitizer_args", "results")[:: CASES // SAMPLE]

    def alone(row):
        command = [
            "compute-sanitizer",
            *row[1].split(),
            sys.executable,
            "-m",
            "pytest",
            "-q",
            row[0],
        ]
        return timed([command], cwd=bench.path, env={**bench.env, **POOLS_OFF})

    began = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(alone, rows))
    theirs = time.monotonic() - began
    print(f"alone, {AT_ONCE} at once: {SAMPLE} in {theirs:.1f} s, {SAMPLE / theirs:.2f} a second")
    print(f"ratio: {CASES / ours / (SAMPLE / theirs):.1f}")
