"""Describes the submitter's files for each set of sources that must stay together."""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

from cudasan_batch.workers.frameworks.base import LISTING_THREADS
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.suites.files import (
    LIBRARY_PATH,
    KnownFiles,
    Project,
    is_installed,
    repository_of,
    signature_of,
)
from cudasan_batch.workers.suites.model import Candidate, Source
from cudasan_batch.workers.suites.search import find

from .dependencies import Dependencies, Dependency, children, words_in
from .model import File, Manifest, ShippingError


@dataclass(frozen=True)
class _RelatedSources:
    """Sources that name one suite. Were only some to use copies, it would count as two suites."""

    origins: frozenset[str]
    #: What each of them needs, by the source's index.
    dependencies: Mapping[int, Dependencies]

    @property
    def files(self) -> dict[str, Dependency]:
        """The files of all of them. Of two entries for one path, the more demanding counts."""
        entries = [entry for each in self.dependencies.values() for entry in each.files.items()]
        return dict(sorted(entries, key=_most_demanding_last))

    @property
    def directories(self) -> frozenset[str]:
        return frozenset(path for each in self.dependencies.values() for path in each.directories)


def _most_demanding_last(entry: tuple[str, Dependency]) -> tuple[bool, bool, bool]:
    _, dependency = entry
    return dependency.required, dependency.has_paths, dependency.compared


def paths_matching(root: str, pattern: str) -> list[str]:
    """Return a path itself if it exists, and otherwise what it matches as a glob."""
    pattern = os.path.expanduser(pattern)
    if os.path.exists(os.path.join(root, pattern)):
        found = [pattern]
    else:
        found = glob.glob(pattern, root_dir=root, recursive=True)
    return [os.path.abspath(os.path.join(root, each)) for each in found]


def _cwd_of(source: Source) -> str:
    return os.path.abspath(os.path.join(source.root, os.path.expanduser(source.cwd or ".")))


def _paths_named_by(source: Source, environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the paths in a source's words. `find` is slower, since it reads each program."""
    path = source.path or ""
    for word in source.command or (path, *words_in(path)):
        file, _, _ = word.partition("::")
        yield from paths_matching(source.root, file)
        if "/" not in word and (program := shutil.which(word, path=environment.get("PATH"))):
            yield program


def _check_size(paths: Iterable[str], limit: float) -> None:
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            sizes[os.path.realpath(path)] = os.path.getsize(path)
    total = sum(sizes.values())
    if total > limit:
        largest = max(sizes, key=lambda path: sizes[path])
        raise ShippingError(
            f"their {total / 1e9:.3g} GB are over cache_gb = {limit / 1e9:g},"
            f" and the largest file is {largest}"
        )


class ProjectFiles:
    """The submitter's files, described in three steps that each read more than the last.

    `signatures` tells a shared file system without reading a file. `manifests` tell whether a
    node's own files will do. `complete_manifests` have everything that is to be sent.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        declared: Sequence[Sequence[str]],
        environment: Mapping[str, str],
    ) -> None:
        """`declared` has, for each source, the files and directories that the settings name."""
        self._sources = sources
        self._declared = declared
        self._environment = environment
        self._known = KnownFiles()

    def signatures(self) -> dict[str, tuple[int, ...]]:
        """Return the signatures of what the sources name, and of the files directly inside."""
        paths = {path for declared in self._declared for path in declared}
        for source in self._sources:
            paths.add(_cwd_of(source))
            for named in set(_paths_named_by(source, self._environment)):
                paths.add(named)
                paths.update(path for path in children(named) if os.path.isfile(path))
        return {path: signature_of(path) for path in paths if not is_installed(path)}

    @cached_property
    def manifests(self) -> tuple[Manifest, ...]:
        """The manifests with only the files that decide whether a node needs copies."""
        return tuple(self._manifest(related) for related in self._related_sources)

    def complete_manifests(self, indices: Iterable[int], limit: float) -> tuple[Manifest, ...]:
        """Return these of `manifests` with all their files.

        Raises ShippingError if the files have more than `limit` bytes.
        """
        chosen = sorted(indices)
        paths = {path for index in chosen for path in self._related_sources[index].files}
        _check_size(paths, limit)
        return tuple(self._complete_manifest(index) for index in chosen)

    def _suites_of(self, source: Source) -> list[Candidate]:
        try:
            candidates = find([source], self._environment)
        except NotFound:  # It may be on the nodes alone.
            return []
        return [candidate for candidate in candidates if candidate.program.argv]

    def _dependencies(self, index: int, suites: Iterable[Candidate]) -> Dependencies:
        source = self._sources[index]
        cwd = _cwd_of(source)
        stated = {name: value for name, value in source.env.items() if value is not None}
        dependencies = Dependencies(Project.at(source.root), cwd, {**self._environment, **stated})
        dependencies.directories |= {source.root, cwd} - {"/"}
        for suite in suites:
            dependencies.add_suite(suite)
        for path in self._declared[index]:
            dependencies.add_data(path)
        return dependencies

    @cached_property
    def _related_sources(self) -> list[_RelatedSources]:
        groups: list[_RelatedSources] = []
        for index, source in enumerate(self._sources):
            suites = self._suites_of(source)
            if not suites:
                continue
            origins = frozenset(each.origin for each in suites if not is_installed(each.origin))
            dependencies = {index: self._dependencies(index, suites)}
            overlapping = [group for group in groups if group.origins & origins]
            for group in overlapping:
                groups.remove(group)
                origins |= group.origins
                dependencies = {**group.dependencies, **dependencies}
            groups.append(_RelatedSources(origins, dependencies))
        return groups

    def _describe(self, path: str, dependency: Dependency) -> File:
        return File(
            self._known.state(path),
            executable=os.access(path, os.X_OK),
            required=dependency.required,
            has_paths=dependency.has_paths,
            libraries=tuple(sorted(dependency.libraries or ())),
        )

    def _describe_all(self, dependencies: Mapping[str, Dependency]) -> dict[str, File]:
        """Read these files for their digests. One that cannot be read is left out."""
        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            files = pool.map(self._describe, dependencies.keys(), dependencies.values())
        return {path: file for path, file in zip(dependencies, files, strict=True) if file.digest}

    def _manifest(self, related: _RelatedSources) -> Manifest:
        compared = {path: each for path, each in related.files.items() if each.compared}
        first = min(related.dependencies)
        library_path = self._sources[first].env.get(LIBRARY_PATH)
        return Manifest(
            sources=frozenset(related.dependencies),
            files=self._describe_all(compared),
            directories=related.directories,
            cwd=related.dependencies[first].cwd,
            loader_variables={LIBRARY_PATH: library_path} if library_path else {},
        )

    def _complete_manifest(self, index: int) -> Manifest:
        manifest = self.manifests[index]
        related = self._related_sources[index]
        others = {path: each for path, each in related.files.items() if not each.compared}
        directories = set(manifest.directories)
        for source in manifest.sources:
            if repository := repository_of(self._sources[source].root):
                # Even when empty, this marks the top of the project, from which binaries are named.
                directories.add(str(repository / ".git"))
        files = {**self._describe_all(others), **manifest.files}
        return replace(manifest, files=files, directories=frozenset(directories))
