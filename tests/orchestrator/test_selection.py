"""Which tests a run takes, and how overrides and each tool's arguments change them."""

import json
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.process.launcher import Processes
from standins import projects, suites
from standins.bench import CLEAN
from standins.commands import command
from standins.in_process import resume, standing_in, sweep

CASES = dict.fromkeys(["A.One", "A.Two", "B.One", "C.One"], CLEAN)


def at_once(event):
    return isinstance(event, events.RunStarted)


def idle(swept):
    return [note for note in swept.run.notes if "matches no test" in note]


@pytest.mark.parametrize(
    ("flags", "tests", "marked"),
    [
        ({"filter": "A.*"}, "A.One A.Two", "A.*"),
        (
            {"filter": ("A.*", "B.*"), "exclude": ("*.Two",)},
            "A.One B.One",
            "A.* B.* --exclude *.Two",
        ),
        ({"exclude": ("A.*", "B.*")}, "C.One", "--exclude A.* --exclude B.*"),
    ],
)
def test_a_filtered_run_is_marked_as_a_part(bench, flags, tests, marked):
    swept = sweep(bench, bench.gtest(CASES), **flags)
    assert (sorted(swept.results), swept.run.filter) == (tests.split(), marked)
    assert not swept.run.whole_suites


def test_the_command_line_repeats_both_flags(bench):
    flags = ["--filter=A.*", "--filter=B.*", "--filter=Z.*", "--exclude=A.One", "--exclude=A.Two"]
    with standing_in(bench):
        printed = command(
            bench.store, "submit", bench.gtest(CASES), *flags, "--dry-run", "--format=json"
        )
    assert [row["tests"] for row in json.loads(printed[0])] == [1]
    assert "--filter 'Z.*' matches no test" in printed[1]


def test_excluding_everything_is_not_green_and_hides_no_failed_listing(bench):
    swept = sweep(bench, bench.gtest(CASES), exclude=("*",))
    assert (swept.code, swept.run.problems) == (3, ["no tests: --exclude '*' leaves none"])
    (bench.path / "suite.tests").unlink()
    assert [*sweep(bench, "suite", exclude=("*",)).results] == ["(listing)"]


@pytest.mark.parametrize(("stored", "count"), [("A.*", 2), (None, 4)])
def test_a_plan_from_before_filters_repeated_still_resumes(bench, stored, count):
    sweep(bench, bench.gtest(CASES), filter=stored, until=at_once)
    (file,) = bench.store.rglob("plan.json")
    plan = json.loads(file.read_text())
    assert plan["request"]["flags"]["filter"] == stored
    del plan["request"]["flags"]["exclude"]
    file.write_text(json.dumps(plan))
    resumed = resume(bench)
    assert (resumed.code, len(resumed.results)) == (0, count)


def test_any_listed_suite_can_be_named_and_keeps_its_settings(bench):
    steps = [CLEAN, "sh test $STATED = yes"]
    for name in ("source/first", "source/second", "sort"):
        (bench.path / "bin").mkdir(exist_ok=True)
        bench.gtest({"A.T": steps}, name if "/" in name else f"bin/{name}")
    projects.rapids(bench, "gpu_test(first 1)\ngpu_test(second 1)")
    tables = "".join(
        f'[[suite]]\npath = "{path}"\nenv = {{STATED = "yes"}}\n' for path in ("build", "bin")
    )
    settings = tables + '[[suite]]\npath = "not-built"'
    for names in (["second"], ["sort"], ["first", "bin"]):
        swept = sweep(bench, *names, settings=settings)
        assert {row.suite for row in swept.rows} == {n.replace("bin", "sort") for n in names}
        assert (swept.code, swept.run.filter) == (0, names[0])
    with pytest.raises(UsageError, match=r"secnod: no such file, .* no suite of that name"):
        sweep(bench, "secnod")
    swept = sweep(bench, "first", "secnod")
    assert swept.code == 3 and "secnod" in swept.run.problems[0]


def test_a_named_suite_brings_its_fixtures(bench):
    listfile = """
        cue(set_up true FIXTURES_SETUP data)
        cue(unrelated false)
        add_test(NAME a COMMAND "${SUITE}" --gtest_filter=A.One)
        set_tests_properties(a PROPERTIES FIXTURES_REQUIRED data)
    """
    suites.ctest_directory(bench, listfile)
    swept = sweep(bench, "cases", settings='[[suite]]\npath = "build"')
    assert swept.batches == [["set_up"], ["A.One"]]


def test_a_suite_skipped_on_purpose_passes_but_excuses_no_other(bench):
    bench.gtest(CASES, "off")
    bench.gtest({"A.Idle": "sleep 0", "A.Off": CLEAN}, "idle")
    settings = """
        override = [{suite = "off", skip = "broken"}, {test = "A.Off", skip = "broken"}]
    """
    assert sweep(bench, "off", settings=settings).code == 0
    (problem,) = sweep(bench, "off", "idle").run.problems
    assert "every test of idle" in problem


@pytest.mark.parametrize(("glob", "code"), [("*", 0), ("*i*", 3)])
def test_a_suite_need_not_be_listable_if_all_of_it_is_skipped(bench, glob, code):
    bench.gtest(CASES).with_suffix(".tests").unlink()
    settings = f'override = [{{suite = "suite", test = "{glob}", skip = "crashes at its start"}}]'
    assert sweep(bench, "suite", settings=settings).code == code


