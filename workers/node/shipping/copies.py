"""One sweep's copies of its suites on one node. Its workers there share them."""

import contextlib
import glob
import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.node.held_directory import held, remove_abandoned
from cudasan_batch.workers.process.batch import Batch
from cudasan_batch.workers.suites.files import LIBRARY_PATH, FileState, KnownFiles, Loader, is_elf
from cudasan_batch.workers.suites.listing import Listing
from cudasan_batch.workers.suites.model import Source

from .cache import Cache
from .model import File, FileChunk, Manifest, Shipment, ShippingError, libraries_of
from .paths import Paths, with_paths_changed


def _shared_library_directories(manifest: Manifest) -> list[str]:
    """Return the directories in which any of a manifest's programs may look for libraries.

    Where two builds have different libraries of one name, neither build's directory is shared.
    """
    digests_by_name = defaultdict(set)
    for path, file in manifest.files.items():
        digests_by_name[os.path.basename(path)].add(file.digest)
    directories = set()
    clashing = set()
    for library in manifest.libraries:
        directory, name = os.path.split(library)
        directories.add(directory)
        if len(digests_by_name[name]) > 1:
            clashing.add(directory)
    return sorted(directories - clashing)


class Copies:
    """Makes the copies, and translates sources, batches and listings to and from their paths."""

    def __init__(
        self, shipment: Shipment, environment: Mapping[str, str], known: KnownFiles
    ) -> None:
        self._environment = environment
        self._known = known
        self._home = shipment.home
        self._manifests = shipment.manifests
        self._files = shipment.files
        self._sizes = shipment.sizes
        self._cache = Cache(shipment.cache)
        self._stack = contextlib.ExitStack()
        directory = self._stack.enter_context(held(self._cache.sweeps / shipment.name))
        remove_abandoned(self._cache.sweeps.iterdir())
        #: Contents wait here under their digests, until all of them have come.
        self._incoming = directory / "incoming"
        #: This file exists once one of the node's workers has assembled the copies.
        self._ready = directory / "ready"
        self.paths = Paths(str(directory / "files"), shipment.manifests)
        #: For each source that runs from copies, where any of its programs may find a library.
        self._library_directories: dict[int, list[str]] = {}
        for manifest in shipment.manifests:
            directories = _shared_library_directories(manifest)
            self._library_directories |= dict.fromkeys(manifest.sources, directories)

    def close(self) -> None:
        self._stack.close()

    # Making the copies.

    def lacking(self) -> list[str]:
        """Take what the cache has, and return the digests of the contents that must be sent."""
        if self._ready.exists():
            return []
        self._incoming.mkdir(exist_ok=True)
        lacking = []
        for digest in self._sizes:
            if not self._cache.take(digest, self._incoming / digest):
                lacking.append(digest)
        self._cache.make_room(sum(self._sizes[digest] for digest in lacking), in_use=self._sizes)
        return lacking

    def receive(self, chunks: Sequence[FileChunk], contents: Sequence[bytes]) -> None:
        for chunk, content in zip(chunks, contents, strict=True):
            path = self._incoming / chunk.digest
            path.touch()
            with open(path, "r+b") as file:
                file.seek(chunk.offset)
                file.write(content)
            if chunk.offset + chunk.size >= self._sizes[chunk.digest]:
                self._accept(chunk.digest, path)

    def _accept(self, digest: str, received: Path) -> None:
        """Cache a content that has come whole, unless it changed while it was being sent."""
        if self._known.state(str(received)).digest == digest:
            self._cache.keep(digest, received)
            return
        # A file that is neither required nor a binary may change: it may be a log.
        for original, file in self._files.items():
            if file.digest == digest and (file.required or is_elf(received)):
                raise ShippingError(f"{original} has changed since the sweep began")

    def assemble(self) -> None:
        if self._ready.exists():
            return
        shutil.rmtree(self.paths.prefix, ignore_errors=True)  # A killed worker may have begun.
        for manifest in self._manifests:
            for directory in manifest.directories:
                os.makedirs(self.paths.prefix + directory, exist_ok=True)
        for path, file in self._files.items():
            self._place(Path(self.paths.prefix + path), file)
        for manifest in self._manifests:
            self._check_libraries(manifest)
        self._ready.touch()
        shutil.rmtree(self._incoming)

    def _place(self, path: Path, file: File) -> None:
        content = self._incoming / file.digest
        path.parent.mkdir(parents=True, exist_ok=True)
        # Tests may write to their data, so only programs and libraries share the cache's file.
        if (file.executable or ".so" in path.suffixes) and is_elf(content):
            os.link(content, path)
        elif file.has_paths:
            script = os.fsdecode(content.read_bytes())
            path.write_bytes(os.fsencode(self.paths.to_copies(script)))
        else:
            shutil.copyfile(content, path)
        if file.executable:
            path.chmod(0o755)
        # CTest lists a program again if that is newer than its list.
        os.utime(path, ns=(file.modified_ns, file.modified_ns))

    def _check_libraries(self, manifest: Manifest) -> None:
        loader = Loader(self._known)
        source = min(manifest.sources)
        for path, file in manifest.files.items():
            wanted = libraries_of(file, manifest.files)
            if not wanted:
                continue
            original = Program("", (path,), manifest.cwd, manifest.loader_variables, source=source)
            copy = self.program(original)
            env = copy.environment(self._environment)
            if library := loader.wrong_library(copy.argv[0], copy.cwd, env, wanted):
                raise ShippingError(
                    f"the copy of {path} would not load the copy of {library}, since its RPATH or"
                    " the library's whole path is built into it"
                )

    # Translating what the driver sends, and what it is told.

    def runs(self, source: int | None) -> bool:
        """Return whether the source with this index runs from copies."""
        return source in self._library_directories

    def with_library_path(self, program: Program) -> Program:
        """Put the copies of a copied program's libraries in its LD_LIBRARY_PATH."""
        if program.source is None or not self.runs(program.source):
            return program
        directories = [
            *self._own_library_directories(program),
            *self._library_directories[program.source],
        ]
        copied = [self.paths.prefix + directory for directory in dict.fromkeys(directories)]
        if not copied:
            return program
        # A path that the settings state comes before the copies, and the node's own after them.
        if LIBRARY_PATH in program.env:
            entries = [program.env[LIBRARY_PATH], *copied]
        else:
            entries = [*copied, self._environment.get(LIBRARY_PATH)]
        library_path = ":".join(entry for entry in entries if entry)
        return program.with_variables({LIBRARY_PATH: library_path})

    def _own_library_directories(self, program: Program) -> list[str]:
        """Return where the submitter has the libraries of the files in a program's command."""
        directories = []
        for word in program.argv:
            path = os.path.normpath(os.path.join(program.cwd, word))
            if file := self._files.get(self.paths.to_originals(path)):
                directories += [os.path.dirname(library) for library in file.libraries]
        return directories

    def source(self, source: Source) -> Source:
        """Return a source that names the copies."""
        if source.command:
            executable, *arguments = source.command
            executable = self._executable(executable, source.root)
            source = replace(source, command=(executable, *arguments))
        copy = with_paths_changed(source, self._word_for_copies)
        if source.libraries:
            patterns = tuple(self._glob_for_copies(pattern) for pattern in source.libraries)
            copy = replace(copy, libraries=patterns)
        return copy

    def _word_for_copies(self, word: str) -> str:
        """Translate a word of the settings. `~` is the submitter's home if it leads to a copy."""
        expanded = self._home + word[1:] if word.startswith("~/") else word
        translated = self.paths.to_copies(expanded)
        return word if translated == expanded else translated

    def _executable(self, word: str, root: str) -> str:
        """Find a program on the node if it was not sent, as `.venv/bin/python` is not."""
        path = os.path.normpath(os.path.join(root, word))
        is_the_nodes = "/" in word and self._word_for_copies(path) == path and os.path.isfile(path)
        return path if is_the_nodes else word

    def _glob_for_copies(self, pattern: str) -> str:
        for_copies = self.paths.prefix + pattern
        return for_copies if glob.glob(for_copies, recursive=True) else pattern

    def program(self, program: Program) -> Program:
        """Return a program that names the copies."""
        return self.with_library_path(with_paths_changed(program, self.paths.to_copies))

    def batch(self, batch: Batch) -> Batch:
        """Return a batch that names the copies."""
        copy = with_paths_changed(replace(batch, files={}), self.paths.to_copies)
        return replace(copy, program=self.with_library_path(copy.program))

    def original_of(self, path: str) -> str | None:
        """Return the submitter's path of a copy, or None for a file that was not sent."""
        # /proc names a file by its real path, and a link may lead to the cache.
        real_path = os.path.realpath(path)
        original = real_path.removeprefix(os.path.realpath(self.paths.prefix))
        return original if original != real_path and original in self._files else None

    def state(self, path: str) -> FileState:
        """Return the state of the copy of a file.

        A script that differs only in naming the copies has the digest of its original.
        """
        file = self._files.get(os.path.normpath(path))
        if not file:
            return self._known.state(self.paths.to_copies(path))
        copy = self.paths.prefix + path
        state = self._known.state(copy)
        if file.has_paths and state.digest:
            original = Path(copy).read_bytes().replace(self.paths.prefix.encode(), b"")
            return replace(state, digest=hashlib.sha256(original).hexdigest())
        return state

    def original_listing(self, listing: Listing) -> Listing:
        """Turn a listing of the copies into the one that the submitter would have made."""
        files = {}
        for copy, state in listing.files.items():
            path = self.paths.to_originals(copy)
            if file := self._files.get(os.path.normpath(path)):
                state = replace(
                    file.state,
                    libraries=libraries_of(file, self._files),
                    listed_as=with_paths_changed(state.listed_as, self.paths.to_originals),
                )
            files[path] = state
        original = with_paths_changed(replace(listing, files={}), self.paths.to_originals)
        return replace(original, files=files)
