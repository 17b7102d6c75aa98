"""Finds the files that a suite needs, by reading. The submitter may be unable to run it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cudasan_batch.workers.frameworks.arguments import files_run_by, is_python
from cudasan_batch.workers.suites.files import (
    LIBRARY_PATH,
    Project,
    is_elf,
    is_installed,
    is_prefix,
    own_libraries,
)
from cudasan_batch.workers.suites.model import Candidate

_QUOTED = re.compile(r'"((?:[^"\\\n]|\\.)*)"|\'([^\'\n]*)\'|\[(=*)\[(.*?)\]\3\]')

_BARE = re.compile(r"""[^\s"'()<>|&`]+""")

_FIELD = re.compile(r"[^;:=,]+")

#: As in `$here/program` and `$(dirname "$0")/program`.
_AFTER_EXPANSION = re.compile(r"""(?:\$\w+|[)}`])["']?/([\w./+-]+)""")

_SEARCH_PATH = re.compile(r"(?:^|;)(\w*PATH)=(?:path_list_\w+:)?([^;]*)")

_WORKING_DIRECTORY = re.compile(r"""\b(?:WORKING_DIRECTORY|cd)\s+("[^"]*"|'[^']*'|[^\s;&)]+)""")


def words_in(text: str) -> set[str]:
    quoted = (re.sub(r"\\(.)", r"\1", m[1] or m[2] or m[4] or "") for m in _QUOTED.finditer(text))
    return {*quoted, *_BARE.findall(text)} - {""}


def paths_in(words: Iterable[str]) -> set[str]:
    """Each word, and its parts as in `--input=PATH`, `PATH:PATH` and `FILE::NODE`."""
    return {part for word in words for part in (word, *_FIELD.findall(word)) if "\0" not in part}


def beside_script(text: str) -> set[str]:
    return set(_AFTER_EXPANSION.findall(text))


