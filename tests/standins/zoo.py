"""Stands in for a build of zoo_gtest.cu: its tests cue the records that they caused on an H100."""

import re
from pathlib import Path

from .bench import CLEAN
from .sanitizer import records

_OVERRUN = "store<<<1, 1>>>(first, 128)"


def excerpt(bench, recording, start):
    """Returns the name of a new recording, with only the records that start so."""
    found = [each for each in records(recording) if each.startswith(f"========= {start}")]
    assert found, start
    log = bench.write(f".state/{Path(recording).name}.{start.split()[0]}.log", "".join(found))
    return log.with_suffix("")


def build(bench, source):
    """The program lies beside its source. It overruns unless that has been mended."""
    text = source.read_text()
    tests = re.findall(r"^TEST(?:_F)?\((\w+), (\w+)\)", text, re.MULTILINE)
    steps = {f"{suite}.{name}": CLEAN if suite == "Buffers" else [] for suite, name in tests}
    steps["Buffers.Skipped"] = [CLEAN, "skip"]
    steps["Buffers.Race"] = "@cuda now racecheck.gtest"
    steps["Buffers.Uninitialized"] = "@cuda now initcheck.gtest"
    steps["Buffers.Leak"] = f"@cuda leak {excerpt(bench, 'memcheck.gtest_padding', 'Leaked 640')}"
    if _OVERRUN in text:
        overrun = excerpt(bench, "memcheck.gtest_padding", "Invalid")
        steps["Buffers.IntoNeighbour"] = [f"@cuda now {overrun}", "fail"]
    bench.gtest(steps, source.with_suffix(""))
