"""Real GoogleTest programs, listed and run."""

import shutil
import subprocess

import pytest

from cudasan_batch.workers.frameworks.base import Ended, Started
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.test import Outcome, Program
from cudasan_batch.workers.suites.model import Source
from standins import suites
from standins.bench import CLEAN, OVERRUN, RACE, compiled
from standins.in_process import sweep

PASSED = ("passed", "clean")
FOUND = ("passed", "findings")


def test_every_shape_of_case_runs_despite_flags_that_would_hide_it(bench):
    program = shutil.copy(
        compiled("shapes_gtest.cc", "-lgtest", "-lgtest_main", "-pthread"), bench.path
    )
    hiding = {
        "BRIEF": 1,
        "REPEAT": 3,
        "FAIL_FAST": 1,
        "TOTAL_SHARDS": 9,
        "SHARD_INDEX": 4,
        "FILTER": "No",
    }
    bench.env |= {f"GTEST_{name}": str(value) for name, value in {**hiding, "COLOR": "yes"}.items()}
    assert sweep(bench, f"'{program}' --gtest_brief=1").verdicts == {
        "Plain.Passes": PASSED,
        "Plain.DISABLED_Fails": ("skipped", "skipped"),
        "Plain.Skips": ("skipped", "skipped"),
        "PlainDeathTest.Aborts": PASSED,
        "Typed/unsigned int.Passes": PASSED,
        "Typed/std::pair<int, a-b*>.Passes": PASSED,
        "Small/Sized.Overruns/0": PASSED,
        "Small/Sized.Overruns/1": ("failed", "findings"),
    }


def test_a_selection_too_long_for_one_argument_goes_in_a_file(bench):
    cases = {f"A.{'Long' * 20}{n}": CLEAN for n in range(3000)}
    swept = sweep(bench, bench.gtest({**cases, "B.Other": "sh touch ran"}), filter="A.*")
    assert list(swept.verdicts.values()) == [PASSED] * 3000
    assert "--gtest_flagfile" in swept.log(max(swept.batches, key=len)[0]).partition("\n")[0]
    assert not (bench.path / "ran").exists()


def test_all_of_a_large_googletest_program_runs_without_a_selection(bench):
    cases = {f"A.T{n}": CLEAN for n in range(300)}
    bench.gtest({**cases, "A.DISABLED_T": "sh touch ran", "B.Other": "sh touch ran"})
    swept = sweep(bench, "./suite --gtest_filter=A.*")
    assert swept.verdicts == {
        **dict.fromkeys(cases, PASSED),
        "A.DISABLED_T": ("skipped", "skipped"),
    }
    assert suites.command_line(swept)[-1] == "--gtest_filter=A.*"
    assert not (bench.path / "ran").exists()


@pytest.mark.parametrize("guilty", ["A.-1", "A.11", "A.m=128 n=256", "A.<half>"])
def test_odd_names_each_have_their_result_and_the_right_one_is_blamed(bench, guilty):
    names = ["A.m=128 n=256", "A.<half>", "A.11", "A.-1", "A.é", "A.a (3 ms)", "A.a, where b"]
    swept = sweep(bench, bench.gtest({n: OVERRUN if n == guilty else CLEAN for n in names}))
    assert swept.verdicts == {name: FOUND if name == guilty else PASSED for name in names}


def test_two_cases_with_one_name_each_have_their_result(bench):
    suite = bench.gtest({})
    bench.write("suite.tests", f"A.Twin\t{CLEAN}\nA.Twin\t{OVERRUN}\nA.Other\t{CLEAN}\n")
    assert sweep(bench, suite).verdicts == {"A.Twin": PASSED, "A.Twin #2": FOUND, "A.Other": PASSED}


def test_a_case_does_not_bring_in_a_lookalike_that_the_suite_filters_out(bench):
    bench.gtest({"A.11": "sh touch ran", "A.-1": CLEAN})
    [group] = suites.listings(bench, "./suite --gtest_filter=-A.11")[0].groups
    events = suites.run_natively(bench, group.program, group.tests)[1]
    assert events == [Started("A.-1"), Ended("A.-1", Outcome.PASSED)]
    repeat = framework("gtest").repeat(group.program, group.tests[0])
    assert b"OK ] A.-1" in subprocess.check_output(repeat, cwd=bench.path)
    assert not (bench.path / "ran").exists()


def wrapped(bench, body):
    bench.script("wrapper", body)
    [listing] = suites.listings(bench, Source(root=str(bench.path), path="wrapper", kind="gtest"))
    return [test.broken or test.name for test in listing.groups[0].tests]


