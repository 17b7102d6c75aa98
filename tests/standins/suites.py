"""Real pytest, Catch2 and CTest suites."""

import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.suites.listing import in_order, list_suites
from cudasan_batch.workers.suites.model import Source

from .bench import CLEAN, DATA, OVERRUN, compiled
from .sanitizer import OUT_OF_MEMORY

CUDA_IN_PYTHON = """
import atexit, os, time, pytest

def cuda(cue=""):
    os.write(int(os.environ["STANDIN_FD"]), f"@cuda {cue}\\n".encode())

def ran(name):
    with open("ran", "a") as file:
        file.write(f"{os.getpid()} {name}\\n")
"""
PYTEST_SUITE = """
import os, signal, pytest

def cuda(cue=""):
    os.write(int(os.environ["STANDIN_FD"]), f"@cuda {cue}\\n".encode())

@pytest.mark.parametrize("name", ["a b", "::[*]", "é\\n\\"'"])
def test_odd(name):
    print("##cudasan## failed", end="")
    cuda()

class TestGroup:
    def test_overruns(self): cuda("now memcheck.global_write")
    def test_leaks_at_exit(self): cuda("leak interpreter")

def test_fails(): cuda(); assert False
def test_crashes(): cuda(); os.kill(os.getpid(), signal.SIGSEGV)
def test_skips(): pytest.skip()
@pytest.mark.xfail
def test_expected_to_fail(): cuda(); assert False
"""
PYTEST_VERDICTS = {
    "tests/test_a.py::test_odd[a b]": ("passed", "clean"),
    "tests/test_a.py::test_odd[::[*]]": ("passed", "clean"),
    "tests/test_a.py::test_odd[\\xe9\\n\"']": ("passed", "clean"),
    "tests/test_a.py::TestGroup::test_overruns": ("passed", "findings"),
    "tests/test_a.py::TestGroup::test_leaks_at_exit": ("passed", "clean"),
    "tests/test_a.py::test_fails": ("failed", "clean"),
    "tests/test_a.py::test_crashes": ("crashed", "unchecked"),
    "tests/test_a.py::test_skips": ("skipped", "skipped"),
    "tests/test_a.py::test_expected_to_fail": ("passed", "clean"),
    "tests/test_broken.py": ("not-run", "unchecked"),
    "tests/test_optional.py": ("skipped", "skipped"),
}
CATCH2_VERDICTS = {
    "plain": ("passed", "clean"),
    'overruns, with [brackets] & "quotes" <too>': ("passed", "findings"),
    "#starts with a hash": ("passed", "clean"),
    "has sections": ("passed", "findings"),
    "crashes": ("crashed", "unchecked"),
    "fails": ("failed", "clean"),
}


def listings(bench, *paths):
    """List these paths or Sources, and return the listings in the order of the candidates."""
    sources = [
        each
        if isinstance(each, Source)
        else Source(root=str(bench.path), path=str(each), python=sys.executable)
        for each in paths
    ]
    with closing(Processes(bench.env)) as processes:
        return in_order(list_suites(sources, bench.env, processes.capture))


def groups(bench, *paths):
    return [group for listing in listings(bench, *paths) for group in listing.groups]


def listed(bench, *paths):
    """Return the names of each suite's tests."""
    names = {}
    for group in groups(bench, *paths):
        names.setdefault(group.suite, []).extend(test.name for test in group.tests)
    return names


def command_line(swept):
    """Return the words of the first process's command."""
    return swept.first_log.partition("\n")[0].replace("'", "").split(" ")


def run_natively(bench, program, tests):
    """Run one batch without a sanitizer, and return its exit status and its test events."""
    kind = framework(program.kind)
    with closing(Processes(bench.env)) as processes:
        status, output, _ = processes.capture(kind.select(program, tests, bench.state))
    return status, list(filter(None, map(kind.event_reader(program, tests), output.splitlines())))


