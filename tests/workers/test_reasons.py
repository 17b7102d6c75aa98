"""A failed or skipped test says why, under every framework and in an imported log."""

import re

import pytest

from cudasan_batch.orchestrator.judge.facts import TestFacts as Facts
from cudasan_batch.orchestrator.judge.order import _most_doubtful_first
from cudasan_batch.orchestrator.judge.results import settle
from cudasan_batch.orchestrator.runs.comparison import _way_of_failing
from cudasan_batch.orchestrator.runs.rows import result_row, tries_of
from cudasan_batch.workers.frameworks import gtest
from cudasan_batch.workers.frameworks.base import Ended
from cudasan_batch.workers.frameworks.expectations import CommandOutput
from cudasan_batch.workers.frameworks.reasons import as_reason
from cudasan_batch.workers.model.attempt import Attempt, Observation
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Expectation, Outcome
from standins import logs, projects, suites
from standins.bench import CLEAN
from standins.commands import command_on
from standins.in_process import sweep

BANNER = logs.prefixed("COMPUTE-SANITIZER")
SUMMARY = logs.prefixed("ERROR SUMMARY: 0 errors")


def native_reasons(bench, suite):
    """Return the reason of each test of a real suite, by the last part of its name."""
    [group] = suites.groups(bench, suite)
    _, events = suites.run_natively(bench, group.program, group.tests)
    ends = [event for event in events if isinstance(event, Ended)]
    return {
        test.name.rpartition("::")[2].strip(): as_reason(end.reason, Secrets())
        for test, end in zip(group.tests, ends, strict=True)
    }


def test_a_sweep_stores_a_failures_assertion_without_the_records_around_it(bench):
    cases = {"A.Fails": [CLEAN, "sh exit 1", "@cuda now memcheck.api_error", "fail"]}
    swept = sweep(bench, bench.gtest(cases | {"A.Skips": "skip needs sm_90"}))
    failed = swept.results["A.Fails"]
    assert re.fullmatch(
        r"scripted_gtest.cc:\d+: Expected equality .* Which is: 256 0", failed.reason
    )
    assert {each.message for each in failed.tries if each.counts} == {failed.reason}
    assert swept.results["A.Skips"].reason == "needs sm_90"


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (
            "/src/a.cu:7: Failure\nValue of: ok\n==cudasan==\n  Actual: false",
            "a.cu:7: Value of: ok Actual: false",
        ),
        ("a.cu:7: Failure\nfirst\nb.cu:8: Failure\nsecond", "a.cu:7: first"),
        ("unknown file: Failure\nC++ exception thrown\n\nlater output", "C++ exception thrown"),
        ("a.cu:9: Failure \nin a padded log ", "a.cu:9: in a padded log"),
        ("a.cu:7: Skipped\nno GPU\na.cu:9: Failure\nin TearDown", "a.cu:9: in TearDown"),
        ("status: Failure\nonly its own output", None),
    ],
)
def test_googletest_gives_its_first_failure(output, reason):
    lines = ["[ RUN      ] A.B", *output.split("\n"), "[  FAILED  ] A.B (0 ms)"]
    *_, ended = map(gtest.Reader(), lines)
    assert as_reason(ended.reason, Secrets()) == reason


@pytest.mark.parametrize("major", [2, 3])
def test_catch2_gives_its_first_failure_or_its_skip(bench, major):
    bench.env["FAILING_CASES"] = "1"
    expected = {
        "differs": "sum.cu:1: CHECK( sum < 4 ) with expansion: 5 < 4",
        "throws in an assertion": "sum.cu:2: REQUIRE( throws() == 1 ) threw: no <kernel> image",
        "gives up": "sum.cu:3: gave up",
        "says nothing": "sum.cu:4: failed",
    }
    if major == 3:
        expected["skips"] = "needs sm_90"
    suites.catch2_suite(bench, major)
    assert native_reasons(bench, f"./catch{major} [why]") == expected


