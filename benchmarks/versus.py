"""What the comparisons of `submit` with another way to run the same tests share.

Each side is timed from start to exit, with empty JIT caches and the same limit for a test. A side
that is stopped counts as having taken that long.
"""

import argparse
import contextlib
import json
import math
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from common import COMMAND, HERE, cold_caches, scratch_bench, timing

SIDES = ("submit", "peer")
TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
#: The last few tests can take as long as all the others, so the time without them is given too.
MOST = 0.95
#: `submit` stops by itself at its limit. It is killed if it has not ended this much later.
SHUTDOWN_SECONDS = 30


@dataclass
class Measured:
    seconds: float
    stopped: bool
    #: How many tests had each outcome.
    outcomes: dict[str, int]
    #: None if its logs could not be read.
    defects: list[str] | None
    #: How many tests there were, if both sides mean the same by a test.
    tests: int | None = None
    #: The seconds until most tests had run to an end, if that was measured.
    most_done: float | None = None
    remarks: list[str] = field(default_factory=list)


@dataclass
class Ran:
    #: By `time.monotonic`, which is one clock for all processes.
    began: float
    seconds: float
    #: None if it was stopped.
    status: int | None


def parser_for(description, timeout):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--tool", choices=TOOLS, default="memcheck")
    add("--timeout", type=int, default=timeout, help=f"seconds for each test (default: {timeout})")
    add("--side", choices=SIDES, help="run only this side")
    add("--stop-after", type=int, default=180, metavar="SECONDS", help="the limit for each side")
    add("--submit-arg", action="append", default=[], help="as in --submit-arg=--verbose")
    add("--keep", type=Path, metavar="DIR", help="for logs, stores and figures; --side reads it")
    return parser


def existing_path(text):
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def kill_tree(pid):
    """A wrapper such as `timeout` starts a process group of its own, so no one group has all."""
    root = psutil.Process(pid)
    root.suspend()
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def time_until_most(progress, tests, ran):
    """`progress` has pairs of a moment and how many tests were done by then."""
    enough = math.ceil(MOST * tests)
    moments = (moment - ran.began for moment, done in progress if done >= enough)
    return min(moments, default=ran.seconds)


