"""Notes the arguments of each launch of a Triton or CuPy kernel, which give a bad address a name.

The notes only add to an explanation. So a release or an argument that this does not understand is
left alone, and nothing here may keep a kernel from being launched.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from . import cudasan_parameters, cudasan_report, cudasan_ring
else:
    import cudasan_parameters
    import cudasan_report
    import cudasan_ring

#: A Triton launcher takes the grid, the stream, the function, two kinds of metadata and two hooks
#: before the kernel's own arguments.
_TRITON_LEADING_ARGUMENTS = 9
#: The parts of an autotuner's configuration that are no parameters of the kernel.
_TRITON_OPTIONS = ("num_warps", "num_stages")
_CONSTANT_CHARS = 40

_CUPY_RELEASES = ("13.", "14.")
#: CuPy's own kernels are left alone. They are most launches, and their parameters tell little.
_CUPY_OWN_KERNEL = "__global__ void cupy_"
#: The default size of a block in CuPy's `linear_launch`.
_CUPY_BLOCK_SIZE = 128


def _scratch_directory() -> str:
    """A process of a fork server learns its report's path only after this module is imported."""
    return os.path.dirname(cudasan_report.PATH or "")


_ring = cudasan_ring.Ring(_scratch_directory) if cudasan_report.PATH else None


def _note(kernel: dict[str, Any], grid: Sequence[int], tensors: list[Any]) -> None:
    """Write a launch in the form that `workers/python/recent_launches.py` reads."""
    if _ring is not None:
        test = os.environ.get(cudasan_report.TEST_VARIABLE)
        _ring.add(test, kernel, [int(size) for size in grid], tensors)


def announce_rounds_with(write_line: Callable[[str], None]) -> None:
    """Take a function that is sure to reach the sanitizer's pipe, as standard output may not."""
    if _ring is not None:
        _ring.announce = write_line


def end_round() -> None:
    """Tell the worker that all launches so far have ended, and so have been reported."""
    if _ring is not None:
        with contextlib.suppress(OSError):
            _ring.end_round()


# Triton.


def _constant_text(value: Any) -> str:
    text = getattr(value, "__name__", None) or str(getattr(value, "value", value))
    return text[:_CONSTANT_CHARS]


class _TritonKernel:
    """What all launches of one compiled kernel have in common."""

    def __init__(self, source: Any, metadata: Any) -> None:
        function = source.fn
        self._names = list(function.arg_names)
        self._pointers = [
            position
            for position, name in enumerate(self._names)
            if str(source.signature.get(name)).startswith("*")
        ]
        constants = [
            (each.name, _constant_text(source.constants[each.num,]))
            for each in function.params
            if each.is_constexpr and (each.num,) in source.constants
        ]
        self._facts = {
            "library": "Triton",
            "name": metadata.name,
            "file": function.fn.__code__.co_filename,
            "constants": constants,
            "options": [(name, str(getattr(metadata, name))) for name in _TRITON_OPTIONS],
        }

    def note_launch(self, launcher_arguments: Sequence[Any]) -> None:
        values = launcher_arguments[_TRITON_LEADING_ARGUMENTS:]
        if len(values) != len(self._names):
            return
        tensors = [_torch_tensor(self._names[each], values[each]) for each in self._pointers]
        _note(self._facts, launcher_arguments[:3], [each for each in tensors if each])


def _torch_tensor(name: str, value: Any) -> tuple[Any, ...] | None:
    # What `triton.reinterpret` returns leaves the storage to its base.
    owner = value if hasattr(value, "untyped_storage") else getattr(value, "base", None)
    if owner is None or not hasattr(owner, "untyped_storage"):
        return None
    storage = owner.untyped_storage()
    return (
        name,
        str(value.dtype).rpartition(".")[2],
        value.element_size(),
        [*map(int, value.shape)],
        [*map(int, value.stride())],
        value.data_ptr(),
        storage.data_ptr(),
        storage.nbytes(),
    )


