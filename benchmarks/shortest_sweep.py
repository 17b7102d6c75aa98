"""Needs a GPU. `--procs-per-gpu auto` against fixed splits of bare compute-sanitizer processes.

The sweep's time runs from its first process's start to its last result. The rest of `submit` is
the fixed cost, which is compared with a bare start and stop of Ray.
"""

import argparse
import statistics
import sys

from common import all_clean, measure, scratch_bench, timed, timing, workloads_binary

WORKLOADS = {
    "launch-bound": ("memcheck", 33_000),
    "host-bound": ("memcheck", 760),
    "racecheck": ("racecheck", 100),
}
BARE_RAY = """
from cudasan_batch.orchestrator.cluster.session import local_ray
with local_ray(["0"]): pass
"""


def fixed_cost(program, repeats):
    with scratch_bench(standins=False) as bench:
        bench.env |= {"WORKLOAD": "small", "CASES": "1"}
        bare, ours = [], []
        for _ in range(repeats + 1):  # The first of each warms the file cache.
            bare.append(timed([[sys.executable, "-c", BARE_RAY]]))
            ours.append(measure(bench, "submit", program).seconds)
        ray, submit = statistics.median(bare[1:]), statistics.median(ours[1:])
        print(f"bare Ray {ray:.2f} s, one-test submit {submit:.2f} s: {submit - ray:+.2f} s")
        print(
            f"  every time: {[f'{s:.2f}' for s in bare]}, {[f'{s:.2f}' for s in ours]}",
            timing(bench),
        )


def compare(program, name, splits):
    tool, cases = WORKLOADS[name]
    seconds = {}
    with scratch_bench(standins=False) as bench:
        bench.env |= {"WORKLOAD": name, "CASES": str(cases)}
        for history in ("without history", "with history"):
            whole = measure(bench, "submit", "--tool", tool, program).seconds
            all_clean(bench, cases)
            parts, (tuning,) = timing(bench), bench.latest("tuning", "runs")[0][0]
            seconds[history] = parts["sweep"]
            starts = len(bench.latest("DISTINCT log", "results"))
            print(
                f"{name} {history}: {parts['sweep']:.1f} s + {whole - parts['sweep']:.1f} s fixed"
            )
            print(f"  {starts} batches, {parts}, {tuning}")
        flags = bench.latest("DISTINCT sanitizer_args", "results")[0][0].split()
        for split in splits:
            shard = ["env", f"GTEST_TOTAL_SHARDS={split}"]
            run = ["compute-sanitizer", *flags, "--error-exitcode=1", program]
            commands = [[*shard, f"GTEST_SHARD_INDEX={index}", *run] for index in range(split)]
            seconds[split] = timed(commands, env=bench.env)
            print(f"{name} split {split}: {seconds[split]:.1f} s")
    if splits:
        best = min(seconds[split] for split in splits)
        print(
            name,
            {each: f"{seconds[each] / best:.2f}" for each in ("without history", "with history")},
        )
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--splits", nargs="*", type=int, default=[1, 3, 7, 13])
    parser.add_argument("--fixed-cost-repeats", type=int, default=3)
    options = parser.parse_args()
    program = workloads_binary()
    if options.fixed_cost_repeats:
        fixed_cost(program, options.fixed_cost_repeats)
    measured = [compare(program, name, options.splits) for name in options.workloads]
    for split in options.splits if measured else []:
        theirs, ours = (sum(each[key] for each in measured) for key in (split, "with history"))
        print(f"together, split {split}: {theirs:.1f} s to {ours:.1f} s, {theirs / ours:.2f} times")


main()
