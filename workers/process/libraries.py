"""Which libraries with a pool allocator a process used. A repeat command needs only theirs."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from cudasan_batch.workers.frameworks.arguments import binary_holds, files_run_by, is_python
from cudasan_batch.workers.model.attempt import Occurrence
from cudasan_batch.workers.model.test import Program

#: Names the file in which our start-up hook notes "python", and then each package below.
IMPORTS_VARIABLE = "CUDASAN_IMPORTS"


@dataclass(frozen=True)
class _Library:
    #: How the names of its variables start.
    prefix: str
    package: str | None
    #: A program that uses it holds one of these, or a library on its stacks has one in its name.
    marks: tuple[str, ...] = ()


_LIBRARIES = (
    _Library("PYTORCH_", "torch", ("libc10", "libtorch", "PYTORCH_")),
    _Library("XLA_", "jax", ("xla_cuda",)),
    _Library("CUDASAN_NO_CUPY", "cupy"),
    _Library("CUDF_PANDAS_", "cudf"),
    _Library("GTEST_CUDF_", None, ("libcudf", "GTEST_CUDF_RMM_MODE")),
)


def idle_variables(
    program: Program, imported: Collection[str], occurrences: Iterable[Occurrence]
) -> tuple[str, ...]:
    """The prefixes of the variables of those libraries that it did not use."""
    unwatched = is_python(program.argv) and not imported  # As under `python -I`.
    modules = {f.module for each in occurrences for f in each.finding.record.host_stack if f.module}
    # A wrapper hides the program that it starts, but the stacks name it.
    programs = files_run_by(program.argv, program.cwd)
    programs |= {each for each in modules if os.path.isabs(each) and ".so" not in each}

    def is_used(library: _Library) -> bool:
        marks = [mark.encode() for mark in library.marks]
        return (
            (library.package is not None and (unwatched or library.package in imported))
            or any(mark in module for module in modules for mark in library.marks)
            or any(binary_holds(path, *marks) for path in programs)
        )

    return tuple(library.prefix for library in _LIBRARIES if not is_used(library))
