"""Less checking is never silent, and what is red and old can be accepted with a reason."""

import contextlib
import itertools
from dataclasses import replace

import junitparser
import pytest

from cudasan_batch.orchestrator.cli.app import run_command
from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.judge.results import settle
from cudasan_batch.orchestrator.reports.report import Report
from cudasan_batch.orchestrator.runs.comparison import History
from cudasan_batch.orchestrator.runs.conclusion import RunFacts, conclude
from cudasan_batch.orchestrator.runs.rows import result_row
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import (
    AttemptRow,
    GateRules,
    KernelRow,
    LaunchListRow,
    SuppressionUse,
)
from cudasan_batch.workers.model.attempt import Attempt, Observation, ProcessInfo
from cudasan_batch.workers.model.test import Outcome
from standins.bench import CLEAN, DATA, OVERRUN
from standins.commands import command, command_on
from standins.nights import begin, finding, result

PASSED = "Passed under memcheck"
_commits = itertools.count()


def submit(bench, *arguments, code=0):
    """Sweep a new commit of the main branch, and return the summary's lines."""
    commit = ["--branch=main", f"--commit={next(_commits):07x}"]
    return command_on(bench, "submit", *commit, *arguments, code=code)[0].splitlines()


def reports(bench):
    files = {each: bench.path / each for each in ("html", "junit", "sarif", "markdown")}
    command(bench.store, "report", *(f"--{kind}={path}" for kind, path in files.items()))
    return {kind: path.read_text().replace("\\", "") for kind, path in files.items()}


def concluded(store, results, findings=(), launches=None, suppressions=(), **run):
    """Conclude a run of these rows at a new commit, and return its report."""
    usual = {"git_branch": "main", "on_main": True, "git_commit": f"{next(_commits):07x}"}
    gate = run.pop("gate", GateRules(fail_on_missing_suites=True))
    tools = sorted({row.tool for row in results})
    writer = begin(store, **{**usual, "tools": tools, **run})
    writer.add_rows({"results": results, "findings": findings, **(launches or {})})
    tally = Tally()
    tally.add(results, findings)

    def opened():
        return Store(store, pytest.fail)

    facts = RunFacts(tally=tally, expects_every_suite=True, suppressions=suppressions)
    history = History(earlier_runs=opened, with_this_run=opened)
    writer.publish(conclude(replace(writer.run, gate=gate), facts, history))
    return Report(opened(), writer.run)


def twenty(*changed, **columns):
    """Return the results of the tests t0 to t19, which are clean but for these."""
    rows = {f"t{number}": result(f"t{number}", **columns) for number in range(20)}
    return list((rows | {row.test: row for row in changed}).values())


def skipped(test, reason="no NCCL", **columns):
    return result(test, "skipped", reason=reason, **columns)


# Less checking.


def test_a_suite_that_is_not_built_fails_every_night_until_it_is_removed(bench):
    suites = "[[suite]]\npath = '*_test'\n"
    bench.write("cudasan.toml", suites)
    for name in ("a_test", "b_test"):
        bench.gtest({"A.One": CLEAN}, name)
    assert submit(bench)[0] == PASSED
    (bench.path / "b_test").unlink()
    for _ in range(2):
        assert submit(bench, code=3)[0].endswith(", and 1 suite did not run (b_test)")
    assert all("1 suite did not run (b_test)" in text for text in reports(bench).values())
    bench.write("cudasan.toml", f"removed_suites = ['b_*']\n{suites}")
    assert submit(bench)[0] == f"{PASSED}, but 1 suite did not run (b_test)"
    assert submit(bench)[0] == PASSED


def test_a_suite_that_the_command_line_drops_is_missing_only_if_its_file_is_gone(bench):
    for name in ("a_test", "b_test"):
        bench.gtest({"A.One": CLEAN}, name)
    submit(bench, "a_test")
    assert submit(bench, "b_test")[0] == f"{PASSED}, but 1 suite did not run (a_test)"
    submit(bench, "a_test", "b_test")
    (bench.path / "b_test").unlink()
    for _ in range(2):
        submit(bench, "a_test", code=3)


