"""Suites that are given a command that lists cases and a command that runs one."""

import re

import pytest

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.frameworks.cases import Cases, with_runner
from cudasan_batch.workers.frameworks.command import empty_program
from cudasan_batch.workers.model.test import Runner
from standins.in_process import request_for, sweep

SUITE = """
[[suite]]
list_command = ["cat", "names"]
command = ["./runner", "--only={case}"]
"""


def test_names_reach_the_runner_as_text(bench):
    names = ["a b", "$(touch made); `touch made`", "'\"*", "{case} é\\"]
    bench.write("names", "\N{BYTE ORDER MARK}" + "\r\n".join([*names, "", names[0]]))
    bench.script("runner", 'echo @cuda; printf "%s\\n" "$#$1" >> given')
    swept = sweep(bench, settings=SUITE)
    assert swept.verdicts == dict.fromkeys(names, ("passed", "clean"))
    given = (bench.path / "given").read_text().splitlines()
    assert sorted(given) == sorted(f"1--only={name}" for name in names)
    assert not (bench.path / "made").exists()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_each_kind_of_line_end_separates_two_names(end):
    names = ["one", "two\N{LINE SEPARATOR}lines"]
    program = with_runner(empty_program("."), Runner(("list",)))
    tests = Cases().list_tests(program, lambda _: (0, end.join([*names, ""]), ""))
    assert [test.name for test in tests] == names


def test_a_line_that_no_pattern_fits_is_not_dropped(bench):
    bench.write("names", "mod::one: test\nmod::two: benchmark\n1 test\n")
    bench.script("runner", "echo @cuda")
    settings = SUITE + "list_pattern = '(.+): test'\n"
    swept = sweep(bench, settings=settings)
    assert swept.code == 3 and "mod::two: benchmark" in swept.results["(listing)"].reason
    swept = sweep(bench, settings=settings + r"list_ignore = '.*: benchmark|\d+ test'")
    assert (swept.code, [*swept.results]) == (0, ["mod::one"])


def test_a_runner_that_selects_nothing_is_not_green(bench):
    bench.write("names", "one\n")
    bench.script("runner", "echo @cuda; echo 0 passed")
    assert sweep(bench, settings=SUITE + "ran_pattern = '1 passed'").code == 3


def test_a_listing_that_fails_is_unchecked(bench):
    bench.script("runner", "echo @cuda")
    swept = sweep(bench, settings=SUITE)
    assert swept.code == 3 and "exited with status 1" in swept.results["(listing)"].reason


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("list_command = ['a']\ncommand = ['b']", "needs a command with {case}"),
        ("list_command = ['a']\npath = 'b'", "needs a command with {case}"),
        ("list_command = ['a']\ncommand = ['sh', '-c', 'b {case}']", "name as code"),
        ("list_command = ['a']\ncommand = ['julia', '-e', 'f({case})']", "name as code"),
        ("list_command = ['a']\ncommand = ['b', '{case}']\nkind = 'gtest'", "cannot be gtest"),
        ("list_command = ['a']\ncommand = ['b', '{case}']\nlist_ignore = '('", "list_ignore that"),
        ("command = ['b']\nran_pattern = 'ok'", "needs list_command"),
        ("command = ['b']\nkind = 'cases'", "needs list_command"),
    ],
)
def test_a_mistake_is_named(bench, table, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        request_for(bench, f"[[suite]]\n{table}")


def test_a_name_may_follow_an_interpreters_code(bench):
    bench.write("names", "one\n")
    command = """command = ['sh', '-c', 'echo @cuda; test "$1" = one', 'sh', '{case}']"""
    assert sweep(bench, settings=f"[[suite]]\nlist_command = ['cat', 'names']\n{command}").code == 0


def test_a_name_that_cannot_be_given_back_to_the_runner_is_unchecked(bench):
    (bench.path / "names").write_bytes(b"one\ncaf\xe9\n")
    bench.script("runner", "echo @cuda")
    swept = sweep(bench, settings=SUITE)
    assert swept.code == 3 and "is not UTF-8" in swept.results["(listing)"].reason
