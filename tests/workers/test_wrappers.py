"""CTest entries that start their binaries through another program."""

import pytest

from cudasan_batch.orchestrator import events
from standins import projects, suites
from standins.bench import CLEAN
from standins.in_process import sweep

TWO = {"A.One": CLEAN, "A.Two": CLEAN}
RUN = "execute_process(COMMAND ${command_to_run} ${command_args} %s)\n"


def test_a_binary_gets_what_its_wrapper_would_give_it(bench):
    bench.gtest({**TWO, "B.Other": CLEAN}, "source/unit")
    bench.env["UNWANTED"] = "1"
    wrapper = """
        set(ENV{ADDED} "$ENV{STATED} b")
        unset(ENV{UNWANTED})
        list(APPEND command_args --late)
    """
    listfile = """
        gpu_test(unit 1 --gtest_filter=A.* "two words")
        set_tests_properties(unit PROPERTIES ENVIRONMENT STATED=a)
    """
    build = projects.rapids(bench, listfile, wrapper + projects.RAPIDS_WRAPPER)
    group, _ = suites.groups(bench, build)
    assert group.program.argv == (f"{bench.path}/source/unit", "two words", "--late")
    assert group.program.env == {"STATED": "a", "ADDED": "a b", "UNWANTED": None}
    assert [test.name for test in group.tests] == [*TWO]


@pytest.mark.parametrize(
    "wrapper",
    [
        RUN % "OUTPUT_VARIABLE printed",
        RUN % "WORKING_DIRECTORY /",
        RUN % "COMMAND grep -q fine",
        RUN % "" + "execute_process(COMMAND touch checked)",
        RUN % "" + "file(WRITE checked yes)",
        RUN % "RESULT_VARIABLE status" + 'if(status EQUAL 0)\nmessage(FATAL_ERROR "no")\nendif()',
    ],
)
def test_a_wrapper_that_does_more_than_start_its_binary_is_kept(bench, wrapper):
    bench.gtest(TWO, "source/unit")
    build = projects.rapids(bench, "gpu_test(unit 1)", wrapper)
    assert suites.listed(bench, build) == {"build": ["generate_resource_spec", "unit"]}
    assert not (bench.path / "build/checked").exists()


def test_an_entry_that_is_judged_whole_keeps_its_wrapper_but_not_its_sanitizer(bench):
    bench.gtest(TWO, "source/unit")
    listfile = """
        cub_test(unit -DMODE=compute-sanitizer-memcheck)
        set_tests_properties(unit PROPERTIES PASS_REGULAR_EXPRESSION "2 tests ran|ran[.]")
    """
    swept = sweep(bench, projects.cub(bench, listfile))
    assert swept.verdicts == {"unit": ("passed", "clean")}


def test_env_is_seen_through(bench):
    bench.gtest(TWO, "source/unit")
    listfile = """
        add_test(NAME a COMMAND env A=1 ${CMAKE_COMMAND} -E env --unset=B C=x=y ../source/unit)
        add_test(NAME b COMMAND env -i ../source/unit)
    """
    batched, kept = suites.groups(bench, projects.configure(bench, listfile))
    assert (batched.suite, batched.program.env) == ("unit", {"A": "1", "B": None, "C": "x=y"})
    assert [test.name for test in kept.tests] == ["b"]


@pytest.mark.parametrize(("stated", "gpus"), [("", 2), ("gpus = 1", 1)])
def test_resource_groups_say_how_many_gpus_unless_the_suite_does(bench, stated, gpus):
    bench.env["STANDIN_GPUS"] = "2"
    bench.gtest(TWO, "source/unit")
    projects.rapids(bench, "gpu_test(unit 2)")
    swept = sweep(bench, settings=f'[[suite]]\npath = "build"\n{stated}')
    assert {each.work.gpus for each in swept.of(events.BatchStarted)} == {gpus}
    assert swept.code == 0


def test_an_unknown_wrapper_gets_a_note_whose_advice_works(bench):
    binary = bench.gtest(TWO, "source/unit")
    bench.script("source/launch", 'exec "$@"')
    build = projects.configure(bench, f'add_test(NAME all COMMAND ../source/launch "{binary}")')
    note = " ".join(each for each in sweep(bench, build).run.notes if "wrapper" in each)
    assert note.startswith("all runs") and f'path = "{binary}"' in note and 'kind = "gtest"' in note
    advised = f'[[suite]]\ncommand = ["source/launch", "{binary}"]\nkind = "gtest"'
    swept = sweep(bench, settings=advised)
    assert swept.batches == [[*TWO]]
    assert not any("unknown wrapper" in each for each in swept.run.notes)


def test_discovered_tests_with_a_report_each_are_batched(bench):
    bench.gtest(TWO, "source/unit")
    listfile = """
        include(GoogleTest)
        add_executable(unit IMPORTED)
        set_target_properties(unit PROPERTIES IMPORTED_LOCATION ${CMAKE_SOURCE_DIR}/unit)
        gtest_discover_tests(unit DISCOVERY_MODE PRE_TEST XML_OUTPUT_DIR reports)
    """
    assert sweep(bench, projects.configure(bench, listfile)).batches == [[*TWO]]
