"""Temporary directories that a later process removes if their users were killed."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

_LOCK = "cudasan.lock"


def _lock(directory: Path) -> int:
    """Take a shared lock on a directory, and return the lock file's descriptor."""
    directory.mkdir(mode=0o700, exist_ok=True)
    lock = directory / _LOCK
    # A lock file gets its name only once it is held, or its directory would look abandoned.
    new = directory / f"{_LOCK}.new"
    descriptor = os.open(lock if lock.exists() else new, os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # Without locks, nothing is ever taken for abandoned.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        new.rename(lock)
    return descriptor


def remove_abandoned(directories: Iterable[Path]) -> None:
    """Remove the directories that `held` made for this user, if no process holds them now."""
    for directory in directories:
        with contextlib.suppress(OSError), open(directory / _LOCK, "r+b") as lock:
            if directory.lstat().st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory, ignore_errors=True)


@contextlib.contextmanager
def held(directory: Path) -> Iterator[Path]:
    """Create and hold a directory, which is removed when its last holder lets go.

    Several processes may hold it, if they begin one after another.
    """
    descriptor = _lock(directory)
    try:
        yield directory
    finally:
        os.close(descriptor)
        remove_abandoned([directory])
