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

from .model import File, Manifest, ShippingError
from .needs import NeededFile, NeededFiles, children, words_in


@dataclass(frozen=True)
class _Related:
    """Sources that name one suite. Were only some to use copies, it would count as two suites."""

    origins: frozenset[str]
    needs: Mapping[int, NeededFiles]


def matches(root: str, pattern: str) -> list[str]:
    """A path that exists, or else what it matches as a glob."""
    pattern = os.path.expanduser(pattern)
    exact = os.path.exists(os.path.join(root, pattern))
    found = [pattern] if exact else glob.glob(pattern, root_dir=root, recursive=True)
    return [os.path.abspath(os.path.join(root, each)) for each in found]


def _cwd_of(source: Source) -> str:
    return os.path.abspath(os.path.join(source.root, os.path.expanduser(source.cwd or ".")))


def _named_by(source: Source, environment: Mapping[str, str]) -> Iterator[str]:
    """Quicker than `find`, which reads each program to tell its framework."""
    words = source.command or (source.path or "", *words_in(source.path or ""))
    for word in words:
        yield from matches(source.root, word.partition("::")[0])
        if "/" not in word and (program := shutil.which(word, path=environment.get("PATH"))):
            yield program


class ProjectFiles:
    """It looks at no more than it has been asked about: a shared file system needs no digest.

    `data` has each source's declared files and directories.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        data: Sequence[Sequence[str]],
        environment: Mapping[str, str],
    ) -> None:
        self._sources, self._data, self._environment = sources, data, environment
        self._known = KnownFiles()

    @cached_property
    def _found(self) -> dict[int, list[Candidate]]:
        """By source. One that is not here may be on the nodes alone."""
        found = {}
        for index, source in enumerate(self._sources):
            with contextlib.suppress(NotFound):
                candidates = find([source], self._environment)
                found[index] = [each for each in candidates if each.program.argv]
        return {index: candidates for index, candidates in found.items() if candidates}

    def signatures(self) -> dict[str, tuple[int, ...]]:
        """Of the files that the sources name. A node that has the same shares a file system."""
        paths = {path for data in self._data for path in data}
        for source in self._sources:
            named = set(_named_by(source, self._environment))
            inside = (path for each in named for path in children(each) if os.path.isfile(path))
            paths |= {_cwd_of(source), *named, *inside}
        return {path: signature_of(path) for path in paths if not is_installed(path)}

    def _needs(self, index: int) -> NeededFiles:
        source, data = self._sources[index], self._data[index]
        cwd = _cwd_of(source)
        stated = {name: value for name, value in source.env.items() if value is not None}
        needs = NeededFiles(Project.at(source.root), cwd, {**self._environment, **stated})
        needs.directories |= {source.root, cwd} - {"/"}
        for found in self._found[index]:
            needs.add_suite(found)
        for path in data:
            needs.add_data(path)
        return needs

    @cached_property
    def _related(self) -> list[_Related]:
        related: list[_Related] = []
        for index, candidates in self._found.items():
            origins = frozenset(each.origin for each in candidates if not is_installed(each.origin))
            new = _Related(origins, {index: self._needs(index)})
            for old in [each for each in related if each.origins & origins]:
                related.remove(old)
                new = _Related(old.origins | new.origins, {**old.needs, **new.needs})
            related.append(new)
        return related

    @cached_property
    def manifests(self) -> tuple[Manifest, ...]:
        """With the files that decide whether a node needs copies."""
        return tuple(self._manifest(each, compared=True) for each in self._related)

    def _file(self, path: str, need: NeededFile) -> File:
        libraries = tuple(sorted(need.libraries or ()))
        executable = os.access(path, os.X_OK)
        return File(self._known.state(path), executable, need.required, need.has_paths, libraries)

    def _manifest(self, related: _Related, compared: bool) -> Manifest:
        every = [each for needs in related.needs.values() for each in needs.files.items()]
        strongest = sorted(every, key=lambda e: (e[1].required, e[1].has_paths, e[1].compared))
        chosen = {path: need for path, need in dict(strongest).items() if need.compared == compared}
        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            files = zip(chosen, pool.map(self._file, chosen, chosen.values()), strict=True)
        first = min(related.needs)
        search_path = self._sources[first].env.get(LIBRARY_PATH)
        return Manifest(
            frozenset(related.needs),
            {path: file for path, file in files if file.digest},
            frozenset(path for needs in related.needs.values() for path in needs.directories),
            related.needs[first].cwd,
            {LIBRARY_PATH: search_path} if search_path else {},
        )

    def whole(self, indices: Iterable[int], limit: float) -> tuple[Manifest, ...]:
        """These of `manifests` with all their files. Raises ShippingError if they are too large."""
        pairs = [(self.manifests[index], self._related[index]) for index in sorted(indices)]
        _check_size({p for _, each in pairs for n in each.needs.values() for p in n.files}, limit)
        return tuple(self._completed(*pair) for pair in pairs)

    def _completed(self, manifest: Manifest, related: _Related) -> Manifest:
        files = {**self._manifest(related, compared=False).files, **manifest.files}
        # Empty, it still marks the top of the project, from which binaries are named.
        tops = filter(None, (repository_of(self._sources[index].root) for index in related.needs))
        directories = manifest.directories | {str(top / ".git") for top in tops}
        return replace(manifest, files=files, directories=directories)


def _check_size(paths: Iterable[str], limit: float) -> None:
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            sizes[os.path.realpath(path)] = os.path.getsize(path)
    if sum(sizes.values()) > limit:
        largest = max(sizes, key=sizes.__getitem__)
        raise ShippingError(
            f"their {sum(sizes.values()) / 1e9:.3g} GB are over cache_gb = {limit / 1e9:g},"
            f" and the largest file is {largest}"
        )
