"""benchmarks/known_defects.py, from start to exit, with the stand-in sanitizer."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from known_defects import Finding

from standins.bench import Bench

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
CUDA = """
import os, time
def cuda(cue=""):
    if "STANDIN_FD" in os.environ:
        os.write(int(os.environ["STANDIN_FD"]), f"@cuda {cue}\\n".encode())
"""
#: The recordings' defects are at zoo.cu:13 and zoo.cu:15.
SUITE = """
def test_listed(): cuda("now memcheck.global_write"); assert "STANDIN_FD" not in os.environ
def test_unlisted(): cuda("now memcheck.global_read")
def test_gets_its_variable(): cuda(); assert os.environ["GREETING"] == 'a="é"'
def test_fails_anyway(): cuda(); assert False
def test_fails_in_the_sweep(): cuda(); assert "STANDIN_FD" not in os.environ
def test_left_out(): assert False
"""


@pytest.fixture
def project(tmp_path):
    return Bench(tmp_path)


def run_benchmark(project, *arguments):
    command = [sys.executable, BENCHMARKS / "known_defects.py", *arguments]
    return subprocess.run(
        command, cwd=project.path, env=project.env, capture_output=True, text=True, timeout=480
    )


def sections(output):
    found = re.findall(r"^(.+): \d+\n((?:  .*\n)*)", output, re.MULTILINE)
    return {title: [row.strip() for row in rows.splitlines()] for title, rows in found}


@pytest.mark.slow
def test_a_pytest_suite_is_compared_with_its_list_and_with_plain_pytest(project):
    project.write("tests/test_a.py", CUDA + SUITE)
    places = "[places]\n'src/zoo.cu:13' = 'found'\n'src/zoo.cu:1' = 'missed'"
    project.write("list.toml", f"revision = 'abc'\n{places}")
    options = ["--arg=-k", "--arg=not left_out", '--env=GREETING=a="é"', "--plain=1"]
    answer = run_benchmark(project, "list.toml", "tests", *options, "--at-least=1")
    assert answer.returncode == 0, answer.stderr
    assert "sweep: 5 tests in " in answer.stdout
    assert "plain pytest: 4 tests passed in " in answer.stdout
    test = "tests/test_a.py::test_"
    assert sections(answer.stdout) == {
        "found": ["src/zoo.cu:13"],
        "missed": ["src/zoo.cu:1"],
        "not on the list": [
            f"invalid-access in zoo::load_inlined at zoo.cu:15, tests: 1, first: {test}unlisted"
        ],
        "failed with no defect": [
            f"{test}fails_anyway (failed)",
            f"{test}fails_in_the_sweep (failed)",
        ],
        "otherwise not checked": [],
        "failed only in the sweep, with a defect": [f"{test}listed"],
        "failed only in the sweep, with no defect": [f"{test}fails_in_the_sweep"],
    }


def test_too_few_defects_in_the_listed_scripts_fail_the_benchmark(project):
    project.write("scripts/overruns.py", CUDA + "cuda('now memcheck.global_write')")
    project.write("scripts/fails.py", CUDA + "cuda(); raise SystemExit(1)")
    project.write("scripts/unlisted.py", CUDA + "cuda('now memcheck.global_read')")
    project.write("list.toml", "revision = 'abc'\nscripts = ['overruns.py', 'fails.py']")
    options = ["--only-listed", "--at-least=2", "--store", project.store]
    answer = run_benchmark(project, "list.toml", "scripts", *options)
    assert answer.returncode == 1
    assert answer.stderr.endswith("found 1 of the listed defects, and not 2\n"), answer.stderr
    assert sections(answer.stdout) == {
        "found": ["overruns.py"],
        "missed": ["fails.py"],
        "not on the list": [],
        "failed with no defect": ["fails.py (failed)"],
        "otherwise not checked": [],
    }
    assert project.latest("suite", "results") == [("fails.py",), ("overruns.py",)]


def test_a_directory_without_the_listed_scripts_is_refused(project):
    answer = run_benchmark(project, BENCHMARKS / "known/tritonbench.toml", ".")
    assert answer.returncode == 2
    assert ". lacks apply_penalty.py, " in answer.stderr


@pytest.mark.parametrize(
    ("kind", "file", "line", "is_listed"),
    [
        ("invalid-access", "kron.py", 223, True),
        ("invalid-access", "/checkout/src/flag_gems/ops/kron.py", 223, True),
        ("invalid-access", "/checkout/src/flag_gems/fused/kron.py", 223, False),
        ("invalid-access", "ron.py", 223, False),
        ("invalid-access", "kron.py", 22, False),
        ("invalid-access", None, None, False),
        ("stream-order", "kron.py", 223, False),
    ],
)
def test_only_a_bad_access_at_its_place_counts_as_a_listed_defect(kind, file, line, is_listed):
    places = tomllib.loads((BENCHMARKS / "known/flaggems.toml").read_text())["places"]
    finding = Finding("test_kron", kind, "kernel", file, line)
    assert any(finding.shows(place) for place in places) is is_listed
