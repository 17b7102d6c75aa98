"""Runs Triton's compiler in threads, so that it leaves kernels in its cache on disk.

Triton's front end turns a kernel's Python into IR. It asks CUDA for the GPU, calls the project's
constexpr functions and changes the filters of warnings, so it stays on the calling thread. It holds
the GIL anyway. The threads run the passes of MLIR and LLVM, and ptxas, which all release the GIL.
"""

from __future__ import annotations

import contextlib
import functools
import threading

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable, Iterator
    from typing import Any

    from .cudasan_autotune_room import Room

#: About a fifth of a compilation holds the GIL. More threads would keep cores from other processes.
_MOST_THREADS = 8
#: LLVM recurses deeply, and a thread gets only 2 MB where the main stack has no limit.
_STACK_BYTES = 64 * 2**20


class Compilation:
    """A call of Triton's `compile` that has yet to be made."""

    def __init__(self, compile: Callable[..., Any], source: Any, options: dict[str, Any]) -> None:
        self.source = source
        self.run = functools.partial(compile, source, **options)


class Compiler:
    """Runs each compilation on a spare core. The calling thread waits, and runs the front ends."""

    def __init__(self, room: Room) -> None:
        import queue  # Most processes never need this module.

        self._room = room
        self._running: dict[threading.Thread, socket] = {}
        #: What the threads want the calling thread to do.
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run(self, compilations: Iterator[Compilation]) -> None:
        """Return when no compilation or no spare core is left, and all threads have ended."""
        try:
            self._start_all_that_fit(compilations)
            while self._running:
                self._requests.get()()
                self._start_all_that_fit(compilations)
        finally:  # A signal's handler may have raised an exception.
            for core in self._running.values():
                core.close()

    def _start_all_that_fit(self, compilations: Iterator[Compilation]) -> None:
        # Whatever cannot be started here is compiled when it is launched.
        with contextlib.suppress(Exception):
            while len(self._running) < _MOST_THREADS and self._start_next(compilations):
                pass

    def _start_next(self, compilations: Iterator[Compilation]) -> bool:
        core = self._room.take_core()
        if core is None:
            return False
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(core.close)
            compilation = next(compilations, None)
            if compilation is None:
                return False
            self._running[self._start(compilation)] = core
            unless_started.pop_all()
        return True

    def _start(self, compilation: Compilation) -> threading.Thread:
        source = compilation.source
        source.make_ir = functools.partial(self._on_calling_thread, source.make_ir)
        thread = threading.Thread(target=self._compile, args=[compilation], daemon=True)
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual_size)
        return thread

    def _compile(self, compilation: Compilation) -> None:
        try:
            # A failure is not cached. The launch meets it again, and the autotuner decides.
            with contextlib.suppress(Exception):
                compilation.run()
        finally:
            self._requests.put(functools.partial(self._finish, threading.current_thread()))

    def _finish(self, thread: threading.Thread) -> None:
        thread.join()
        self._running.pop(thread).close()

    def _on_calling_thread(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from concurrent.futures import Future  # Triton has loaded this module by now.

        answer: Future[Any] = Future()

        def call() -> None:
            try:
                answer.set_result(function(*args, **kwargs))
            except Exception as error:
                answer.set_exception(error)

        self._requests.put(call)
        return answer.result()
