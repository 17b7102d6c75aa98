"""Real Catch2 programs, listed and run."""

import html
import re
import subprocess
from dataclasses import replace

import pytest

from cudasan_batch.workers.frameworks.base import Started
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.test import Expectation, Outcome
from cudasan_batch.workers.suites.model import Source
from standins import suites
from standins.in_process import sweep

PASSED = ("passed", "clean")
FOUND = ("passed", "findings")


@pytest.mark.parametrize("major", [2, 3])
def test_all_of_a_large_catch2_program_runs_without_a_selection(bench, major):
    bench.env["MORE_CASES"] = "300"
    suites.catch2_suite(bench, major)
    swept = sweep(bench, f"./catch{major} [more]")
    assert len(swept.batches) == 1
    assert list(swept.verdicts.values()) == [PASSED] * 300
    assert "-f" not in suites.command_line(swept)
    assert swept.first_log.count("<TestCase ") == 300


@pytest.mark.parametrize("major", [2, 3])
def test_each_case_gets_its_own_verdict_in_one_batch(bench, major):
    swept = sweep(bench, suites.catch2_suite(bench, major))
    assert swept.verdicts == suites.CATCH2_VERDICTS
    assert len(swept.batches[0]) == 6
    assert [row.test for row in swept.rows if row.flaky] == []


@pytest.mark.parametrize("major", [2, 3])
def test_odd_names_each_have_their_result_and_the_right_one_is_blamed(bench, major):
    bench.env["ODD_CASES"] = "1"
    suites.catch2_suite(bench, major)
    passing = ["may fail, and passes", "may fail, and fails", "should fail"]
    passing += ["sum - float", "sum - float*"]
    twins = {"twin #2": PASSED, "twin #3": FOUND, "TWIN": PASSED, "*win": PASSED}
    assert sweep(bench, f"./catch{major} [odd]~[.] -v normal").verdicts == {
        "exclude:plain": FOUND,
        **dict.fromkeys(passing, PASSED),
        **(twins if major == 3 else {}),
    }


@pytest.mark.parametrize("major", [2, 3])
def test_a_selection_and_its_repeat_command_run_one_case(bench, major):
    bench.env["ODD_CASES"] = "1"
    suites.catch2_suite(bench, major)
    [listing] = suites.listings(bench, f"./catch{major} [odd]~[.]")
    early = set()
    for group in listing.groups:
        for test in group.tests:
            started, ended = suites.run_natively(bench, group.program, [test])[1]
            assert (started, ended.outcome) == (Started(test.name), Outcome.PASSED)
            if ended.ended_early:
                early.add(test.name)
            repeat = [*framework(group.program.kind).repeat(group.program, test), "-r", "xml"]
            printed = subprocess.check_output(repeat, env=bench.env, text=True)
            assert re.findall('<TestCase name="([^"]*)"', printed) == [test.own_name]
    assert early == {"may fail, and fails", "should fail"}


def test_cases_with_one_name_stay_apart_behind_ctest(bench):
    bench.env["ODD_CASES"] = "1"
    program = suites.catch2_suite(bench, 3)
    entries = "".join(
        f'add_test(NAME {tag} COMMAND "{program}" "[{tag}]")\n' for tag in ("first", "second")
    )
    swept = sweep(bench, suites.ctest_directory(bench, entries))
    assert swept.verdicts == {"twin #2": PASSED, "twin #3": FOUND}


@pytest.mark.parametrize(
    ("arguments", "listings"),
    [
        ([], 1),
        (["~[fast]"], 1),
        (["~[FAST] ~[first]", "~[second]"], 1),
        (["-#", "~[odd]~[none]"], 1),
        (["~[fast],~[odd]"], 2),
        (["~[!mayfail]"], 2),
        (["[.]"], 2),
    ],
)
def test_a_filter_that_only_leaves_out_tags_needs_no_second_listing(bench, arguments, listings):
    bench.env["ODD_CASES"] = "1"
    program = suites.catch2_suite(bench, 3)
    bench.script("wrapper", 'echo >> started; exec ./catch3 "$@"')
    source = Source(root=str(bench.path), path="wrapper", kind="catch2", args=tuple(arguments))
    [listing] = suites.listings(bench, source)
    native = [program, *arguments, "--list-tests", "-r", "xml"]
    names = re.findall("<Name>(.*)</Name>", subprocess.check_output(native, env=bench.env).decode())
    ours = [test.own_name for group in listing.groups for test in group.tests]
    assert sorted(ours) == sorted(map(html.unescape, names))
    assert (bench.path / "started").read_text().count("\n") == listings


def test_a_listing_that_is_cut_short_is_an_error(bench):
    suites.catch2_suite(bench, 3)
    bench.script("wrapper", './catch3 "$@" | head -n 14')
    [listing] = suites.listings(bench, Source(root=str(bench.path), path="wrapper", kind="catch2"))
    assert "cut short" in listing.groups[0].tests[0].broken


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (["one", "--reporter junit", "--out one.xml"], []),
        (["--order:rand", "one", "--rng-seed 7"], ["--rng-seed 7"]),
        (["--own-switch", "[gpu]"], ["--own-switch"]),
        (["-si", "~[slow]"], ["-si"]),
        (["--own-switch", "--device", "1", "one"], ["--own-switch", "--device", "1"]),
        (["one", "-c", "[a section]"], ["-c", "[a section]"]),
    ],
)
def test_options_are_told_from_the_words_that_choose_tests(given, options):
    assert framework("catch2").undo_repeat(["suite", *given]) == ("suite", *options)


@pytest.mark.parametrize("major", [2, 3])
def test_a_skip_pattern_sees_what_a_case_says_and_not_the_reporters_markup(bench, major):
    bench.env["TALKING_CASES"] = "1"
    suites.catch2_suite(bench, major)
    [group] = suites.groups(bench, f"./catch{major} [talks]")
    program = replace(group.program, expectation=Expectation(skip_patterns=("skip <",)))
    events = suites.run_natively(bench, program, group.tests)[1]
    assert [ended.outcome for ended in events[1::2]] == ["skipped", "skipped", "passed"]