def test_tests_that_begin_to_skip_fail_every_night_until_an_override_accepts_that(bench):
    names = [f"A.T{number:02}" for number in range(50)]
    suite = bench.gtest(dict.fromkeys(names, CLEAN))
    submit(bench, suite)
    bench.gtest(dict.fromkeys(names, "skip") | {"B.Runs": CLEAN})
    for _ in range(2):
        line = submit(bench, suite, code=3)[0]
        assert "50 tests began to skip (A.T00, A.T01, A.T02 and 47 more: " in line
    settings = "leak_check = false\nkeep_pools = true\n[[override]]\ntest = 'A.*'\nskip = 'no NCCL'"
    bench.write("cudasan.toml", settings)
    assert submit(bench, suite)[0] == (
        f"{PASSED}, but 50 tests began to skip (A.T00, A.T01, A.T02 and 47 more: no NCCL),"
        " and 1 test newly ran with pool allocators on (B.Runs),"
        " and memcheck had narrower flags (no leak checks)"
    )
    assert submit(bench, suite)[0] == PASSED


@pytest.mark.parametrize(
    ("results", "code", "said"),
    [
        (twenty(result("new")), 0, None),
        (twenty(skipped("t1"), skipped("t2")), 0, "2 tests began to skip (t1, t2: no NCCL)"),
        (
            twenty(*map(skipped, ["t1", "t2", "t3"])),
            3,
            "3 tests began to skip (t1, t2, t3: no NCCL)",
        ),
        (twenty()[1:], 0, "the listing lost 1 test (t0)"),
        (
            twenty(result("t1", complete=False, reason="a pool")),
            0,
            "1 test became incomplete (t1: a pool)",
        ),
        (twenty(result("t1", "xfail")), 0, "1 test became incomplete (t1: no reason given)"),
        (twenty(tool="racecheck"), 0, "memcheck no longer checked unit"),
        (twenty(result("t1", "flaky")), 0, "1 test was flaky (t1)"),
    ],
)
def test_each_loss_is_in_the_verdicts_line(tmp_path, results, code, said):
    concluded(tmp_path, twenty())
    report = concluded(tmp_path, results)
    assert (report.run.exit_code, report.conditions) == (code, [said] if said else [])
    assert report.headline.endswith(said or PASSED)


@pytest.mark.parametrize(
    ("ending", "headline"),
    [
        ("clean", "Passed under memcheck, racecheck"),
        ("a", "Failed: findings under racecheck"),
        ("timeout", "Failed: not everything was checked under racecheck"),
        ("failed", "Failed: tests failed under racecheck"),
    ],
)
def test_a_failure_names_only_the_tools_under_which_it_came(tmp_path, ending, headline):
    results = [result("t"), result("t", ending, tool="racecheck")]
    findings = [finding("t", "a", tool="racecheck")] if ending == "a" else []
    assert concluded(tmp_path, results, findings).headline == headline


NO_CUDA = {"verdict": "no-cuda"}
ALONE = {"tries": [AttemptRow(outcome="passed", alone=True)]}
STOPPED = ["1 test no longer made a CUDA call (t)"]


@pytest.mark.parametrize(
    ("before", "said"),
    [
        (result("t"), []),
        (result("t", tries=[AttemptRow(outcome="passed", conditions=["launches"])]), []),
        (result("t", tries=[AttemptRow(outcome="passed", alone=True, used_cuda=False)]), []),
        (result("t", "timeout"), []),
        (result("t", "a leak of its batch", complete=False), []),
        (result("t", **ALONE), STOPPED),
        (result("t", "a"), STOPPED),
        (result("t", "a!"), STOPPED),
    ],
)
def test_a_test_stops_calling_cuda_only_if_the_calls_were_its_own(tmp_path, before, said):
    concluded(tmp_path, [before, result("gpu")])
    assert concluded(tmp_path, [result("t", **NO_CUDA), result("gpu")]).checked_less == said


@pytest.mark.parametrize(
    ("tests", "run", "said"),
    [
        (["host", "gpu"], {}, ["unit no longer made any CUDA call"]),
        (["host"], {"filter": "--filter host"}, []),
    ],
)
def test_a_suite_stops_calling_cuda_if_all_of_its_earlier_tests_make_no_call(
    tmp_path, tests, run, said
):
    concluded(tmp_path, [result("host"), result("gpu")])
    report = concluded(tmp_path, [result(test, **NO_CUDA) for test in tests], **run)
    assert (report.run.exit_code, report.checked_less) == (3, said)


