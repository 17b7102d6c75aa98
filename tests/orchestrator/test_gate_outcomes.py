"""The sweep's own choices change no outcome: its splitting, its sharing and its slowness."""

import shlex

import pytest

from cudasan_batch.orchestrator.judge import order
from cudasan_batch.workers.frameworks.base import Ended
from cudasan_batch.workers.frameworks.registry import framework, selects_some_tests
from cudasan_batch.workers.model.test import Outcome, Program
from cudasan_batch.workers.python.hook import cudasan_options
from standins.bench import CLEAN, DATA, OVERRUN, RACE
from standins.commands import command_on
from standins.in_process import sweep

CUDA = """
import os, time, pytest
def cuda(cue=""):
    os.write(int(os.environ["STANDIN_FD"]), f"@cuda {cue}\\n".encode())
"""
#: This is true in a process whose sanitizer waits for each launch.
BLOCKED = "grep -qa force-blocking /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline"


def submit(bench, *arguments, code=0, processes=1):
    """Returns each test's outcome, verdict, flakiness and reason."""
    command_on(bench, "submit", *arguments, "--procs-per-gpu", processes, code=code)
    rows = bench.latest("test, outcome, verdict, flaky, reason", "results")
    return {test.rpartition("::")[2]: tuple(rest) for test, *rest in rows}


PASSED = ("passed", "clean", False, None)


def test_tests_that_need_an_earlier_one_are_checked_however_they_are_split(bench):
    cases = {
        "A.Prepares": [CLEAN, "prepare", "@cuda now memcheck.api_error"],
        "A.Crashes": "segv",
        "A.Skips": ["skip-unprepared", CLEAN],
        "A.Fails": ["fail-unprepared", CLEAN],
        "A.Overruns": ["skip-unprepared", OVERRUN],
        "A.Honest": "skip needs two GPUs",
    }
    results = submit(bench, bench.gtest(cases), code=1, processes=6)
    assert results["A.Skips"] == results["A.Fails"] == PASSED
    assert results["A.Honest"] == ("skipped", "skipped", False, "needs two GPUs")
    assert results["A.Crashes"][:2] == ("crashed", "unchecked")
    assert set(bench.latest("test, kind, attribution", "findings")) == {
        ("A.Prepares", "api-error", "confirmed"),
        ("A.Overruns", "invalid-access", "confirmed"),
    }


def test_a_pass_names_a_test_that_crashed_until_it_ran_after_the_earlier_ones(bench):
    twice = "sh mkdir first || mkdir second || exit 0; kill -SEGV $PPID"
    cases = {"A.Prepares": [CLEAN, "prepare"], "A.Crashes": [CLEAN, twice]}
    suite = bench.gtest(cases | {"A.Skips": ["skip-unprepared", CLEAN]})
    summary, _ = command_on(bench, "submit", suite, "--procs-per-gpu", 3)
    assert summary.splitlines()[0] == (
        "Passed under memcheck, but 1 test passed only after the earlier tests (A.Crashes)"
    )


def test_the_confirming_run_has_the_tests_that_come_before(bench):
    cases = {"A.Prepares": [CLEAN, "prepare"], "A.Overruns": ["fail-unprepared", OVERRUN]}
    swept = sweep(bench, bench.gtest(cases))
    assert swept.attributed == {("A.Overruns", "invalid-access", "confirmed")}
    assert not swept.results["A.Overruns"].flaky


def test_a_shard_runs_the_earlier_test_that_another_shard_holds(bench):
    cases = {"A.Prepares": [CLEAN, "prepare"]}
    suite = bench.gtest(cases | {f"A.{n}": ["skip-unprepared", CLEAN] for n in range(8)})
    shards = [submit(bench, suite, "--shard", f"{n}/2") for n in (1, 2)]
    assert [each for shard in shards for each in shard.values()] == [PASSED] * 9


