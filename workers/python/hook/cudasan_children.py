"""Notes each child process that a signal has killed, and that may have been using CUDA.

The sanitizer tells only how its own child ended. How any other did is known to its parent alone.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import cudasan_report
else:
    import cudasan_report

# Importing `signal` would slow the start of every process.
_CRASHES = {4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}
_ENDINGS = {9: "SIGKILL", 15: "SIGTERM"}
_SIGKILL = 9

#: This is bound here, so that a test which replaces it with a mock sees no call of ours.
_open = open

#: For each process that this one has told to end, whether it was using CUDA at the time.
_used_cuda: dict[int, bool] = {}


def _uses_cuda(pid: int) -> bool:
    """A process maps NVIDIA's devices when it starts CUDA, and not when it only loads a library."""
    try:
        with _open(f"/proc/{pid}/maps", "rb") as maps:
            return b"/dev/nvidia" in maps.read()
    except OSError:
        return False


def _note_ending(pid: int, status: int) -> None:
    if not pid:  # The child is still running.
        return
    number = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
    # A SIGKILL that its parent did not send is most likely the kernel's, for want of memory.
    used_cuda = _used_cuda.pop(pid, number == _SIGKILL)
    name = _CRASHES.get(number) or (_ENDINGS.get(number) if used_cuda else None)
    if name:
        cudasan_report.note(cudasan_report.CHILD_KILLED, name)


def _noting_endings(wait: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wait)
    def waiting(*arguments: Any, **options: Any) -> Any:
        ending = wait(*arguments, **options)
        _note_ending(ending[0], ending[1])
        return ending

    return waiting


def _noting_cuda(kill: Callable[[int, int], None]) -> Callable[[int, int], None]:
    @functools.wraps(kill)
    def killing(pid: int, number: int) -> None:
        if number in _ENDINGS:
            _used_cuda[pid] = _used_cuda.get(pid) or _uses_cuda(pid)
        kill(pid, number)

    return killing


def _noting_status(system: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(system)
    def running(command: Any) -> int:
        status = system(command)
        _note_ending(-1, status)
        return status

    return running


def install() -> None:
    """`subprocess`, `multiprocessing` and `asyncio` all end up in these functions."""
    wrappers: dict[str, Callable[..., Any]] = {
        "wait": _noting_endings,
        "waitpid": _noting_endings,
        "wait4": _noting_endings,
        "kill": _noting_cuda,
        "killpg": _noting_cuda,
        "system": _noting_status,
    }
    for name, wrap in wrappers.items():
        wrapper = wrap(getattr(os, name))
        wrapper.__module__ = "os"  # Pickling looks a function up in its module.
        setattr(os, name, wrapper)