PYTEST_FAILURES = """
import pytest
def test_asserts(): assert len("abc") == 4
def test_raises(): raise RuntimeError("no kernel image\\nMore advice.")
def test_leads_in(): raise AssertionError("\\nNot equal to tolerance")
@pytest.fixture
def broken(): raise KeyError("gpu")
def test_setup(broken): pass
@pytest.fixture
def untidy():
    yield
    raise OSError("busy")
def test_teardown(untidy): pass
def test_both(untidy): assert 0
def test_no_fixture(absent): pass
@pytest.mark.xfail(strict=True, reason="bug 7")
def test_strict(): pass
def test_skips(): pytest.skip("needs sm_90")
def test_passes(): pass
"""


def test_pytest_gives_the_first_line_of_its_first_failure(bench):
    bench.write("test_a.py", PYTEST_FAILURES)
    assert native_reasons(bench, "test_a.py") == {
        "test_asserts": "AssertionError: assert 3 == 4",
        "test_raises": "RuntimeError: no kernel image",
        "test_leads_in": "AssertionError: Not equal to tolerance",
        "test_setup": "in its setup: KeyError: 'gpu'",
        "test_teardown": "in its teardown: OSError: busy",
        "test_both": "assert 0",
        "test_no_fixture": "in its setup: fixture 'absent' not found",
        "test_strict": "[XPASS(strict)] bug 7",
        "test_skips": "needs sm_90",
        "test_passes": None,
    }


def test_lit_gives_what_the_failed_command_printed(bench):
    tests = {
        "prints": "RUN: sh -c 'echo sum is wrong >&2; exit 1' assert",
        "silent": "RUN: false",
        "unexpected": "XFAIL: *\nRUN: true",
        "unresolved": "nothing to run",
        "unsupported": "REQUIRES: absent\nRUN: true",
    }
    assert native_reasons(bench, projects.lit_suite(bench, tests)) == {
        "prints.test": "sum is wrong",
        "silent.test": "a command failed, and printed nothing",
        "unexpected.test": "it passed, although it is marked XFAIL",
        "unresolved.test": "Test has no 'RUN:' line",
        "unsupported.test": "Test requires the following unavailable features: absent",
    }


TRACEBACK = 'Traceback (most recent call last):\n  File "k.py", line 1\n    assert ok\n'


@pytest.mark.parametrize(
    ("output", "line"),
    [
        ("", None),
        ("one\ntwo\n\n==cudasan==\n[12:00:01][CUDA][E] Returning 1", "two"),
        ("Error: bad size\ndone, with 0 errors", "Error: bad size"),
        (
            "a.cu:7: Assertion `n > 0' failed.\nerror: test failed",
            "a.cu:7: Assertion `n > 0' failed.",
        ),
        (
            f"{TRACEBACK}KeyError: 1\n{TRACEBACK}ValueError: 2\nEnable each assertion.",
            "ValueError: 2",
        ),
        (f"{TRACEBACK}KeyError: 1\nException ignored in: f\n{TRACEBACK}OSError: 2", "KeyError: 1"),
        ("short\nerror " + "x" * 9_000, "short"),
    ],
    ids=range(7),
)
def test_a_command_gives_its_last_error_line(output, line):
    command = CommandOutput(Expectation())
    for each in output.split("\n"):
        command.add(each)
    assert command.judge(1).reason == "exited with status 1" + (f": {line}" if line else "")


@pytest.mark.parametrize(
    ("expectation", "reason"),
    [
        (
            Expectation(fail_patterns=("wrong",)),
            "its output matches FAIL_REGULAR_EXPRESSION: wrong",
        ),
        (
            Expectation(pass_patterns=("ok",)),
            "its output does not match PASS_REGULAR_EXPRESSION: wrong",
        ),
        (Expectation(will_fail=True), "it passed, although it has WILL_FAIL"),
    ],
)
def test_a_ctest_entry_names_the_property_that_failed_it(expectation, reason):
    command = CommandOutput(expectation)
    command.add("wrong")
    assert command.judge(0) == Ended(None, Outcome.FAILED, reason)


