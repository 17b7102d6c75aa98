"""Tells which commands a fork server can start, and which packages it should import first."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .hook.cudasan_libraries import LIBRARIES

_PACKAGES = [library.package for library in LIBRARIES if library.package and library.preloads]
_IMPORT = re.compile(rb"^[ \t]*(?:import|from) ([\w., ]+)", re.MULTILINE)

_PYTEST = "pytest"

#: A batch may have hundreds of files, and the first of them tell what its suite uses.
_FILES_READ = 32


def interpreter_of(script: str) -> str | None:
    """Return the interpreter that a script's first line names, if that line has nothing else."""
    with contextlib.suppress(OSError), open(script, "rb") as file:
        if interpreter := re.fullmatch(rb"#!(/\S+)\n", file.readline(256)):
            return os.fsdecode(interpreter[1])
    return None


def with_interpreter(argv: tuple[str, ...]) -> tuple[str, ...]:
    """Put before the script `pytest` the interpreter that its first line names."""
    if os.path.basename(argv[0]) != _PYTEST:
        return argv
    interpreter = interpreter_of(argv[0])
    return (interpreter, *argv) if interpreter else argv


def can_be_forked(argv: Sequence[str], cwd: str) -> bool:
    """Tell whether a command is Python with a script or a module, and with no option of its own."""
    if len(argv) < 2 or not re.fullmatch(r"python[\d.]*", os.path.basename(argv[0])):
        return False
    if argv[1] == "-m":
        return len(argv) > 2
    is_script = argv[1].endswith(".py") or os.path.basename(argv[1]) == _PYTEST
    return is_script and os.path.isfile(os.path.join(cwd, argv[1]))


def packages_to_preload(files: Iterable[str]) -> tuple[str, ...]:
    """Return the slow libraries that these files import. A wrong guess only costs time."""
    sources = [file for file in files if file.endswith(".py")]
    imported: set[bytes] = set()
    for source in sources[:_FILES_READ]:
        with contextlib.suppress(OSError):
            for statement in _IMPORT.findall(Path(source).read_bytes()):
                imported.update(re.split(rb"[., ]", statement))
    return tuple(package for package in _PACKAGES if package.encode() in imported)
