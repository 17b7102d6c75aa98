"""Where a worker finds each suite: among its node's own files, or among copies."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from cudasan_batch.workers.frameworks.base import Capture
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.batch import Batch, ProcessResult
from cudasan_batch.workers.process.runner import Restore
from cudasan_batch.workers.suites.files import KnownFiles, Loader, signature_of
from cudasan_batch.workers.suites.listing import Listing, list_suites
from cudasan_batch.workers.suites.model import Source

from .copies import Copies, OutputRestorer
from .model import FileChunk, Manifest, Shipment, libraries_of


def difference(manifest: Manifest, environment: Mapping[str, str], known: KnownFiles) -> str | None:
    """Why this node needs copies, if it does."""
    files = manifest.files
    # A library may lie anywhere, as long as the loader finds it.
    libraries = {each for file in files.values() for each in file.libraries}
    for path in sorted({*manifest.directories, *(p for p in files if files[p].required)}):
        if path not in libraries and not os.path.exists(path):
            return f"{path} is missing"
    for path, file in files.items():
        if known.state(path, file.state).digest not in (None, file.digest):
            return f"{path} has other content"
    loader, env = Loader(known), {**environment, **manifest.loader_variables}
    for path, file in files.items():
        if library := loader.wrong_library(path, manifest.cwd, env, libraries_of(file, files)):
            return f"{path} would not load the submitter's {library}"
    return None


class Site:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment, self._known = environment, KnownFiles()
        self._loader = Loader(self._known)
        self._copies: Copies | None = None

    # The driver takes these five steps in order. They raise ShippingError or OSError.

    def shares(self, signatures: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether these are the very files that the submitter has. None is read."""
        return all(signature_of(path) == each for path, each in signatures.items())

    def survey(self, manifests: Sequence[Manifest]) -> dict[int, str]:
        """The indices of those that need copies here, and why."""
        causes = (difference(each, self._environment, self._known) for each in manifests)
        return {index: cause for index, cause in enumerate(causes) if cause}

    def expect(self, shipment: Shipment) -> list[str]:
        """Returns the digests that must be sent."""
        self._copies = Copies(shipment, self._environment, self._known)
        return self._copies.lacking()

    def receive(self, parts: Sequence[FileChunk], contents: Sequence[bytes]) -> None:
        assert self._copies
        self._copies.receive(parts, contents)

    def assemble(self) -> None:
        assert self._copies
        self._copies.assemble()

    def close(self) -> None:
        if self._copies:
            self._copies.close()

    def _copies_of(self, source: int | None) -> Copies | None:
        return self._copies if self._copies and self._copies.runs(source) else None

    def _loading(self, program: Program) -> Program:
        return self._copies.loading(program) if self._copies else program

    def list_suites(
        self, sources: Sequence[Source], base: Mapping[str, str], capture: Capture
    ) -> Iterator[Listing]:
        """With the submitter's paths."""
        here = [c.source(s) if (c := self._copies_of(i)) else s for i, s in enumerate(sources)]
        try:
            for listing in list_suites(here, base, capture, self._loading, self._known):
                copies = self._copies_of(listing.source)
                yield copies.listing(listing) if copies else listing
        except NotFound as error:
            said = self._copies.paths.to_originals(str(error)) if self._copies else str(error)
            raise NotFound(said) from None

    def changed_file(self, batch: Batch) -> str | None:
        """The first of its files, or of the libraries that they load, that is not as listed."""
        copies = self._copies_of(batch.program.source)
        for path, listed in batch.files.items():
            state = copies.state(path) if copies else self._known.state(path, listed)
            if state.digest != listed.digest:
                return path
            if listed.libraries and listed.listed_as:
                program = copies.program(listed.listed_as) if copies else listed.listed_as
                loading = program.argv[0], program.cwd, program.environment(self._environment)
                if library := self._loader.wrong_library(*loading, listed.libraries):
                    return library
        return None

    def run(self, batch: Batch, run: Callable[[Batch, Restore], ProcessResult]) -> ProcessResult:
        if not (copies := self._copies_of(batch.program.source)):
            return run(batch, bytes)
        result = run(copies.batch(batch), OutputRestorer(copies.paths.prefix))
        restored = copies.paths.to_originals
        result.flags = tuple(map(restored, result.flags))
        result.outside.reason = result.outside.reason and restored(result.outside.reason)
        return result
