"""`submit` as a user runs it. A sweep of several GPUs, and the demo, start a private Ray."""

import gzip
import json
import os
import re
import resource
import shlex
import socket
import subprocess

import pytest

from standins import suites
from standins.bench import CLEAN, OVERRUN, RACE, Bench, wait_until
from standins.commands import command_on, rows
from standins.in_process import resume

GPU = "GPU-00-standin"


def planned(bench, *arguments):
    return json.loads(command_on(bench, "submit", *arguments, "--dry-run", "--format=json")[0])


def test_a_sweep_with_every_tool_and_framework(bench):
    bench.env |= {
        "STANDIN_GPUS": "3",
        "CUDA_VISIBLE_DEVICES": "2,1",
        "SECRET": "hunter2",
        "NAMED": "kept",
    }
    bench.env.pop("OMP_NUM_THREADS", None)
    own = f"{os.environ['HOME']}hunter2 {os.nice(0)}"
    submitters = f'sh test "$HOME$SECRET$OMP_NUM_THREADS$RAY_AUTH_TOKEN $(nice)" = "{own}"'
    bench.gtest(
        {
            "G.Env": [CLEAN, submitters],
            "G.Race": RACE,
            "G.Overrun": OVERRUN,
            "G.Leak": "@cuda leak lost",
        },
        "unit",
    )
    paths = [
        suites.pytest_suite(bench),
        suites.catch2_suite(bench, 2),
        suites.catch2_suite(bench, 3),
    ]
    paths.append(
        suites.ctest_directory(bench, 'add_test(NAME whole COMMAND "${SUITE}")\ncue(script true)')
    )
    others = "".join(f'[[suite]]\npath = "{path}"\ntools = ["memcheck"]\n' for path in paths)
    bench.write("cudasan.toml", f'record_env = ["NAMED"]\n[[suite]]\npath = "unit"\n{others}')
    output, errors = bench.run(
        "submit", "--verbose", "--tool", "all", "--label", "nightly", "--junit", "junit.xml", code=1
    )

    def verdicts(suite):
        return {
            t: (o, v)
            for s, t, o, v in bench.latest("suite, test, outcome, verdict", "results")
            if s == suite
        }

    assert verdicts("tests") == suites.PYTEST_VERDICTS
    assert verdicts("catch2") == verdicts("catch3") == suites.CATCH2_VERDICTS
    assert (verdicts("cases")["A.Two"], verdicts("build")) == (
        ("passed", "findings"),
        {"script": ("passed", "clean")},
    )
    assert bench.sql(
        "SELECT tool, test, kind, attribution FROM findings"
        " WHERE suite = 'unit' AND test <> 'G.Overrun' ORDER BY 1"
    ) == [
        ("memcheck", "G.Leak", "leak", "confirmed"),
        ("racecheck", "G.Race", "race", "confirmed"),
    ]
    assert bench.sql(
        "SELECT count(*) FROM results WHERE suite = 'unit' AND outcome = 'passed'"
    ) == [(16,)]
    assert set(bench.latest("DISTINCT gpu_uuid", "results")) == {
        ("GPU-11-standin",),
        ("GPU-22-standin",),
        (None,),
    }
    assert bench.latest("label, status, source, environment", "runs") == [
        ("nightly", "finished", "sweep", ["NAMED=kept"])
    ]
    assert "hunter2" not in str(
        [bench.sql(f"FROM {view}") for view in ("runs", "results", "findings")]
    )
    ((log,),) = bench.sql("SELECT log FROM results WHERE test = 'G.Race' AND tool = 'racecheck'")
    assert b"========= Error: Race reported" in gzip.decompress((bench.store / log).read_bytes())
    assert "racecheck: race in zoo::race_read_write at zoo.cu:39, during G.Race" in errors
    assert re.search(r"batch \d+: \d tests of unit under racecheck on .*, at level \d", errors)
    assert "--gtest_filter=G.Race" in output
    assert "Time: start-up" in output and "In the processes: " in output
    assert (bench.path / "junit.xml").exists()
    wait_until(lambda: not bench.processes(), 30)
    for (command,) in bench.sql("SELECT command FROM findings WHERE kind = 'invalid-access'"):
        env = {**bench.env, "CUDA_VISIBLE_DEVICES": GPU}
        repeated = subprocess.run(command, shell=True, env=env, capture_output=True, text=True)
        assert repeated.stdout.count("Invalid __global__ write") == 4, command
    assert planned(bench, "unit")[0]["estimate_s"] > 0


