"""Which pytest suites one process can collect, with the node ids that each would have alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cudasan_batch.workers.model.test import Program

#: Each of these files makes its directory pytest's rootdir.
_ALWAYS_ROOTS = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "setup.py")
#: Each of these does so if it has a section for pytest.
_MAYBE_ROOTS = ("pyproject.toml", "tox.ini", "setup.cfg")
_SECTION = re.compile(rb"^\[(tool[.:])?pytest[.\]]", re.MULTILINE)
_HOOK = re.compile(rb"\bpytest_\w")


@dataclass
class _Bundle:
    #: The indices of its programs.
    members: list[int] = field(default_factory=list)
    paths: set[Path] = field(default_factory=set)
    #: Every directory above one of the paths.
    parents: set[Path] = field(default_factory=set)
    #: The file or package that each importable name stands for.
    modules: dict[str, Path] = field(default_factory=dict)

    def admits(self, paths: Sequence[Path], modules: set[Path]) -> bool:
        """Tell whether each file would belong to one suite, and each module's name to one file."""
        if any(self._overlaps(path) for path in paths):
            return False
        return all(self.modules.get(module.stem, module) == module for module in modules)

    def _overlaps(self, path: Path) -> bool:
        is_inside_another = not self.paths.isdisjoint(path.parents)
        return path in self.paths or path in self.parents or is_inside_another

    def add(self, index: int, paths: Sequence[Path], modules: set[Path]) -> None:
        self.members.append(index)
        self.paths.update(paths)
        self.parents.update(parent for path in paths for parent in path.parents)
        self.modules.update({module.stem: module for module in modules})


def bundles(programs: Sequence[Program]) -> list[list[int]]:
    """Divide the indices of the programs into sets that one process can collect."""
    alone: list[list[int]] = []
    by_setup: dict[str, list[_Bundle]] = defaultdict(list)
    for index, program in enumerate(programs):
        paths = paths_of(program)
        try:
            projects = {_project_of(path, program.cwd) for path in paths}
            modules = _importable_modules(paths)
        except OSError:
            alone.append([index])
            continue
        if len(projects) != 1:
            alone.append([index])
            continue
        variables = sorted(program.env.items())
        command = (*program.launcher, *program.without_targets())
        alike = by_setup[repr((projects, command, program.cwd, variables))]
        bundle = next((each for each in alike if each.admits(paths, modules)), None)
        if bundle is None:
            bundle = _Bundle()
            alike.append(bundle)
        bundle.add(index, paths, modules)
    return alone + [bundle.members for alike in by_setup.values() for bundle in alike]


def paths_of(program: Program) -> list[Path]:
    """Return the absolute path of the file or directory in each of a program's targets."""
    files = [target.partition("::")[0] for target in program.targets]
    return [Path(os.path.abspath(os.path.join(program.cwd, file))) for file in files]


def _holds(file: Path, pattern: re.Pattern[bytes]) -> bool:
    return file.is_file() and pattern.search(file.read_bytes()) is not None


def _project_of(path: Path, cwd: str) -> tuple[Path, ...]:
    """Return the paths that decide pytest's rootdir, settings and hooks for this path."""
    directory = path if path.is_dir() else path.parent
    above = [directory, *directory.parents]
    possible = [each / name for each in above for name in _ALWAYS_ROOTS + _MAYBE_ROOTS]
    deciding = [file for file in possible if file.is_file()]
    has_root = any(file.name in _ALWAYS_ROOTS or _holds(file, _SECTION) for file in deciding)
    if not has_root:
        # pytest then takes the directory that the path shares with the working directory.
        shared = os.path.commonpath([cwd, directory])
        deciding.append(directory if shared == "/" else Path(shared))
    # A hook in any conftest.py that is loaded can deselect or rename every test of the process.
    conftests = [each / "conftest.py" for each in above]
    conftests += sorted(path.glob("*/**/conftest.py"))
    deciding += [file for file in conftests if _holds(file, _HOOK)]
    return tuple(deciding)


def _import_root(directory: Path) -> Path:
    """Return what pytest puts on sys.path to import a file in this directory."""
    for each in (directory, *directory.parents):
        if not (each / "__init__.py").exists():
            return each
    return directory


def _importable_modules(paths: Iterable[Path]) -> set[Path]:
    """Return the top-level modules and packages that collecting these paths makes importable."""
    directories: set[Path] = set()
    for path in paths:
        files = path.rglob("*.py") if path.is_dir() else [path]
        directories.update(file.parent for file in files)
    modules: set[Path] = set()
    for root in {_import_root(directory) for directory in directories}:
        modules.update(root.glob("*.py"))
        modules.update(file.parent for file in root.glob("*/__init__.py"))
    return {module for module in modules if module.name != "conftest.py"}
