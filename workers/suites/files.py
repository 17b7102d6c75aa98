"""The files that tests depend on, whose they are, and whether they have changed."""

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

#: A directory with one of these is a system, an environment or a toolkit.
_PREFIX_MARKS = (
    "pyvenv.cfg",
    "conda-meta",
    *(f"bin/{name}" for name in ("env", "python3", "nvcc", "mpirun", "cmake")),
)

_PREFIX_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "share", "include", "etc")

#: Too much lies below these for them to be a project.
_TOO_WIDE = ("/", "/usr", "/opt", "/home", "/var")


def is_prefix(directory: Path) -> bool:
    marks = (directory / mark for mark in _PREFIX_MARKS)
    return directory == Path("/usr/local") or any(map(os.path.exists, marks))


def is_installed(path: str) -> bool:
    above = (Path(path), *Path(path).parents)
    return any(each.name in _PREFIX_PARTS and is_prefix(each.parent) for each in above)


def _above_with(path: str, name: str) -> list[Path]:
    return [each for each in (Path(path), *Path(path).parents) if os.path.exists(each / name)]


def repository_of(directory: str) -> Path | None:
    return next(iter(_above_with(directory, ".git")), None)


@dataclass(frozen=True)
class Project:
    directories: frozenset[str] = frozenset()

    @classmethod
    def at(cls, root: str) -> Self:
        """The repository that holds this directory, or else the directory."""
        return cls().including(root, repository_of(root) or root)

    def including(self, *directories: str | Path) -> Self:
        both = {form(each) for each in directories for form in (os.path.abspath, os.path.realpath)}
        return type(self)(self.directories | both.difference(_TOO_WIDE))

    def around(self, path: str) -> Self:
        """With the build that a suite's program or directory belongs to, wherever that is."""
        if is_installed(path):
            return self
        here = Path(path) if os.path.isdir(path) else Path(path).parent
        beside = here.parent / "lib", here.parent / "lib64", Path(path).resolve().parent
        near = beside if os.path.isfile(path) else ()
        return self.including(here, *near, *_above_with(path, "CMakeCache.txt"))

    def holds(self, path: str) -> bool:
        above = map(str, (Path(path), *Path(path).parents))
        return not self.directories.isdisjoint(above) and not is_installed(path)


@dataclass(frozen=True)
class FileState:
    #: The SHA-256 of its content, or None if it cannot be read.
    digest: str | None
    #: Its size, modification time, change time and inode. Empty if it cannot be read.
    signature: tuple[int, ...]
    #: In a listing, the project's own libraries that it loads.
    libraries: Mapping[str, "FileState"] = field(default_factory=dict, compare=False)
    #: The directory and the variables with which it loads those. Its tests may have others, since
    #: the settings can give one tool, or some tests, another build of a library on purpose.
    listed_as: Program | None = field(default=None, compare=False)


def signature_of(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    if stat.S_ISDIR(status.st_mode):  # Its times change whenever a test writes a file.
        return (status.st_ino,)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_state(path: str, known: FileState | None = None) -> FileState:
    """The file is read only if its signature is not that of `known`."""
    signature = signature_of(path)
    if known and known.signature == signature:
        return known
    try:
        with open(path, "rb") as file:
            return FileState(hashlib.file_digest(file, "sha256").hexdigest(), signature)
    except OSError:
        return FileState(None, ())


def with_libraries(files: Mapping[str, FileState]) -> dict[str, FileState]:
    return {**{p: each for state in files.values() for p, each in state.libraries.items()}, **files}


class KnownFiles:
    """Reads a file once, however many threads ask: every program of a build may load it."""

    def __init__(self) -> None:
        self._states: dict[str, FileState] = {}
        self._locks: dict[str, threading.Lock] = {}

    def state(self, path: str, likely: FileState | None = None) -> FileState:
        with self._locks.setdefault(path, threading.Lock()):
            state = self._states[path] = file_state(path, self._states.get(path, likely))
        return state


def files_of(program: Program, tests: Sequence[Test]) -> set[str]:
    return framework(program.kind).files(program, tests)


LIBRARY_PATH = "LD_LIBRARY_PATH"

_FOUND = re.compile(r"^\t(?:\S+ => )?(.*/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


def is_elf(path: str | os.PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False


def loaded_by(path: str, cwd: str, environment: Mapping[str, str]) -> list[str]:
    """As the loader spells them. It only looks them up: none of their code runs."""
    if not is_elf(path):
        return []
    env = {name: environment[name] for name in [LIBRARY_PATH] if name in environment}
    # A program's $ORIGIN is where its links lead, but ldd takes the path as it is.
    command = ["ldd", os.path.realpath(path)]
    try:
        answer = subprocess.run(command, cwd=cwd, env=env, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [os.path.join(cwd, each) for each in _FOUND.findall(os.fsdecode(answer.stdout))]


def own_libraries(
    path: str, cwd: str, environment: Mapping[str, str], project: Project
) -> list[str]:
    """Those in the project or in the program's build, and those that it finds through $ORIGIN."""
    if not is_elf(path) or is_installed(path):
        return []
    project, origin = project.around(path), os.path.dirname(os.path.realpath(path))
    return [
        library
        for spelt in loaded_by(path, cwd, environment)
        if project.holds(library := os.path.normpath(spelt))
        or (spelt.startswith(f"{origin}/") and not is_installed(library))
    ]


def state_with_libraries(
    path: str, program: Program, base: Mapping[str, str], project: Project, known: KnownFiles
) -> FileState:
    """Of a file that this program runs."""
    own = own_libraries(path, program.cwd, program.environment(base), project)
    env = {name: value for name, value in program.env.items() if name == LIBRARY_PATH}
    listed_as = Program("", (path,), program.cwd, env, source=program.source)
    libraries = {each: known.state(each) for each in own}
    return replace(known.state(path), libraries=libraries, listed_as=listed_as)


class Loader:
    """Asks once where a program's libraries are, and each time whether they have changed."""

    def __init__(self, known: KnownFiles) -> None:
        self._known = known
        self._loaded: dict[tuple[str, str, str | None], list[str]] = {}

    def wrong_library(
        self, path: str, cwd: str, environment: Mapping[str, str], wanted: Mapping[str, FileState]
    ) -> str | None:
        """The first of `wanted` that the program would not load here with that content."""
        key = path, cwd, environment.get(LIBRARY_PATH)
        if wanted and key not in self._loaded:
            self._loaded[key] = loaded_by(path, cwd, environment)
        loaded = self._loaded.get(key, ())
        for library, state in wanted.items() if loaded else ():
            namesakes = (e for e in loaded if os.path.basename(e) == os.path.basename(library))
            if all(self._known.state(each, state).digest != state.digest for each in namesakes):
                return library
        return None
