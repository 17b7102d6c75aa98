"""What a node is sent, and that its copies give the results of the submitter's own files."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator.api import UsageError
from cudasan_batch.orchestrator.execute.ray_session import (
    ClusterError,
    cluster_ray,
    private_variables,
)
from cudasan_batch.orchestrator.execute.sending import SuiteSender
from cudasan_batch.workers.node.held_directory import held
from cudasan_batch.workers.node.shipping.paths import OutputRestorer
from cudasan_batch.workers.node.shipping.site import Site
from cudasan_batch.workers.process.batch import Batch
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.suites import files
from standins import projects, suites
from standins.bench import CLEAN, OVERRUN
from standins.in_process import request_for, sweep
from standins.mixed_suite import library, with_library
from standins.one_node import OneNode

CASES = {"A.Reads": [CLEAN, "sh grep -q 42 data/input.txt"], "A.Overruns": OVERRUN}
CHECK = "[[suite]]\npath = 'check'\n"


@pytest.fixture
def node(bench):
    return OneNode(bench)


def gtest(project):
    return with_library(project, CASES, ".")


def python(project):
    project.write("pytest.ini", "[pytest]\npythonpath = src\naddopts = -p no:hypothesispytest")
    project.write("conftest.py", "import pytest\n@pytest.fixture\ndef answer(): return 42")
    project.write("src/package/__init__.py", "import ctypes, os\n" + LOADS)
    library(project.path / "src/package/libanswer.so")
    project.write("tests/expected.txt", "42")
    project.write("tests/test_a.py", PYTHON_TEST)
    return "[[suite]]\npath = 'tests'"


LOADS = "answer = ctypes.CDLL(os.path.dirname(__file__) + '/libanswer.so').answer"
PYTHON_TEST = """
import os, pathlib, package
def test_answer(answer):
    os.write(int(os.environ["STANDIN_FD"]), b"@cuda\\n")
    expected = pathlib.Path(__file__).with_name("expected.txt").read_text()
    assert package.answer() == answer == int(expected)
