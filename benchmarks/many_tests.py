"""Rate and driver memory, for real GoogleTest programs with the stand-in sanitizer."""

import argparse

from common import all_clean, measure, scratch_bench, timing

from standins.bench import CLEAN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--engine", choices=["local", "ray"], default="ray")
options = parser.parse_args()

for count in (10_000, 100_000, 1_000_000):
    with scratch_bench(standins=True) as bench:
        suites = [
            bench.gtest({f"S{n // 100}.Case{n}": CLEAN for n in range(10_000)}, f"suite{index}")
            for index in range(count // 10_000)
        ]
        bench.env["STANDIN_GPUS"] = "2"
        cost = measure(bench, "submit", *suites, "--engine", options.engine)
        sweep = timing(bench)["sweep"]
        all_clean(bench, count)
        print(
            f"{count:,} tests: {cost.seconds:.1f} s ({sweep:.1f} s of it the sweep),"
            f" {count / cost.seconds:,.0f} a second, {cost.megabytes:.0f} MB",
            flush=True,
        )