def test_a_skip_under_one_tool_does_not_excuse_another(bench):
    bench.gtest({"A.Idle": "sleep 0"})
    settings = 'override = [{tool = "racecheck", skip = "slow"}]'
    assert sweep(bench, "suite", settings=settings, tools=("racecheck",)).code == 0
    assert sweep(bench, "suite", tools=("memcheck", "racecheck")).code == 3


def test_an_override_that_matches_nothing_is_named(bench):
    bench.gtest(CASES, "one")
    bench.gtest({"D.One": CLEAN}, "two")
    settings = """
        suite = [{path = "one"}, {path = "two"}]
        override = [
            {test = "D.*", timeout = 5},
            {test = "A.Typo", timeout = 5},
            {suite = "one", test = "D.*", timeout = 5},
            {test = "A.Typo", tool = "racecheck", timeout = 5},
        ]
    """
    third = "[[override]] number 3 (suite = 'one', test = 'D.*') matches no test."
    assert idle(sweep(bench, settings=settings, filter="C.*")) == [
        "[[override]] number 2 (suite = '*', test = 'A.Typo') matches no test.",
        third,
    ]
    assert idle(sweep(bench, "one")) == [third]


def test_an_override_gives_its_tests_variables_and_sanitizer_arguments(bench):
    expected = {"A.One": "firstsecond", "A.Two": "secondsecond", "B.One": "top"}
    bench.gtest({test: [CLEAN, f"sh test $X$Y = {value}"] for test, value in expected.items()})
    settings = """
        env = {X = "top"}
        sanitizer_args = ["--padding=8"]
        override = [
            {test = "A.One", env = {X = "first"}, sanitizer_args = ["--padding=16"]},
            {test = "A.*", env = {X = "second", Y = "second"}, sanitizer_args = ["--padding=32"]},
        ]
    """
    swept = sweep(bench, "suite", settings=settings)
    assert swept.code == 0
    for test, padding in zip(expected, (16, 32, 8), strict=True):
        assert f"--padding={padding} " in swept.results[test].sanitizer_args


def test_an_overrides_unknown_sanitizer_argument_is_refused_before_anything_runs(bench):
    with pytest.raises(UsageError, match="did you mean --padding"):
        sweep(bench, bench.gtest(CASES), settings='override = [{sanitizer_args = ["--pading=1"]}]')


def test_an_overrides_secret_stays_out_of_the_plan(bench):
    bench.gtest({"A.T": [CLEAN, "sh test $API_TOKEN = hunter2-stated"]})
    settings = 'override = [{env = {API_TOKEN = "hunter2-stated"}}]'
    sweep(bench, "suite", settings=settings, until=at_once)
    (file,) = bench.store.rglob("plan.json")
    assert "hunter2" not in file.read_text()
    assert resume(bench).code == 0


def test_a_tools_arguments_leave_tests_out_under_that_tool_alone(bench):
    bench.gtest(CASES)
    bench.script("script", 'echo @cuda; echo "given:$1"')
    settings = 'racecheck.args = ["--gtest_filter=-A.*"]'
    swept = sweep(bench, "suite", "./script", settings=settings, tools=("racecheck", "memcheck"))
    left_out = {(row.tool, row.test) for row in swept.rows if row.verdict == "skipped"}
    assert (swept.code, left_out) == (0, {("racecheck", "A.One"), ("racecheck", "A.Two")})
    logs = {r.tool: swept.read_log(bench.store / r.log) for r in swept.rows if r.test == "script"}
    assert "given:--gtest_filter" in logs["racecheck"] and "given:\n" in logs["memcheck"]


def test_arguments_may_empty_a_suite_but_not_the_whole_sweep(bench):
    bench.gtest({"A.One": CLEAN}, "emptied")
    bench.gtest(CASES)
    settings = 'memcheck.args = ["--gtest_filter=-A.*"]'
    assert sweep(bench, "emptied", "suite", settings=settings).code == 0
    assert sweep(bench, "emptied").code == 3


def test_tests_that_only_a_tools_arguments_list_are_named(bench):
    bench.gtest(CASES)
    settings = """
        [[suite]]
        path = "suite"
        args = ["--gtest_filter=A.*"]
        memcheck.args = ["--gtest_filter=-C.*"]
    """
    notes = sweep(bench, settings=settings).run.notes
    assert any("were not run, such as B.One" in note for note in notes)


def test_arguments_that_a_program_refuses_leave_its_tests_unchecked(bench):
    binary = suites.catch2_suite(bench, 3, "tagged_catch2.cc")
    swept = sweep(bench, binary, settings='memcheck.args = ["--no-such-flag"]')
    assert swept.verdicts == dict.fromkeys(["small", "large"], ("not-run", "unchecked"))
    assert "--no-such-flag" in swept.results["small"].reason


@pytest.mark.parametrize("wrapped", [False, True])
def test_leaving_out_tags_for_each_tool_costs_no_further_listing(bench, wrapped):
    binary = bench.write("source/tagged", "")
    suites.catch2_suite(bench, 3, "tagged_catch2.cc").rename(binary)
    suite = projects.cub(bench, "cub_test(tagged)") if wrapped else binary
    tools = "memcheck", "racecheck"
    settings = "".join(f'{tool}.args = ["~[skip-cs-{tool}]"]\n' for tool in tools)
    with patch.object(Processes, "capture", autospec=True, side_effect=Processes.capture) as spy:
        swept = sweep(bench, suite, settings=settings, tools=tools)
    assert [(r.tool, r.test) for r in swept.rows if r.verdict != "clean"] == [
        ("racecheck", "large")
    ]
    assert [call.args[1].argv[0] for call in spy.call_args_list].count(str(binary)) == 1
