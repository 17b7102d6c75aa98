"""Which pytest suites one process can collect, with the node ids that each has alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cudasan_batch.workers.model.test import Program

_ALWAYS_ROOTS = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "setup.py")
_MAYBE_ROOTS = ("pyproject.toml", "tox.ini", "setup.cfg")
_SECTION = re.compile(rb"^\[(tool[.:])?pytest[.\]]", re.MULTILINE)
_HOOK = re.compile(rb"\bpytest_\w")


def paths_of(program: Program) -> list[Path]:
    files = (target.partition("::")[0] for target in program.targets)
    return [Path(os.path.abspath(os.path.join(program.cwd, file))) for file in files]


def _holds(file: Path, pattern: re.Pattern[bytes]) -> bool:
    return file.is_file() and pattern.search(file.read_bytes()) is not None


def _project(path: Path, cwd: str) -> tuple[Path, ...]:
    """Whatever decides pytest's rootdir and settings for this path, and whose hooks run."""
    directory = path if path.is_dir() else path.parent
    above = [directory, *directory.parents]
    names = _ALWAYS_ROOTS + _MAYBE_ROOTS
    deciding = [each / name for each in above for name in names if (each / name).is_file()]
    if not any(file.name in _ALWAYS_ROOTS or _holds(file, _SECTION) for file in deciding):
        shared = os.path.commonpath([cwd, directory])
        deciding.append(directory if shared == "/" else Path(shared))
    # A hook in any conftest.py that is loaded can deselect or rename every test of the process.
    conftests = [*(each / "conftest.py" for each in above), *sorted(path.glob("*/**/conftest.py"))]
    return (*deciding, *(file for file in conftests if _holds(file, _HOOK)))


def _import_root(directory: Path) -> Path:
    """What pytest puts on sys.path to import a file in this directory."""
    above = (directory, *directory.parents)
    return next((each for each in above if not (each / "__init__.py").exists()), directory)


def _modules(paths: Iterable[Path]) -> set[Path]:
    """The top-level modules and packages that collecting these paths makes importable."""
    directories = {
        file.parent for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])
    }
    return {
        module
        for root in set(map(_import_root, directories))
        for module in [*root.glob("*.py"), *(file.parent for file in root.glob("*/__init__.py"))]
        if module.name != "conftest.py"
    }


@dataclass
class _Bundle:
    members: list[int] = field(default_factory=list)
    paths: set[Path] = field(default_factory=set)
    #: The paths, and every directory above them.
    covered: set[Path] = field(default_factory=set)
    modules: dict[str, Path] = field(default_factory=dict)

    def admits(self, paths: list[Path], modules: set[Path]) -> bool:
        """Each file must belong to one suite, and each module's name to one file."""
        return all(
            path not in self.covered and self.paths.isdisjoint(path.parents) for path in paths
        ) and all(self.modules.get(module.stem, module) == module for module in modules)

    def add(self, index: int, paths: list[Path], modules: set[Path]) -> None:
        self.members.append(index)
        self.paths.update(paths)
        self.covered.update(paths, *(path.parents for path in paths))
        self.modules.update((module.stem, module) for module in modules)


def bundles(programs: Sequence[Program]) -> list[list[int]]:
    alike: dict[object, list[_Bundle]] = defaultdict(list)
    for index, program in enumerate(programs):
        paths = paths_of(program)
        try:
            projects, modules = {_project(path, program.cwd) for path in paths}, _modules(paths)
        except OSError:
            projects, modules = set(), set()
        options = [word for word in program.argv if word not in program.targets]
        how = repr((projects, options, program.cwd, sorted(program.env.items())))
        others = alike[how if len(projects) == 1 else index]
        bundle = next((each for each in others if each.admits(paths, modules)), None)
        if not bundle:
            others.append(bundle := _Bundle())
        bundle.add(index, paths, modules)
    return [bundle.members for same in alike.values() for bundle in same]
