"""Tells which of NVIDIA's closed libraries holds the kernel of a race, which has no host stack."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import psutil

from cudasan_batch.workers.frameworks.arguments import binary_holds
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.names import bare_name
from cudasan_batch.workers.sanitizer.launchers import in_launcher_library
from cudasan_batch.workers.sanitizer.ownership import is_closed_library, shows_source


def _code_files(root: int) -> set[str]:
    """The programs and libraries that this process's descendants have loaded."""
    files: set[str] = set()
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(root).children(recursive=True):
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{process.pid}/maps").read_bytes().splitlines()
                rows = (line.split(maxsplit=5) for line in lines)
                files.update(os.fsdecode(row[5]) for row in rows if b"x" in row[1] and row[5:])
    return files


class ClosedKernels:
    """For one process. In doubt a kernel is the user's, since a rule may accept NVIDIA's."""

    def __init__(self) -> None:
        #: Kept, since the process may have ended by the time that its last record is read.
        self._files: set[str] = set()

    def _library(self, signature: str, process: int) -> str | None:
        name = bare_name(signature)
        # A C name could be any word in a library, and anyone may compile a kernel of CUB's.
        if "(" not in signature or in_launcher_library(name):
            return None
        scopes = name.split("::")
        symbol = "_Z" + "N" * (len(scopes) > 1) + "".join(f"{len(s)}{s}" for s in scopes)
        self._files |= _code_files(process)
        closed = set(filter(is_closed_library, self._files))

        def holders(paths: set[str]) -> list[str]:
            return sorted(path for path in paths if binary_holds(path, symbol.encode()))

        theirs = holders(closed)
        return theirs[0] if theirs and not holders(self._files - closed) else None

    def placed(self, finding: Finding, process: int) -> Finding:
        """With that library as the module of its device frames, if there is one."""
        record = finding.record
        if record.kind is not Kind.RACE or record.host_stack or shows_source(record):
            return finding
        kernel = record.device_stack[-1].function if record.device_stack else None
        if not (library := kernel and self._library(kernel, process)):
            return finding
        stack = tuple(replace(frame, module=library) for frame in record.device_stack)
        return replace(finding, record=replace(record, device_stack=stack))
