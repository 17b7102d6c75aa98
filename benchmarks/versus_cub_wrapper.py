"""Needs a GPU. CUB's tests through their CTest directory, as binaries, and under CUB's own wrapper.

python benchmarks/versus_cub_wrapper.py BUILD REGEX

BUILD is a CCCL build directory, and REGEX picks a dozen or more built Catch2 tests, as for ctest.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter

from common import measure, scratch_bench, timing

LIMIT = 1.25
build, regex = os.path.abspath(sys.argv[1]), sys.argv[2]
ctest = ["ctest", "--test-dir", build, "-R", regex]
entries = json.loads(subprocess.check_output([*ctest, "--show-only=json-v1"]))["tests"]
lost = [entry["name"] for entry in entries if "command" not in entry]
assert not lost, f"ctest cannot find the program that starts {lost[0]}: was the build moved?"
words = (word.removeprefix("-D") for entry in entries for word in entry["command"])
binaries = [word.removeprefix("TEST=") for word in words if word.startswith("TEST=")]
assert len(binaries) == len(entries) >= 12, f"{len(binaries)} of {len(entries)} entries are wrapped"


def swept(tables):
    """Each test, each finding, the exit code, and where the time went."""
    with scratch_bench(standins=False) as bench:
        # CUB's wrapper leaves these cases out too.
        settings = "fail_on = 'never'\nmemcheck.args = ['~[skip-cs-memcheck]']\n"
        bench.write("cudasan.toml", settings + "".join(f"[[suite]]\n{each}\n" for each in tables))
        seconds = measure(bench, "submit", "--verbose", code=None, log=sys.stderr).seconds
        ((code,),) = bench.latest("exit_code", "runs")
        results = bench.latest("suite, test, outcome, verdict", "results")
        findings = bench.latest("DISTINCT suite, test, fingerprint", "findings")
        return results, findings, code, {"in all": seconds, **timing(bench)}


# Listing the smallest program is over before Ray has started. The first sweep writes bytecode.
smallest = [f"path = {json.dumps(min(binaries, key=os.path.getsize))}"]
ray_start = min(swept(smallest)[-1]["start-up"] for _ in range(2))
environment = {**os.environ, "CCCL_TEST_MODE": "compute-sanitizer-memcheck"}
began = time.monotonic()
status = subprocess.run([*ctest, "-j16"], env=environment, stdout=sys.stderr).returncode
theirs = time.monotonic() - began
*wrapped, parts = swept([f"path = {json.dumps(build)}\nargs = {json.dumps(['-R', regex])}"])
*direct, direct_parts = swept(f"path = {json.dumps(each)}" for each in binaries)
ratio = (parts["in all"] - ray_start) / theirs
print(f"{len(binaries)} binaries, {len(wrapped[0])} cases, {len(wrapped[1])} findings")
print(f"exit {wrapped[2]}:", dict(Counter(row[2:] for row in wrapped[0])))
print(f"ctest -j16 with CUB's wrapper: {theirs:.1f} s, exit {status}")
for name, each in ("the CTest directory", parts), ("the binaries", direct_parts):
    print(f"{name}:", ", ".join(f"{part} {seconds:.1f} s" for part, seconds in each.items()))
print(f"ratio, from the first process to the last result: {parts['sweep'] / theirs:.2f}")
print(f"ratio, without Ray's start of {ray_start:.1f} s: {ratio:.2f} (at most {LIMIT} is wanted)")
assert wrapped == direct, "the directory and the binaries gave other results"
assert not status, "CUB's wrapper failed, so its time says little"
assert wrapped[2] == 0, "the sweep did not pass"
sys.exit(ratio > LIMIT)
