"""Keeps the processes of one machine from compiling the same Triton kernel at the same time.

Triton's cache helps only once a kernel is finished, and some take half a minute. So a process waits
for the one that began first, and then finds the kernel in the cache. The core that it leaves idle
goes to those that compile ahead.
"""

from __future__ import annotations

import errno
import functools
import os

# These are bound here, so that a test which replaces them in `time` does not change our waits.
from time import monotonic, sleep

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable
    from typing import Any

#: A compilation is claimed by binding a socket to its name. That ends with the process, however
#: the process ends. Nothing listens on the socket.
_SOCKET_NAME = "\0cudasan-compile-{}"
#: Processes share Triton's cache only if they agree on these.
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TRITON_HOME", "HOME")

_POLL_SECONDS = 0.02
#: The other process may be stuck, as in a debugger.
_LONGEST_WAIT_SECONDS = 60


class _Claimed(Exception):
    """Another thread or process is compiling the kernel."""


def _name_of(source: Any, options: Any) -> str:
    """Name a compilation. If two that differ get one name, that only costs one of them a wait."""
    import hashlib  # Triton has loaded it by now.

    kernel = source.hash() if hasattr(source, "hash") else source  # It may be the path of an IR.
    cache = [os.environ.get(name) for name in _CACHE_VARIABLES]
    digest = hashlib.sha256(ascii([kernel, options, cache]).encode())
    return _SOCKET_NAME.format(digest.hexdigest())


def _claim(name: str) -> socket:
    """Return what holds the name until it is closed. Raises _Claimed if another holds it."""
    import _socket  # A plugin may forbid tests to use the module `socket`.

    holder = _socket.socket(_socket.AF_UNIX)
    try:
        holder.bind(name)
    except OSError as error:  # After any other error, each process compiles for itself.
        if error.errno == errno.EADDRINUSE:
            holder.close()
            raise _Claimed from None
    return holder


def is_being_compiled(source: Any, options: Any) -> bool:
    try:
        _claim(_name_of(source, options)).close()
    except _Claimed:
        return True
    return False


def _wait_for_turn(name: str) -> socket | None:
    deadline = monotonic() + _LONGEST_WAIT_SECONDS
    while monotonic() < deadline:
        try:
            return _claim(name)
        except _Claimed:
            sleep(_POLL_SECONDS)
    return None


def _take_turns(compiler: Any) -> None:
    plain_compile = compiler.compile

    @functools.wraps(plain_compile)
    def compile_in_turn(*args: Any, **kwargs: Any) -> Any:
        source = args[0] if args else kwargs.get("src")
        holder = _wait_for_turn(_name_of(source, kwargs.get("options")))
        try:
            return plain_compile(*args, **kwargs)
        finally:
            if holder:
                holder.close()

    compiler.compile = compile_in_turn


PATCHES: dict[str, Callable[[Any], None]] = {"triton.compiler.compiler": _take_turns}