def nothing(bench):
    bench.script(".state/bin/compute-sanitizer", "exit 0")


@pytest.mark.parametrize(
    ("spoil", "arguments", "code", "cause"),
    [
        (lambda bench: bench.env.update(STANDIN_GPUS="0"), [], 3, "none: see that `nvidia-smi`"),
        (
            lambda bench: bench.env.update(CUDA_VISIBLE_DEVICES=""),
            [],
            3,
            "admits none of the 1: unset CUDA_VISIBLE_DEVICES",
        ),
        (nothing, [], 3, "is not a working compute-sanitizer"),
        (
            lambda bench: (bench.state / f"{GPU}.blind").touch(),
            [],
            3,
            "the canary failed: memcheck",
        ),
        (
            lambda bench: (bench.path / "suite.tests").unlink(),
            [],
            3,
            "suite cannot be listed: listing its tests exited with status 9: no script",
        ),
        (None, ["--filter", "Absent.*"], 3, "no tests: --filter 'Absent.*' matches none"),
        (None, ["--sanitizer", "./absent"], 2, "does not exist"),
        (None, ["--sanitizer-arg=--pading=1"], 2, "did you mean --padding"),
        (None, ["absent"], 2, "absent: no such file"),
        (None, ["--timeout", "0"], 2, "not a duration above 0"),
        (None, ["--html", "suite/page.html"], 2, "cannot write"),
    ],
    ids=range(11),
)
def test_what_checks_nothing_is_never_green(bench, spoil, arguments, code, cause):
    bench.gtest({"A.T": CLEAN})
    if spoil:
        spoil(bench)
    # This one ends while its worker's process is still starting.
    run = Bench.run if "cannot be listed" in cause else command_on
    assert cause in "".join(
        run(bench, "submit", "suite", "--fail-on", "never", *arguments, code=code)
    )
    assert bench.latest("exit_code", "runs") == ([(3,)] if code == 3 else [])
    assert not bench.sql("FROM results WHERE verdict <> 'unchecked'")


def test_a_sanitizer_that_is_nowhere_is_named(bench):
    bench.write("elsewhere/cuda/pathfinder.py", "def find_nvidia_binary_utility(name): pass")
    bench.write("elsewhere/cuda/__init__.py", "")
    bench.env |= {"PATH": "/nowhere", "CUDA_HOME": "", "CUDA_PATH": ""}
    bench.env["PYTHONPATH"] += f":{bench.path}/elsewhere"
    if os.path.exists("/usr/local/cuda/bin/compute-sanitizer"):
        pytest.skip("this machine has a toolkit")
    output = bench.run("submit", bench.gtest({"A.T": CLEAN}), code=3)[0]
    assert "compute-sanitizer was not found" in output


def test_an_address_where_nothing_listens_is_named(bench):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        output = bench.run("submit", bench.script("check", ""), "--address", address, code=3)[0]
    assert f"cannot join the Ray cluster at {address}" in output