def test_a_file_that_skips_as_it_is_imported_skips_its_tests(tmp_path):
    concluded(tmp_path, [result("a.py::one"), result("a.py::two"), result("b.py::one")])
    report = concluded(tmp_path, [skipped("a.py", "no triton"), result("b.py::one")])
    assert report.run.exit_code == 3
    assert report.conditions == ["2 tests began to skip (a.py::one, a.py::two: no triton)"]


def test_what_was_lost_on_a_red_night_is_said_by_the_next_pass(tmp_path):
    concluded(tmp_path, twenty())
    for _ in range(2):
        assert not concluded(tmp_path, twenty(skipped("t1"), result("t2", "failed"))).passed
    for said in (["1 test began to skip (t1: no NCCL)"], []):
        report = concluded(tmp_path, twenty(skipped("t1")))
        assert (report.passed, report.conditions) == (True, said)


def test_a_suite_that_came_on_a_red_night_is_held_to_that_night(tmp_path):
    concluded(tmp_path, twenty())
    concluded(tmp_path, [*twenty(result("t2", "failed")), *twenty(suite="late")])
    skips = [skipped(f"t{number}", suite="late") for number in range(19)]
    for results in (twenty(), *[[*twenty(), *twenty(*skips, suite="late")]] * 2):
        assert concluded(tmp_path, results).run.exit_code == 3


def test_a_missing_suite_that_may_not_fail_is_named_for_the_first_commit_that_lacks_it(tmp_path):
    concluded(tmp_path, [result("t"), result("t", suite="other")])
    for commit, missing in (("aaaaaaa", ["other"]), ("aaaaaaa", ["other"]), ("bbbbbbb", [])):
        lenient = GateRules(fail_on_missing_suites=False)
        report = concluded(tmp_path, [result("t")], gate=lenient, git_commit=commit)
        assert (report.passed, report.run.missing_suites) == (True, missing)
        assert ("other" in report.headline) == bool(missing)


def test_a_part_is_compared_only_in_the_tests_that_it_has(tmp_path):
    concluded(tmp_path, twenty())
    report = concluded(tmp_path, [result("t0"), skipped("t1")], filter="t?")
    assert report.headline == (
        f"{PASSED}, but 1 test began to skip (t1: no NCCL), and only a part of the tests ran (t?)"
    )


def test_a_new_silencing_rule_is_said_once(tmp_path):
    concluded(tmp_path, twenty(), silenced=[])
    for said in (["more API errors were silenced (cuda*)"], []):
        assert concluded(tmp_path, twenty(), silenced=[{"call": "cuda*"}]).conditions == said


def launching(kernels_by_test):
    place = {"tool": "memcheck", "suite": "unit", "checked": True, "complete": True}
    lists = []
    for test, keys in kernels_by_test.items():
        ones = [1] * len(keys)
        lists.append(LaunchListRow(**place, test=test, kernel_keys=keys, counts=ones, shapes=ones))
    kernels = [
        KernelRow(kernel_key=key, kernel="", function=f"k{key}", symbol="") for key in (1, 2)
    ]
    return {"launch_lists": lists, "kernels": kernels}


@pytest.mark.parametrize(
    ("launched", "said"),
    [
        ({"t0": [1], "t1": []}, ["the tests stopped launching 1 kernel (k2)"]),
        ({"t0": [1, 2], "t1": []}, []),
        ({"t0": [1]}, []),
    ],
)
def test_a_kernel_is_lost_if_its_tests_are_known_not_to_launch_it(tmp_path, launched, said):
    concluded(tmp_path, twenty(), launches=launching({"t0": [1], "t1": [2]}))
    assert concluded(tmp_path, twenty(), launches=launching(launched)).conditions == said


def test_a_first_run_reads_no_table(tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "only", lambda *_: pytest.fail("a table was opened"))
    assert concluded(tmp_path, twenty()).passed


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
