"""Needs a GPU. CUB's CTest directory through `submit`, and through `ctest -j16` with CUB's wrapper.

ctest's limit is for a whole program, and that of `submit` is for each case.
"""

import json
import re
import subprocess
from collections import Counter
from pathlib import Path

from common import toml_table
from versus import Measured, compare, existing_path, parser_for

#: As in "3/20 Test #7: cub.test.scan ......***Failed    1.20 sec".
ENDING = re.compile(r"^ *\d+/\d+ Test +#\d+: \S+ [. ]*\**(\w+)", re.MULTILINE)


def ctest_command(options):
    return ["ctest", "--test-dir", options.build, "-R", options.regex]


def programs_of(options):
    """Return the program behind each entry's wrapper, or None if it has none."""
    listing = subprocess.check_output([*ctest_command(options), "--show-only=json-v1"])
    programs = {}
    for entry in json.loads(listing)["tests"]:
        words = (word.removeprefix("-D") for word in entry.get("command", ()))
        paths = (Path(word.removeprefix("TEST=")) for word in words if word.startswith("TEST="))
        programs[entry["name"]] = next(paths, None)
    return programs


def submit(side):
    options = side.options
    suite = {"path": str(options.build), "args": ["-R", options.regex]}
    # CUB's wrapper leaves these cases out too.
    skips = {"args": [f"~[skip-cs-{options.tool}]"]}
    settings = toml_table(f"[{options.tool}]", skips) + toml_table("[[suite]]", suite)
    return side.submit("--config", side.bench.write("cudasan.toml", settings))


def ctest(side):
    options = side.options
    command = [*ctest_command(options), f"-j{options.n}", "--timeout", str(options.timeout)]
    mode = {"CCCL_TEST_MODE": f"compute-sanitizer-{options.tool}"}
    ran = side.run(command, variables=mode)
    outcomes = Counter(each.lower() for each in ENDING.findall(side.output.read_text()))
    # This has each program's output in one piece. It gets its last name when ctest ends.
    name = "LastTest.log.tmp*" if ran.status is None else "LastTest.log"
    logs = (options.build / "Testing/Temporary").glob(name)
    log = side.logs / "ctest.log"
    log.write_bytes(max(logs, key=lambda each: each.stat().st_mtime).read_bytes())
    sanitizers = log.read_bytes().count(b"========= COMPUTE-SANITIZER")
    return Measured(
        seconds=ran.seconds,
        stopped=ran.status is None,
        outcomes=outcomes,
        defects=side.defects_in([log]),
        remarks=[f"{sanitizers} sanitizers were started"],
    )


def main():
    parser = parser_for(__doc__, timeout=180)
    add = parser.add_argument
    add("build", type=existing_path, help="a CCCL build directory")
    add("regex", help="picks built Catch2 tests, as for ctest -R")
    add("-n", type=int, default=16, help="ctest's number of processes")
    options = parser.parse_args()
    programs = programs_of(options)
    if not programs:
        parser.error(f"no entry of {options.build} matches {options.regex}")
    for entry, program in programs.items():
        if not (program and program.exists()):
            parser.error(f"{entry} is not built, or has no wrapper of CUB's: was the build moved?")
        program.read_bytes()  # Neither side should pay for a cold file cache.
    compare(options, submit, ctest)


if __name__ == "__main__":
    main()
