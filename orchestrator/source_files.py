"""Tells which files are source code, and which untracked ones a build may have used."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from cudasan_batch.orchestrator.git import Git

COMPILED_ENDINGS = (".cu", ".c", ".cc", ".cpp", ".cxx")
HEADER_ENDINGS = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".ipp", ".tpp")
_OTHER_ENDINGS = (".ptx", ".py", ".pyx", ".pxd", ".cuf", ".f90", ".jl", ".rs")
SOURCE_ENDINGS = (*COMPILED_ENDINGS, *HEADER_ENDINGS, *_OTHER_ENDINGS)

#: The names of directories that builds, installers and caches fill.
_OUTPUT_DIRECTORIES = (
    *(".*", "build", "build[-_.]*", "_build", "_skbuild", "dist", "target", "CMakeFiles", "_deps"),
    *("site-packages", "node_modules", "torchinductor_*", "torch_compile_debug"),
)

#: A directory of any name that holds one of these is a build, an environment or a cache.
_OUTPUT_MARKERS = ("CMakeCache.txt", "build.ninja", "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def is_source_file(path: str) -> bool:
    return path.lower().endswith(SOURCE_ENDINGS)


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

    def was_generated(path: str) -> bool:
        below_root = Path(path).parents[:-1]
        return any(map(is_output, below_root))

    sources = filter(is_source_file, Git(root).untracked_files())
    return [path for path in sources if not was_generated(path)]
