"""Needs a GPU. Sweeps a suite with default settings, and compares its defects with a list.

The lists are in benchmarks/known. One with `places` is for a pytest suite, and one with `scripts`
is for a directory of Python scripts. A listed defect is found if the sweep reports a bad memory
access at that place or in that script. Run it from the suite's project. The sweep is timed from
start to exit, with empty JIT caches.
"""

import argparse
import subprocess
import sys
import time
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from common import COMMAND, cold_caches, scratch_bench, toml_table

BAD_ACCESSES = ("invalid-access", "misaligned-access")
FAILURES = ("failed", "crashed", "timeout")
#: The exit codes of a sweep that came to a verdict.
VERDICTS = (0, 1, 3, 4)


@dataclass(frozen=True)
class Finding:
    #: A script's name, or a pytest node id. A finding of no single test has its suite's name.
    test: str
    kind: str
    function: str | None
    file: str | None
    line: int | None

    def is_at(self, place):
        """The sanitizer may print a file's whole path, or only its name."""
        reported = f"/{self.file}:{self.line}"
        return reported.endswith(f"/{place}") or f"/{place}".endswith(reported)

    def shows(self, listed):
        return self.kind in BAD_ACCESSES and (self.test == listed or self.is_at(listed))


def variable(text):
    name, value = text.split("=", 1)
    return name, value


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("list", type=Path, help="the known defects")
    add("path", type=Path, help="a pytest file or directory, or a directory of scripts")
    add("--arg", action="append", default=[], help="for pytest, as in --arg=--quick")
    add("--env", action="append", default=[], type=variable, metavar="NAME=VALUE")
    add("--timeout", type=int, default=90, help="seconds for each test")
    add("--only-listed", action="store_true", help="run no script that is not on the list")
    add("--plain", metavar="N", help="also run pytest 9 with no sanitizer, in N xdist processes")
    add("--at-least", type=int, default=0, metavar="N", help="exit 1 if fewer are found")
    add("--store", type=Path, help="keep the run in this directory")
    options = parser.parse_args()
    for path in options.list, options.path:
        if not path.exists():
            parser.error(f"{path} does not exist")
    options.known = tomllib.loads(options.list.read_text())
    if "scripts" in options.known and (options.arg or options.plain):
        parser.error("--arg and --plain are for pytest suites, and this is a list of scripts")
    if "scripts" not in options.known and options.only_listed:
        parser.error("--only-listed is for a list of scripts")
    if absent := [e for e in options.known.get("scripts", []) if not (options.path / e).exists()]:
        parser.error(f"{options.path} lacks {', '.join(absent)}")
    return options


def suites_of(options):
    path = options.path.absolute()
    if "scripts" not in options.known:
        return [{"path": str(path), "kind": "pytest", "args": options.arg, "cwd": str(Path.cwd())}]
    every_script = sorted(script.name for script in path.glob("*.py"))
    names = options.known["scripts"] if options.only_listed else every_script
    return [{"name": name, "command": [sys.executable, name], "cwd": str(path)} for name in names]


def sweep(bench, options):
    """Returns the seconds that it took."""
    tables = [toml_table("[env]", dict(options.env))]
    tables += [toml_table("[[suite]]", suite) for suite in suites_of(options)]
    settings = bench.write("cudasan.toml", "".join(tables))
    command = [*COMMAND, "submit", "--config", settings, "--store", bench.store]
    command += ["--python", sys.executable, "--timeout", str(options.timeout)]
    began = time.monotonic()
    status = subprocess.run(command, env=cold_caches(bench), stdout=sys.stderr).returncode
    seconds = time.monotonic() - began
    if status not in VERDICTS:
        sys.exit(f"the sweep exited {status}")
    return seconds


def passed_under_plain_pytest(bench, options):
    command = [sys.executable, "-m", "pytest", options.path, *options.arg, "-n", options.plain]
    command += ["-q", "-rp", "--tb=no", "--color=no", "-p", "no:cacheprovider"]
    # Only an exit ends a test that waits for the GPU. xdist then starts another process.
    command += ["-o", f"faulthandler_timeout={options.timeout}"]
    command += ["-o", "faulthandler_exit_on_timeout=true", "--max-worker-restart=1000"]
    env = {**cold_caches(bench), **dict(options.env)}
    began = time.monotonic()
    answer = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    seconds = time.monotonic() - began
    if answer.returncode not in (0, 1):
        sys.exit(f"plain pytest exited {answer.returncode}\n{answer.stdout[-3000:]}")
    lines = answer.stdout.splitlines()
    passed = {line.removeprefix("PASSED ") for line in lines if line.startswith("PASSED ")}
    print(f"plain pytest: {len(passed)} tests passed in {seconds:.1f} s")
    return passed


def show(title, rows):
    print(f"{title}: {len(rows)}")
    for row in sorted(rows):
        print(f"  {row}")


def describe_unlisted(findings, listed):
    tests = defaultdict(set)
    for each in findings:
        if not any(each.shows(entry) for entry in listed):
            place = f" at {each.file}:{each.line}" if each.file else ""
            tests[f"{each.kind} in {each.function}{place}"].add(each.test)
    return [
        f"{defect}, tests: {len(names)}, first: {min(names)}" for defect, names in tests.items()
    ]


def compare(bench, options):
    """Prints the comparison, and returns how many of the listed defects were found."""
    seconds = sweep(bench, options)
    has_scripts = "scripts" in options.known
    listed = set(options.known["scripts" if has_scripts else "places"])
    name = "suite" if has_scripts else "coalesce(test, suite)"
    rows = bench.latest(f"{name}, kind, function, file, line", "findings")
    findings = [Finding(*row) for row in rows]
    results = bench.latest(f"{name}, outcome, checked", "results")

    found = {entry for entry in listed if any(each.shows(entry) for each in findings)}
    with_defect = {each.test for each in findings}
    failed = {test: outcome for test, outcome, _ in results if outcome in FAILURES}
    print(f"sweep: {len(results)} tests in {seconds:.1f} s")
    print(f"the list is for revision {options.known['revision']}")
    show("found", found)
    show("missed", listed - found)
    show("not on the list", describe_unlisted(findings, listed))
    show("failed with no defect", [f"{t} ({failed[t]})" for t in failed.keys() - with_defect])
    unchecked = {test for test, _, checked in results if not checked}
    show("otherwise not checked", unchecked - failed.keys())

    if options.plain:
        passed = passed_under_plain_pytest(bench, options)
        only_in_sweep = failed.keys() & passed
        show("failed only in the sweep, with a defect", only_in_sweep & with_defect)
        show("failed only in the sweep, with no defect", only_in_sweep - with_defect)
        if unknown := passed - {test for test, _, _ in results}:
            sys.exit(f"the sweep has no test {min(unknown)}: run this from pytest's rootdir")
    return len(found)


def main():
    options = parse_options()
    with scratch_bench(standins=False) as bench:
        if options.store:
            bench.store = options.store.absolute()
        found = compare(bench, options)
    if found < options.at_least:
        sys.exit(f"found {found} of the listed defects, and not {options.at_least}")


if __name__ == "__main__":
    main()
