"""Needs a GPU. Any pytest suite through `submit`, and through pytest-xdist under the sanitizer.

The side `xdist` is `compute-sanitizer pytest -n N`, and `workers` gives each of xdist's workers a
sanitizer of its own. Run it from the suite's project. Each side is timed from start to exit, with
empty JIT caches.
"""

import argparse
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from common import COMMAND, cold_caches, scratch_bench, timing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("paths", nargs="+", help="pytest files or directories")
parser.add_argument("-n", default="14", help="xdist's number of processes")
SIDES = ["submit", "workers", "xdist"]
parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
options = parser.parse_args()
pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options.paths]


def seconds_of(command, bench):
    began = time.monotonic()
    status = subprocess.run(command, env=cold_caches(bench), stdout=sys.stderr).returncode
    return time.monotonic() - began, status


def run_pytest(side, command, bench):
    report = bench.path / f"{side}.xml"
    seconds, status = seconds_of([*command, f"--junitxml={report}"], bench)
    cases = list(ElementTree.parse(report).iter("testcase"))
    endings = Counter(each.tag for case in cases for each in case)
    print(f"{side}: {len(cases)} tests in {seconds:.1f} s, exit {status}, {dict(endings)}")
    return seconds, len(cases)


def xdist(bench):
    return run_pytest("xdist", ["compute-sanitizer", *pytest, "-n", options.n], bench)


def workers(bench):
    # A worker's stdout carries xdist's messages, so the sanitizer must write elsewhere.
    log = bench.path / "worker.%p.log"
    python = shlex.join(["compute-sanitizer", "--log-file", str(log), sys.executable])
    command = [*pytest, "--dist=load", f"--tx={options.n}*popen//python={python}"]
    figures = run_pytest("workers", command, bench)
    logs = list(bench.path.glob("worker.*.log"))
    print(f"  last lines: {dict(Counter(each.read_text().splitlines()[-1] for each in logs))}")
    assert len(logs) >= int(options.n), "some workers ran without a sanitizer"
    return figures


def submit(bench):
    suites = [Path(path).absolute() for path in options.paths]
    flags = ["--python", sys.executable, "--store", bench.store, "--verbose"]
    seconds, status = seconds_of([*COMMAND, "submit", *suites, *flags], bench)
    results = Counter(bench.results().values())
    print(f"submit: {results.total()} tests in {seconds:.1f} s, exit {status}, {dict(results)}")
    print(f"  {len(bench.latest('DISTINCT log', 'results'))} processes, {timing(bench)}")
    print(f"  findings: {bench.latest('DISTINCT message, function', 'findings')}")
    assert bench.latest("status", "runs") == [("finished",)]
    return seconds, results.total()


# Neither side should pay for a cold file cache, or for writing bytecode.
subprocess.run([*pytest, "--collect-only"], stdout=subprocess.DEVNULL)
with scratch_bench(standins=False) as bench:
    run = {"submit": submit, "workers": workers, "xdist": xdist}
    measured = {side: run[side](bench) for side in options.sides}
assert len({tests for _, tests in measured.values()}) == 1, "they ran different numbers of tests"
if ours := measured.pop("submit", None):
    for side, (seconds, _) in measured.items():
        print(f"submit takes {ours[0] / seconds:.2f} times as long as {side}")