def test_many_honest_skips_cost_a_bounded_number_of_tries(bench, monkeypatch):
    monkeypatch.setattr(order, "MIN_ALLOWANCE", 300)
    cases = {f"A.{n}": "skip no such device" for n in range(1500)}
    cases |= {"A.0": [CLEAN, "prepare"], "A.1499": ["skip-unprepared", CLEAN]}
    swept = sweep(bench, bench.gtest(cases), procs_per_gpu=3)
    assert swept.verdicts["A.1499"] == ("passed", "clean")
    assert sum(map(len, swept.batches)) < 1500 + 2 * 300


def test_pytest_plugins_and_options_change_no_outcome(bench):
    bench.env["PYTEST_ADDOPTS"] = (
        "-p no:hypothesispytest -vk nothing --ignore test_a.py -o xfail_strict=1"
    )
    ini = "[pytest]\ntimeout = 0.05\naddopts = --basetemp=tmp --junitxml=all.xml -m 'not left'"
    bench.write("pytest.ini", ini)
    bench.write("tmp/of another process", "")
    tests = """
@pytest.mark.dependency()
def test_first(tmp_path): cuda(); assert tmp_path.is_relative_to(os.path.abspath("tmp"))
@pytest.mark.xfail
def test_slow(): time.sleep(0.2); cuda("now memcheck.api_error"); assert False
@pytest.mark.flaky(reruns=1)
def test_rerun(request): cuda(); assert request.node.execution_count > 1
@pytest.mark.skipif(True, reason="needs\\nHopper")
def test_marked(): pass
@pytest.mark.left
def test_left_out(): pass
def test_strict(request): cuda(); assert request.config.getini("xfail_strict")
@pytest.mark.dependency(depends=["test_first"])
def test_dependent(): cuda("now memcheck.global_write")
"""
    bench.write("tests/test_a.py", CUDA + tests)
    results = submit(bench, "tests", code=1, processes=2)
    assert {test: each[:3] for test, each in results.items()} == {
        "test_first": ("passed", "clean", False),
        "test_slow": ("passed", "findings", False),
        "test_rerun": ("passed", "clean", True),
        "test_marked": ("skipped", "skipped", False),
        "test_strict": ("passed", "clean", False),
        "test_dependent": ("passed", "findings", False),
    }
    assert results["test_marked"][3] == "needs Hopper"
    assert (bench.path / "tmp/of another process").exists()
    assert not (bench.path / "all.xml").exists()


def test_options_in_the_settings_select_and_a_stated_time_out_cuts_an_expected_failure_off(bench):
    bench.write("cudasan.toml", "env.PYTEST_ADDOPTS = '-p no:hypothesispytest -k hangs'")
    tests = "def test_other(): pass\n@pytest.mark.xfail\n@pytest.mark.timeout(0.1)\n"
    bench.write("test_a.py", CUDA + tests + "def test_hangs(): cuda(); time.sleep(60)")
    assert submit(bench, "test_a.py", "--timeout", "1", code=3) == {
        "test_hangs": ("timeout", "unchecked", False, "timed out after 1 s")
    }


@pytest.mark.parametrize(
    ("inherited", "kept"),
    [
        ("-k 'a or b' -v", "-v"),
        ("-kslow -mgpu -s", "-s"),
        ("-qm gpu --maxfail=2", "-q --maxfail=2"),
        (
            "--deselect=a.py::b --ignore-glob '*_x.py' --import-mode importlib",
            "--import-mode importlib",
        ),
        ("--splits 4 --group=1 --setup-only -p no:cov", "-p no:cov"),
    ],
)
def test_only_the_inherited_options_that_select_are_dropped(inherited, kept):
    words = cudasan_options.without_selection(shlex.split(inherited), cudasan_options.PYTEST)
    assert words == kept.split()


