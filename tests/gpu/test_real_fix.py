"""From a finding to its fix on a real GPU, in another checkout than the one that was swept."""

import re
import shutil
import subprocess

import pytest

from standins.bench import Bench
from standins.planted import EXAMPLE, build_example

pytestmark = pytest.mark.gpu
TEST = "Buffers.WritesPastTheEnd"
OVERRUN = "list[count] = -1;"


def checkout(path):
    shutil.copytree(EXAMPLE, path, ignore=shutil.ignore_patterns("build", ".cudasan"))
    build_example(path, path / "build")
    return Bench(path, standins=False)


def change(bench, statement):
    source = (EXAMPLE / "defects_test.cu").read_text()
    assert OVERRUN in source
    bench.write("defects_test.cu", source.replace(OVERRUN, statement))
    build_example(bench.path, bench.path / "build")


@pytest.fixture
def handed_on(tmp_path):
    """A colleague's checkout with the store, the defect's fingerprint, and its printed command."""
    swept, colleague = checkout(tmp_path / "runner"), checkout(tmp_path / "my copy")
    summary = swept.run("submit", "--filter", TEST, code=1)[0]
    (defect,) = swept.json("summary")
    shutil.move(swept.store, colleague.store)
    shutil.rmtree(swept.path)
    return colleague, defect["fingerprint"], re.search(r"  repeat  (.*)", summary)[1]


def test_a_printed_command_repeats_the_defect_and_verify_tells_a_fix_from_none(handed_on):
    bench, fingerprint, line = handed_on
    repeated = subprocess.run(line, shell=True, cwd=bench.path, capture_output=True, text=True)
    assert re.search(r"Invalid __global__ write.*\n.* terminate_list", repeated.stdout), repeated
    for statement, code, answer in [
        ("\n  list[count + 1] = -1;", 1, "Still there"),
        ("list[count - 1] = -1;", 0, "Gone"),
    ]:
        change(bench, statement)
        assert bench.run("verify", fingerprint, code=code)[0].startswith(answer)


@pytest.mark.skipif(not shutil.which("cuda-gdb"), reason="needs cuda-gdb")
def test_cuda_gdb_stops_in_the_kernel_of_the_defect(handed_on):
    bench, fingerprint, _ = handed_on
    output = bench.run("verify", fingerprint, "--gdb", input="run\nkill\nquit\n", code=1)[0]
    assert re.search(r"Breakpoint 1\S*, .*terminate_list", output), output
