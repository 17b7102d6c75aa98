"""Needs a GPU. Python scripts through `submit`, and through `xargs -P15 compute-sanitizer python`.

Each `*.py` file in the directory is one test, and runs in that directory.
"""

import contextlib
import shlex
import subprocess
import sys
from collections import Counter

from common import cold_caches, scratch_bench, toml_table
from versus import Measured, compare, existing_path, parser_for

#: What the shell says of a command that `timeout` has killed.
KILLED = "137"


def sample(names, count):
    """Return this many of the names, evenly spread."""
    count = min(count or len(names), len(names))
    return [names[index * len(names) // count] for index in range(count)]


def warm_up(options):
    """Neither side should pay for a cold file cache of the libraries that the scripts import."""
    with scratch_bench(standins=False) as bench, contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [sys.executable, options.scripts[0]],
            cwd=options.directory,
            env=cold_caches(bench),
            capture_output=True,
            timeout=options.timeout,
        )


def submit(side):
    directory = str(side.options.directory)
    suites = (
        {"name": script, "command": [sys.executable, script], "cwd": directory}
        for script in side.options.scripts
    )
    settings = "".join(toml_table("[[suite]]", suite) for suite in suites)
    return side.submit("--config", side.bench.write("cudasan.toml", settings))


def xargs(side):
    options = side.options
    scripts_file = side.directory / "scripts.txt"
    scripts_file.write_text("\n".join(options.scripts))
    statuses_file = side.directory / "statuses.txt"
    statuses_file.touch()
    limited = ["timeout", "--signal=KILL", str(options.timeout)]
    words = shlex.join([*limited, *side.sanitizer("{}.log"), sys.executable, "{}"])
    # xargs would give up at the first script that exits 255 or is killed.
    line = f"{words}; echo $? >> {shlex.quote(str(statuses_file))}"
    command = ["xargs", "-a", scripts_file, f"-P{options.n}", "-I{}", "sh", "-c", line]
    ran = side.run(command, cwd=options.directory)

    endings = {"0": "passed", KILLED: "timed out"}
    statuses = statuses_file.read_text().split()
    outcomes = Counter(endings.get(status, "failed") for status in statuses)
    return Measured(
        seconds=ran.seconds,
        stopped=ran.status is None,
        outcomes=outcomes + Counter({"not ended": len(options.scripts) - len(statuses)}),
        defects=side.defects_in(sorted(side.logs.iterdir())),
        tests=len(options.scripts),
    )


def main():
    parser = parser_for(__doc__, timeout=60)
    add = parser.add_argument
    add("directory", type=existing_path)
    add("--sample", type=int, metavar="N", help="run N scripts, spread evenly over their names")
    add("-n", type=int, default=15, help="xargs' number of processes")
    options = parser.parse_args()
    names = sorted(script.name for script in options.directory.glob("*.py"))
    if not names:
        parser.error(f"{options.directory} has no Python script")
    options.scripts = sample(names, options.sample)
    warm_up(options)
    compare(options, submit, xargs)


if __name__ == "__main__":
    main()
