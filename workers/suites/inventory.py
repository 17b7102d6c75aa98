"""The kernels in each suite's program and in the project's own libraries."""

import glob
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.workers.frameworks.arguments import binary_holds, files_run_by
from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.model.test import Group, Program
from cudasan_batch.workers.sanitizer.flags import find_cuda_program
from cudasan_batch.workers.sanitizer.kernels import Kernel, read_kernels

from .files import Project, own_libraries

#: A project may keep copies of these beside its own.
_NVIDIAS = re.compile(
    r"lib(?:cu(?:blas|dnn|fft|rand|solver|sparse|tensor)(?:Lt|Mg|_\w+)?|nccl|npp\w*|nvjpeg)\.so"
)

_NO_CUOBJDUMP = "cuobjdump was not found (install nvidia-cuda-cuobjdump, or a CUDA toolkit)"


@dataclass(frozen=True)
class Binary:
    """A program or a library with device code."""

    #: Its path in the repository, or its name if it lies outside.
    name: str
    suites: tuple[str, ...]
    #: Only the first listing that has it carries these.
    kernels: tuple[Kernel, ...] = ()
    unreadable: str | None = None


def _name(path: str, root: str) -> str:
    start = Path(root).resolve()
    top = next((each for each in (start, *start.parents) if (each / ".git").exists()), start)
    return os.path.relpath(path, top) if Path(path).is_relative_to(top) else Path(path).name


class KernelFinder:
    """Reads each file once, however many suites load it. Any thread may ask."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._read: set[str] = set()
        self._lock = threading.Lock()

    def _linked(self, path: str, program: Program, root: str) -> Iterator[str]:
        env = program.environment(self._environment)
        libraries = own_libraries(path, program.cwd, env, Project.at(root))
        yield path
        yield from (each for each in libraries if not _NVIDIAS.match(os.path.basename(each)))

    def _binary(self, path: str, root: str, suites: Iterable[str]) -> Binary:
        binary = Binary(_name(path, root), tuple(sorted(suites)))
        with self._lock:
            if path in self._read:
                return binary
            self._read.add(path)
        if not (cuobjdump := find_cuda_program("cuobjdump", self._environment)):
            return replace(binary, unreadable=_NO_CUOBJDUMP)
        try:
            return replace(binary, kernels=tuple(read_kernels(cuobjdump, path)))
        except Unreadable as error:
            return replace(binary, unreadable=str(error))

    def of(self, groups: Sequence[Group], root: str, globs: Sequence[str]) -> tuple[Binary, ...]:
        """`globs` name the libraries that the suites load by themselves."""
        suites: dict[str, set[str]] = defaultdict(set)
        names, problems = {group.suite for group in groups}, []
        for pattern in globs:
            if not (found := glob.glob(pattern, recursive=True)):
                cause = "no file matches this entry of libraries"
                problems.append(Binary(os.path.basename(pattern), (), unreadable=cause))
            for path in found:
                suites[os.path.realpath(path)] |= names
        # The entries of a CTest directory may run one program in hundreds of ways.
        programs = {
            (group.suite, path): group.program
            for group in groups
            for path in files_run_by(group.program.argv, group.program.cwd)
        }
        for (suite, path), program in programs.items():
            for each in self._linked(path, program, root):
                suites[os.path.realpath(each)].add(suite)
        with_code = (path for path in sorted(suites) if binary_holds(path, b".nv_fatbin"))
        return *problems, *(self._binary(path, root, suites[path]) for path in with_code)
