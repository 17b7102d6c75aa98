"""Notes when a Python process imports, compiles kernels, and ends.

Each note is a span of time, and is written as soon as the span is over. Spans may overlap, within
a process or with those of its children. The worker counts each moment once.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import os
import sys

# These are bound here, so that a test which replaces the clocks in `time` does not move ours.
from time import CLOCK_MONOTONIC, clock_gettime

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from . import cudasan_imports, cudasan_report
else:
    import cudasan_imports
    import cudasan_report

#: The functions that compile kernels, or load them from a cache on disk, by their modules.
_COMPILERS = {
    "triton.compiler.compiler": ("compile",),
    "triton.runtime.build": ("_build",),
    "cupy.cuda.compiler": ("_compile_with_cache_cuda",),
    # A backward graph is compiled later, by the second function alone.
    "torch._inductor.compile_fx": ("compile_fx", "fx_codegen_and_compile"),
}

#: A shorter span is not worth a note. A test may try a missing import thousands of times.
_SHORTEST_SECONDS = 0.001


def _now() -> float:
    return clock_gettime(CLOCK_MONOTONIC)


def _note_since(began: float, event: str) -> None:
    ended = _now()
    if ended - began >= _SHORTEST_SECONDS:
        cudasan_report.note_span(event, began, ended)


class _Imports(_thread._local):
    """The imports that one thread is in the middle of."""

    depth = 0
    began = 0.0


def _time_imports() -> None:
    """Time the lock that Python holds during each import.

    A wrapper around the import itself would be a frame on the stack. A module's warnings would
    then be taken for ours, and not for those of the module that imports it.
    """
    bootstrap: Any = sys.modules["_frozen_importlib"]
    plain_lock: Any = getattr(bootstrap, "_ModuleLockManager", None)
    if plain_lock is None:  # The name is private, so a later Python may lack it.
        return
    imports = _Imports()

    class TimedLock(plain_lock):  # type: ignore[misc]
        def __enter__(self) -> None:
            super().__enter__()
            if imports.depth == 0:
                imports.began = _now()
            imports.depth += 1

        def __exit__(self, *exception: Any) -> None:
            super().__exit__(*exception)
            imports.depth -= 1
            if imports.depth == 0:
                _note_since(imports.began, cudasan_report.IMPORTING)

    bootstrap._ModuleLockManager = TimedLock


def _timed(compiler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiler)
    def timed_compiler(*args: Any, **kwargs: Any) -> Any:
        began = _now()
        try:
            return compiler(*args, **kwargs)
        finally:
            _note_since(began, cudasan_report.COMPILING)

    return timed_compiler


def _time_compilers(names: tuple[str, ...], module: Any) -> None:
    for name in names:
        if hasattr(module, name):  # A release that lacks it is checked just as well.
            setattr(module, name, _timed(getattr(module, name)))


def time_running() -> None:
    """Note the span from now until the last exit handler. A forked child inherits that handler."""
    began = _now()
    process = os.getpid()

    def note_end() -> None:
        if os.getpid() == process:
            cudasan_report.note_span(cudasan_report.RUNNING, began, _now())

    cudasan_report.note_span(cudasan_report.RUNNING, began, began)
    atexit.register(note_end)


def install() -> None:
    time_running()
    _time_imports()
    for module, names in _COMPILERS.items():
        cudasan_imports.after_import(module, functools.partial(_time_compilers, names))
