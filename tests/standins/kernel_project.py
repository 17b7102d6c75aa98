"""A real CUDA project in git, with a library of 31 kernels and 300 tests that launch 30 of them.

Under the stand-in it announces each launch, and touches no GPU.
"""

import shutil
import subprocess

from .bench import compiled
from .repository import Repository

KERNELS, TESTS = 30, 300
#: These take their index from the shared header.
USING_THE_HEADER = range(0, KERNELS, 3)
HEADER = "#pragma once\n__device__ inline int own_index() { return threadIdx.x; }\n"
LAUNCHER = """
__global__ void never(int* out) { *out = -1; }

void run(int kernel, int count) {
  if (getenv("STANDIN_FD")) {
    printf("@cuda launch _Z3k%02dPi\\n", kernel);
    fflush(stdout);
    return;
  }
  int* buffer;
  int size = count;
  cudaMalloc(&buffer, size * sizeof(int));
  void (*kernels[])(int*) = {KERNELS};
  kernels[kernel]<<<1, count>>>(buffer);
  cudaDeviceSynchronize();
  cudaFree(buffer);
}
"""
#: For each defect: its file, the text that it replaces, and its own. The last two show only
#: at the tests' largest size, which is 41.
PLANTED = {
    "kernel": ("src/kernels.cu", "out[threadIdx.x] = 107;", "out[threadIdx.x + 1] = 107;"),
    "header": ("src/index.cuh", "return threadIdx.x;", "return threadIdx.x + threadIdx.x / 40;"),
    "host": ("src/kernels.cu", "size = count;", "size = count - count / 41;"),
}


def _source():
    names = [f"k{number:02d}" for number in range(KERNELS)]
    lines = ["#include <cstdio>", "#include <cstdlib>", '#include "index.cuh"']
    for number, name in enumerate(names):
        index = "own_index()" if number in USING_THE_HEADER else "threadIdx.x"
        lines.append(f"__global__ void {name}(int* out) {{ out[{index}] = {100 + number}; }}")
    return "\n".join(lines) + LAUNCHER.replace("KERNELS", ", ".join(names))


def tests_launching(kernels):
    return {f"All/Kernel.Runs/{number}" for number in range(TESTS) if number % KERNELS in kernels}


class KernelProject(Repository):
    def __init__(self, bench, architecture):
        super().__init__(bench)
        self._architecture = architecture
        bench.write("src/index.cuh", HEADER)
        bench.write("src/kernels.cu", _source())
        bench.write(".gitignore", "build\n.*\n")
        (bench.path / "build").mkdir()
        self.build()
        tests = shutil.copy(compiled("kernels_gtest.cc", "-c"), bench.path / "build/tests.o")
        libraries = ["-Lbuild", "-lkernels", "-Wl,-rpath,$ORIGIN", "-lgtest", "-lgtest_main"]
        self._run("g++", tests, "-o", "build/kernels_test", *libraries, "-pthread")
        self.git("add", "src")
        self.commit()

    def _run(self, *command):
        subprocess.run(command, cwd=self.bench.path, check=True)

    def build(self):
        flags = [f"-arch={self._architecture}", "-lineinfo", "-shared", "-Xcompiler=-fPIC"]
        self._run("nvcc", *flags, "src/kernels.cu", "-o", "build/libkernels.so")

    def plant(self, defect):
        """On a branch of its own."""
        self.switch("-b", defect, "main")
        file, before, after = PLANTED[defect]
        self.bench.write(file, (self.bench.path / file).read_text().replace(before, after))
        self.git("add", file)
        self.commit()
        self.build()
