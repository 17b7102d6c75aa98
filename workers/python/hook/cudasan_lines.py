"""Asks for line numbers from the JIT compilers that have no variable for them.

None of these makes a debug build, and each is part of the key under which a kernel is cached.
"""

from __future__ import annotations

import functools
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LINE_OPTION = "--generate-line-info"
_OPTIONS_WITH_LINES = {_LINE_OPTION, "-lineinfo", "--device-debug", "-G"}
#: CuPy names a kernel's file after a hash of its source, its GPU and its compiler. The file's
#: name is part of a defect's fingerprint, which must not change with any of those.
_CUPY_FILE = '#line 1 "cupy_kernel.cu"\n'


def _patch_cupy(compiler: Any) -> None:
    compile_with_cache = compiler._compile_with_cache_cuda

    @functools.wraps(compile_with_cache)
    def compile_with_lines(source: str, options: Any, *args: Any, **kwargs: Any) -> Any:
        is_debug_build = os.environ.get("CUPY_CUDA_COMPILE_WITH_DEBUG") == "1"
        if not is_debug_build and _OPTIONS_WITH_LINES.isdisjoint(options):
            source = _CUPY_FILE + source
            options = (*options, _LINE_OPTION)
        return compile_with_cache(source, options, *args, **kwargs)

    compiler._compile_with_cache_cuda = compile_with_lines


def _patch_warp(config: Any) -> None:
    if not hasattr(config, "lineinfo"):
        raise AttributeError("this release of Warp has no setting for line numbers")
    config.lineinfo = True


def _patch_numba(dispatcher: Any) -> None:
    initialise = dispatcher.CUDADispatcher.__init__
    index_key = dispatcher.CUDACache._index_key

    @functools.wraps(initialise)
    def initialise_with_lines(
        self: Any, py_func: Any, targetoptions: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Numba warns about a function without a source file, and a warning can fail a test.
        has_source = hasattr(py_func, "__code__") and os.path.isfile(py_func.__code__.co_filename)
        if has_source and not targetoptions.get("debug"):
            targetoptions = {**targetoptions, "lineinfo": True}
        initialise(self, py_func, targetoptions, *args, **kwargs)

    @functools.wraps(index_key)
    def index_key_with_lines(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # Numba's own key leaves out the options of the compiler.
        return (*index_key(*args, **kwargs), "lineinfo")

    dispatcher.CUDADispatcher.__init__ = initialise_with_lines
    dispatcher.CUDACache._index_key = index_key_with_lines


PATCHES = {
    "cupy.cuda.compiler": _patch_cupy,
    "warp.config": _patch_warp,
    "numba.cuda.dispatcher": _patch_numba,
}
