"""Imports GPU libraries once, and then forks a process for each request, one after another.

It runs under the sanitizer as `python cudasan_fork_server.py REQUESTS PACKAGE...`. Each line in the
named pipe REQUESTS has the arguments that `python` would get, and some variables to set.
"""

from __future__ import annotations

import atexit
import builtins
import importlib
import json
import os
import posix
import sys
import types
import warnings
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from . import (
        cudasan_driver,
        cudasan_launches,
        cudasan_preloaded,
        cudasan_report,
        cudasan_timing,
    )
    from .cudasan_fork_output import ENDED, READY, USED_CUDA, Output
else:
    import cudasan_driver
    import cudasan_launches
    import cudasan_preloaded
    import cudasan_report
    import cudasan_timing
    from cudasan_fork_output import ENDED, READY, USED_CUDA, Output


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _has_opened_a_gpu() -> bool:
    """Asking the driver would be a CUDA call, which must not come before the fork."""
    descriptors = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    names = (os.path.basename(os.path.realpath(each)) for each in descriptors)
    return any(name.startswith("nvidia") for name in names)


def _fork() -> int:
    with warnings.catch_warnings():  # Python warns of any thread, and ours are checked below.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _threads_after_a_fork() -> int:
    """A library that can be forked, such as OpenBLAS, ends its threads just before a fork."""
    child = _fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return _thread_count()


def _preload(packages: Sequence[str], output: Output) -> cudasan_preloaded.Preloaded:
    threads_before = _thread_count()
    try:
        preloaded = cudasan_preloaded.Preloaded(packages, output.refuse)
    except Exception as error:
        output.refuse(f"an import failed: {error!r}")
    if preloaded.is_empty:
        output.refuse("none of the packages is installed")
    if _has_opened_a_gpu():
        output.refuse("an import has started CUDA")
    if _threads_after_a_fork() > threads_before:
        output.refuse("an import has started a thread")
    return preloaded


def _serve(requests_path: str, output: Output) -> list[str]:
    """Fork for each request. Only the forked processes return, each with its arguments."""
    with open(requests_path, "rb") as requests:
        output.say(READY)
        for line in requests:
            child = _fork()
            if child == 0:
                arguments, variables = json.loads(line)
                os.environ.update(variables)
                cudasan_report.start_over()
                cudasan_timing.time_running()
                return list(arguments)
            _, status = posix.waitpid(child, 0)  # That of `os` would note a test's killed child.
            killed = os.WIFSIGNALED(status)
            output.say(ENDED, -os.WTERMSIG(status) if killed else os.WEXITSTATUS(status))
    os._exit(0)


def _tell_of_cuda_at_exit(output: Output) -> None:
    """The sanitizer itself says whether CUDA was used only when the server ends."""
    process = os.getpid()

    def tell() -> None:
        if os.getpid() == process and cudasan_driver.Driver().has_context():
            output.say(USED_CUDA)

    atexit.register(tell)


def _new_main_module() -> types.ModuleType:
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):  # Later releases work annotations out on demand.
        vars(main).update(__annotations__={})
    server = sys.modules["__main__"]
    # multiprocessing has given the main module a second name.
    sys.modules.update({name: main for name, module in sys.modules.items() if module is server})
    return main


def _set_arguments(arguments: list[str]) -> None:
    """Set what Python takes from its command line."""
    runs_module = arguments[0] == "-m"
    sys.argv[:] = ["-m", *arguments[2:]] if runs_module else arguments
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = arguments
    if not getattr(sys.flags, "safe_path", False):
        script_directory = os.path.dirname(os.path.realpath(arguments[0]))
        sys.path[0] = os.getcwd() if runs_module else script_directory


def _run(arguments: list[str]) -> None:
    """Run a script or a module as `python ARGUMENTS` does."""
    main = _new_main_module()
    if arguments[0] == "-m":
        import runpy

        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
        return
    # From 3.9, Python makes the path absolute, and does not normalise it.
    path = os.path.join(os.getcwd(), arguments[0]) if sys.version_info >= (3, 9) else arguments[0]
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with open(path, "rb") as script:
        code = compile(script.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _exit_with_traceback(error: Exception) -> NoReturn:
    """End as Python does after an uncaught exception, without the frames of this file."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    sys.exit(1)


def _main(requests_path: str, *packages: str) -> None:
    output = Output()
    preloaded = _preload(packages, output)
    sys.stdout.flush()  # Or every forked process would print the same text again.
    sys.stderr.flush()
    arguments = _serve(requests_path, output)

    _tell_of_cuda_at_exit(output)
    cudasan_launches.announce_rounds_with(output.write_line)
    _set_arguments(arguments)
    importlib.invalidate_caches()  # An earlier process may have made a directory of `sys.path`.
    preloaded.hide()
    try:
        _run(arguments)
    except Exception as error:
        _exit_with_traceback(error)


if __name__ == "__main__":
    _main(*sys.argv[1:])
