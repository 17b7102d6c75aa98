"""Finds the files that a suite needs. It only reads: the submitter may be unable to run them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cudasan_batch.workers.frameworks.script_files import scripts_in
from cudasan_batch.workers.frameworks.scripts import SCRIPT
from cudasan_batch.workers.python.programs import files_run_by, is_python
from cudasan_batch.workers.suites.files import (
    LIBRARY_PATH,
    Project,
    is_elf,
    is_installed,
    is_prefix,
    own_libraries,
)
from cudasan_batch.workers.suites.model import Candidate

#: This matches "double quotes", 'single quotes' and CMake's [=[brackets]=].
_QUOTED = re.compile(
    r'"(?P<double>(?:[^"\\\n]|\\.)*)"'
    r"|'(?P<single>[^'\n]*)'"
    r"|\[(?P<equals>=*)\[(?P<bracketed>.*?)\](?P=equals)\]"
)
_ESCAPE = re.compile(r"\\(.)")
_UNQUOTED = re.compile(r"""[^\s"'()<>|&`]+""")

#: This matches the pieces of words such as `--input=PATH`, `PATH:PATH` and `FILE::TEST`.
_PIECE_OF_WORD = re.compile(r"[^;:=,]+")

#: This finds `program` in `$here/program` and in `$(dirname "$0")/program`.
_PATH_AFTER_EXPANSION = re.compile(r"""(?:\$\w+|[)}`])["']?/([\w./+-]+)""")

#: This finds the name and value of a variable such as PYTHONPATH, also as CTest modifies it.
_SEARCH_PATH = re.compile(r"(?:^|;)(\w*PATH)=(?:path_list_\w+:)?([^;]*)")

_WORKING_DIRECTORY = re.compile(r"""\b(?:WORKING_DIRECTORY|cd)\s+("[^"]*"|'[^']*'|[^\s;&)]+)""")

#: Comments and CMake's backtraces name files that no test needs.
_COMMENT_OR_BACKTRACE = re.compile(r'^\s*#(?!!).*|_BACKTRACE_TRIPLES "[^"]*"', re.MULTILINE)

#: These runners are given whole directories of tests.
_DIRECTORY_RUNNER = re.compile(r"""(?<![\w.-])(pytest|py\.test|(llvm-)?lit(\.py)?)["'\s)]""")

_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_LIT_CONFIGURATION = re.compile(r"lit\.(\w+\.)?cfg(\.py)?")
_PYTHON_TEST = re.compile(r"test_.*\.py|.*_test\.py")

#: In any directory above a test, these decide what pytest collects and how it names it.
_PYTEST_FILES = (
    "conftest.py",
    "__init__.py",
    "setup.py",
    "setup.cfg",
    "tox.ini",
    "pyproject.toml",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
)

_CTEST_FILE = "CTestTestfile.cmake"
_CTEST_SOURCE_DIRECTORY = re.compile(r"^# Source directory: (.+)$", re.MULTILINE)
_CTEST_SUBDIRECTORY = re.compile(r'^subdirs\("?(.*?)"?\)', re.MULTILINE)

_OUTPUT_DIRECTORIES = ("build", "dist", "node_modules", "Output")


def words_in(text: str) -> set[str]:
    """Return whatever may be a word in a shell or CMake script. Some of it will not be one."""
    words = set(_UNQUOTED.findall(text))
    for match in _QUOTED.finditer(text):
        if quoted := match["double"] or match["single"] or match["bracketed"]:
            words.add(_ESCAPE.sub(r"\1", quoted))
    return words


def _possible_paths(words: Iterable[str]) -> set[str]:
    pieces = {piece for word in words for piece in (word, *_PIECE_OF_WORD.findall(word))}
    return {piece for piece in pieces if "\0" not in piece}


