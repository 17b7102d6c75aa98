"""What is red and old can be accepted with a reason."""

import contextlib
from dataclasses import replace

import junitparser
import pytest

from cudasan_batch.orchestrator.cli.app import run_command
from cudasan_batch.orchestrator.judge.results import settle
from cudasan_batch.orchestrator.runs.rows import result_row
from cudasan_batch.queries.store.records import (
    GateRules,
    SuppressionUse,
)
from cudasan_batch.workers.model.attempt import Attempt, Observation, ProcessInfo
from cudasan_batch.workers.model.test import Outcome
from standins.bench import CLEAN, DATA, OVERRUN
from standins.commands import command, command_on
from standins.main_branch import PASSED, concluded, reports, submit
from standins.nights import finding, result

# A further line of a suppressed defect.


def overruns_at(bench, *lines):
    """Write a suite with one test for each line, which overruns there in one function."""
    recording = (DATA / "recordings/2025.3/memcheck.global_write.log").read_text()
    cases = {"A.T0": CLEAN, "A.T1": CLEAN}
    for number, line in enumerate(lines):
        log = bench.write(f"memcheck.{line}.log", recording.replace("zoo.cu:", f"zoo.cu:{line}"))
        cases[f"A.T{number}"] = f"@cuda now {log.with_suffix('')}"
    return bench.gtest(cases)


def accept(bench, file="cudasan.toml"):
    with open(bench.path / file, "a") as settings:
        settings.write(command_on(bench, "summary", "--suppressions")[0])


def junit_counts(bench):
    command(bench.store, "report", "--junit", bench.path / "junit")
    document = junitparser.JUnitXml.fromfile(str(bench.path / "junit"))
    return document.failures, document.errors


def test_a_second_overrun_in_a_suppressed_function_fails_until_it_is_accepted(bench):
    submit(bench, overruns_at(bench, 1), code=1)
    accept(bench)
    suite = overruns_at(bench, 2, 3)
    summary = "\n".join(submit(bench, suite, code=1))
    assert "(2 lines, 1 accepted)" in summary and "\n1 defect (" in summary
    assert junit_counts(bench) == (2, 0)
    accept(bench)
    assert submit(bench, suite)[0] == PASSED


@pytest.mark.parametrize("fail_on", ["any", "new"])
def test_a_rule_without_lines_accepts_as_many_as_its_defect_had(tmp_path, fail_on):
    concluded(tmp_path, [result("t", "a")], [finding("t", "a@10")])
    rules = [SuppressionUse(name="a rule", reason="r", fingerprint="a")]
    nights = [("-a@20", 0), ("", 0), ("-a@20 -a@30", 1), ("-a@21 -a@31", 1), ("-a@21", 0)]
    for specs, code in nights:
        findings = [finding("t", spec) for spec in specs.split()]
        gate = GateRules(fail_on=fail_on)
        report = concluded(tmp_path, [result("t", "a")], findings, suppressions=rules, gate=gate)
        assert (report.run.exit_code, len(report.unsuppressed_defects)) == (code, code)


def test_a_rule_that_names_no_fingerprint_accepts_every_line(tmp_path):
    concluded(tmp_path, [result("t", "a")], [finding("t", "a@10")])
    findings = [finding("t", "-a@10"), finding("t", "-a@20")]
    rules = [SuppressionUse(name="a rule", reason="r")]
    assert concluded(tmp_path, [result("t", "a")], findings, suppressions=rules).passed


# Failures that are known.

FAILING = {
    "A.Crashes": [CLEAN, "segv"],
    "A.Fails": [CLEAN, "fail"],
    "A.Hangs": [CLEAN, "hang"],
    "A.Passes": CLEAN,
}
PASSED_OVER = f"{PASSED}, but 3 failing tests were passed over (A.Crashes, A.Fails, A.Hangs)"


def test_failures_are_accepted_by_the_baseline_or_by_rules_in_the_settings_in_use(bench):
    hangs = "[[tool.cudasan.override]]\ntest = 'A.Hangs'\ntimeout = 0.2"
    bench.write("pyproject.toml", hangs)
    suite = bench.gtest(FAILING)
    submit(bench, suite, "--fail-on=new", code=3)
    summary = submit(bench, suite, "--fail-on=new")
    assert summary[0] == PASSED_OVER
    (excused,) = (line for line in summary if line.startswith("  A.Fails (suite) under memcheck: "))
    assert "(as in the baseline)" in excused
    assert junit_counts(bench) == (0, 0)

    accept(bench, "pyproject.toml")
    assert submit(bench, suite)[0] == PASSED_OVER
    assert junit_counts(bench) == (0, 0)
    merged = command(bench.path / "merged", "merge", bench.store)[0]
    assert merged.splitlines()[0] == PASSED_OVER

    bench.gtest(FAILING | {"A.Crashes": CLEAN, "A.Hangs": CLEAN, "A.Fails": [OVERRUN, "fail"]})
    passed = "passed, and may not need it: A.Crashes (suite), A.Hangs (suite)"
    assert f"2 tests with known_failure {passed}" in submit(bench, suite, code=1)


