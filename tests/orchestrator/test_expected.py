"""Errors that tests provoke on purpose."""

import re

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.judge.results import HANDLED
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from standins.bench import CLEAN, DATA, OVERRUN
from standins.commands import command
from standins.in_process import sweep

MORE = DATA / "recordings/more"


def recorded(name):
    return (MORE / f"memcheck.py_torch_{name}.log").read_text()


def cue(bench, name):
    """Only the sanitizer's lines. Its first record begins on a line of pytest's."""
    text = "".join(re.findall(r"(?<!=)========= .*\n", recorded(name)))
    return f"@cuda now {bench.write(f'memcheck.{name}.log', text).with_suffix('')}"


def rule(test, error):
    return f"[[expect]]\ntest = '{test}'\nerror = {error!r}\nreason = 'on purpose'\n"


def test_a_declared_assert_is_complete_and_later_tests_get_a_new_process(bench):
    cases = {"A.Asserts": cue(bench, "assert_in_child"), "A.Next": CLEAN, "A.Last": CLEAN}
    settings = rule("A.Asserts", "cudaErrorAssert") + rule("A.Gone", 1)
    swept = sweep(bench, bench.gtest(cases), settings=settings)
    assert (swept.code, swept.not_clean, swept.findings) == (0, {}, [])
    assert not swept.of(events.FindingSeen)
    result = swept.results["A.Asserts"]
    assert (result.complete, result.expected) == (True, ["test=A.Asserts, error=cudaErrorAssert"])
    assert "Warp assert" not in swept.log("A.Next")
    (note,) = (each for each in swept.run.notes if "[[expect]]" in each)
    assert "number 2 (test=A.Gone" in note


def test_a_rule_excuses_no_other_error_no_other_test_and_no_failure(bench):
    asserts = cue(bench, "assert_in_child")
    cases = {"A.Also": [asserts, OVERRUN], "A.Fails": [asserts, "fail"], "B.Other": asserts}
    swept = sweep(bench, bench.gtest(cases), settings=rule("A.*", 710))
    assert {(row.test, row.kind) for row in swept.findings} == {
        ("A.Also", "invalid-access"),
        ("A.Fails", "hardware-exception"),
        ("B.Other", "hardware-exception"),
    }
    assert (swept.code, any(row.complete for row in swept.rows)) == (1, False)


def test_a_fault_in_the_drivers_log_is_expected_by_its_error(bench):
    cases = {"A.Asserts": "@cuda driver 710", "A.Both": ["@cuda driver 710", "@cuda driver 700"]}
    settings = rule("A.*", "cudaErrorAssert")
    swept = sweep(bench, bench.gtest(cases), settings=settings, tools=["initcheck"])
    assert (swept.code, swept.not_clean) == (3, {"A.Both": ("passed", "unchecked")})
    assert swept.results["A.Asserts"].complete


def test_only_a_passing_test_has_handled_its_lack_of_memory(bench):
    short = cue(bench, "expected_oom")
    swept = sweep(bench, bench.gtest({"A.Handles": short, "A.Fails": [short, "fail"]}))
    assert swept.not_clean == {"A.Fails": ("failed", "findings")}
    assert [row.test for row in swept.findings] == ["A.Fails"]
    assert swept.results["A.Handles"].expected == [HANDLED]


@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_a_declared_lack_of_memory_beside_others_lowers_no_level(bench, tool):
    waits = "sh until [ -e {} ]; do sleep 0.05; done".format
    steps = [waits("busy"), cue(bench, "expected_oom"), "@cuda driver 2", "sh touch done"]
    other = bench.gtest({"Other.T": [CLEAN, "sh touch busy", waits("done")]}, "other")
    settings = rule("A.T", "cudaErrorMemoryAllocation")
    suite = bench.gtest({"A.T": steps})
    swept = sweep(bench, suite, other, settings=settings, procs_per_gpu=2, tools=[tool])
    assert (swept.code, swept.not_clean, len(swept.batches)) == (0, {}, 2)
    assert not any(tuning.memory_limit for tuning in swept.run.tuning)


@pytest.mark.parametrize(
    ("name", "ending", "settings", "code"),
    [
        ("expected_oom", "passed", "", 0),
        ("expected_oom", "failed", "", 1),
        ("assert_in_child", "passed", "", 1),
        ("assert_in_child", "passed", rule("*::test_device_*", "cudaErrorAssert"), 0),
        ("assert_in_child", "failed", rule("*::test_device_*", "cudaErrorAssert"), 1),
    ],
)
def test_imports_are_judged_alike(bench, name, ending, settings, code):
    text = re.sub("## (passed|failed)", f"## {ending}", recorded(name))
    text += "========= ERROR SUMMARY: 3 errors\n" * ("SUMMARY" not in text)
    log, config = bench.write("night.log", text), bench.write("cudasan.toml", settings)
    command(bench.store, "import", log, "--config", config, code=code)
    assert bench.latest("exit_code", "runs") == [(code,)]
    assert bench.latest("count(*)", "findings") == [(code,)]
    assert code or bench.latest("verdict, complete", "results") == [("clean", True)]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("error = 2", "needs test"),
        ("test = '*'\nerror = 2", "every test"),
        ("test = 'A.T'\nfunction = 'f'", "needs error, kind or fingerprint"),
        ("test = 'A.T'\nerror = 'cuda*'", "one whole error"),
        ("test = 'A.T'\nkind = '*'", "none of invalid-access"),
    ],
)
def test_a_rule_must_name_its_tests_and_its_error(keys, cause):
    with pytest.raises(UsageError, match=cause):
        SettingsFile("cudasan.toml", f"[[expect]]\nreason = 'r'\n{keys}").parse()
