"""Exit codes, night after night."""

import subprocess

import junitparser
import pytest

from standins.bench import CLEAN, OVERRUN, RACE
from standins.commands import command
from standins.in_process import sweep
from standins.marks import slow


@pytest.fixture
def submit(bench):
    """Sweeps these cases, and checks the exit code and that JUnit agrees with it."""

    def submit(cases, code, **flags):
        swept = sweep(bench, bench.gtest(cases), **flags)
        command(bench.store, "report", "--junit", bench.path / "junit.xml")
        junit = junitparser.JUnitXml.fromfile(str(bench.path / "junit.xml"))
        assert (swept.code, bool(junit.failures or junit.errors)) == (code, bool(code))

    return submit


def summary(bench):
    return command(bench.store, "summary")[0]


def test_the_first_exit_code_that_applies(submit):
    cases = {"A.Fails": [CLEAN, "fail"], "A.Crashes": [CLEAN, "segv"], "A.Overruns": OVERRUN}
    submit(cases, 1)
    submit(cases, 3, fail_on="never")
    submit(cases, 4, filter="*Fails")


def test_a_suite_that_exercises_nothing_is_not_green_unless_allowed(bench, submit):
    cases = {"A.Host": [], "A.Skips": "skip"}
    submit(cases, 3)
    assert "skipped or made no CUDA call" in summary(bench)
    submit(cases, 0, settings="allow_unexercised = true")


@pytest.mark.parametrize("processes", [1, 6], ids=["in one batch", "each in its own"])
def test_a_librarys_leak_is_a_warning(bench, submit, processes):
    cases = {f"A.{n}": "@cuda handle library" for n in range(6)}
    submit(cases, 0, procs_per_gpu=processes)
    assert bench.latest("test, severity, attribution", "findings") == [(None, "warning", "batch")]
    submit(cases, 1, settings="fail_on_batch_leaks = true")


def test_suppressions_pass_the_gate_and_idle_ones_are_named(bench, submit):
    rules = [
        "name = 'known'\nkind = 'invalid-*'",
        "kind = 'race'",
        "kind = 'leak'\nexpires = 2020-01-01",
    ]
    bench.write("cudasan.toml", "".join(f"[[suppress]]\nreason = 'r'\n{rule}\n" for rule in rules))
    submit({"A.T": [OVERRUN, "fail"]}, 0)
    printed = summary(bench)
    assert bench.latest("suppressed_by", "findings") == [("known",)]
    assert "Unused suppression (by these suites under memcheck): kind=race" in printed
    assert "Expired suppression (on 2020-01-01): kind=leak" in printed

    submit({"A.T": CLEAN, "A.Other": CLEAN}, 0, filter=("A.Other",))
    assert "Unused" not in summary(bench)


@pytest.mark.parametrize("accepted", [slow("known"), "suppressed", slow("never")])
@pytest.mark.parametrize(
    ("tool", "steps", "code"),
    [
        ("racecheck", [RACE], 0),
        ("racecheck", [RACE, "segv"], 3),
        ("racecheck", [RACE, "hang"], 3),
        ("racecheck", [RACE, "fail"], 4),
        ("racecheck", [RACE, "@cuda fault"], 3),
        ("racecheck", [RACE, "@cuda say 7 errors were skipped (error buffer overflow)."], 3),
        ("memcheck", [OVERRUN, "fail"], 0),
        ("memcheck", [OVERRUN, "segv"], 0),
        ("memcheck", [OVERRUN, "hang"], 3),
    ],
    ids=lambda value: value[-1][-14:] if isinstance(value, list) else None,
)
def test_only_a_device_fault_explains_how_a_test_with_an_accepted_finding_ends(
    bench, submit, accepted, tool, steps, code
):
    flags = {"tools": [tool], "timeout": 1.5 if "hang" in steps else 60}
    if accepted == "known":
        sweep(bench, bench.gtest({"A.T": steps[0]}), **flags)
    gates = {
        "known": {"fail_on": "new"},
        "suppressed": {"settings": "[[suppress]]\nreason = 'r'\nkind = '*'"},
        "never": {"fail_on": "never"},
    }
    submit({"A.T": steps, "A.U": CLEAN}, code, **flags, **gates[accepted])
    if accepted == "suppressed":
        assert summary(bench).splitlines()[-1].startswith("Passed") == (not code)


@pytest.mark.parametrize(("step", "said"), [("kill -SEGV $PPID", "crashed"), ("false", "failed")])
def test_a_test_that_passes_its_retry_is_flaky(bench, submit, step, said):
    cases = {"A.T": [CLEAN, f"sh test -e once || {{ touch once; {step}; }}"], "A.U": CLEAN}
    submit(cases, 0)
    assert f"A.T (suite) under memcheck: another try: {said}" in summary(bench)
    assert bench.latest("test, outcome, flaky", "results")[0] == ("A.T", "passed", True)
    (bench.path / "once").unlink()
    submit(cases, 4, settings="fail_on_flaky = true")


def test_fail_on_new(bench, submit):
    def commit():
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(
            ["git", *identity, "commit", "-qm.", "--allow-empty"], cwd=bench.path, check=True
        )

    subprocess.run(["git", "init", "-q", bench.path], check=True)
    old = {"A.T": OVERRUN}
    commit()
    submit(old, 1, fail_on="new")
    submit(old, 1, fail_on="new")  # A retry of the same commit.
    submit(old | {"A.Crashes": "segv"}, 3, baseline="latest")
    commit()
    submit(old, 0, fail_on="new")
    commit()
    newest = max(bench.store.glob("runs/*/results.parquet"))
    newest.write_bytes(newest.read_bytes().replace(b"PAR1", b"PAR2", 1))
    submit(old, 1, fail_on="new")