@pytest.mark.parametrize(
    ("suite", "is_partial"),
    [
        ("tests/test_a.py::test_b", True),
        ("build/unit --gtest_filter=A.*", True),
        ("python -m pytest tests -m gpu", True),
        ("lit --filter x test", True),
        ("python -m pytest tests -v", False),
        ("./solver -k 3", False),
        ("o'clock", False),
    ],
)
def test_a_suite_with_a_filter_is_only_a_part(suite, is_partial):
    assert selects_some_tests(suite) == is_partial


def test_lit_tells_why_it_skips_and_its_limits_and_inherited_filters_do_not_apply(bench):
    bench.env["LIT_OPTS"] = "--filter nothing --timeout 1"
    settings = (
        "config.name = 'a'; config.suffixes = ['.t']; config.test_format = lit.formats.ShTest()"
    )
    bench.write("a/lit.cfg", f"import lit.formats\n{settings}")
    bench.write("a/slow.t", "RUN: sleep 1.3\nRUN: echo @cuda")
    bench.write("a/skips.t", "REQUIRES: hopper\nRUN: true")
    results = submit(bench, "a")
    assert results[" slow.t"] == PASSED
    assert results[" skips.t"][3].endswith("hopper")


def test_catch2_tells_why_it_skips():
    read = framework("catch2").event_reader(Program("catch2-v3", (), ""), [])
    lines = [
        '  <TestCase name="a" filename="a.cc" line="3">',
        '    <Skip filename="a.cc" line="4">',
        "      needs &lt; 2 GPUs",
        "    </Skip>",
        '    <OverallResult success="true" skips="1"/>',
    ]
    assert list(map(read, lines))[-1] == Ended(None, Outcome.SKIPPED, "needs < 2 GPUs")


def test_a_crash_that_does_not_come_again_is_flaky_and_a_skip_for_memory_is_no_defect(bench):
    log = (DATA / "recordings/2025.3/memcheck.api_error.log").read_text()
    only_the_allocation = bench.write(
        "memcheck.oom.log", log.partition("========= \n")[0] + "========= \n"
    )
    cases = {
        "A.First": CLEAN,
        "A.Once": [CLEAN, "sh test -e once || { touch once; kill -SEGV $PPID; }"],
        "A.Large": [f"@cuda now {only_the_allocation.with_suffix('')}", "skip out of memory"],
    }
    results = submit(bench, bench.gtest(cases))
    assert results["A.Once"][:3] == ("passed", "clean", True)
    assert results["A.Large"] == ("skipped", "skipped", False, "out of memory")
    assert bench.latest("expected", "results")[0] == (["a lack of memory that the test handled"],)


def test_kernels_that_must_run_side_by_side_get_a_try_without_blocking_launches(bench):
    waits = f"sh ! {BLOCKED} || sleep 60"
    suite = bench.gtest({"A.Waits": [CLEAN, waits], "A.Races": [CLEAN, waits, RACE]})
    results = submit(bench, suite, "--tool", "racecheck", "--timeout", "1", code=1)
    assert results["A.Waits"][:3] == ("passed", "clean", False)
    assert results["A.Races"][:3] == ("passed", "findings", False)


def test_ctest_entries_run_their_own_shards_and_tell_why_they_skip(bench):
    counted = {f"A.{n}": [CLEAN, f"sh echo {n} >> ../ran"] for n in range(5)}
    suite = bench.gtest({"A.DISABLED_T": CLEAN, **counted})
    entries = [
        f'add_test(s{n} "{suite}")\nset_tests_properties(s{n} PROPERTIES TIMEOUT 0.001'
        f' ENVIRONMENT "GTEST_TOTAL_SHARDS=3;GTEST_SHARD_INDEX={n}")'
        for n in (0, 1)
    ]
    entries.append('add_test(skips sh -c "echo no NVLink; exit 77")')
    entries.append("set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 77)")
    bench.write("build/CTestTestfile.cmake", "\n".join(entries))
    results = submit(bench, "build")
    assert sorted((bench.path / "ran").read_text().split()) == ["0", "1", "3", "4"]
    assert results["skips"][3] == "exited with its SKIP_RETURN_CODE 77: no NVLink"