"""


def ctest(project):
    project.write("source/input.txt", "42")
    project.script("source/reads.sh", f'echo {CLEAN}; grep -q 42 "$1" && test -e made')
    listfile = """
        add_test(NAME cases COMMAND ${SUITE})
        cue(makes "touch made" FIXTURES_SETUP made)
        add_test(NAME reads COMMAND ${CMAKE_SOURCE_DIR}/reads.sh ${CMAKE_SOURCE_DIR}/input.txt)
        set_tests_properties(reads PROPERTIES FIXTURES_REQUIRED made)
    """
    return f"[[suite]]\npath = '{suites.ctest_directory(project, listfile)}'\ndata = ['*/*.tests']"


def cudf(project):
    projects.like_cudf(project)
    return "data = ['source/*.tests']\n" + projects.example("cudf")


def lit(project):
    tests = {"clean": "RUN: %kernel", "overruns": "RUN: %kernel now memcheck.global_write"}
    return f"[[suite]]\npath = '{projects.lit_suite(project, tests)}'"


def cases(project):
    projects.like_llama(project)
    return projects.example("llama.cpp")


def script(project):
    project.script("tools/inner", f"echo {CLEAN}; echo in $PWD; exit 1")
    project.script("tools/outer", '"$(dirname "$0")/inner"')
    return "[[suite]]\ncommand = ['sh', 'tools/outer']\ncwd = '.'"


def python_scripts(project):
    project.write("kernels/helper.py", f"CUE = {CLEAN!r}")
    project.write("kernels/check.py", "import helper; print(helper.CUE)")
    return "[[suite]]\npath = 'kernels'"


def rows(swept):
    results = {(r.suite, r.test, r.outcome, r.verdict, r.reason, r.command) for r in swept.rows}
    return swept.code, results, {(row.test, row.fingerprint) for row in swept.findings}


@pytest.mark.parametrize("kind", [gtest, python, ctest, cudf, lit, cases, script, python_scripts])
def test_copies_give_the_same_rows_and_logs_name_the_submitters_files(node, kind):
    settings = kind(node.project)
    there = node.sweep(settings)
    here = node.sweep_here(settings)
    assert there.sent and rows(there) == rows(here)
    assert "clean" in {row.verdict for row in there.rows}
    assert not [row for row in there.rows if row.log and str(node.cache) in there.log(row.test)]
    assert not list(node.cache.glob("sweeps/*"))


def test_nvidias_suppressions_go_with_the_suite(node):
    node.own.mkdir()
    (node.own / "rules.xml").write_text("the node's own")
    node.project.write("rules.xml", "the submitter's")
    sanitizer = "$(cut -d' ' -f4 /proc/$PPID/stat)"
    stated = f"tr '\\0' '\\n' </proc/{sanitizer}/cmdline | sed -n 's/^--suppressions=//p'"
    node.project.script("check", f'echo {CLEAN}; grep -q submitter "$({stated})"')
    swept = node.sweep(f"nvidia_suppressions = 'rules.xml'\n{CHECK}")
    assert swept.verdicts == {"check": ("passed", "clean")}
    assert str(node.cache) not in swept.rows[0].sanitizer_args


def test_coverage_finds_the_libraries_of_copies_under_the_same_names(node, bench):
    project = node.project
    settings = with_library(project, {"A.T": CLEAN}, "cpp").replace("'bin", "'../cpp/bin")
    library(project.path / "cpp/plugins/libplugin.so")
    for each in project.path.rglob("*.so"):
        unreadable = f"--add-section=.nv_fatbin={project.write('junk', 'no device code' * 9)}"
        subprocess.run(["objcopy", unreadable, each], check=True)
    (project.path / ".git").mkdir()
    (bench.state / "2026.4").touch()
    settings = settings.replace("'data'", "'../cpp/data'") + "libraries = ['../cpp/plugins/*.so']"
    config = project.write("ci/cudasan.toml", f"cache_dir = '{node.cache}'\n{settings}")
    notes = " ".join(node.sweep("", config=config, coverage=True).run.notes)
    assert sorted(re.findall(r" (cpp/\S+\.so)", notes)) == [
        "cpp/lib/libanswer.so",
        "cpp/plugins/libplugin.so",
    ], notes


def test_the_copies_of_a_killed_sweep_are_removed_by_the_next(node):
    node.project.script("check", f"echo {CLEAN}")
    killed = node.cache / "sweeps/killed"
    killed.mkdir(parents=True)
    (killed / "cudasan.lock").touch()
    with held(node.cache / "sweeps/running") as running:
        node.sweep(CHECK)
        assert list(node.cache.glob("sweeps/*")) == [running]


def test_only_content_that_the_cache_lacks_is_sent(node):
    project = node.project
    settings = CHECK + "data = ['data']"
    project.script("check", f"echo {CLEAN}; cmp data/large data/twin && echo more >>data/large")
    content = os.urandom(9 * 2**20)
    project.write("data/empty", "")
    for name in ("large", "twin"):
        (project.path / "data" / name).write_bytes(content)
    project.write("undeclared", "stays here")
    # What the test appends to its copy must reach neither the cache nor the other copy.
    sweeps = [node.sweep(settings), node.sweep(settings)]
    assert [(each.sent, each.code) for each in sweeps] == [(3, 0), (0, 0)]
    project.write("data/empty", "now full")
    assert node.sweep(settings).sent == 1
    (node.cache / "by-content" / files.file_state(project.path / "check").digest).write_text("bad")
    repaired = node.sweep(settings)
    assert (repaired.sent, repaired.code) == (1, 0)


def test_the_cache_drops_what_was_used_longest_ago_and_refuses_what_cannot_fit(node):
    node.project.script("check", f"echo {CLEAN}")

    def sweep(content):
        node.project.write("input", content)
        return node.sweep(f"cache_gb = 2.5e-6\n{CHECK}data = ['input']")

    assert [sweep(letter * 1000).sent for letter in "abacab"] == [2, 1, 0, 1, 0, 1]
    refused = sweep("x" * 3000)
    assert (refused.sent, refused.code) == (0, 3)
    assert "over cache_gb = 2.5e-06, and the largest file is" in refused.run.problems[0]


def test_a_node_with_the_same_content_is_sent_nothing_and_one_with_an_old_library_is(node):
    settings = with_library(node.project, CASES, ".")
    shutil.copytree(node.project.path, node.own)
    same = node.sweep(settings)
    assert (same.sent, same.code, node.cache.exists()) == (0, 1, False)
    library(node.own / "lib/libanswer.so", answer=41)
    node.project.gtest(
        {"A.Loads": [CLEAN, "sh grep -q /sweeps/.*libanswer /proc/$PPID/maps"]}, "new"
    )
    for place in (node.project.path, node.own):
        shutil.copy(node.project.path / "new.tests", place / "bin/suite.tests")
    swept = node.sweep(settings)
    assert swept.verdicts == {"A.Loads": ("passed", "clean")}, swept.run.problems


def test_a_shared_file_system_is_told_without_reading_a_file(node):
    sender = SuiteSender(request_for(node.project, with_library(node.project, CASES, ".")))
    site = Site({})
    sent = []

    def call(method, *arguments):
        return getattr(site, method)(*arguments)

    with patch("builtins.open", side_effect=AssertionError):
        failure = sender.send_to("node", "host", call, sent.append)
    assert (failure, sent) == (None, [])


@pytest.mark.parametrize("other", ["lib/libanswer.so", "later.so"])
def test_a_node_with_another_library_is_left_out_if_nothing_is_sent(node, other):
    swap = "sh if [ -e later.so ]; then mv later.so lib/libanswer.so; fi"
    settings = with_library(node.project, {"A.T": [CLEAN, swap]}, ".")
    shutil.copytree(node.project.path, node.own)
    library(node.own / other, answer=41)
    swept = node.sweep(f"ship = false\n{settings}")
    assert swept.code == 3
    assert "libanswer.so has other content there" in swept.run.problems[0]
    assert "clean" not in {row.verdict for row in swept.rows}


def test_a_node_whose_own_variable_leads_to_another_library_is_noticed(bench):
    with_library(bench, CASES, ".")
    library(bench.path / "old/libanswer.so", answer=41)
    (listing,) = suites.listings(bench, "bin/suite")
    (group,) = listing.groups
    batch = Batch(1, group.program, group.tests, Checks("memcheck"), files=listing.files)
    assert Site(bench.env).changed_file(batch) is None
    other = Site({**bench.env, "LD_LIBRARY_PATH": f"{bench.path}/old"})
    assert other.changed_file(batch) == f"{bench.path}/lib/libanswer.so"


def test_two_libraries_of_one_name_are_not_taken_for_each_other(bench):
    namesake = bench.path / "plugins/libanswer.so"
    library(namesake, answer=41)
    settings = with_library(bench, CASES, ".", "-Wl,--no-as-needed", str(namesake))
    assert set(sweep(bench, settings=settings).not_clean) == {"A.Overruns"}


@pytest.mark.parametrize("where", ["sweep_here", "sweep"])
def test_the_settings_may_give_one_tool_another_build_of_a_library(node, where):
    loads = "sh grep -q debug/libanswer /proc/$PPID/maps"
    settings = with_library(node.project, {"A.T": [CLEAN, loads]}, ".")
    library(node.project.path / "debug/libanswer.so", answer=41)
    shutil.copytree(node.project.path, node.own)
    debug = f"[memcheck.env]\nLD_LIBRARY_PATH = '{node.project.path}/debug'"
    swept = getattr(node, where)(f"ship = false\n{settings}{debug}")
    assert swept.verdicts == {"A.T": ("passed", "clean")}, swept.run.problems


def test_a_copy_that_would_load_the_nodes_own_library_is_refused(node):
    settings = with_library(node.project, CASES, ".", "-Wl,--disable-new-dtags")
    assert node.sweep(settings).code == 1
    library(node.own / "lib/libanswer.so", answer=41)
    swept = node.sweep(settings)
    assert swept.code == 3
    assert "would not load the copy of" in swept.run.problems[0]


def test_a_program_that_is_rebuilt_while_it_is_sent_is_refused(node):
    node.project.script("check", f"echo {CLEAN}")

    def rebuild(step):
        if step == "expect":
            node.project.script("check", "echo @cudb")

    node.before = rebuild
    swept = node.sweep(CHECK)
    assert swept.code == 3
    assert "check has changed since the sweep began" in swept.run.problems[0]


def test_suites_that_only_the_node_has_still_run_and_ship_false_sends_nothing(node):
    node.project.script("check", f"echo {CLEAN}")
    with pytest.raises(UsageError, match="no such working directory"):
        node.sweep(f"ship = false\n{CHECK}")
    node.own.mkdir()
    (node.project.path / "check").rename(node.own / "check")
    swept = node.sweep(CHECK)
    assert (swept.code, swept.sent) == (0, 0)


def test_bad_data_and_an_unsafe_cache_are_named(node):
    node.project.script("check", f"echo {CLEAN}")
    with pytest.raises(UsageError, match=r"data: inputs/\*\.bin matches no file"):
        node.sweep(CHECK + "data = ['inputs/*.bin']")
    node.cache.mkdir()
    node.cache.chmod(0o777)
    assert "others can write to" in node.sweep(CHECK).run.problems[0]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
def test_paths_are_restored_wherever_a_read_ends(size):
    text = b"/c/f/src/a.cu:1 /c/other //c/f/b /c/"
    restore = OutputRestorer("/c/f")
    reads = [text[start : start + size] for start in range(0, len(text), size)]
    assert b"".join(map(restore, [*reads, b""])) == b"/src/a.cu:1 /c/other //b /c/"


@pytest.mark.parametrize(
    ("address", "advice"),
    [("http://127.0.0.1:8265", "that is its dashboard"), ("ray://127.0.0.1:10001", r"\[client\]")],
)
def test_an_address_that_cannot_work_gets_advice_before_any_connection(address, advice):
    with (
        patch.dict(sys.modules, grpc=None),
        patch("socket.create_connection", side_effect=AssertionError),
        pytest.raises(ClusterError, match=advice),
        cluster_ray(address),
    ):
        pass


HOLDS = """
from cudasan_batch.orchestrator.execute.ray_session import private_variables
with private_variables() as variables:
    print(variables["HOME"], flush=True)
    input()
"""


def test_the_next_sweep_removes_a_killed_drivers_directory_and_no_other(bench):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(prefix="cs") as foreign,
        subprocess.Popen(["python", "-c", HOLDS], env=bench.env, **pipes) as driver,
    ):
        home = Path(driver.stdout.readline().strip())
        with private_variables():
            assert home.exists()
        driver.kill()
        driver.wait()
        with private_variables() as variables:
            assert (home.exists(), os.path.exists(foreign)) == (False, True)
        assert not os.path.exists(variables["HOME"])
