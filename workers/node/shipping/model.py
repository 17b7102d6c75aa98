"""What the submitter has, as it is described to a node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cudasan_batch.workers.suites.files import FileState


class ShippingError(Exception):
    """Why a node cannot have the suites."""


@dataclass(frozen=True)
class File:
    state: FileState
    executable: bool = False
    #: A node without it gets copies. Of the other files, it is enough that none differs.
    required: bool = False
    #: Whether it is a script, whose copy must name the other copies.
    has_paths: bool = False
    #: The project's own, which it loads or which the programs that it starts load.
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
    """The files of some sources. A node runs either its own or copies, never some of each."""

    sources: frozenset[int]
    #: By the submitter's path. Links have been followed.
    files: Mapping[str, File]
    #: Those that must exist, such as working directories.
    directories: frozenset[str]
    cwd: str
    #: LD_LIBRARY_PATH, if the settings state it.
    loader_variables: Mapping[str, str]


@dataclass(frozen=True)
class CacheSettings:
    #: On the node. None is its default.
    directory: str | None
    limit: float


@dataclass(frozen=True)
class Shipment:
    #: The same for all of a sweep's workers on one node, which share the copies.
    name: str
    manifests: tuple[Manifest, ...]
    cache: CacheSettings
    #: What `~` means to the submitter.
    home: str

    @property
    def files(self) -> dict[str, File]:
        every = [each for manifest in self.manifests for each in manifest.files.items()]
        return dict(sorted(every, key=lambda each: (each[1].has_paths, each[1].required)))


class FileChunk(NamedTuple):
    """Of a file, as it is sent."""

    digest: str
    offset: int
    size: int
