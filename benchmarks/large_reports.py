"""`summary` and each report, at 20,000 defects, at 50,000 results and after 3,650 runs.

The findings are copies of a recorded one, with its record and its long host stack. CPU seconds are
printed beside wall-clock ones, since a busy machine changes them less.
"""

import argparse
import resource
import subprocess
import sys
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from common import measure, scratch_bench

#: Runs, results in each, and defects in each.
SHAPES = {"defects": (2, 20_000, 20_000), "results": (2, 50_000, 40), "runs": (3650, 40, 10)}
REPORTS = ("html", "sarif", "junit", "markdown", "json")


def generate(store, runs, results, defects):
    from standins.nights import begin, finish, result
    from standins.story import recorded

    model = replace(recorded(store.with_suffix(".imported"))["triton"], suite="unit", test_key=0)
    for run in range(runs):
        started = datetime(2026, 1, 1) + timedelta(hours=run)
        writer = begin(store, str(started), git_commit=f"{run:040x}", git_branch="main")
        findings = [
            replace(model, test=f"A.Case{n}", fingerprint=f"{n + run // 10:016x}")
            for n in range(defects)
        ]
        endings = ("found" if n < defects else "clean" for n in range(results))
        writer.add([result(f"A.Case{n}", each) for n, each in enumerate(endings)], findings)
        finish(writer, exit_code=1, failing=[row.fingerprint for row in findings])


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--stores", type=Path, help="keep the generated stores here, or reuse them")
    parser.add_argument("--generate", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for shape in options.shapes:
        if options.generate:
            generate(options.stores / shape, *SHAPES[shape])
            continue
        with scratch_bench(standins=False) as bench:
            stores = (options.stores or bench.path).absolute()
            bench.env["CUDASAN_STORE"] = str(stores / shape)
            if not (stores / shape).exists():  # Apart, or its memory would count below.
                command = [sys.executable, __file__, shape, "--generate", "--stores", stores]
                subprocess.run(command, check=True)
            commands = {"first summary": ["summary"], "summary": ["summary"]}
            commands |= {kind: ["report", f"--{kind}", bench.path / kind] for kind in REPORTS}
            for name, command in commands.items():
                before, cost = cpu_seconds(), measure(bench, *command)
                file = bench.path / name
                print(
                    f"{shape:8} {name:14} {cost.seconds:5.1f} s, {cpu_seconds() - before:5.1f} s of"
                    f" CPU, {cost.megabytes:4.0f} MB of memory"
                    + (f", a file of {file.stat().st_size / 1e6:.1f} MB" if file.exists() else ""),
                    flush=True,
                )


main()
