"""A directory in which `cudasan-batch` finds the stand-ins, and real test programs to run."""

import contextlib
import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil

HERE = Path(__file__).parent
DATA = HERE.parent / "data"
COMMAND = [sys.executable, "-m", "cudasan_batch"]
#: Imported, because a script would be compiled at each start. Tidying up at exit is slow too.
_IMPORT = f"""
import os, sys
sys.path.insert(0, {str(HERE)!r})
import sanitizer
status = sanitizer.main(sys.argv[1:])
sys.stdout.flush()
os._exit(status)
"""
SANITIZER = [sys.executable, "-I", "-S", "-c", _IMPORT]
_HELP = HERE.parents[1] / "orchestrator/runs/demo/recordings/help.log"
#: Every sweep asks for the help twice, and the shell answers that five times as fast as Python.
_SANITIZER_SCRIPT = f"""\
[ "$*" = --help ] && [ ! -e "$STANDIN_STATE/2026.4" ] && exec /bin/cat {shlex.quote(str(_HELP))}
exec {shlex.join(SANITIZER)} "$@"
"""
#: These take time to load, and the last collects garbage five times at exit.
_SLOW_PYTEST_PLUGINS = (
    "hypothesispytest",
    "dependency",
    "rerunfailures",
    "timeout",
    "unraisableexception",
)
CLEAN = "@cuda"
OVERRUN = "@cuda now memcheck.global_write"
RACE = "@cuda now racecheck.race_read_write"
#: Sets $p in a test's shell step, whose parents are the test program, the sanitizer and the worker.
FIND_WORKER = "p=$PPID; for i in 1 2; do p=$(cut -d' ' -f4 /proc/$p/stat); done"
KILL_WORKER = f"{FIND_WORKER}; kill -9 $p; sleep 600"


def compiled(source, *flags):
    """Built once for all test processes, and again only when the source changes."""
    digest = hashlib.sha256((HERE / source).read_bytes() + repr(flags).encode()).hexdigest()[:16]
    program = Path(tempfile.gettempdir(), f"cudasan-tests-{os.getuid()}", digest)
    program.parent.mkdir(exist_ok=True)
    with open(f"{program}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            build = ["g++", "-std=c++17", HERE / source, "-o", f"{program}.new", *flags]
            subprocess.run(build, check=True)
            os.rename(f"{program}.new", program)
    return program


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


class Bench:
    def __init__(self, directory, standins=True):
        self.path = Path(directory)
        self.store, self.state = self.path / ".cudasan", self.path / ".state"
        (self.state / "bin").mkdir(parents=True)
        unwanted = ("RAY_", "CUDASAN_", "GIT", "CI_", "BUILDKITE", "BRANCH_", "CHANGE_", "AWS_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        self.env["STANDIN_STATE"] = str(self.state)
        self.env["CUDASAN_LOCK_DIR"] = str(self.state / "locks")  # Every bench has the same GPUs.
        self.env["PYTEST_ADDOPTS"] = " ".join(f"-p no:{name}" for name in _SLOW_PYTEST_PLUGINS)
        if standins:
            self.script(".state/bin/compute-sanitizer", _SANITIZER_SCRIPT)
            self.env.pop("CUDA_VISIBLE_DEVICES", None)
            self.env["PATH"] = f"{self.state}/bin:{Path(sys.executable).parent}:{self.env['PATH']}"
            self.env["PYTHONPATH"] = f"{HERE}/nvml:{HERE}/startup:{HERE.parents[1]}/src"

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def script(self, name, body):
        path = self.write(name, f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def gtest(self, cases, name="suite"):
        """`cases` maps each name to a step of scripted_gtest.cc, or to a list of steps."""
        steps = {case: [each] if isinstance(each, str) else each for case, each in cases.items()}
        self.write(f"{name}.tests", "".join("\t".join([k, *v]) + "\n" for k, v in steps.items()))
        shutil.copy(compiled("scripted_gtest.cc", "-lgtest", "-pthread"), self.path / name)
        return self.path / name

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*COMMAND, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.path, env=self.env, text=True, **options)

    def run(self, *arguments, code=0, input="", **options):
        """Returns standard output and standard error."""
        with self.start(*arguments, stdin=subprocess.PIPE, **options) as process:
            try:
                output, errors = process.communicate(input, timeout=480)
            finally:
                process.kill()
        assert "Traceback" not in errors, errors
        assert code in (None, process.returncode), f"exit {process.returncode}\n{output}\n{errors}"
        return output, errors

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--format", "json", **options)[0])

    def sql(self, statement):
        from cudasan_batch.queries import connect
        from cudasan_batch.queries.store.connection import VIEWS
        from cudasan_batch.queries.store.layout import FIRST_TABLES, TABLES
        from cudasan_batch.queries.store.reader import Store

        named = [view for view in VIEWS if view in statement]
        if not set(named) <= set(FIRST_TABLES):
            return connect(self.store).sql(statement).fetchall()
        # `connect` works out every defect's history, which costs twenty times as much.
        store = Store(self.store, warnings.warn)
        store.catalog.load(list(store.catalog.runs), TABLES)
        return store.only(list(store.catalog.runs), named).rows(statement)

    def latest(self, columns, view):
        where = "run_id = (SELECT max(run_id) FROM runs)"
        return self.sql(f"SELECT {columns} FROM {view} WHERE {where} ORDER BY ALL")

    def results(self):
        return {
            test: tuple(rest) for test, *rest in self.latest("test, outcome, verdict", "results")
        }

    def processes(self):
        """The live ones that were started with this bench's environment."""
        found, mark = [], os.fsencode(f"\0STANDIN_STATE={self.state}\0")
        for pid in set(psutil.pids()) - {os.getpid()}:
            # Having psutil parse every process's environment is slow.
            with (
                contextlib.suppress(OSError, psutil.Error),
                open(f"/proc/{pid}/environ", "rb") as file,
            ):
                if mark in b"\0" + file.read():
                    process = psutil.Process(pid)
                    process.info = {"environ": process.environ(), "cmdline": process.cmdline()}
                    found.append(process)
        return found

    def test_processes(self):
        return [each for each in self.processes() if "CUDASAN_OWNER" in each.info["environ"]]
