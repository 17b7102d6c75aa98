"""The files that tests depend on, which of them are the project's, and whether they changed."""

import hashlib
import os
import re
import stat
import subprocess
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.test import Program, Test

LIBRARY_PATH = "LD_LIBRARY_PATH"

#: A directory that holds one of these is a prefix: a system, an environment or a toolkit.
_PREFIX_MARKS = (
    "pyvenv.cfg",
    "conda-meta",
    "bin/env",
    "bin/python3",
    "bin/nvcc",
    "bin/mpirun",
    "bin/cmake",
)

#: Software is installed into these directories of a prefix.
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "share", "include", "etc")

#: Too much lies below these for them to be a project.
_TOO_WIDE = ("/", "/usr", "/opt", "/home", "/var")

_LDD_LINE = re.compile(r"^\t(?:\S+ => )?(.*/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)
_LDD_SECONDS = 60


def files_of(program: Program, tests: Sequence[Test]) -> set[str]:
    """Return the files that must not change while these tests are swept."""
    return framework(program.kind).files(program, tests)


def _path_and_parents(path: str) -> tuple[Path, ...]:
    return (Path(path), *Path(path).parents)


def _parents_holding(path: str, name: str) -> list[Path]:
    """Return the directories at or above a path that hold this name, the nearest first."""
    return [each for each in _path_and_parents(path) if os.path.exists(each / name)]


def repository_of(directory: str) -> Path | None:
    repositories = _parents_holding(directory, ".git")
    return repositories[0] if repositories else None


def is_prefix(directory: Path) -> bool:
    """Tell whether software is installed under this directory, as it is under /usr."""
    has_mark = any(os.path.exists(directory / mark) for mark in _PREFIX_MARKS)
    return has_mark or directory == Path("/usr/local")


def is_installed(path: str) -> bool:
    return any(
        each.name in _PREFIX_PARTS and is_prefix(each.parent) for each in _path_and_parents(path)
    )


@dataclass(frozen=True)
class Project:
    """The directories that hold the user's own files, as opposed to installed software."""

    directories: frozenset[str] = frozenset()

    @classmethod
    def at(cls, root: str) -> Self:
        """Make a project of this directory, and of the repository that holds it."""
        return cls().including(root, repository_of(root) or root)

    def including(self, *directories: str | Path) -> Self:
        added = {os.path.abspath(directory) for directory in directories}
        added |= {os.path.realpath(directory) for directory in directories}
        return replace(self, directories=self.directories | added.difference(_TOO_WIDE))

    def around(self, path: str) -> Self:
        """Add the build that a suite's program or directory belongs to, wherever that is."""
        if is_installed(path):
            return self
        directory = Path(path) if os.path.isdir(path) else Path(path).parent
        added = [directory, *_parents_holding(path, "CMakeCache.txt")]
        if os.path.isfile(path):
            link_target = Path(path).resolve()
            added += [directory.parent / "lib", directory.parent / "lib64", link_target.parent]
        return self.including(*added)

    def holds(self, path: str) -> bool:
        is_inside = any(str(each) in self.directories for each in _path_and_parents(path))
        return is_inside and not is_installed(path)


@dataclass(frozen=True)
class FileState:
    #: The SHA-256 of the file's content, or None if it cannot be read.
    digest: str | None
    #: Its size, modification time, change time and inode, or nothing if it cannot be read.
    signature: tuple[int, ...]
    #: The project's own libraries that it loads. Only a listing fills these in.
    libraries: Mapping[str, "FileState"] = field(default_factory=dict, compare=False)
    #: The directory and the variables with which it loads those. Its tests may have others, since
    #: the settings can give one tool, or some tests, another build of a library on purpose.
    listed_as: Program | None = field(default=None, compare=False)


@dataclass(frozen=True)
class LoadedFile:
    """A library or a Python module that a process loaded."""

    path: str
    #: Its signature when it was loaded.
    signature: tuple[int, ...]
    #: Its state after the process. Its content is read only then.
    state: FileState = FileState(None, ())
    #: Whether a node loaded the copy that it was sent.
    is_copy: bool = False

    @property
    def written_ns(self) -> int:
        """When the file was put there. A copy has the modification time of its original."""
        _, modified_ns, changed_ns, _ = self.signature
        return modified_ns if self.is_copy else changed_ns

    @property
    def was_replaced(self) -> bool:
        """Whether `state` may be of other content than the process loaded."""
        return _without_change_time(self.signature) != _without_change_time(self.state.signature)


def _without_change_time(signature: tuple[int, ...]) -> tuple[int, ...]:
    """A new link or a new mode moves the change time, and leaves the content as it is."""
    return signature[:2] + signature[3:]


def signature_of(path: str) -> tuple[int, ...]:
    """Return numbers that change whenever a file does, without reading it."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    if stat.S_ISDIR(status.st_mode):  # A directory's times change whenever a test writes a file.
        return (status.st_ino,)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_state(path: str, known: FileState | None = None) -> FileState:
    """Return a file's state. The file is read only if its signature is not that of `known`."""
    signature = signature_of(path)
    if known and known.signature == signature:
        return known
    try:
        with open(path, "rb") as file:
            return FileState(hashlib.file_digest(file, "sha256").hexdigest(), signature)
    except OSError:
        return FileState(None, ())


def with_libraries(files: Mapping[str, FileState]) -> dict[str, FileState]:
    """Return these files together with the libraries that they load."""
    libraries: dict[str, FileState] = {}
    for state in files.values():
        libraries.update(state.libraries)
    return {**libraries, **files}


class KnownFiles:
    """Reads a file once, however many threads ask, since every program of a build may load it."""

    def __init__(self) -> None:
        self._states: dict[str, FileState] = {}
        self._locks: dict[str, threading.Lock] = {}

    def state(self, path: str, likely: FileState | None = None) -> FileState:
        """Return a file's state. If it still has the signature of `likely`, it is not read."""
        with self._locks.setdefault(path, threading.Lock()):
            state = file_state(path, self._states.get(path, likely))
            self._states[path] = state
        return state


def is_elf(path: str | os.PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False


def loaded_by(path: str, cwd: str, environment: Mapping[str, str]) -> list[str]:
    """Return a program's libraries as the loader spells them. None of their code runs."""
    if not is_elf(path):
        return []
    env = {name: value for name, value in environment.items() if name == LIBRARY_PATH}
    # A program's $ORIGIN is where its links lead, but ldd takes the path as it is.
    command = ["ldd", os.path.realpath(path)]
    try:
        ldd = subprocess.run(command, cwd=cwd, env=env, capture_output=True, timeout=_LDD_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [os.path.join(cwd, library) for library in _LDD_LINE.findall(os.fsdecode(ldd.stdout))]


def own_libraries(
    path: str, cwd: str, environment: Mapping[str, str], project: Project
) -> list[str]:
    """Return a program's libraries that are in the project, in its build or under its $ORIGIN."""
    if not is_elf(path) or is_installed(path):
        return []
    project = project.around(path)
    origin = os.path.dirname(os.path.realpath(path))
    own = []
    for spelling in loaded_by(path, cwd, environment):
        library = os.path.normpath(spelling)
        found_through_origin = spelling.startswith(f"{origin}/")
        if project.holds(library) or (found_through_origin and not is_installed(library)):
            own.append(library)
    return own


def state_with_libraries(
    path: str, program: Program, inherited: Mapping[str, str], project: Project, known: KnownFiles
) -> FileState:
    """Return the state of a file that a program runs, and of the own libraries that it loads."""
    libraries = own_libraries(path, program.cwd, program.environment(inherited), project)
    env = {name: value for name, value in program.env.items() if name == LIBRARY_PATH}
    return replace(
        known.state(path),
        libraries={library: known.state(library) for library in libraries},
        listed_as=Program(kind="", argv=(path,), cwd=program.cwd, env=env, source=program.source),
    )


class Loader:
    """Asks once where a program's libraries are, and each time whether they have changed."""

    def __init__(self, known: KnownFiles) -> None:
        self._known = known
        self._loaded: dict[tuple[str, str, str | None], list[str]] = {}

    def wrong_library(
        self, path: str, cwd: str, environment: Mapping[str, str], wanted: Mapping[str, FileState]
    ) -> str | None:
        """Return the first of `wanted` that the program would not load here with that content."""
        if not wanted:
            return None
        key = (path, cwd, environment.get(LIBRARY_PATH))
        if key not in self._loaded:
            self._loaded[key] = loaded_by(path, cwd, environment)
        loaded = self._loaded[key]
        if not loaded:  # ldd gave no answer, so there is nothing to compare.
            return None
        for library, state in wanted.items():
            name = os.path.basename(library)
            namesakes = [each for each in loaded if os.path.basename(each) == name]
            if not any(self._known.state(each, state).digest == state.digest for each in namesakes):
                return library
        return None
