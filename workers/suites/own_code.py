"""Tells which of the libraries and modules that a process loaded are of the project's build."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook.cudasan_installed import (
    local_origin_of,
    package_directory_of,
)

from .files import Project, is_installed, repository_of

#: Tests compile into these directories, which may still hold what an earlier sweep left there.
_CACHE_NAMES = frozenset({"torch_extensions", ".triton"})
_CACHE_VARIABLES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def project_of(program: Program, files: Iterable[str]) -> Project:
    """Return the project of a program that runs these files."""
    project = Project.at(program.cwd)
    one_in_each_directory = {os.path.dirname(path): path for path in files}
    for directory, path in one_in_each_directory.items():
        if not is_installed(path):
            project = project.around(path).including(repository_of(directory) or directory)
    return project


def jit_caches(cwd: str, environment: Mapping[str, str]) -> Project:
    stated = [environment[name] for name in _CACHE_VARIABLES if environment.get(name)]
    return Project().including(*(os.path.join(cwd, directory) for directory in stated))


def is_own_code(path: str, project: Project, caches: Project) -> bool:
    if package_directory_of(path):
        origin = local_origin_of(path)
        return origin is not None and project.holds(unquote(urlsplit(origin).path))
    is_cached = caches.holds(path) or not _CACHE_NAMES.isdisjoint(Path(path).parts)
    return project.holds(path) and not is_cached
