"""Tells the untracked files that a build may have used from those that it made."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from cudasan_batch.orchestrator.git import Git

_SOURCE_ENDINGS = frozenset(
    {
        *(".cu", ".cuh", ".ptx"),
        *(".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx", ".inl", ".ipp", ".tpp"),
        *(".py", ".pyx", ".pxd"),
        *(".cuf", ".f90", ".jl", ".rs"),
    }
)

#: The names of directories that builds, installers and caches fill.
_OUTPUT_DIRECTORIES = (
    *(".*", "build", "build[-_.]*", "_build", "_skbuild", "dist", "target", "CMakeFiles", "_deps"),
    *("site-packages", "node_modules", "torchinductor_*", "torch_compile_debug"),
)

#: A directory of any name that holds one of these is a build, an environment or a cache.
_OUTPUT_MARKERS = ("CMakeCache.txt", "build.ninja", "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def untracked_sources(git: Git) -> list[str]:
    """Return the source files that git neither tracks nor ignores, from the repository's root."""
    root = git.root()
    if not root:
        return []

    @cache
    def is_output(directory: Path) -> bool:
        if any(fnmatchcase(directory.name, glob) for glob in _OUTPUT_DIRECTORIES):
            return True
        return any(Path(root, directory, marker).exists() for marker in _OUTPUT_MARKERS)

    def is_source(path: Path) -> bool:
        below_root = path.parents[:-1]
        return path.suffix.lower() in _SOURCE_ENDINGS and not any(map(is_output, below_root))

    return [name for name in Git(root).untracked_files() if is_source(Path(name))]
