"""Tells which programs and native libraries a batch's processes have loaded, as by `dlopen`."""

import contextlib
import glob
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from cudasan_batch.workers.suites.files import signature_of

#: A line of /proc/PID/maps for a file's machine code.
_CODE = re.compile(rb" r-xp \S+ \S+ \d+ +(/.*?)(?: \(deleted\))?$", re.MULTILINE)

#: The seconds between two looks grow, since a process loads most of its libraries early.
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
_GROWTH = 1.25


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:  # The process has ended.
        return b""


def _with_descendants(process: int) -> Iterator[int]:
    yield process
    for thread in glob.glob(f"/proc/{process}/task/*"):
        for child in _read(f"{thread}/children").split():
            yield from _with_descendants(int(child))


def _code_files(process: int) -> set[str]:
    return set(map(os.fsdecode, _CODE.findall(_read(f"/proc/{process}/maps"))))


@contextlib.contextmanager
def watching_mapped_files(root: Callable[[], int]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Watch a process and its descendants. `root` gives its id, or 0 until it has started.

    The dictionary gains each file, with the signature that it was first seen with.
    """
    signatures: dict[str, tuple[int, ...]] = {}
    ended = threading.Event()

    def watch() -> None:
        pause = _FIRST_PAUSE
        while not ended.wait(pause):
            for process in _with_descendants(root()):
                for path in _code_files(process) - signatures.keys():
                    signatures[path] = signature_of(path)
            pause = min(pause * _GROWTH, _LONGEST_PAUSE)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield signatures
    finally:
        ended.set()
        watcher.join()
