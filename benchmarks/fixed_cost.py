"""The fixed cost of a sweep: a whole `submit` of one small test, with each engine.

It needs no GPU, since it uses the stand-ins. The CPU time lacks that of Ray's own workers, which
nothing waits for.
"""

import argparse
import resource
import statistics

from common import all_clean, measure, scratch_bench

from standins.bench import CLEAN


def cpu_seconds():
    """The CPU time of all the processes that have ended and been waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--engine", action="append", choices=["local", "ray"], help="by default both")
parser.add_argument("--runs", type=int, default=5)
options = parser.parse_args()

for engine in options.engine or ["local", "ray"]:
    with scratch_bench(standins=True) as bench:
        suite = bench.gtest({"A.T": CLEAN})
        wall, cpu = [], []
        for _ in range(options.runs):
            before = cpu_seconds()
            wall.append(measure(bench, "submit", suite, "--engine", engine).seconds)
            cpu.append(cpu_seconds() - before)
            all_clean(bench, 1)
        print(
            f"{engine:5}: median {statistics.median(wall):.2f} s, least {min(wall):.2f} s,"
            f" median CPU time {statistics.median(cpu):.2f} s",
            flush=True,
        )
