"""Needs a GPU. The shortest budget that launches every kernel of a full sweep.

Every budget starts from a copy of the full sweep's store. JIT caches are empty for every sweep,
or with `--warm` filled by one that is not timed.
"""

import argparse
import shutil
import sys
from pathlib import Path

from common import cold_caches, measure, scratch_bench, timing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="+", type=Path, help="such as files of CuPy's tests")
parser.add_argument("--warm", action="store_true")
parser.add_argument("--shares", nargs="+", type=float, default=[0.1, 0.15, 0.2, 0.3, 0.5])
options = parser.parse_args()
command = ["submit", *map(Path.absolute, options.suites), "--python", sys.executable, "--coverage"]


def sweep(bench, *flags):
    """Returns the seconds of its sweep, its fixed seconds, and the kernels that it checked."""
    bench.env = bench.env if options.warm else cold_caches(bench)
    whole = measure(bench, *command, *flags, "--verbose", code=None, log=sys.stderr).seconds
    assert bench.latest("status", "runs") == [("finished",)]
    if not bench.results():
        return 0, whole, set()
    swept = timing(bench)["sweep"]
    kernels = {name for name, checked in bench.latest("kernel, checked", "launches") if checked}
    counts = f"{len(bench.results())} tests and {len(kernels)} kernels"
    print(f"{flags}: {counts} in {swept:.1f} s + {whole - swept:.1f} s fixed")
    return swept, whole - swept, kernels


with scratch_bench(standins=False) as bench:
    bench.env = cold_caches(bench)
    if options.warm:
        sweep(bench)
        shutil.rmtree(bench.store)
    full, fixed, kernels = sweep(bench)
    kept = shutil.copytree(bench.store, bench.path / "full")
    for share in options.shares:
        shutil.rmtree(bench.store)
        shutil.copytree(kept, bench.store)
        swept, _, launched = sweep(bench, "--budget", f"{fixed + share * full:.1f}")
        print(f"  {swept / full:.0%} of the full sweep's time, {len(kernels - launched)} missed")
        if kernels <= launched:
            break
    else:
        sys.exit(f"no budget launched every kernel, such as {min(kernels - launched)}")