def _search_path_entries(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each variable such as PYTHONPATH that the words set, with each of its directories."""
    for word in words:
        for variable, value in _SEARCH_PATH.findall(word):
            yield from ((variable, entry) for entry in value.split(":") if entry)


def _is_library(path: str) -> bool:
    return bool(_LIBRARY.fullmatch(path))


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK)


def _is_code(path: str) -> bool:
    return path.endswith(".py") or _is_library(path)


def _is_lit_configuration(path: str) -> bool:
    return bool(_LIT_CONFIGURATION.fullmatch(os.path.basename(path)))


def _is_script(path: str) -> bool:
    if path.endswith((".cmake", ".sh")) or _is_lit_configuration(path):
        return True
    with open(path, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") and b"\0" not in start


def _is_package(directory: str | Path) -> bool:
    return os.path.exists(os.path.join(directory, "__init__.py"))


def _is_build_output(directory: str) -> bool:
    named_so = os.path.basename(directory) in _OUTPUT_DIRECTORIES
    return named_so or os.path.exists(os.path.join(directory, "CMakeCache.txt"))


def children(directory: str) -> list[str]:
    """Return the paths in a directory, or none if it is no directory or cannot be read."""
    try:
        return [os.path.join(directory, name) for name in sorted(os.listdir(directory))]
    except OSError:
        return []


def _files_below(directory: str, *, everything: bool, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Walk a directory and follow its links. `above` keeps a circle of links from being followed.

    Unless `everything` is wanted, this leaves out hidden files, installed environments, and all of
    a build directory but its Python files.
    """
    real_path = os.path.realpath(directory)
    if real_path in above:
        return
    for path in children(directory):
        name = os.path.basename(path)
        if not everything and (name.startswith(".") or name == "__pycache__"):
            continue
        if not os.path.isdir(path):
            yield path
        elif everything or not is_prefix(Path(path)):
            files = _files_below(path, everything=everything, above=(*above, real_path))
            if not everything and _is_build_output(path):
                files = (file for file in files if file.endswith(".py"))
            yield from files


@dataclass
class Dependency:
    """What is known of one file that a suite may need."""

    #: Whether a node that lacks it gets copies.
    required: bool = False
    #: Whether a node with other content in it gets copies. Any other file is only sent along.
    compared: bool = False
    #: Whether it is a script, whose copy must name the other copies.
    has_paths: bool = False
    #: The project's libraries that it loads, or None until they have been looked for.
    libraries: set[str] | None = None


class Dependencies:
    """Gathers the files and directories that one source needs."""

    def __init__(self, project: Project, cwd: str, environment: Mapping[str, str]) -> None:
        self.cwd = cwd
        self.files: dict[str, Dependency] = {}
        self.directories: set[str] = set()
        self._project = project
        self._environment = environment
        self._python_files_seen: set[str] = set()
        #: Each directory that has been walked, and whether its tests were required then.
        self._walked: set[tuple[str, bool]] = set()

    def add_data(self, path: str) -> None:
        """Add what the settings declare. It is sent as it is, wherever it lies."""
        if not os.path.isdir(path):
            self._add(path, required=True)
            return
        self.directories.add(path)
        for file in _files_below(path, everything=True):
            self._add(file, required=True)

    def add_suite(self, suite: Candidate) -> None:
        program = suite.program
        self._project = self._project.around(suite.origin)
        list_command = program.runner.list_command if program.runner else ()
        files_run = files_run_by(program.argv, program.cwd)
        files_run = files_run | files_run_by(list_command, program.cwd)
        if program.kind == SCRIPT:
            files_run.update(map(str, scripts_in(Path(suite.origin))))
        for file in sorted(files_run):
            path = os.path.normpath(file)
            if not is_installed(path):
                self._add_runnable(path, required=True)

        variables = [f"{name}={value}" for name, value in program.env.items() if value]
        words = [*program.argv, *list_command, *variables]
        command = " ".join(words)
        self._add_mentioned({*words, *words_in(command)}, self.cwd, required=True)
        self._add_working_directories(command, self.cwd)

        ctest_file = os.path.join(suite.origin, _CTEST_FILE)
        if os.path.isfile(ctest_file):
            self._add_runnable(ctest_file, required=True)
            return
        test_paths = {suite.origin}
        for target in program.targets:
            file, _, _ = target.partition("::")
            test_paths.add(os.path.normpath(os.path.join(self.cwd, file)))
        for path in test_paths - files_run:
            if not is_installed(path):
                self._add_tests(path, required=True)
        if is_python(program.argv):
            self._add_importable(self.cwd)

    def _add(self, path: str, *, required: bool, compared: bool = False) -> Dependency | None:
        """Add one file with the libraries that it loads. Returns None if it cannot be read."""
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        dependency = self.files.setdefault(path, Dependency())
        dependency.required |= required
        dependency.compared |= required or compared or _is_code(path)
        may_load_libraries = _is_library(path) or _is_executable(path)
        if dependency.libraries is None and may_load_libraries and is_elf(path):
            libraries = own_libraries(path, self.cwd, self._environment, self._project)
            dependency.libraries = set(libraries)
        for library in dependency.libraries or ():
            # The loader has already listed what the libraries load in turn.
            loaded = self.files.setdefault(library, Dependency(libraries=set()))
            loaded.compared = True
            loaded.required |= required
        return dependency

    def _add_runnable(self, path: str, *, required: bool) -> set[str]:
        """Add a file that may be run, and what it names. Returns the libraries of all of these."""
        dependency = self._add(path, required=required)
        if not dependency:
            return set()
        if not dependency.has_paths and _is_script(path):
            # These are set first, since scripts may name each other.
            dependency.has_paths = True
            dependency.compared = True
            dependency.libraries = self._read_script(path, required=required)
        if path.endswith(".py") and path not in self._python_files_seen:
            self._python_files_seen.add(path)
            self._add_python_project(os.path.dirname(path))
        return dependency.libraries or set()

    def _read_script(self, path: str, *, required: bool) -> set[str]:
        """Add what a script names, and return the libraries of all that."""
        text = os.fsdecode(Path(path).read_bytes())
        directory, name = os.path.split(path)
        is_cmake = name.endswith(".cmake")
        cwd = directory if is_cmake else self.cwd
        if name == _CTEST_FILE:
            self._add_ctest_directory(directory, text, required=required)
        text = _COMMENT_OR_BACKTRACE.sub("", text)
        libraries = self._add_mentioned(words_in(text), cwd, required=required)
        beside_script = set(_PATH_AFTER_EXPANSION.findall(text))
        libraries |= self._add_mentioned(beside_script, directory, required=required)
        self._add_working_directories(text, cwd)
        for command in text.split("add_test(" if is_cmake else "\n"):
            if _DIRECTORY_RUNNER.search(f"{command}\n") or _is_lit_configuration(path):
                for tests in self._project_directories(words_in(command), cwd):
                    self._add_tests(tests, required=False)
        return libraries

    def _add_ctest_directory(self, directory: str, text: str, *, required: bool) -> None:
        """Add a build directory and those below it, given its CTestTestfile.cmake as `text`."""
        self._project = self._project.including(*_CTEST_SOURCE_DIRECTORY.findall(text))
        self.directories.add(directory)
        for subdirectory in _CTEST_SUBDIRECTORY.findall(text):
            ctest_file = os.path.normpath(os.path.join(directory, subdirectory, _CTEST_FILE))
            self._add_runnable(ctest_file, required=required)

    def _project_paths(self, words: Iterable[str], cwd: str) -> list[str]:
        """Return the paths in these words that exist and belong to the project."""
        paths = {os.path.normpath(os.path.join(cwd, each)) for each in _possible_paths(words)}
        return sorted(path for path in paths if os.path.exists(path) and self._project.holds(path))

    def _project_directories(self, words: Iterable[str], cwd: str) -> list[str]:
        return [path for path in self._project_paths(words, cwd) if os.path.isdir(path)]

    def _add_working_directories(self, text: str, cwd: str) -> None:
        named = {each.strip("\"'") for each in _WORKING_DIRECTORY.findall(text)}
        self.directories.update(self._project_directories(named, cwd))

    def _add_mentioned(self, words: set[str], cwd: str, *, required: bool) -> set[str]:
        """Add the project's files that these words name, and return their libraries."""
        libraries: set[str] = set()
        for path in self._project_paths(words, cwd):
            if os.path.isfile(path):
                # A file that is not a program may be an output, so no node has to have it.
                libraries |= self._add_runnable(path, required=required and _is_executable(path))
        for variable, entry in set(_search_path_entries(words)):
            for directory in self._project_directories([entry], cwd):
                self._add_searched(variable, directory)
        return libraries

    def _add_searched(self, variable: str, directory: str) -> None:
        """Add what a variable such as PATH can find in one of its directories."""
        if variable == "PYTHONPATH":
            self._add_importable(directory)
        for path in children(directory):
            found_as_library = variable == LIBRARY_PATH and _is_library(path)
            found_as_program = variable == "PATH" and _is_executable(path)
            if found_as_library or found_as_program:
                self._add(path, required=False, compared=True)

    def _add_tests(self, path: str, *, required: bool) -> None:
        """Add a directory of tests, or a file of tests with the directory that it is in."""
        if os.path.isdir(path):
            directory = path
            self._add_directory(directory, required=required)
        else:
            directory = os.path.dirname(path)
            self._add(path, required=required)
            is_whole_project = Path(self.cwd).is_relative_to(directory)
            if not is_whole_project:
                self._add_directory(directory, required=False)
        self._add_python_project(directory)

    def _add_directory(self, directory: str, *, required: bool) -> None:
        """Add a directory's files. Only its tests and lit's configuration can be `required`."""
        if (directory, required) in self._walked:
            return
        self._walked.add((directory, required))
        for path in _files_below(directory, everything=False):
            if _is_lit_configuration(path):
                self._add_runnable(path, required=required)
            else:
                is_test = bool(_PYTHON_TEST.fullmatch(os.path.basename(path)))
                self._add(path, required=required and is_test)

    def _add_python_project(self, directory: str) -> None:
        """Add the settings and the modules that Python and pytest would find from a directory."""
        upwards = [Path(directory), *Path(directory).parents]
        first_outside_packages = next(each for each in upwards if not _is_package(each))
        roots = {first_outside_packages}
        for each in upwards:
            for name in _PYTEST_FILES:
                if self._add(str(each / name), required=False, compared=True):
                    roots.add(each)
        for root in roots:
            self._add_importable(str(root))
            self._add_importable(str(root / "src"))

    def _add_importable(self, directory: str) -> None:
        """Add the packages and modules that lie directly in a directory of the project."""
        if not self._project.holds(directory):
            return
        for path in children(directory):
            if _is_package(path):
                self._add_directory(path, required=False)
            elif _is_code(path):
                self._add(path, required=False)
