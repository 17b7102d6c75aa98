"""Imports large logs. Name the cases to run, or none for all of them."""

import itertools
import random
import re
import sys

from common import measure, scratch_bench

from standins.bench import DATA
from standins.logs import prefixed
from standins.sanitizer import records

KERNELS = 300
NAMES = [
    "memcheck.global_write",
    "memcheck.global_read",
    "initcheck.uninit_read",
    "racecheck.hazards",
]


def template(record):
    """Turn a record into a format string, with a field for an address and one for a thread."""
    record = re.sub(r"(?<=hread )\(\d+,", "({1},", record)
    return re.sub(r"0x7f[0-9a-f]{10}", "0x{0:012x}", record)


def recorded():
    """Yield recorded records, with other addresses, threads and kernels."""
    rng = random.Random(0)
    originals = [template(records(str(DATA / "recordings/2025.3" / name))[0]) for name in NAMES]
    templates = [each.replace("zoo::", f"n{n}::") for n in range(KERNELS) for each in originals]
    while True:
        yield rng.choice(templates).format(rng.getrandbits(47), rng.randrange(1024))


def long_lines(separator):
    """The program prints type names of 2,000 characters, with a record after each thousand."""
    line = f"thrust{separator}detail{separator}tuple<int>," * 74 + "\n"
    return itertools.repeat(line * 1000 + prefixed("Illegal instruction", "    at k()+0x1"))


def long_frames():
    """Each record has a host frame of its own, with 300 function pointers in its signature."""
    parameters = "void (*)(a::b), " * 300
    for n in itertools.count():
        yield prefixed("Leaked 4 bytes at 0x1", f"    Host Frame:f<{n}>({parameters}int) [0x1]")


#: Each case's pieces, of one record each, its size in bytes, and its number of defects.
CASES = {
    "records": (recorded(), 10**9, KERNELS * len(NAMES)),
    "long-lines": (long_lines("__"), 10**8, 1),
    "long-lines-with-colons": (long_lines("::"), 10**8, 1),
    "long-frames": (long_frames(), 10**7, 1),
}

unknown = set(sys.argv[1:]) - CASES.keys()
if unknown:
    sys.exit(f"no such case: {', '.join(sorted(unknown))}. There are: {', '.join(CASES)}")
for case in sys.argv[1:] or CASES:
    pieces, size, defects = CASES[case]
    with scratch_bench(standins=False) as bench:
        written = 0
        count = 0
        with open(bench.path / "big.log", "w") as log:
            while written < size:
                written += log.write(next(pieces))
                count += 1
        cost = measure(bench, "import", "big.log", code=None)
        assert bench.sql("SELECT count(*), sum(occurrences) FROM findings") == [(defects, count)]
        print(
            f"{case}: {written / 1e6:,.0f} MB and {count:,} records in {cost.seconds:.1f} s:"
            f" {written / 1e6 / cost.seconds:.1f} MB/s, {cost.megabytes:.0f} MB"
        )