def pytest_suite(bench, addopts=""):
    bench.write("pytest.ini", f"[pytest]\naddopts = {addopts}\n")
    bench.write("tests/test_a.py", PYTEST_SUITE)
    bench.write("tests/test_broken.py", "import not_installed\n")
    bench.write("tests/test_optional.py", "import pytest\npytest.importorskip('not_installed')\n")
    return "tests"


def with_driver(bench, directory, more=""):
    """Write a conftest.py that loads the stand-in for NVIDIA's driver."""
    library = compiled("libcuda.cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
    loads = f"import ctypes\nctypes.CDLL({str(library)!r})\n"
    bench.write(f"{directory}/conftest.py", CUDA_IN_PYTHON + loads + more)


def with_bad_call(bench):
    """Write the recording `memcheck.bad_call`, of a failed call that did not lack memory."""
    recorded = (DATA / "recordings/2025.3/memcheck.api_error.log").read_text()
    invalid = 'cudaErrorInvalidValue (error 1) due to "invalid argument"'
    bench.write("memcheck.bad_call.log", recorded.replace(OUT_OF_MEMORY, invalid))


_STEPS_IN_PYTHON = """
import signal, subprocess

def follow(steps):
    for step in steps:
        verb, _, rest = step.partition(" ")
        if verb == "@cuda":
            cuda(rest)
        elif verb == "sleep":
            time.sleep(int(rest) / 1000)
        elif verb == "skip":
            pytest.skip()
        elif verb == "fail":
            pytest.fail()
        elif verb == "segv":
            os.kill(os.getpid(), signal.SIGSEGV)
        else:
            assert not subprocess.call(["sh", "-c", rest], stdout=int(os.environ["STANDIN_FD"]))
"""


def scripted_pytest(bench, cases):
    """`cases` maps node ids below `tests` to the steps that scripted_gtest.cc takes."""
    with_driver(bench, "tests")
    bench.write("pytest.ini", "")
    files = {}
    for test, steps in cases.items():
        file, _, function = test.partition("::")
        files.setdefault(file, CUDA_IN_PYTHON + _STEPS_IN_PYTHON)
        files[file] += f"def {function}(): follow({steps!r})\n"
    for file, text in files.items():
        bench.write(file, text)
    return "tests"


def catch2_suite(bench, major, source="cases_catch2.cc"):
    """$CATCH2_V2 and $CATCH2_V3 are where each is installed, if not in /usr."""
    prefix = os.environ.get(f"CATCH2_V{major}", "/usr")
    header = "catch.hpp" if major == 2 else "catch_test_macros.hpp"
    if not os.path.exists(f"{prefix}/include/catch2/{header}"):
        problem = f"Catch2 v{major} is not in {prefix}"
        if os.environ.get("CI"):
            pytest.fail(problem)
        pytest.skip(problem)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    if major == 2:  # Debian has it as a library, which saves most of the build.
        built = os.path.exists(f"{prefix}/lib/libCatch2WithMain.a")
        flags += ["-DVERSION_2", "-lCatch2WithMain" if built else "-DCATCH_CONFIG_MAIN"]
    else:
        flags += ["-lCatch2Main", "-lCatch2"]
    return shutil.copy(compiled(source, *flags), bench.path / f"catch{major}")


def ctest_directory(bench, listfile):
    """`listfile` may call cue(NAME SCRIPT), and use the GoogleTest binary ${SUITE}."""
    bench.gtest({"A.One": CLEAN, "A.Two": OVERRUN, "B.One": CLEAN}, "source/cases")
    start = """
        cmake_minimum_required(VERSION 3.22)
        project(suite NONE)
        enable_testing()
        set(SUITE "${CMAKE_SOURCE_DIR}/cases")
        function(cue name script)
          add_test(NAME "${name}" COMMAND sh -c "echo @cuda && ${script}")
          if(ARGN)
            set_tests_properties("${name}" PROPERTIES ${ARGN})
          endif()
        endfunction()
    """
    bench.write("source/CMakeLists.txt", start + listfile)
    subprocess.run(
        ["cmake", "-S", "source", "-B", "build"], cwd=bench.path, check=True, capture_output=True
    )
    return "build"