def test_a_resume_that_ends_before_it_has_listed_the_tests_loses_no_row(bench):
    bench.env["STANDIN_GPUS"] = "0"
    bench.gtest({"A.T": CLEAN, "A.DISABLED_U": CLEAN})
    bench.write("test_broken.py", "def (")
    bench.write("test_fine.py", "def test_it(): pass")
    command_on(bench, "submit", "suite", "test_broken.py", "test_fine.py", code=3)
    before = bench.latest("*", "results")
    assert bench.latest("outcome", "results") == [("not-run",)] * 3 + [("skipped",)]
    bench.env["STANDIN_GPUS"] = "1"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot join" in bench.run("resume", "--address", address, code=3)[0]
    assert bench.latest("*", "results") == before
    assert resume(bench, until=lambda event: True).code == 130
    assert bench.latest("*", "results") == before
    assert "not checked for leaks" in str(bench.latest("notes", "runs"))
    assert resume(bench).code == 3
    assert len(bench.latest("*", "results")) == 4
    assert bench.results()["A.T"] == ("passed", "clean")


def test_a_dry_run_needs_no_gpu_and_stores_nothing(bench):
    bench.env["STANDIN_GPUS"] = "0"
    plan = planned(bench, bench.gtest({"A.T": CLEAN, "A.DISABLED_U": CLEAN}), "--tool", "all")
    assert [(row["suite"], row["kind"], row["tests"], row["skipped"]) for row in plan] == [
        ("suite", "gtest", 1, 1)
    ] * 4
    assert not bench.store.exists()


def test_a_store_that_cannot_grow_gives_a_clear_error_and_stays_readable(bench):
    noise = "sh head -c 300000 /dev/urandom | base64"
    waits = "sh touch began; until [ -e go ]; do sleep 0.1; done"
    with bench.start("submit", bench.gtest({"A.T": [CLEAN, waits, noise]})) as driver:
        wait_until((bench.path / "began").exists)
        resource.prlimit(driver.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        bench.write("go", "")
        errors = driver.communicate()[1]
    assert (driver.returncode, "Traceback" in errors) == (3, False)
    assert "cannot write to the store" in errors
    assert rows(bench.store, "runs")[0]["status"] == "interrupted"
    assert not bench.test_processes()


def test_doctor_names_what_does_not_work(bench):
    bench.env["STANDIN_GPUS"] = "2"
    (bench.state / f"{GPU}.blind").touch()
    checks = bench.json("doctor", code=3)
    assert [row["check"] for row in checks if row["status"] == "failed"] == [
        f"{tool} on {GPU[:12]}" for tool in ("memcheck", "racecheck", "initcheck", "synccheck")
    ]
    assert sum(row["detail"] == "found its canary" for row in checks) == 4
    # It asks for no program that a sweep does not use.
    others = {row["check"] for row in checks if "GPU-" not in row["check"]}
    assert others == {"packages", "host", "store", "compute-sanitizer", "ctest"}


def test_without_a_gpu_the_demo_replays_into_a_store_of_its_own(bench):
    bench.env |= {"STANDIN_GPUS": "0", "CUDASAN_STORE": str(bench.store)}
    output, errors = bench.run("demo")
    purpose, manner, *_ = errors.splitlines()
    assert "5 defects that were planted" in purpose
    assert "replays recordings" in manner
    assert "found 5 of the 5" in errors
    assert "Failed" not in output + errors
    assert "NVML" not in errors
    assert not bench.store.exists()
    bench.store = bench.path / ".cudasan-demo"
    assert bench.latest("source", "runs") == [("replay",)]
    offers = [shlex.split(line) for line in errors.splitlines() if line.startswith("  cudasan")]
    assert len(offers) == 3
    for words in offers:
        output += command_on(bench, *words[1:-2])[0]
    output += command_on(bench, "summary")[0]
    assert not re.search(r"(?i)repeat|verify|compute-sanitizer --", output)
    assert "cudasan-batch submit" not in (bench.path / "report.html").read_text()
    assert [kind for (kind,) in bench.latest("kind", "findings")] == [
        "barrier",
        "invalid-access",
        "leak",
        "race",
        "uninitialized-read",
    ]
