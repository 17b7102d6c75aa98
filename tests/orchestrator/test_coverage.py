"""Kernels that real nvcc compiled, as real cuobjdump lists them, against what tests launch."""

import shutil
import subprocess

import pytest

from cudasan_batch.workers.sanitizer.demangle import name_of_kernel
from cudasan_batch.workers.sanitizer.flags import find_cuda_program
from cudasan_batch.workers.sanitizer.kernels import read_kernels
from standins import kernel_project
from standins.bench import CLEAN
from standins.commands import command, command_on, rows
from standins.in_process import sweep
from standins.kernel_project import USING_THE_HEADER, KernelProject
from standins.launches import covered, launch

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
SUITE = "build/kernels_test"


@needs_nvcc
def test_a_project_lists_its_unlaunched_kernel_and_each_change_runs_the_tests_it_touches(bench):
    project = KernelProject(bench, "sm_90")
    assert covered(bench, SUITE).code == 0
    (never,) = rows(bench.store, "coverage", "--list", "unlaunched")
    line = (bench.path / "src/kernels.cu").read_text().partition("never")[0].count("\n") + 1
    assert (never["kernel"], never["place"]) == ("never(int*)", f"src/kernels.cu:{line}")
    assert never["libraries"] == ["build/libkernels.so"]
    assert [row["kernel"] for row in rows(bench.store, "query", "unlaunched-kernels")] == [
        "never(int*)"
    ]
    assert "memcheck checked 30 of 31 compiled kernels" in project.summary()

    def ran(defect):
        project.plant(defect)
        swept = sweep(bench, SUITE, changed=True, against="main")
        assert swept.code == 0
        return set(swept.results), {each.reason for each in swept.run.chosen}

    changed = {"with a changed kernel"}
    assert ran("kernel") == (kernel_project.tests_launching([7]), changed)
    assert ran("header") == (kernel_project.tests_launching(USING_THE_HEADER), changed)
    assert ran("host") == (kernel_project.tests_launching(range(30)), {"that a change may touch"})
    assert "nothing tells which tests src/kernels.cu can touch" in project.summary()


@needs_nvcc
def test_object_files_of_one_name_separate_compilation_and_ptx_are_all_read(bench):
    body = "(int* p) { __shared__ int tile[SIZE]; tile[*p] = 1; __syncthreads(); *p = tile[0]; }\n"
    one, two = (f"static __global__ void {name}{body}" for name in ("one", "two"))
    bench.write("a/k.cu", one.replace("SIZE", "32") + two.replace("SIZE", "16"))
    bench.write("b/k.cu", "namespace {\n\n__global__ void one(int* p) { *p = 1; } }")
    builds = [
        "-arch=sm_90 -lineinfo -lib a/k.cu b/k.cu -o both.a",
        "-arch=compute_90 -code=compute_90 -rdc=true -fatbin a/k.cu -o ptx.fatbin",
    ]
    for each in builds:
        subprocess.run(["nvcc", "-w", *each.split()], cwd=bench.path, check=True)
    cuobjdump = find_cuda_program("cuobjdump", bench.env)
    both, ptx = (read_kernels(cuobjdump, str(bench.path / each.split()[-1])) for each in builds)
    assert [(name_of_kernel(k.symbol).function, k.file[-6:], k.line) for k in both] == [
        ("one", "a/k.cu", 1),
        ("two", "a/k.cu", 2),
        ("one", "b/k.cu", 3),
    ]
    assert both[0].digest != both[1].digest  # They differ in nothing but their shared memory.
    assert {(name_of_kernel(k.symbol).kernel, k.digest) for k in ptx} == {
        ("one(int*)", None),
        ("two(int*)", None),
    }


def test_a_symbol_too_long_to_demangle_still_names_its_function():
    symbol = f"_ZN3cub8CUB_300_6detail6reduceI{'i' * 2000}EEvv"
    assert name_of_kernel(symbol) == (symbol, "cub::detail::reduce")


def test_reports_say_what_was_checked_and_what_has_changed_since_the_base(bench):
    templates = [launch("_Z4fillIfEvPT_"), launch("_Z4fillIiEvPT_")]
    cases = {"A.Fills": templates, "A.Host": CLEAN, "A.Skips": "skip", "A.Scans": launch("scan")}
    covered(bench, bench.gtest(cases))
    cases |= {"A.Sorts": launch("sort"), "A.Merges": [launch("merge"), launch("pack")]}
    settings = 'exclude_kernels = ["scan"]\nlibraries = ["missing/*.so"]'
    covered(bench, bench.gtest(cases), settings=settings)
    kernels = {
        row["kernel"]: (row["state"], row["change"]) for row in rows(bench.store, "coverage")
    }
    assert kernels["scan(int*)"] == ("excluded", "no longer checked")
    assert kernels["sort(int*)"] == ("checked", "new")
    assert kernels["void fill<int>(int*)"] == ("checked", None)
    assert rows(bench.store, "coverage", "--list", "idle-tests") == [
        {"suite": "suite", "test": "A.Host"}
    ]
    assert [row["test"] for row in rows(bench.store, "query", "tests-without-kernels")] == [
        "A.Host"
    ]
    trend = rows(bench.store, "query", "kernel-coverage")
    assert [(row["checked"], row["change"]) for row in trend] == [(5, 2), (3, None)]
    filling = rows(bench.store, "query", "kernel-tests", "-p", "kernel=fi*")
    assert [row["test"] for row in filling] == ["A.Fills"] * 2
    markdown, page = bench.path / "a.md", bench.path / "a.html"
    command(bench.store, "report", "--markdown", markdown, "--html", page)
    for report in (command(bench.store, "coverage")[0], markdown.read_text(), page.read_text()):
        assert "5 of 6 kernels known by launch (4 of 5 with templates folded; +2 since" in report
        for words in ("JIT kernels", "Tests that launch nothing", "no file matches", "excluded"):
            assert words in report


def test_a_run_without_coverage_says_which_has_it(bench):
    sweep(bench, bench.gtest({"A.One": launch("scan")}))
    assert "`submit --coverage` does" in command_on(bench, "coverage", code=2)[1]
    first = covered(bench, "suite").run.run_id
    sweep(bench, "suite")
    assert f"the last that did is {first}" in command_on(bench, "coverage", code=2)[1]
