"""What the benchmarks share."""

import json
import os
import site
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every start of Ray may compile it again.

from standins.bench import COMMAND, Bench  # noqa: E402


@contextmanager
def scratch_bench(standins):
    with tempfile.TemporaryDirectory() as directory:
        yield Bench(directory, standins)


@dataclass
class Cost:
    seconds: float
    #: Peak resident memory of the largest single process.
    megabytes: float

    def __str__(self):
        return f"{self.seconds:5.2f} s {self.megabytes:5.0f} MB"


def measure(bench, *arguments, code=0, log=None):
    """One whole `cudasan-batch` command, from start to exit."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.monotonic()
        command = [*COMMAND, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=bench.path, env=bench.env, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        cost = Cost(time.monotonic() - began, usage.ru_maxrss / 1024)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
        if log:
            log.write(text)
        assert code in (None, process.returncode), f"exit {process.returncode}: {text[-3000:]}"
    return cost


def median_cost(bench, *arguments):
    """Of three runs, with the most memory that any took."""
    costs = [measure(bench, *arguments) for _ in range(3)]
    return Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs))


def timed(commands, **options):
    """Seconds until all of these commands, started together, have succeeded."""
    began = time.monotonic()
    processes = [subprocess.Popen(each, stdout=subprocess.DEVNULL, **options) for each in commands]
    statuses = [process.wait() for process in processes]
    assert not any(statuses), statuses
    return time.monotonic() - began


def timing(bench):
    return {each["part"]: each["seconds"] for each in bench.latest("timing", "runs")[0][0]}


def all_clean(bench, count):
    assert bench.latest("DISTINCT verdict, count(*) OVER ()", "results") == [("clean", count)]


def workloads_binary():
    program = HERE / "build" / "workloads"
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        build = ["nvcc", "-arch=native", "-O2", "-lineinfo", HERE / "workloads.cu", "-lgtest"]
        subprocess.run([*build, "-o", program], check=True)
    return program.absolute()


def cold_caches(bench):
    """An environment in which every kind of kernel has yet to be compiled."""
    caches = ("CUPY_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    # Some projects, such as FlagGems, keep generated code and tuning results in the home directory.
    homes = ("HOME", "XDG_CACHE_HOME")
    empty = {name: tempfile.mkdtemp(dir=bench.path) for name in (*caches, *homes)}
    return {**bench.env, **empty, "PYTHONUSERBASE": site.getuserbase()}


def toml_table(header, values):
    """JSON's strings and lists are TOML too."""
    rows = [f"{json.dumps(key)} = {json.dumps(values[key], ensure_ascii=False)}" for key in values]
    return "\n".join([header, *rows, ""])
