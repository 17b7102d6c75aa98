"""Needs a GPU. A pytest suite through `submit`, and through xdist with a sanitizer for each worker.

Run it from the suite's project. It gives the time until 95% of the tests have run to an end, and
the time from start to exit.
"""

import json
import os
import shlex
import subprocess
import sys
from collections import Counter

from common import HERE, cold_caches, scratch_bench
from versus import Measured, compare, parser_for, time_until_most

#: With these exit codes, pytest has found tests, even if some files could not be collected.
COLLECTED = (0, 1, 2)


def pytest_command(options):
    return [sys.executable, "-m", "pytest", *options.paths, *options.arg]


def warm_up(options):
    """Neither side should pay for a cold file cache, or for writing bytecode."""
    with scratch_bench(standins=False) as bench:
        command = [*pytest_command(options), "--collect-only", "-q"]
        answer = subprocess.run(command, env=cold_caches(bench), capture_output=True, text=True)
    if answer.returncode not in COLLECTED:
        sys.exit(f"pytest exited {answer.returncode}\n{(answer.stdout + answer.stderr)[-3000:]}")


def submit(side):
    return side.submit(shlex.join(pytest_command(side.options)))


def xdist_command(side):
    options = side.options
    command = [*pytest_command(options), "-q", "-p", "timed_peer", "-p", "no:cacheprovider"]
    command += ["--continue-on-collection-errors", "--max-worker-restart=10000"]
    # A worker's stdout carries xdist's messages, so the sanitizer must write elsewhere.
    sanitizer = side.sanitizer("worker.%p.log")
    if options.one_sanitizer:
        return [*sanitizer, *command, f"-n{options.n}"]
    python = shlex.join([*sanitizer, sys.executable])
    return [*command, "--dist=load", f"--tx={options.n}*popen//python={python}"]


def xdist(side):
    notes_file = side.directory / "tests.jsonl"
    notes_file.touch()
    search_path = [str(HERE.absolute() / "plugin"), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "TIMED_PEER_FILE": str(notes_file),
        "TIMED_PEER_LIMIT": str(side.options.timeout),
    }
    ran = side.run(xdist_command(side), variables=variables)
    notes = [json.loads(line) for line in notes_file.read_text().splitlines()]
    tests = max((note.get("collected", 0) for note in notes), default=0)
    if not tests:
        side.fail("xdist's workers collected no test")

    outcomes = {}
    ends = {}
    for note in notes:
        if "test" not in note:
            continue
        test = note["test"]
        if outcomes.get(test, "passed") == "passed":
            outcomes[test] = note["outcome"]
        if note["ended"]:
            ends[test] = note["ended"]
    counts = Counter(outcomes[test] for test in ends) + Counter({"not ended": tests - len(ends)})
    progress = [(moment, done) for done, moment in enumerate(sorted(ends.values()), 1)]
    logs = sorted(side.logs.iterdir())
    return Measured(
        seconds=ran.seconds,
        stopped=ran.status is None,
        outcomes=counts,
        defects=side.defects_in(logs),
        tests=tests,
        most_done=time_until_most(progress, tests, ran),
        remarks=[f"{len(logs)} sanitizers were started"],
    )


def main():
    parser = parser_for(__doc__, timeout=40)
    add = parser.add_argument
    add("paths", nargs="+", help="pytest files or directories")
    add("--arg", action="append", default=[], help="for pytest, as in --arg=--quick")
    add("-n", type=int, default=15, help="xdist's number of workers")
    add("--one-sanitizer", action="store_true", help="put one sanitizer around all of xdist")
    options = parser.parse_args()
    warm_up(options)
    compare(options, submit, xdist)


if __name__ == "__main__":
    main()
