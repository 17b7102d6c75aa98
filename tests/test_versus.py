"""The benchmarks that compare `submit` with a peer, since a mistake in them would waste a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
from versus import Measured, Ran, ratios, time_until_most

from standins import projects
from standins.bench import CLEAN, HERE, OVERRUN, Bench

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
#: With `--log-file`, the real sanitizer leaves the program its own output.
SANITIZER = f"""#!{sys.executable} -IS
import os, sys
sys.path.insert(0, {str(HERE)!r})
import sanitizer
if len(sys.argv) < 3 or not sys.argv[2].startswith("--log-file="):
    sys.exit(sanitizer.main(sys.argv[1:]))
source, sink = os.pipe()
os.set_inheritable(sink, True)
program = os.posix_spawnp(sys.argv[3], sys.argv[3:], os.environ | {{"STANDIN_FD": str(sink)}})
os.close(sink)
sys.stdout = open(sys.argv[2].partition("=")[2].replace("%p", str(program)), "w")
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
session = sanitizer.Session({{"--prefix": sanitizer.PREFIX, "--tool": "memcheck"}})
session.say("COMPUTE-SANITIZER")
for line in open(source):
    session.cue(*line.split()[1:])
sys.exit(session.finish(os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])))
"""
CUDA = """
import os, time
def cuda(cue=""):
    os.write(int(os.environ["STANDIN_FD"]), f"@cuda {cue}\\n".encode())
"""
DEFECT = "    invalid-access in zoo::write_past_end at zoo.cu:13, first in "


@pytest.fixture
def project(tmp_path):
    bench = Bench(tmp_path)
    bench.write(".state/bin/compute-sanitizer", SANITIZER)
    bench.env["STANDIN_GPUS"] = "1"
    bench.env.pop("PYTEST_XDIST_WORKER", None)
    return bench


def run_benchmark(project, name, *arguments):
    command = [sys.executable, BENCHMARKS / f"{name}.py", "-n", "2", *arguments]
    answer = subprocess.run(
        command, cwd=project.path, env=project.env, capture_output=True, text=True, timeout=480
    )
    assert answer.returncode == 0, answer.stderr
    return answer.stdout


def test_most_tests_are_done_once_95_in_100_are_or_else_when_the_side_ends():
    ran = Ran(began=100, seconds=180, status=None)
    assert time_until_most([(101, 94), (103, 95), (109, 100)], 100, ran) == 3
    assert time_until_most([(101, 94)], 100, ran) == 180


@pytest.mark.parametrize(
    ("stopped", "tests", "expected"),
    [
        (False, 9, ["ratio from start to exit: 0.50"]),
        (True, 9, ["no ratio from start to exit, since submit was stopped"]),
        (
            False,
            8,
            [
                "ratio from start to exit: 0.50",
                "the sides differ: submit had 8 tests, and the peer 9",
            ],
        ),
    ],
)
def test_a_stopped_peer_counts_as_its_limit_and_a_stopped_sweep_has_no_ratio(
    stopped, tests, expected
):
    ours = Measured(90, stopped, {}, [], tests, most_done=10)
    theirs = Measured(180, True, {}, [], 9, most_done=40)
    assert list(ratios(ours, theirs)) == ["ratio until 95% are done: 0.25", *expected]


@pytest.mark.slow
def test_both_sides_of_a_pytest_suite_find_its_defect(project):
    tests = 'def test_bad(): cuda("now memcheck.global_write")\ndef test_left_out(): 1 / 0\n'
    project.write("tests/test_a.py", CUDA + tests + "def test_fine(): cuda()")
    output = run_benchmark(project, "versus_xdist", "tests", "--arg=-k", "--arg=not left_out")
    assert output.count(DEFECT) == 2
    assert "  2 passed\n" in output
    assert output.splitlines()[-1].startswith("ratio from start to exit: ")


@pytest.mark.slow
def test_xdist_goes_on_after_a_test_that_reaches_the_limit(project):
    tests = "def test_hangs(): cuda(); time.sleep(600)\ndef test_fine(): cuda()"
    project.write("test_a.py", CUDA + tests)
    output = run_benchmark(project, "versus_xdist", ".", "--side=peer", "--timeout=2", "-n1")
    assert "  1 crashed or timed out, 1 passed\n" in output


def test_a_peer_that_is_stopped_leaves_no_process(project):
    project.write("a.py", "")
    project.write("b.py", CUDA + "cuda(); time.sleep(600)")
    output = run_benchmark(project, "versus_xargs", ".", "--side=peer", "--stop-after=3")
    assert "peer: stopped after 3.0 s" in output
    assert not project.processes()


@pytest.mark.slow
def test_the_sides_of_scripts_can_run_apart(project):
    project.write("scripts/bad.py", CUDA + 'cuda("now memcheck.global_write")')
    project.write("scripts/fine.py", CUDA + "cuda()")
    first = run_benchmark(project, "versus_xargs", "scripts", "--keep=kept", "--side=peer")
    assert (first.count(DEFECT), "ratio" in first) == (1, False)
    both = run_benchmark(project, "versus_xargs", "scripts", "--keep=kept", "--side=submit")
    assert both.count(DEFECT) == 2
    assert both.splitlines()[-1].startswith("ratio from start to exit: ")


@pytest.mark.slow
def test_both_sides_of_a_build_like_cubs_find_its_defect(project):
    project.gtest({"A.Fine": CLEAN, "A.Bad": OVERRUN}, "source/one")
    wrapped = 'CUDA_VISIBLE_DEVICES=0 exec compute-sanitizer --tool=memcheck "$@"'
    project.script(".state/bin/second-sanitizer", wrapped)
    build = projects.cub(project, "cub_test(one)\ncub_test(unbuilt)")
    output = run_benchmark(project, "versus_cub_wrapper", build, "one")
    assert output.count(DEFECT) == 2
    assert "  1 passed\n  1 sanitizers were started\n" in output
    assert output.splitlines()[-1].startswith("ratio from start to exit: ")
