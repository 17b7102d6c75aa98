"""Tests whose child processes are killed, or are kept out of the sanitizer."""

import sys

from standins.bench import CLEAN
from standins.in_process import sweep
from standins.suites import CUDA_IN_PYTHON

CHILDREN = """
import mmap, multiprocessing, signal, subprocess

def segfault(): subprocess.run(["sh", "-c", "kill -SEGV $$"])

def test_crash(): cuda(); segfault()
def test_declared(): cuda(); segfault()
def test_exit_status(): cuda(); subprocess.run(["false"])

def test_forked():
    cuda()
    child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[9])
    child.start()
    child.join()

def end_a_child():
    cuda()
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    child.start()
    child.terminate()
    child.join()

def test_ends_a_helper(): end_a_child()

def test_ends_a_child_that_has_a_gpu(tmp_path):
    device = tmp_path / "dev/nvidia0"
    device.parent.mkdir()
    device.write_text("x")
    with open(device, "r+") as file, mmap.mmap(file.fileno(), 0):
        end_a_child()
"""
DECLARED = '[[expect]]\ntest = "*::test_declared"\nerror = "SIGSEGV"\nreason = "On purpose"'
CRASHING_CHILD = "sh -c 'kill -SEGV $$'"


def incomplete(swept):
    rows = (row for row in swept.rows if not row.complete)
    return {row.test.rpartition(":")[2]: row.reason.partition(",")[0] for row in rows}


def test_a_killed_child_leaves_its_test_of_pytest_incomplete(bench):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    bench.write("test_a.py", CUDA_IN_PYTHON + CHILDREN)
    swept = sweep(bench, "test_a.py", python=sys.executable, settings=DECLARED)
    assert incomplete(swept) == {
        "test_crash": "a child process died of SIGSEGV",
        "test_forked": "a child process died of SIGKILL",
        "test_ends_a_child_that_has_a_gpu": "a child process died of SIGTERM",
    }
    assert swept.not_clean == {}
    assert any("killed a child" in note and "test_crash" in note for note in swept.run.notes)
    assert not any("matched no error" in note for note in swept.run.notes)


def test_a_script_whose_child_segfaults_is_incomplete(bench):
    bench.write("job.py", "import os\nprint('@cuda', flush=True)\nos.system('kill -SEGV $$')")
    bench.script("dash", f"echo @cuda; {CRASHING_CHILD}; exit 0")
    bench.script("bash", f"echo @cuda; {CRASHING_CHILD}; exit 0").write_text(
        f"#!/bin/bash\necho @cuda; {CRASHING_CHILD}; exit 0"
    )
    bench.script("no_cuda", f"{CRASHING_CHILD}; exit 0")
    swept = sweep(bench, "job.py", "./dash", "./bash", "./no_cuda", python=sys.executable)
    assert incomplete(swept) == dict.fromkeys(
        ["job.py", "dash", "bash"], "a child process died of SIGSEGV"
    )
    assert not swept.results["job.py"].conclusive


def test_a_death_test_is_complete(bench):
    steps = [CLEAN, f"sh {CRASHING_CHILD}; true"]
    swept = sweep(bench, bench.gtest({"ADeathTest.Dies": steps, "A.Dies": steps}))
    assert list(incomplete(swept)) == ["A.Dies"]


def test_an_override_keeps_children_out_of_the_sanitizer(bench):
    bench.gtest({"A.Ipc": CLEAN, "A.Other": CLEAN})
    bench.script("Ipc", "echo @cuda")
    settings = '[[override]]\ntest = "*Ipc"\ncheck_children = false'
    swept = sweep(bench, "suite", "./Ipc", settings=settings)
    for test, processes in (("A.Ipc", "application-only"), ("A.Other", "all")):
        words = swept.log(test).partition("\n")[0].split()
        flags = [word for word in words if word.startswith("--target-processes")]
        assert flags == [f"--target-processes={processes}"]
    # The command is itself a child, of the shell that reports its exit status.
    assert swept.not_clean == {"Ipc": ("not-run", "unchecked")}
