"""Where a worker finds each suite: among its node's own files, or among copies."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from cudasan_batch.workers.frameworks.base import Capture
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.batch import Batch, ProcessResult
from cudasan_batch.workers.process.mapped_files import watching_mapped_files
from cudasan_batch.workers.process.runner import Restore
from cudasan_batch.workers.suites.files import KnownFiles, LoadedFile, Loader, signature_of
from cudasan_batch.workers.suites.listing import Listing, list_suites
from cudasan_batch.workers.suites.model import Source
from cudasan_batch.workers.suites.own_code import is_own_code, jit_caches, project_of

from .copies import Copies
from .model import FileChunk, Manifest, Shipment, libraries_of
from .paths import OutputRestorer


def _difference(
    manifest: Manifest, environment: Mapping[str, str], known: KnownFiles
) -> str | None:
    """Return why this node needs copies of a manifest's files, or None if its own will do."""
    required = {path for path, file in manifest.files.items() if file.required}
    # A library may lie anywhere, as long as the loader finds it.
    for path in sorted((manifest.directories | required) - manifest.libraries):
        if not os.path.exists(path):
            return f"{path} is missing"
    for path, file in manifest.files.items():
        if known.state(path, file.state).digest not in (None, file.digest):
            return f"{path} has other content"
    loader = Loader(known)
    variables = {**environment, **manifest.loader_variables}
    for path, file in manifest.files.items():
        wanted = libraries_of(file, manifest.files)
        if library := loader.wrong_library(path, manifest.cwd, variables, wanted):
            return f"{path} would not load the submitter's {library}"
    return None


def _restore_paths(copies: Copies, result: ProcessResult) -> None:
    result.flags = tuple(copies.paths.to_originals(flag) for flag in result.flags)
    if result.outside.reason:
        result.outside.reason = copies.paths.to_originals(result.outside.reason)


class Site:
    """Lists and runs suites on a node. Whatever it returns has the submitter's paths.

    To send the suites, the driver calls `shares`, `survey`, `expect`, `receive` and `assemble` in
    that order, and stops once the node is found to need nothing. These raise ShippingError or
    OSError.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._known = KnownFiles()
        self._loader = Loader(self._known)
        self._copies: Copies | None = None

    def shares(self, signatures: Mapping[str, tuple[int, ...]]) -> bool:
        """Return whether this node sees the very files that the submitter has. None is read."""
        return all(signature_of(path) == signature for path, signature in signatures.items())

    def survey(self, manifests: Sequence[Manifest]) -> dict[int, str]:
        """Return the index of each manifest that this node needs copies for, and the reason."""
        differences = {}
        for index, manifest in enumerate(manifests):
            if difference := _difference(manifest, self._environment, self._known):
                differences[index] = difference
        return differences

    def expect(self, shipment: Shipment) -> list[str]:
        """Prepare for copies, and return the digests of the contents that must be sent."""
        self._copies = Copies(shipment, self._environment, self._known)
        return self._copies.lacking()

    def receive(self, chunks: Sequence[FileChunk], contents: Sequence[bytes]) -> None:
        assert self._copies
        self._copies.receive(chunks, contents)

    def assemble(self) -> None:
        assert self._copies
        self._copies.assemble()

    def close(self) -> None:
        if self._copies:
            self._copies.close()

    def _copies_of(self, source: int | None) -> Copies | None:
        """Return the copies if this source runs from them."""
        return self._copies if self._copies and self._copies.runs(source) else None

    def _with_library_path(self, program: Program) -> Program:
        return self._copies.with_library_path(program) if self._copies else program

    def list_suites(
        self, sources: Sequence[Source], base: Mapping[str, str], capture: Capture
    ) -> Iterator[Listing]:
        on_node = []
        for index, source in enumerate(sources):
            copies = self._copies_of(index)
            on_node.append(copies.source(source) if copies else source)
        try:
            listings = list_suites(on_node, base, capture, self._with_library_path, self._known)
            for listing in listings:
                copies = self._copies_of(listing.source)
                yield copies.original_listing(listing) if copies else listing
        except NotFound as error:
            if not self._copies:
                raise
            raise NotFound(self._copies.paths.to_originals(str(error))) from None

    def changed_file(self, batch: Batch) -> str | None:
        """Return the first of a batch's files, or of their libraries, that is not as listed."""
        copies = self._copies_of(batch.program.source)
        for path, listed in batch.files.items():
            state = copies.state(path) if copies else self._known.state(path, listed)
            if state.digest != listed.digest:
                return path
            if listed.libraries and listed.listed_as:
                program = copies.program(listed.listed_as) if copies else listed.listed_as
                variables = program.environment(self._environment)
                library = self._loader.wrong_library(
                    program.argv[0], program.cwd, variables, listed.libraries
                )
                if library:
                    return library
        return None

    def located(self, batch: Batch) -> Batch:
        """Return the batch with the paths that it has on this node."""
        copies = self._copies_of(batch.program.source)
        return copies.batch(batch) if copies else batch

    def run(
        self,
        batch: Batch,
        run: Callable[[Batch, Restore], Iterator[ProcessResult]],
        process_id: Callable[[], int],
    ) -> Iterator[ProcessResult]:
        """Have `run` run a batch, from copies if its suite has them.

        `process_id` gives the id of the process that `run` has started, or 0 before that.
        """
        copies = self._copies_of(batch.program.source)
        # `bytes` leaves the output as it is.
        restore: Restore = OutputRestorer(copies.paths.prefix) if copies else bytes
        reported: set[str] = set()
        with watching_mapped_files(process_id) as mapped:
            for result in run(self.located(batch), restore):
                if copies:
                    _restore_paths(copies, result)
                # Python's hook saw a file as it was loaded, which is sooner than /proc showed it.
                signatures = mapped | {file.path: file.signature for file in result.loaded}
                if result.continues:  # The last part has every file, with its state by then.
                    signatures = {path: signatures[path] for path in signatures.keys() - reported}
                reported.update(signatures)
                result.loaded = list(self._own_loaded(batch, signatures))
                yield result

    def _own_loaded(
        self, batch: Batch, signatures: Mapping[str, tuple[int, ...]]
    ) -> Iterator[LoadedFile]:
        """Yield those of the loaded files that are the project's, with their present states."""
        copies = self._copies_of(batch.program.source)
        project = project_of(batch.program, batch.files)
        program = copies.program(batch.program) if copies else batch.program
        caches = jit_caches(program.cwd, program.environment(self._environment))
        if copies:
            project = project.including(copies.paths.prefix)
        for path, signature in signatures.items():
            if not signature or not is_own_code(path, project, caches):
                continue
            original = copies.original_of(path) if copies else None
            if copies and original:
                yield LoadedFile(original, signature, copies.state(original), is_copy=True)
            else:
                yield LoadedFile(path, signature, self._known.state(path, batch.files.get(path)))
