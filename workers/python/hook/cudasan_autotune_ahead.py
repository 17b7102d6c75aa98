"""Compiles the configurations that a Triton autotuner is about to launch, on spare cores.

This only fills Triton's cache on disk. The autotuner then does all that it would have done, and
finds the kernels there. Triton's own AsyncCompileMode would call CUDA from other threads, and would
run the kernel's hooks an extra time.
"""

from __future__ import annotations

import contextlib
import copy
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

    from . import cudasan_autotune_blocks as blocks
    from . import cudasan_autotune_room as room
    from . import cudasan_autotune_threads as threads
    from . import cudasan_compile_once as once
else:
    import cudasan_autotune_blocks as blocks
    import cudasan_autotune_room as room
    import cudasan_autotune_threads as threads
    import cudasan_compile_once as once

#: In these, the compiler can run in several threads, and only its front end calls CUDA.
_RELEASES = ("3.5.", "3.6.", "3.7.", "3.8.", "3.9.")

#: With any of these knobs, compiling runs the project's code, calls CUDA or ignores the cache.
_KNOBS = {
    "runtime": ("jit_cache_hook", "add_stages_inspection_hook"),
    "compilation": ("listener", "always_compile", "override", "dump_ir", "instrumentation_mode"),
    "cache": ("manager_class",),
}

_room = room.Room()


def _can_compile_ahead(kernel: Any) -> bool:
    triton = sys.modules["triton"]
    if not triton.__version__.startswith(_RELEASES):
        return False
    knobs = [(getattr(triton.knobs, group), name) for group in _KNOBS for name in _KNOBS[group]]
    # Any other `run`, such as that of `triton.heuristics`, calls the project's code.
    has_plain_run = kernel.run.__code__.co_filename == sys.modules["triton.runtime.jit"].__file__
    return (
        has_plain_run
        and kernel.compile is sys.modules["triton.compiler.compiler"].compile
        and sys.modules["triton.runtime._async_compile"].active_mode.get() is None
        and not any(getattr(group, name, None) for group, name in knobs)
    )


class _Intercepted(Exception):
    """Ends a kernel's `run` where it would compile, before it has stored anything."""


def _compilation_for(
    kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> threads.Compilation | None:
    """Return what a launch would compile, or None if that is in memory or is being compiled."""
    wanted = []

    def intercept(source: Any, **options: Any) -> None:
        source.fn = kernel
        if not once.is_being_compiled(source, options.get("options")):
            wanted.append(threads.Compilation(kernel.compile, source, options))
        raise _Intercepted

    stand_in = copy.copy(kernel)
    stand_in.pre_run_hooks = []
    stand_in.compile = intercept
    with contextlib.suppress(_Intercepted):
        stand_in.run(*args, **{**kwargs, "warmup": True})
    return wanted[0] if wanted else None


class Lookahead:
    """Knows which configurations of one round have been neither launched nor compiled."""

    def __init__(self, configs: Sequence[Any]) -> None:
        self._waiting = list(configs)
        self._block_shapes = blocks.BlockShapes()

    def after_launch(
        self, kernel: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Compile the configurations that follow this one, for as long as the machine has room.

        Room is looked for after each launch, since a machine empties towards the end of a sweep.
        Nothing is compiled before the first launch, which may fault and end the test.
        """
        self._waiting = [each for each in self._waiting if each is not config]
        if len(self._waiting) < 2:
            return
        try:
            if not _can_compile_ahead(kernel):
                return
            self._block_shapes.learn(config.kwargs, {**dict(enumerate(args)), **kwargs})
            if _room.has_two_cores():
                threads.Compiler(_room).run(self._compilations(kernel, args, kwargs))
        except Exception:  # The launches do not depend on this, and they meet any real error.
            self._waiting.clear()

    def _compilations(
        self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[threads.Compilation]:
        for config in list(self._waiting):
            named = self._block_shapes.foreseen(config.kwargs, {**dict(enumerate(args)), **kwargs})
            if named is None:
                continue
            self._waiting = [each for each in self._waiting if each is not config]
            positional = [named.pop(position) for position in range(len(args))]
            compilation = _compilation_for(kernel, positional, {**named, **config.all_kwargs()})
            if compilation:
                yield compilation
