"""The kernels in each suite's program and in the project's own libraries."""

import glob
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.model.test import Group, Program
from cudasan_batch.workers.python.programs import binary_holds, files_run_by
from cudasan_batch.workers.sanitizer.flags import find_cuda_program
from cudasan_batch.workers.sanitizer.kernels import Kernel, read_kernels

from .files import Project, own_libraries, repository_of

#: A project may keep copies of NVIDIA's libraries beside its own.
_NVIDIA_LIBRARY = re.compile(
    r"lib(?:cu(?:blas|dnn|fft|rand|solver|sparse|tensor)(?:Lt|Mg|_\w+)?|nccl|npp\w*|nvjpeg)\.so"
)

#: The ELF section that holds device code has this name.
_DEVICE_CODE = b".nv_fatbin"

_NO_CUOBJDUMP = "cuobjdump was not found (install nvidia-cuda-cuobjdump, or a CUDA toolkit)"
_NO_MATCH = "no file matches this entry of libraries"


@dataclass(frozen=True)
class Binary:
    """A program or a library with device code."""

    #: Its path in the repository, or its file name if it lies outside.
    name: str
    suites: tuple[str, ...]
    #: Only the first listing that has this binary carries its kernels.
    kernels: tuple[Kernel, ...] = ()
    #: Why its kernels cannot be read.
    unreadable: str | None = None


class KernelFinder:
    """Reads each file once, however many suites load it. Any thread may ask."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._already_read: set[str] = set()
        self._lock = threading.Lock()

    def binaries_of(
        self, groups: Sequence[Group], root: str, globs: Sequence[str]
    ) -> tuple[Binary, ...]:
        """Find what the groups run or link, and the libraries that these globs name."""
        suites_by_path = self._suites_by_path(groups, root)
        all_suites = {group.suite for group in groups}
        binaries = []
        for pattern in globs:
            matches = glob.glob(pattern, recursive=True)
            if not matches:
                binaries.append(Binary(os.path.basename(pattern), (), unreadable=_NO_MATCH))
            for path in matches:
                suites_by_path[os.path.realpath(path)] = all_suites
        for path in sorted(suites_by_path):
            if binary_holds(path, _DEVICE_CODE):
                binaries.append(self._binary(path, root, suites_by_path[path]))
        return tuple(binaries)

    def _suites_by_path(self, groups: Sequence[Group], root: str) -> dict[str, set[str]]:
        """Return the suites that run or link each file."""
        # The entries of a CTest directory may run one program in hundreds of ways. One will do.
        programs = {
            (group.suite, path): group.program
            for group in groups
            for path in files_run_by(group.program.argv, group.program.cwd)
        }
        suites: dict[str, set[str]] = defaultdict(set)
        for (suite, path), program in programs.items():
            for file in (path, *self._libraries(path, program, root)):
                suites[os.path.realpath(file)].add(suite)
        return suites

    def _libraries(self, path: str, program: Program, root: str) -> list[str]:
        environment = program.environment(self._environment)
        libraries = own_libraries(path, program.cwd, environment, Project.at(root))
        return [each for each in libraries if not _NVIDIA_LIBRARY.match(os.path.basename(each))]

    def _binary(self, path: str, root: str, suites: Iterable[str]) -> Binary:
        binary = Binary(_name_of(path, root), tuple(sorted(suites)))
        with self._lock:
            if path in self._already_read:
                return binary
            self._already_read.add(path)
        cuobjdump = find_cuda_program("cuobjdump", self._environment)
        if not cuobjdump:
            return replace(binary, unreadable=_NO_CUOBJDUMP)
        try:
            return replace(binary, kernels=tuple(read_kernels(cuobjdump, path)))
        except Unreadable as error:
            return replace(binary, unreadable=str(error))


def _name_of(path: str, root: str) -> str:
    real_root = os.path.realpath(root)
    top = repository_of(real_root) or real_root
    return os.path.relpath(path, top) if Path(path).is_relative_to(top) else Path(path).name