def _watch_triton(driver: Any) -> None:
    """Patch the launcher, since FlagGems and others launch compiled kernels directly."""
    launcher = driver.CudaLauncher
    initialise = launcher.__init__
    launch = launcher.__call__

    @functools.wraps(initialise)
    def initialise_and_describe(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        with contextlib.suppress(Exception):
            self._cudasan_kernel = _TritonKernel(*args, **kwargs)

    @functools.wraps(launch)
    def note_and_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The note comes first, since the sanitizer may report before the launch returns.
        with contextlib.suppress(Exception):
            self._cudasan_kernel.note_launch(args)
        return launch(self, *args, **kwargs)

    launcher.__init__ = initialise_and_describe
    launcher.__call__ = note_and_launch


# CuPy.


def _cupy_array(name: str, array: Any) -> tuple[Any, ...]:
    pointer = array.data
    size = array.itemsize
    strides = [stride // size for stride in array.strides]
    memory = pointer.mem
    return name, array.dtype.name, size, array.shape, strides, pointer.ptr, memory.ptr, memory.size


def _note_cupy_launch(function: Any, grid: Sequence[int], values: Sequence[Any]) -> None:
    names = function.parameters
    if len(names) != len(values):
        names = [f"args[{position}]" for position in range(len(values))]
    arrays = [
        _cupy_array(names[position], value)
        for position, value in enumerate(values)
        if hasattr(getattr(value, "data", None), "mem")
    ]
    _note({"library": "CuPy", "name": function.name}, (*grid, 1, 1)[:3], arrays)


def _watching_module_class(cupy_function: Any) -> Any:
    """CuPy's compiled classes cannot be patched, but they call the methods of a subclass."""

    class Function(cupy_function.Function):  # type: ignore[misc]
        def __call__(self, grid: Any, block: Any, args: Any, *rest: Any, **options: Any) -> Any:
            with contextlib.suppress(Exception):
                _note_cupy_launch(self, grid, args)
            return super().__call__(grid, block, args, *rest, **options)

        def linear_launch(
            self,
            size: int,
            args: Any,
            shared_mem: int = 0,
            block_max_size: int = _CUPY_BLOCK_SIZE,
            *rest: Any,
            **options: Any,
        ) -> Any:
            with contextlib.suppress(Exception):
                _note_cupy_launch(self, [-(-size // block_max_size)], args)
            return super().linear_launch(size, args, shared_mem, block_max_size, *rest, **options)

    class Module(cupy_function.Module):  # type: ignore[misc]
        def get_function(self, name: str | bytes) -> Function:
            symbol = name.decode() if isinstance(name, bytes) else name
            function = Function(self, symbol)
            function.name = symbol
            function.parameters = cudasan_parameters.parameters_of(symbol, self.source)
            return function

    return Module


def _watch_cupy(compiler: Any) -> None:
    compile_with_cache = compiler._compile_with_cache_cuda
    plain_class = compiler.function.Module
    # The subclasses repeat parts of these classes, so they are made only for the releases they fit.
    if not sys.modules["cupy._version"].__version__.startswith(_CUPY_RELEASES):
        return
    watching_class = _watching_module_class(compiler.function)

    @functools.wraps(compile_with_cache)
    def compile_and_watch(source: str, *args: Any, **kwargs: Any) -> Any:
        plain = compile_with_cache(source, *args, **kwargs)
        if type(plain) is not plain_class or _CUPY_OWN_KERNEL in source:
            return plain
        watching = watching_class()
        watching.source = source
        watching._set_mapping(plain.mapping)
        # Whichever of the two holds the handle unloads the code when it is collected.
        watching.ptr = plain.ptr
        plain.ptr = 0
        return watching

    compiler._compile_with_cache_cuda = compile_and_watch


def _if_understood(patch: Callable[[Any], None]) -> Callable[[Any], None]:
    """A release that a patch does not fit is checked just as well, so the run needs no note."""

    def try_patch(module: Any) -> None:
        with contextlib.suppress(Exception):
            patch(module)

    return try_patch


PATCHES = {
    "triton.backends.nvidia.driver": _if_understood(_watch_triton),
    "cupy.cuda.compiler": _if_understood(_watch_cupy),
}
