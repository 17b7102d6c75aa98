"""Real CTest directories, listed and run."""

import re
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.frameworks.base import Ended
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.test import Expectation, Outcome, Program
from cudasan_batch.workers.model.test import Test as Case
from cudasan_batch.workers.suites.model import Source
from standins import suites
from standins.bench import CLEAN
from standins.in_process import sweep

PASSED = ("passed", "clean")


@pytest.mark.parametrize(("second", "whole"), [("B.*", True), ("B.T1*", False)])
def test_ctest_entries_need_a_selection_unless_they_add_up_to_their_program(bench, second, whole):
    many = bench.gtest({f"{suite}.T{n}": CLEAN for suite in "AB" for n in range(200)}, "many")
    entries = f"""
        add_test(NAME a COMMAND "{many}" --gtest_filter=A.*)
        add_test(NAME b COMMAND "{many}" --gtest_filter={second})
    """
    swept = sweep(bench, suites.ctest_directory(bench, entries))
    assert swept.first_log.count("[ RUN ") == len(swept.results) == (400 if whole else 311)
    assert suites.command_line(swept)[-1].endswith("/many") == whole


def test_an_entry_is_run_and_judged_as_its_properties_say(bench):
    build = suites.ctest_directory(
        bench,
        """
        cue(placed "test -f cases -a $A$B = 1xy" WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}"
            ENVIRONMENT "A=1x" ENVIRONMENT_MODIFICATION "B=string_append:y")
        cue(slow "sleep 60" TIMEOUT 0.1)
        cue(slowed "sleep 1.2" TIMEOUT 1)
        cue(off "false" DISABLED ON)
        cue(inverted "false" WILL_FAIL ON)
        cue(not_inverted "true" WILL_FAIL ON)
        cue(skips "exit 77" SKIP_RETURN_CODE 77)
        cue(by_pattern "echo fine && false" PASS_REGULAR_EXPRESSION "f.ne")
        cue(unwanted "false" LABELS nightly)
        add_test(NAME unbuilt COMMAND "${CMAKE_BINARY_DIR}/absent")
        add_test(NAME wrapped COMMAND sh -c "exec \\"$0\\" --gtest_filter=A.Two" "${SUITE}")
        """,
    )
    settings = f'timeout = 1\n[[suite]]\npath = "{build}"\nexclude_labels = ["night"]'
    swept = sweep(bench, settings=settings)
    assert swept.verdicts == {
        "placed": PASSED,
        "slowed": PASSED,
        "slow": ("timeout", "unchecked"),
        "off": ("skipped", "skipped"),
        "inverted": PASSED,
        "not_inverted": ("failed", "clean"),
        "skips": ("skipped", "skipped"),
        "by_pattern": PASSED,
        "unbuilt": ("not-run", "unchecked"),
        "wrapped": ("passed", "findings"),
    }


def test_ctest_entries_of_one_binary_are_batched(bench):
    catch2 = suites.catch2_suite(bench, 2)
    entries = f"""
        add_test(NAME a COMMAND "${{SUITE}}" --gtest_filter=A.One)
        add_test(NAME b COMMAND "${{SUITE}}" --gtest_filter=-A.*)
        add_test(NAME c COMMAND "{catch2}" plain)
        add_test(NAME d COMMAND "{catch2}" "#starts with a hash")
    """
    swept = sweep(bench, suites.ctest_directory(bench, entries))
    assert sorted(swept.batches) == [["A.One", "B.One"], ["plain", "#starts with a hash"]]


def test_fixtures_locks_and_serial_tests_keep_their_order(bench):
    holds = "mkdir held && sleep 0.3 && rmdir held"
    build = suites.ctest_directory(
        bench,
        f"""
        cue(clean_up "rm made" FIXTURES_CLEANUP data)
        cue(use_one "test -e made && {holds}" FIXTURES_REQUIRED data RESOURCE_LOCK disk)
        cue(use_two "test -e made && {holds}" FIXTURES_REQUIRED data RESOURCE_LOCK disk)
        cue(set_up "sleep 0.3 && touch made" FIXTURES_SETUP data)
        cue(use_serial "{holds}" RUN_SERIAL ON)
        cue(broken "false" FIXTURES_SETUP other)
        cue(use_broken "true" FIXTURES_REQUIRED other)
        cue(unrelated "false")
        """,
    )
    swept = sweep(bench, build, filter="use_*", procs_per_gpu=4)
    fine = dict.fromkeys(["clean_up", "use_one", "use_two", "set_up", "use_serial"], PASSED)
    assert swept.verdicts == {
        **fine,
        "broken": ("failed", "clean"),
        "use_broken": ("not-run", "unchecked"),
    }
    others = [batch for batch in swept.batches if batch != ["broken"]]
    assert len(others) == len(fine), "a clash would have been tried again"


