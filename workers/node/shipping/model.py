"""What the submitter has, as it is described to a node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cudasan_batch.workers.suites.files import FileState


class ShippingError(Exception):
    """A node cannot have the suites. The message says why."""


@dataclass(frozen=True)
class File:
    state: FileState
    executable: bool = False
    #: A node that lacks a required file gets copies. Any other file may be missing, but not differ.
    required: bool = False
    #: Whether it is a script, whose copy must name the other copies.
    has_paths: bool = False
    #: The project's own libraries that it loads, or that the programs that it starts load.
    libraries: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return self.state.digest or ""

    @property
    def size(self) -> int:
        return self.state.signature[0]

    @property
    def modified_ns(self) -> int:
        return self.state.signature[1]


def libraries_of(file: File, files: Mapping[str, File]) -> dict[str, FileState]:
    return {library: files[library].state for library in file.libraries if library in files}


@dataclass(frozen=True)
class Manifest:
    """The files of some sources. A node runs either its own files or copies, never a mix."""

    sources: frozenset[int]
    #: The files by their paths on the submitter. A link is described as the file it leads to.
    files: Mapping[str, File]
    #: The directories that must exist, such as working directories.
    directories: frozenset[str]
    cwd: str
    #: LD_LIBRARY_PATH, if the settings state it.
    loader_variables: Mapping[str, str]

    @property
    def libraries(self) -> set[str]:
        return {library for file in self.files.values() for library in file.libraries}


@dataclass(frozen=True)
class CacheSettings:
    #: The cache's directory on the node, or None for the default.
    directory: str | None
    #: The most bytes that the cache keeps.
    limit: float


@dataclass(frozen=True)
class Shipment:
    #: All of a sweep's workers on one node get the same name, and so share the copies.
    name: str
    manifests: tuple[Manifest, ...]
    cache: CacheSettings
    #: What `~` means to the submitter.
    home: str

    @property
    def files(self) -> dict[str, File]:
        """The files of all manifests. Of two entries for one path, the more demanding counts."""
        entries = [entry for manifest in self.manifests for entry in manifest.files.items()]
        return dict(sorted(entries, key=_most_demanding_last))

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each content, by its digest."""
        return {file.digest: file.size for file in self.files.values()}


def _most_demanding_last(entry: tuple[str, File]) -> tuple[bool, bool]:
    _, file = entry
    return file.has_paths, file.required


class FileChunk(NamedTuple):
    """A piece of a file that is sent in one call."""

    digest: str
    offset: int
    size: int