def test_no_cut_leaves_a_part_of_a_secret(bench):
    bench.env |= {"LONG_TOKEN": "hush" * 600, "A_PASSPHRASE": "hush  and\thush"}
    bench.write(
        "test_a.py",
        "import os, pytest\n"
        "def test_long(): pytest.skip('with ' + os.environ['LONG_TOKEN'])\n"
        "def test_at_the_cut(): pytest.skip('x' * 392 + ' ' + os.environ['A_PASSPHRASE'])\n",
    )
    reasons = [row.reason for row in sweep(bench, "test_a.py").rows]
    assert sorted(reason.lstrip("x") for reason in reasons) == [" %secre…", "with"]


GTEST_LOG = """\
[ RUN      ] A.Fails
/src/a.cu:7: Failure
Value of: ok
=========
  Actual: false

[  FAILED  ] A.Fails (0 ms)
[ RUN      ] A.Skips
/src/a.cu:9: Skipped
needs sm_90
[  SKIPPED ] A.Skips (0 ms)
[ RUN      ] A.Passes
[       OK ] A.Passes (0 ms)
"""
CATCH2_LOG = """\
<TestCase name="A.Fails">
  <Failure filename="/src/a.cu" line="7">
    Value of: ok Actual: false
  </Failure>
  <OverallResult success="false"/>
<TestCase name="A.Skips">
  <Skip filename="/src/a.cu" line="9">
    needs sm_90
  </Skip>
  <OverallResult success="true" skips="1"/>
<TestCase name="A.Passes">
  <OverallResult success="true" skips="0"/>
"""
PYTEST_LOG = """\
t.py::Fails[a - b] FAILED [ 33%]
t.py::Skips SKIPPED (needs sm_90) [ 66%]
t.py::Passes XFAIL (bug 7) [100%]
FAILED t.py::Fails[a - b] - a.cu:7: Value of: ok Actual: false
"""


@pytest.mark.parametrize("margin", ["", "12: ", "2026-03-01T10:00:00.1234567Z "])
@pytest.mark.parametrize("log", [GTEST_LOG, CATCH2_LOG, PYTEST_LOG], ids=range(3))
def test_an_imported_test_has_its_reason_and_stays_checked(log, margin):
    text = "".join(margin + line for line in (BANNER + log + SUMMARY).splitlines(True))
    assert [(row.verdict, row.reason) for row in logs.results(text)] == [
        ("clean", "a.cu:7: Value of: ok Actual: false"),
        ("skipped", "needs sm_90"),
        ("clean", None),
    ]


def test_an_import_masks_a_reason_before_it_cuts_it(bench):
    bench.env["A_TOKEN"] = "hush" * 200
    log = GTEST_LOG.replace("needs sm_90", "with " + "hush" * 200)
    bench.write("job.log", BANNER + log + SUMMARY)
    command_on(bench, "import", "job.log")
    assert ("A.Skips", "with ***") in bench.latest("test, reason", "results")


def test_failures_that_differ_in_their_values_do_not_crowd_out_a_rare_skip():
    observed = {f"t{n}": Observation(Outcome.FAILED, reason=f"assert {n}.5 < 1") for n in range(9)}
    observed |= {name: Observation(Outcome.SKIPPED, reason="unprepared") for name in ("a", "b")}
    tests = {name: Facts([Attempt(each)]) for name, each in observed.items()}
    assert _most_doubtful_first(tests)[:4] == ["a", "t0", "b", "t1"]


def test_a_crash_is_the_baselines_whatever_its_other_try_said():
    def way(crash, failure):
        attempts = [
            Attempt(Observation(Outcome.CRASHED, reason=crash, unchecked_reason=crash)),
            Attempt(Observation(Outcome.FAILED, reason=failure, unchecked_reason=failure)),
        ]
        row = result_row("memcheck", "s", "t", settle("t", attempts))
        row.tries = tries_of(attempts)
        return _way_of_failing(row)

    before = way("the process died: Aborted", "a.cu:6: SIGABRT")
    assert way("the process died: Aborted", "a.cu:7: SIGABRT") == before
    assert way("the process died: Bus error", "a.cu:6: SIGABRT") != before