def test_banners_around_the_listing_are_not_tests(bench):
    bench.gtest({"A.One": CLEAN})
    banner = "printf 'Found 1 device.\\n  gpu0\\n'"
    assert wrapped(bench, f'{banner}; ./suite "$@"; {banner}') == ["A.One"]


def test_a_wrapper_of_two_programs_lists_both(bench):
    bench.gtest({"A.One": CLEAN}, "one")
    bench.gtest({"B.Two": CLEAN}, "two")
    assert wrapped(bench, './one "$@"; ./two "$@"') == ["A.One", "B.Two"]


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("Banner\n  detail\nA.\n  m=1 n=2  # GetParam() = 3\n  -1\nBye", ["A.m=1 n=2", "A.-1"]),
        ("A.\n  One\nnoise\n  Two", ["a line of its listing is not understood: Two"]),
    ],
)
def test_the_printed_listing_serves_where_there_is_no_other(bench, printed, expected):
    assert wrapped(bench, f"echo '{printed}'") == expected


@pytest.mark.parametrize(
    ("names", "places"),
    [
        (["One", "Two"], [(0, 1), (0, 1)]),
        (["11", "-1"], [(0, 1), (1, 2)]),
        (["-1", "?1", "111"], [(0, 2), (1, 2), (0, 1)]),
        (["Twin", "Other", "Twin"], [(0, 2), (0, 1), (1, 2)]),
        (["é", "--"], [(0, 1), (1, 2)]),
        (["DISABLED_1", "DISABLED-1"], [(0, 1), (0, 1)]),
    ],
)
def test_a_case_knows_its_place_among_those_that_its_filter_picks(names, places):
    printed = "A.\n" + "".join(f"  {name}\n" for name in names)
    program = Program("gtest", ("suite",), "/")
    tests = framework("gtest").list_tests(program, lambda _: (0, printed, ""))
    assert [(test.occurrence, test.among) for test in tests] == places


def test_a_program_that_ignores_the_selection_gives_no_test_anothers_finding(bench):
    bench.gtest({"A.Fine": CLEAN, "A.Races": RACE})
    bench.script("every_test", 'exec ./suite "$@" --gtest_filter="*"')
    swept = sweep(bench, "every_test", kind="gtest", isolate=True, tools=("racecheck",))
    assert (swept.code, swept.not_clean) == (1, {"A.Races": FOUND})


@pytest.mark.parametrize(
    ("flags", "variable", "runs"),
    [([""], None, True), (["=1"], None, True), (["", "=false"], "1", False), ([], "1", True)],
)
def test_disabled_cases_run_however_the_suite_asks_for_them(flags, variable, runs):
    argv = ("suite", *(f"--gtest_also_run_disabled_tests{flag}" for flag in flags))
    program = Program("gtest", argv, "/", {"GTEST_ALSO_RUN_DISABLED_TESTS": variable})
    [test] = framework("gtest").list_tests(program, lambda _: (0, "A.\n  DISABLED_B\n", ""))
    assert test.is_disabled != runs


def test_a_flag_file_may_ask_for_the_disabled_cases(bench):
    bench.gtest({"A.DISABLED_B": CLEAN})
    bench.write("flags", "--gtest_also_run_disabled_tests\n")
    [group] = suites.groups(bench, "./suite --gtest_flagfile=flags")
    assert [test.skip for test in group.tests] == [None]


def test_the_shell_does_not_make_a_batch_run_cases_that_are_stored_as_disabled(bench):
    bench.env["GTEST_ALSO_RUN_DISABLED_TESTS"] = "1"
    bench.gtest({**{f"A.T{n}": CLEAN for n in range(200)}, "A.DISABLED_T": "fail"})
    [group] = suites.groups(bench, "./suite")
    enabled = [test for test in group.tests if not test.skip]
    assert suites.run_natively(bench, group.program, enabled)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ("--gtest_flagfile=../flags", "A=1", ["A.One", "A.Two"]),
        ("--gtest_flagfile=../flags --gtest_filter=*.One", "A=1", ["A.One", "Slow.One"]),
        ("", "GTEST_FILTER=A.Two", ["A.Two"]),
        ("--gtest_filter=A.One", "GTEST_FILTER=A.Two", ["A.One"]),
    ],
)
def test_a_ctest_entry_has_the_cases_of_its_last_filter(bench, arguments, variables, expected):
    bench.gtest(dict.fromkeys(["A.One", "A.Two", "Slow.One"], CLEAN))
    bench.write("flags", "--gtest_filter=-Slow.*\n")
    entry = f"add_test(a ../suite {arguments})\n"
    properties = f"set_tests_properties(a PROPERTIES ENVIRONMENT {variables})"
    bench.write("build/CTestTestfile.cmake", entry + properties)
    assert suites.listed(bench, "build") == {"suite": expected}