def test_a_pattern_sees_all_of_a_long_output(bench):
    bench.script("source/talks", f"echo begin; yes {'x' * 999} | head -n 5000; echo ERROR")
    entries = """
        cue(late "../source/talks" FAIL_REGULAR_EXPRESSION ERROR)
        cue(spans "../source/talks" PASS_REGULAR_EXPRESSION "begin.*ERROR")
    """
    swept = sweep(bench, suites.ctest_directory(bench, entries))
    assert swept.verdicts == {"late": ("failed", "clean"), "spans": PASSED}


def judged(expectation, lines, status=0):
    program = Program("command", ("true",), "/", expectation=expectation)
    read = framework("command").event_reader(program, [Case("test")])
    read("##cudasan## began")
    for line in lines:
        read(line)
    return read(f"##cudasan## exited {status}")


def test_a_long_output_is_not_held_in_memory():
    tracemalloc.start()
    try:
        lines = (f"{n:01000}" for n in range(30_000))
        ended = judged(Expectation(fail_patterns=("029999",)), lines)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ended.outcome is Outcome.FAILED
    assert peak < 1_000_000


def test_a_test_that_fails_as_it_should_has_ended_early():
    assert judged(Expectation(will_fail=True), [], 1) == Ended(
        None, Outcome.PASSED, ended_early=True
    )
    assert judged(Expectation(), []) == Ended(None, Outcome.PASSED)


def test_patterns_match_as_they_do_in_ctest(bench):
    bench.write("source/text", "C:\\dir a{2,1} 7 é]\nlast\n")
    patterns = [
        r"\l\a\s\t", "a{2,1}", r"[\]dir", r"\d\i\r", r" \d ", "[]]", "[^]a-z]dir", "é", "7.*last",
        "last$", "last.$", "^last", "(no|7) ", "[[:digit:]] ",
    ]  # fmt: skip
    entries = "".join(
        f"add_test(NAME p{n} COMMAND cat ../source/text)\n"
        f"set_tests_properties(p{n} PROPERTIES PASS_REGULAR_EXPRESSION [==[{pattern}]==])\n"
        for n, pattern in enumerate(patterns)
    )
    build = suites.ctest_directory(bench, entries)
    ctest = subprocess.run(["ctest"], cwd=bench.path / build, capture_output=True, text=True)
    passed = set(re.findall(r": (p\d+) \.+ +Passed", ctest.stdout))
    assert 0 < len(passed) < len(patterns)
    assert {name: outcome for name, (outcome, _) in sweep(bench, build).verdicts.items()} == {
        f"p{n}": "passed" if f"p{n}" in passed else "failed" for n in range(len(patterns))
    }


@pytest.mark.parametrize("pattern", ["*a", "(a", "a++"])
def test_an_invalid_pattern_costs_only_its_entry(bench, pattern):
    entries = f'cue(bad true FAIL_REGULAR_EXPRESSION "{pattern}")\ncue(good true)'
    swept = sweep(bench, suites.ctest_directory(bench, entries))
    assert swept.verdicts == {"bad": ("not-run", "unchecked"), "good": PASSED}
    assert f"regular expression '{pattern}'" in swept.results["bad"].reason


@pytest.mark.parametrize("key", ["labels", "exclude_labels"])
def test_an_invalid_label_pattern_is_refused(bench, key):
    build = suites.ctest_directory(bench, "cue(one true LABELS gpu)")
    with pytest.raises(UsageError, match=r"the label '\*gpu' is not a regular expression"):
        sweep(bench, settings=f'[[suite]]\npath = "{build}"\n{key} = ["*gpu"]')


