"""Several [[suite]] tables that lead to one suite."""

import pytest

from cudasan_batch.workers.model.errors import NotFound
from standins import suites
from standins.bench import CLEAN
from standins.in_process import request_for, sweep

PASSED = ("passed", "clean")


def tables(*bodies):
    """Make a [[suite]] table of each body, in which "; " separates the lines."""
    return "".join(f"[[suite]]\n{body}\n" for body in bodies).replace("; ", "\n")


def shares(bench, *bodies):
    """Return the index of the table that runs each tool, suite and test."""
    request = request_for(bench, settings='tools = ["memcheck", "racecheck"]\n' + tables(*bodies))
    planned = [
        (f"{tool} {group.suite} {test.name}", listing.source)
        for listing in suites.listings(bench, *request.sources())
        for group in listing.groups
        for tool in request.tools_of(request.suites[listing.source][1])
        for test in group.tests
        if tool not in group.taken_tools
    ]
    assert len(dict(planned)) == len(planned), "a test is planned twice"
    return dict(planned)


GLOB = 'path = "bin/*"'
UNIT = 'path = "bin/unit"'
RACECHECK = 'tools = ["racecheck"]'


@pytest.mark.parametrize(
    ("bodies", "memcheck", "racecheck"),
    [
        ([f'{UNIT}; tools = ["memcheck"]', f"{UNIT}; {RACECHECK}"], 0, 1),
        ([f'{UNIT}; tools = ["memcheck"]; args = ["a"]', f"{UNIT}; {RACECHECK}"], 0, 1),
        ([f"{UNIT}; timeout = 5", f"{UNIT}; {RACECHECK}; timeout = 9"], 0, 1),
        ([f"{GLOB}; timeout = 5", f"{UNIT}; {RACECHECK}; timeout = 9"], 0, 1),
        ([f"{GLOB}; timeout = 5", f"{UNIT}; timeout = 9"], 1, 1),
        ([f"{UNIT}; timeout = 9", f"{GLOB}; timeout = 5"], 0, 0),
        ([f"{GLOB}; timeout = 5", 'path = "bin/u*"; timeout = 9'], 1, 1),
        (['path = "bin"', f'{UNIT}; env = {{A = "1"}}'], 1, 1),
        ([UNIT, f"{GLOB}; timeout = 5"], 1, 1),
        ([UNIT, f"{UNIT}; timeout = 5"], 1, 1),
        ([UNIT, UNIT], 0, 0),
    ],
)
def test_each_tool_runs_a_suite_by_the_most_specific_table(bench, bodies, memcheck, racecheck):
    for name in ("unit", "other"):
        bench.gtest({"A.One": CLEAN}, f"bin/{name}")
    assert {key: table for key, table in shares(bench, *bodies).items() if "other" not in key} == {
        "memcheck unit A.One": memcheck,
        "racecheck unit A.One": racecheck,
    }


def test_a_binarys_own_timeout_applies_after_a_glob(bench):
    bench.gtest({"A.Slow": [CLEAN, "sleep 2500"]}, "bin/unit")
    bench.gtest({"B.Slow": [CLEAN, "sleep 1200"]}, "bin/other")
    swept = sweep(bench, settings=tables(GLOB, f"{UNIT}; timeout = 1"))
    assert swept.verdicts == {"A.Slow": ("timeout", "unchecked"), "B.Slow": PASSED}


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        (
            [f"{UNIT}; timeout = 5", f"{UNIT}; timeout = 9"],
            "same tests of unit .* differ in timeout",
        ),
        ([f"{UNIT}; timeout = 5", f"{UNIT}; gpus = 2"], "differ in gpus"),
        ([UNIT, f'{UNIT}; cwd = "bin"'], "two suites are both unit"),
        ([UNIT, f'{UNIT}; env = {{A = "1"}}'], "two suites are both unit"),
        ([GLOB, 'command = ["bin/unit", "--big"]'], "two suites are both unit"),
        (['command = ["bin/unit", "bin"]', 'command = ["bin/unit", "."]'], "are both unit"),
    ],
)
def test_tables_that_contradict_each_other_are_refused(bench, bodies, message):
    bench.gtest({"A.One": CLEAN}, "bin/unit")
    with pytest.raises(NotFound, match=message):
        shares(bench, *bodies)


def under_memcheck(planned):
    return {k.removeprefix("memcheck "): v for k, v in planned.items() if "memcheck" in k}


def test_a_node_id_with_settings_leaves_the_rest_of_its_file_to_the_glob(bench):
    bench.write("test_a.py", "def test_one(): pass\ndef test_two(): pass")
    planned = shares(bench, 'path = "test_*.py"', 'path = "test_a.py::test_two"; timeout = 9')
    assert under_memcheck(planned) == {
        "test_a.py test_a.py::test_one": 0,
        "test_a.py test_a.py::test_two": 1,
    }


def test_tables_with_other_labels_share_out_the_entries_and_their_fixture(bench):
    entries = """
        cue(set_up "touch made" FIXTURES_SETUP data)
        cue(clean_up "rm made" FIXTURES_CLEANUP data)
        cue(quick "test -e made" LABELS quick FIXTURES_REQUIRED data)
        cue(slow "test -e made" LABELS slow FIXTURES_REQUIRED data)
        cue(both true LABELS "quick slow")
        cue(neither false)
    """
    suites.ctest_directory(bench, entries)
    settings = tables(
        'path = "build"; labels = ["quick"]', 'path = "build"; labels = ["slow"]; timeout = 9'
    )
    names = ["set_up", "clean_up", "quick", "slow", "both"]
    assert sweep(bench, settings=settings).verdicts == dict.fromkeys(names, PASSED)
    listings = suites.listings(bench, *request_for(bench, settings=settings).sources())
    assert [(each.source, each.continues) for each in listings] == [(1, True), (0, False)]


def test_one_case_that_two_labels_run_in_different_ways_is_two_tests(bench):
    entries = "".join(
        f'add_test(NAME {size} COMMAND "${{SUITE}}" --gtest_filter=A.One --{size})\n'
        f"set_tests_properties({size} PROPERTIES LABELS {size})\n"
        for size in ("small", "big")
    )
    suites.ctest_directory(bench, entries)
    planned = shares(
        bench, 'path = "build"; labels = ["small"]', 'path = "build"; labels = ["big"]'
    )
    assert under_memcheck(planned) == {"cases A.One": 0, "cases[big] A.One": 1}
