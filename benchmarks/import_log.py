"""Imports 1 GB of sanitizer records: recorded ones, with other addresses, threads and kernels."""

import random
import re

from common import measure, scratch_bench

from standins.bench import DATA
from standins.sanitizer import records

SIZE, KERNELS = 10**9, 300
NAMES = [
    "memcheck.global_write",
    "memcheck.global_read",
    "initcheck.uninit_read",
    "racecheck.hazards",
]

rng = random.Random(0)
templates = [
    re.sub(
        r"0x7f[0-9a-f]{10}", "0x{0:012x}", re.sub(r"(?<=hread )\(\d+,", "({1},", record)
    ).replace("zoo::", f"n{n}::")
    for n in range(KERNELS)
    for record in (records(str(DATA / "recordings/2025.3" / name))[0] for name in NAMES)
]
with scratch_bench(standins=False) as bench:
    written = count = 0
    with open(bench.path / "big.log", "w") as log:
        while written < SIZE:
            written += log.write(
                rng.choice(templates).format(rng.getrandbits(47), rng.randrange(1024))
            )
            count += 1
    cost = measure(bench, "import", "big.log")
    assert bench.sql("SELECT count(*), sum(occurrences) FROM findings") == [(len(templates), count)]
    print(
        f"{count:,} records in {cost.seconds:.1f} s:"
        f" {written / 1e6 / cost.seconds:.1f} MB/s, {cost.megabytes:.0f} MB"
    )