def went_wrong(ending, **columns):
    return [result("t", ending, own_failure=True, **columns), result("u")]


@pytest.mark.parametrize(
    ("before", "now", "run", "code"),
    [
        (went_wrong("failed"), went_wrong("failed"), {}, 0),
        (went_wrong("failed"), went_wrong("timeout"), {}, 3),
        ([result("t"), result("u")], went_wrong("failed"), {}, 4),
        (went_wrong("failed"), went_wrong("failed"), {"git_commit": "aaaaaaa"}, 4),
        (went_wrong("failed"), went_wrong("failed"), {"gate": GateRules(fail_on="any")}, 4),
        (went_wrong("timeout"), [result("t", "timeout", known_failure="r"), result("u")], {}, 3),
    ],
)
def test_only_the_same_own_failure_at_an_earlier_commit_is_passed_over(
    tmp_path, before, now, run, code
):
    concluded(tmp_path, before, git_commit="aaaaaaa")
    report = concluded(tmp_path, now, **{"gate": GateRules(fail_on="new"), **run})
    assert report.run.exit_code == code


TIMED_OUT = Observation(Outcome.TIMEOUT, reason="timed out", unchecked_reason="timed out")


@pytest.mark.parametrize(
    ("attempt", "is_own"),
    [
        (Attempt(TIMED_OUT), True),
        (Attempt(Observation(Outcome.FAILED)), True),
        (Attempt(Observation(Outcome.PASSED)), False),
        (Attempt(Observation(unchecked_reason="no GPU")), False),
        (Attempt(replace(TIMED_OUT, unchecked_reason="the sanitizer lost track")), False),
        (Attempt(TIMED_OUT, ProcessInfo(flooded=True)), False),
        (Attempt(Observation(Outcome.FAILED), missing="its worker was lost"), False),
        (Attempt(Observation(Outcome.FAILED, fault="an illegal address")), False),
    ],
)
def test_a_loss_of_checking_is_no_failure_of_the_tests_own(attempt, is_own):
    assert result_row("memcheck", "unit", "t", settle("t", [attempt])).own_failure == is_own


def test_a_test_that_crashes_once_is_in_the_verdicts_line(bench):
    once = "sh test -e crashed || { touch crashed; kill -SEGV $PPID; }"
    suite = bench.gtest({"A.Once": [CLEAN, once], "A.Passes": CLEAN})
    assert submit(bench, suite)[0] == f"{PASSED}, but 1 test was flaky (A.Once)"


# Two settings files.


def test_a_second_settings_file_is_neither_written_nor_read(bench, capsys):
    bench.write("pyproject.toml", "[tool.cudasan]\nleak_check = false\n")
    concluded(bench.store, [result("t", "a")], [finding("t", "a")], root=str(bench.path))
    with contextlib.chdir(bench.path), open("cudasan.toml", "a") as file:
        with contextlib.redirect_stdout(file):
            assert run_command(["summary", "--suppressions"]) == 2
        assert "would hide the settings in" in capsys.readouterr().err
    assert (bench.path / "cudasan.toml").read_text() == ""
    for arguments in (["summary", "--suppressions"], ["show", "a"]):
        assert "[[tool.cudasan.suppress]]" in command_on(bench, *arguments)[0]
    bench.write("cudasan.toml", "timeout = 60")
    assert "both hold settings" in command_on(bench, "submit", "suite", code=2)[1]


# Reports that NVIDIA's notes call false.


def test_a_report_that_may_be_false_says_why(bench):
    why = "Release 2025.1 reports such reads falsely."
    concluded(bench.store, [result("t", "a")], [finding("t", "a", known_false_report=why)])
    texts = reports(bench)
    assert why in texts["markdown"] and f'"mayBeFalse":"{why}"' in texts["html"]
    for arguments in (["summary"], ["show", "a"], ["show", "a", "--format=markdown"]):
        assert why in command(bench.store, *arguments)[0]