@pytest.mark.parametrize(
    ("command", "suite", "test"),
    [("true", "build", "same"), ('"${SUITE}" --gtest_filter=A.One', "cases", "A.One")],
)
def test_entries_of_one_name_in_several_directories_each_have_a_test(bench, command, suite, test):
    for directory in "abcd":
        bench.write(f"source/{directory}/CMakeLists.txt", f"add_test(NAME same COMMAND {command})")
    build = suites.ctest_directory(bench, "".join(f"add_subdirectory({d})\n" for d in "abcd"))
    groups = suites.groups(bench, build)
    assert [(g.suite, Path(g.program.cwd).name, *(t.name for t in g.tests)) for g in groups] == [
        (suite, "a", test),
        (f"{suite}[same]", "b", test),
        (f"{suite}[same #3]", "c", test),
        (f"{suite}[same #4]", "d", test),
    ]


def test_an_entry_that_another_waits_for_keeps_its_test(bench):
    entries = """
        add_test(NAME whole COMMAND "${SUITE}" --gtest_filter=A.*)
        add_test(NAME first COMMAND "${SUITE}" --gtest_filter=A.One)
        cue(later true DEPENDS first)
    """
    assert suites.listed(bench, suites.ctest_directory(bench, entries)) == {
        "cases": ["A.One", "A.Two"],
        "cases[first]": ["A.One"],
        "build": ["later"],
    }


def test_a_disabled_entry_does_not_hide_one_that_runs_the_same_case(bench):
    entries = """
        add_test(NAME on COMMAND "${SUITE}" --gtest_filter=A.One)
        add_test(NAME off COMMAND "${SUITE}" --gtest_filter=A.One)
        set_tests_properties(off PROPERTIES DISABLED ON)
    """
    assert sweep(bench, suites.ctest_directory(bench, entries)).verdicts == {"A.One": PASSED}


def test_required_files_are_looked_for_once_the_fixtures_have_run(bench):
    entries = """
        cue(lacks true REQUIRED_FILES absent)
        cue(makes "touch made && exit 77" FIXTURES_SETUP data SKIP_RETURN_CODE 77)
        cue(has true REQUIRED_FILES made FIXTURES_REQUIRED data)
    """
    swept = sweep(bench, suites.ctest_directory(bench, entries))
    assert swept.verdicts == {
        "lacks": ("not-run", "unchecked"),
        "makes": ("skipped", "skipped"),
        "has": PASSED,
    }
    assert "build/absent" in swept.results["lacks"].reason


def test_a_case_in_a_batch_skips_as_its_entry_says(bench):
    cases = {
        "A.Says": [CLEAN, "too old a GPU"],
        "A.Exits": [CLEAN, "exit 77"],
        "A.Fails": [CLEAN, "too old a GPU", "fail"],
        "A.Runs": CLEAN,
    }
    bench.gtest(cases)
    properties = 'SKIP_RETURN_CODE 77 SKIP_REGULAR_EXPRESSION "too old"'
    entry = f"add_test(a ../suite)\nset_tests_properties(a PROPERTIES {properties})"
    bench.write("build/CTestTestfile.cmake", entry)
    swept = sweep(bench, "build")
    assert swept.batches[0] == [*cases]
    assert swept.not_clean == {
        "A.Says": ("skipped", "skipped"),
        "A.Exits": ("skipped", "skipped"),
        "A.Fails": ("failed", "clean"),
    }


def test_properties_start_from_the_suites_variables_and_directory(bench):
    entries = """
        cue(good true ENVIRONMENT_MODIFICATION V=path_list_prepend:new WORKING_DIRECTORY inner)
        cue(bad true ENVIRONMENT_MODIFICATION V=prepend:new)
    """
    build = suites.ctest_directory(bench, entries)
    good, bad = suites.groups(bench, Source(root=str(bench.path), path=build, env={"V": "ours"}))
    assert (good.program.env, good.program.cwd) == ({"V": "new:ours"}, f"{bench.path}/build/inner")
    assert bad.tests[0].broken == "its ENVIRONMENT_MODIFICATION of V is not valid"


def test_a_skip_pattern_does_not_hide_a_crash():
    assert judged(Expectation(skip_patterns=("skip",)), ["skip"], 139).outcome is Outcome.CRASHED


def test_a_pattern_does_not_see_the_drivers_log():
    logged = "[11:46:23.305][1403][CUDA][E] Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuMemAlloc"
    expected = Expectation(pass_patterns=("^all fine\n$",), fail_patterns=("ERROR",))
    assert judged(expected, [logged, f"all {logged}", "fine"]).outcome is Outcome.PASSED
