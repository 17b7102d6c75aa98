"""Python scripts as tests, and the arguments after `--`."""

import json

import pytest

from cudasan_batch.orchestrator.cli.sweeps import as_typer_takes_them
from cudasan_batch.orchestrator.runs.command_line import submit_command
from cudasan_batch.workers.frameworks.registry import may_select_some_tests
from cudasan_batch.workers.frameworks.script_files import has_tests_for_pytest
from cudasan_batch.workers.suites.model import Source
from cudasan_batch.workers.suites.search import find
from standins import suites
from standins.bench import CLEAN, OVERRUN
from standins.commands import command_on
from standins.in_process import sweep

TEST = "def test_a(): pass\n"
CALLS = "print()\n"


@pytest.mark.parametrize(
    ("name", "text", "is_for_pytest"),
    [
        ("kernel.py", CALLS, False),
        ("kernel.py", "def run(): pass", False),
        ("kernel.py", f"{TEST}result = test_a()", False),
        ("kernel.py", f"{TEST}def main(): test_a()\nmain()", False),
        ("kernel.py", "class Add(torch.autograd.Function): pass", False),
        ("kernel.py", "from torch import testing", False),
        ("kernel.py", TEST, True),
        ("kernel.py", f"{TEST}if __name__ == '__main__': test_a()", True),
        ("kernel.py", f"{TEST}def test_b(): pass\ntest_a()", True),
        ("kernel.py", "if GPU:\n    def test_a(): pass", True),
        ("kernel.py", "class Sums(unittest.TestCase): pass", True),
        ("kernel.py", "class TestSums(Base): pass", True),
        ("kernel.py", "from shared import test_a", True),
        ("kernel.py", "def (", True),
        ("test_kernel.py", CALLS, True),
        ("kernel_test.py", CALLS, True),
    ],
)
def test_a_file_stays_with_pytest_if_it_may_have_a_test(tmp_path, name, text, is_for_pytest):
    (tmp_path / name).write_text(text)
    assert has_tests_for_pytest(tmp_path / name) == is_for_pytest


def test_a_directorys_scripts_are_its_tests_and_its_modules_are_not(bench):
    scripts = {
        "calls.py": f"{TEST}result = test_a()",
        "guarded.py": f"{TEST}if __name__ == '__main__': test_a()",
        "newer_syntax.py": "def (",
    }
    others = {
        "helper.py": "import torch\nSIZE = 4\n@decorate(1)\ndef f(): g()",
        "relative.py": f"from . import helper\n{CALLS}",
        "conftest.py": CALLS,
        "_private.py": CALLS,
        "deeper/script.py": CALLS,
    }
    for name, text in (scripts | others).items():
        bench.write(f"kernels/{name}", text)
    assert suites.listed(bench, "kernels") == {"kernels": list(scripts)}


@pytest.mark.parametrize(
    ("beside", "kind", "found"),
    [
        ("README.md", None, ["kernels: script"]),
        ("test_a.py", None, ["kernels: pytest"]),
        ("test_a.py", "script", ["kernels: script"]),
        ("setup.py", None, ["kernels: command"]),
        ("run.sh*", None, ["run.sh: command"]),
        ("a.py*", None, ["a.py: command"]),
        ("b.py*", None, ["kernels: script"]),
    ],
)
def test_what_lies_beside_a_script_decides_what_its_directory_is(bench, beside, kind, found):
    bench.write("kernels/a.py", CALLS)
    other = bench.write(f"kernels/{beside.rstrip('*')}", f"#!/usr/bin/env python3\n{CALLS}")
    if beside.endswith("*"):
        other.chmod(0o755)
    candidates = find([Source(root=str(bench.path), path="kernels", kind=kind)], bench.env)
    assert [f"{each.name}: {each.program.kind}" for each in candidates] == found


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({"a.py": f"{CALLS}{TEST}"}, ["a.py: pytest"]),
        ({"a.py": f"{TEST}if __name__ == '__main__': benchmark()"}, ["kernels: script"]),
        ({"a.py": f"{CALLS}{TEST}", "b.py": CALLS}, ["kernels: script", "a.py: pytest"]),
        ({"helper.py": TEST, "b.py": CALLS}, ["kernels: script"]),
    ],
)
def test_pytest_gets_each_script_that_never_calls_its_tests_and_no_other(bench, files, found):
    for name, text in files.items():
        bench.write(f"kernels/{name}", text)
    candidates = find([Source(root=str(bench.path), path="kernels")], bench.env)
    assert [f"{each.name}: {each.program.kind}" for each in candidates] == found


def test_each_script_runs_as_a_command_with_the_arguments_and_verify_repeats_them(bench):
    bench.write("kernels/helper.py", "import sys\ndef cue(): return sys.argv[2]")
    bench.write("kernels/fails.py", f"print({CLEAN!r})\nraise ValueError('no such size')")
    bench.write("kernels/overruns.py", "import helper\nprint(helper.cue())")
    swept = sweep(bench, "kernels", args=("--cue", OVERRUN))
    assert swept.verdicts == {
        "fails.py": ("failed", "clean"),
        "overruns.py": ("passed", "findings"),
    }
    assert swept.results["fails.py"].reason == "exited with status 1: ValueError: no such size"
    [finding] = swept.findings
    script = str(bench.path / "kernels/overruns.py")
    assert list(finding.invocation.arguments[1:]) == [script, "--cue", OVERRUN]
    assert "--leak-check=no" in finding.invocation.flags
    assert submit_command(swept.run) == f"cudasan-batch submit kernels -- --cue '{OVERRUN}'"
    assert swept.run.filter is None
    command_on(bench, "verify", finding.fingerprint, code=1)


def test_words_after_two_dashes_reach_pytest(bench):
    bench.write("test_a.py", f"{TEST}def test_b(): pass")
    bench.write("kernel.py", CALLS)
    options = ["--store", "store", "--dry-run", "--format", "json"]
    planned = bench.run("submit", "test_a.py", "kernel.py", *options, "--", "-k", "test_b")[0]
    assert [(each["kind"], each["tests"]) for each in json.loads(planned)] == [
        ("pytest", 1),
        ("script", 1),
    ]


@pytest.mark.parametrize(
    ("typed", "taken"),
    [
        (
            "-v submit a --changed -- --changed --",
            "-v submit a --changed= --arg=--changed --arg=--",
        ),
        ("submit a --", "submit a"),
        ("sql -- --submit", "sql -- --submit"),
    ],
)
def test_only_submit_passes_words_on(typed, taken):
    assert as_typer_takes_them(typed.split()) == taken.split()


@pytest.mark.parametrize(
    ("words", "selects"),
    [
        ("-k a", True),
        ("--gtest_filter=A.*", True),
        ("--filter=a", True),
        ("--size 4", False),
        ("", False),
    ],
)
def test_arguments_with_a_filter_make_the_run_a_part(words, selects):
    assert may_select_some_tests(words.split()) == selects