def search_paths(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A variable such as PYTHONPATH, with each of its directories."""
    for word in words:
        for name, value in _SEARCH_PATH.findall(word):
            yield from ((name, each) for each in value.split(":") if each)


def working_directories(text: str) -> set[str]:
    return {each.strip("\"'") for each in _WORKING_DIRECTORY.findall(text)}


_LIBRARY = re.compile(r".*\.so(\.\d+)*")

_LIT_CONFIGURATION = re.compile(r"lit\.(\w+\.)?cfg(\.py)?")

#: In any directory above a test, these decide what pytest collects and how it names it.
_PYTEST_FILES = (
    *("conftest.py", "__init__.py", "setup.py", "setup.cfg", "tox.ini", "pyproject.toml"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
)

_RUNS_DIRECTORIES = re.compile(r"""(?<![\w.-])(pytest|py\.test|(llvm-)?lit(\.py)?)["'\s)]""")

_CTEST_FILE = "CTestTestfile.cmake"

_SOURCE_DIRECTORY = re.compile(r"^# Source directory: (.+)$", re.MULTILINE)

_OUTPUT_DIRECTORIES = ("build", "dist", "node_modules", "Output")


@dataclass
class NeededFile:
    required: bool = False
    #: Otherwise it is only sent along, and a node's own is never looked at.
    compared: bool = False
    has_paths: bool = False
    #: None until they have been looked for.
    libraries: set[str] | None = None


def _is_code(path: str) -> bool:
    return path.endswith(".py") or bool(_LIBRARY.fullmatch(path))


def _is_script(path: str) -> bool:
    if path.endswith((".cmake", ".sh")) or _LIT_CONFIGURATION.fullmatch(os.path.basename(path)):
        return True
    with open(path, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") and b"\0" not in start


def children(directory: str) -> list[str]:
    try:
        return [os.path.join(directory, name) for name in sorted(os.listdir(directory))]
    except OSError:
        return []


def _below(directory: str, everything: bool, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Unless `everything`, without what is hidden, installed or built."""
    if (real := os.path.realpath(directory)) in above:
        return
    for path in children(directory):
        name = os.path.basename(path)
        if not everything and (name.startswith(".") or name == "__pycache__"):
            continue
        if not os.path.isdir(path):
            yield path
        elif everything or not is_prefix(Path(path)):
            inside = _below(path, everything, (*above, real))
            built = name in _OUTPUT_DIRECTORIES or os.path.exists(f"{path}/CMakeCache.txt")
            yield from (f for f in inside if everything or not built or f.endswith(".py"))


@dataclass
class NeededFiles:
    project: Project
    cwd: str
    environment: Mapping[str, str]
    files: dict[str, NeededFile] = field(default_factory=dict)
    directories: set[str] = field(default_factory=set)
    _walked: set[tuple[str, bool]] = field(default_factory=set)

    def add_data(self, path: str) -> None:
        """What the settings declare is sent as it is, wherever it lies."""
        if os.path.isdir(path):
            self.directories.add(path)
        for file in _below(path, everything=True) if os.path.isdir(path) else [path]:
            self._add(file, required=True)

    def add_suite(self, found: Candidate) -> None:
        program = found.program
        if not program.argv:
            return
        self.project = self.project.around(found.origin)
        listing = program.runner.list_command if program.runner else ()
        run = files_run_by(program.argv, program.cwd) | files_run_by(listing, program.cwd)
        for path in map(os.path.normpath, sorted(run)):
            if not is_installed(path):
                self._add_named(path, required=True)
        stated = [f"{name}={value}" for name, value in program.env.items() if value]
        words = [*program.argv, *listing, *stated]
        self._add_mentions({*words, *words_in(" ".join(words))}, self.cwd, required=True)
        self._add_working_directories(" ".join(words), self.cwd)
        if os.path.isfile(ctest := os.path.join(found.origin, _CTEST_FILE)):
            self._add_named(ctest, required=True)
            return
        targets = (os.path.join(self.cwd, each.partition("::")[0]) for each in program.targets)
        for path in {found.origin, *map(os.path.normpath, targets)} - run:
            if not is_installed(path):
                self._add_tests(path, required=True)
        if is_python(program.argv):
            self._add_importable(self.cwd)

    def _add(self, path: str, required: bool, compared: bool = False) -> NeededFile | None:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        need = self.files.setdefault(path, NeededFile())
        need.required |= required
        need.compared |= required or compared or _is_code(path)
        loads = _LIBRARY.fullmatch(path) or os.access(path, os.X_OK)
        if need.libraries is None and loads and is_elf(path):
            need.libraries = set(own_libraries(path, self.cwd, self.environment, self.project))
        for library in need.libraries or ():
            # The loader has listed what they load in turn.
            loaded = self.files.setdefault(library, NeededFile(compared=True, libraries=set()))
            loaded.compared, loaded.required = True, loaded.required or required
        return need

    def _add_named(self, path: str, required: bool) -> set[str]:
        """A file that may be run, with what it names in turn. Returns the libraries of all that."""
        if not (need := self._add(path, required)):
            return set()
        if not need.has_paths and _is_script(path):
            need.has_paths = need.compared = True
            need.libraries = self._add_script(path, required)
        if path.endswith(".py") and (path, False) not in self._walked:
            self._walked.add((path, False))
            self._add_python(os.path.dirname(path))
        return need.libraries or set()

    def _add_script(self, path: str, required: bool) -> set[str]:
        text, (directory, name) = os.fsdecode(Path(path).read_bytes()), os.path.split(path)
        cwd = directory if name.endswith(".cmake") else self.cwd
        if name == _CTEST_FILE:
            self.project = self.project.including(*_SOURCE_DIRECTORY.findall(text))
            self.directories.add(directory)
            for inner in re.findall(r'^subdirs\("?(.*?)"?\)', text, re.MULTILINE):
                self._add_named(os.path.normpath(Path(directory, inner, name)), required)
        text = re.sub(r'(?m)^\s*#(?!!).*|_BACKTRACE_TRIPLES "[^"]*"', "", text)
        libraries = self._add_mentions(words_in(text), cwd, required)
        libraries |= self._add_mentions(beside_script(text), directory, required)
        self._add_working_directories(text, cwd)
        for command in text.split("add_test(" if name.endswith(".cmake") else "\n"):
            if _RUNS_DIRECTORIES.search(f"{command}\n") or _LIT_CONFIGURATION.fullmatch(name):
                for tests in filter(os.path.isdir, self._own(words_in(command), cwd)):
                    self._add_tests(tests, required=False)
        return libraries

    def _own(self, words: Iterable[str], cwd: str) -> list[str]:
        paths = {os.path.normpath(os.path.join(cwd, each)) for each in paths_in(words)}
        return sorted(path for path in paths if os.path.exists(path) and self.project.holds(path))

    def _add_working_directories(self, text: str, cwd: str) -> None:
        named = self._own(working_directories(text), cwd)
        self.directories.update(filter(os.path.isdir, named))

    def _add_mentions(self, words: set[str], cwd: str, required: bool) -> set[str]:
        """A file that is not a program may be an output, so no node has to have it."""
        libraries: set[str] = set()
        for path in filter(os.path.isfile, self._own(words, cwd)):
            libraries |= self._add_named(path, required and os.access(path, os.X_OK))
        for variable, entry in set(search_paths(words)):
            for directory in filter(os.path.isdir, self._own([entry], cwd)):
                self._add_searched(variable, directory)
        return libraries

    def _add_searched(self, variable: str, directory: str) -> None:
        if variable == "PYTHONPATH":
            self._add_importable(directory)
        for path in children(directory):
            library = variable == LIBRARY_PATH and _LIBRARY.fullmatch(path)
            if library or (variable == "PATH" and os.access(path, os.X_OK)):
                self._add(path, required=False, compared=True)

    def _add_tests(self, path: str, required: bool) -> None:
        """A file of tests comes with its directory, unless that is all of the project."""
        directory = path if os.path.isdir(path) else os.path.dirname(path)
        self._add(path, required)
        if directory == path or not Path(self.cwd).is_relative_to(directory):
            self._add_directory(directory, required and directory == path)
        self._add_python(directory)

    def _add_directory(self, directory: str, required: bool) -> None:
        if (directory, required) in self._walked:
            return
        self._walked.add((directory, required))
        for path in _below(directory, everything=False):
            name = os.path.basename(path)
            if _LIT_CONFIGURATION.fullmatch(name):
                self._add_named(path, required)
            else:
                self._add(path, required and bool(re.fullmatch(r"test_.*\.py|.*_test\.py", name)))

    def _add_python(self, directory: str) -> None:
        """What Python and pytest would find from there."""
        above = [Path(directory), *Path(directory).parents]
        for each in above:
            for name in _PYTEST_FILES:
                self._add(str(each / name), required=False, compared=True)
        outside_packages = next(each for each in above if not os.path.exists(each / "__init__.py"))
        roots = (each for each in above if any(str(each / n) in self.files for n in _PYTEST_FILES))
        for each in {outside_packages, *roots}:
            self._add_importable(str(each))
            self._add_importable(str(each / "src"))

    def _add_importable(self, directory: str) -> None:
        for path in children(directory) if self.project.holds(directory) else []:
            if os.path.exists(os.path.join(path, "__init__.py")):
                self._add_directory(path, required=False)
            elif _is_code(path):
                self._add(path, required=False)