class Side:
    """One side's run. Its files go into `directory`."""

    def __init__(self, options, bench, directory):
        self.options = options
        self.bench = bench
        self.directory = directory
        self.output = directory / "output.txt"
        self.logs = directory / "logs"
        self.logs.mkdir()
        bench.store = directory / "store"

    def run(self, command, *, limit=None, variables=None, **options):
        limit = limit or self.options.stop_after
        env = {**cold_caches(self.bench), **(variables or {})}
        with open(self.output, "w") as output:
            began = time.monotonic()
            process = subprocess.Popen(command, env=env, stdout=output, stderr=output, **options)
            try:
                status = process.wait(limit)
                return Ran(began, time.monotonic() - began, status)
            except subprocess.TimeoutExpired:
                return Ran(began, limit, status=None)
            finally:
                if process.poll() is None:
                    kill_tree(process.pid)
                    process.wait()

    def fail(self, problem):
        last_output = self.output.read_text(errors="replace")[-3000:]
        sys.exit(f"{last_output}\n{problem}")

    def sanitizer(self, log_name):
        """The command that a user would write, with no flag but the tool."""
        log = self.logs / log_name
        return ["compute-sanitizer", f"--tool={self.options.tool}", f"--log-file={log}"]

    def defects(self):
        """Describe each defect of the last run in the store."""
        columns = "DISTINCT kind, function, file, line, coalesce(test, suite)"
        tests = defaultdict(list)
        for kind, function, file, line, test in self.bench.latest(columns, "findings"):
            place = f" at {Path(file).name}:{line}" if file else ""
            tests[f"{kind} in {function}{place}"].append(test)
        return [f"{defect}, first in {min(names)}" for defect, names in tests.items()]

    def defects_in(self, logs):
        """Read a peer's logs with the parser that `submit` uses."""
        if not any(log.stat().st_size for log in logs):
            self.fail("the peer left no log of the sanitizer")
        command = [*COMMAND, "import", *logs, "--tool", self.options.tool]
        command += ["--store", self.bench.store]
        answer = subprocess.run(command, env=self.bench.env, capture_output=True, text=True)
        if answer.returncode == 2:
            print(answer.stderr, file=sys.stderr)
            return None
        return self.defects()

    def submit(self, *arguments):
        options = self.options
        progress_file = self.directory / "progress.json"
        command = [sys.executable, HERE / "submit_with_progress.py", progress_file, "submit"]
        command += [*arguments, "--tool", options.tool, "--store", self.bench.store]
        command += ["--timeout", str(options.timeout), "--max-duration", str(options.stop_after)]
        limit = options.stop_after + SHUTDOWN_SECONDS
        ran = self.run([*command, *options.submit_arg], limit=limit)
        if ran.status is None or not progress_file.exists():
            self.fail("submit came to no verdict")
        results = self.bench.latest("outcome, verdict", "results")
        progress = json.loads(progress_file.read_text())
        if not self.bench.latest("timing", "runs")[0][0]:
            self.fail("submit started no test")
        parts = (f"{part} {seconds:.1f} s" for part, seconds in timing(self.bench).items())
        return Measured(
            seconds=ran.seconds,
            stopped=self.bench.latest("status", "runs") != [("finished",)],
            outcomes=Counter(f"{outcome} and {verdict}" for outcome, verdict in results),
            defects=self.defects(),
            tests=len(results),
            most_done=time_until_most(progress, len(results), ran),
            remarks=[f"exit {ran.status}", ", ".join(parts)],
        )


def show(name, measured):
    ending = "stopped after" if measured.stopped else "ended after"
    most = f", {MOST:.0%} done after {measured.most_done:.1f} s" if measured.most_done else ""
    print(f"{name}: {ending} {measured.seconds:.1f} s{most}")
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in measured.outcomes.items())
    defects = "unknown" if measured.defects is None else len(measured.defects)
    for line in (outcomes, *measured.remarks, f"defects: {defects}"):
        print(f"  {line}")
    for defect in sorted(measured.defects or ()):
        print(f"    {defect}")
    sys.stdout.flush()


def ratios(ours, theirs):
    """Yield the lines that compare the two sides."""
    stopped_before_most = ours.stopped and ours.most_done == ours.seconds
    if theirs.most_done and not stopped_before_most:
        yield f"ratio until {MOST:.0%} are done: {ours.most_done / theirs.most_done:.2f}"
    if ours.stopped:
        yield "no ratio from start to exit, since submit was stopped"
    else:
        yield f"ratio from start to exit: {ours.seconds / theirs.seconds:.2f}"
    if theirs.tests is not None and ours.tests != theirs.tests:
        yield f"the sides differ: submit had {ours.tests} tests, and the peer {theirs.tests}"


def compare(options, submit, peer):
    """Run the sides, each a function of a `Side`. One that is left out is read from `--keep`."""
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        kept = (options.keep or Path(scratch)).absolute()
        kept.mkdir(parents=True, exist_ok=True)
        measured = {}
        for name, run in zip(SIDES, (submit, peer), strict=True):
            figures = kept / f"{name}.json"
            if options.side in (None, name):
                directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=kept))
                with scratch_bench(standins=False) as bench:
                    result = run(Side(options, bench, directory))
                result.remarks.append(f"measured by: {shlex.join(sys.argv)}")
                figures.write_text(json.dumps(vars(result)))
            if figures.exists():
                measured[name] = Measured(**json.loads(figures.read_text()))
                show(name, measured[name])
    if len(measured) == len(SIDES):
        print("\n".join(ratios(measured["submit"], measured["peer"])))
