"""Notices a rebuild of the files that no listing knows: plugins, extensions and Python modules."""

import time
from collections.abc import Mapping, Sequence

from cudasan_batch.workers.suites.files import FileState, KnownFiles, LoadedFile


class LoadedBuild:
    """Holds each file of the build as the first process to load it found it.

    A file is part of the build if it was there before the sweep. Any other may be one that the
    tests generate, which they are free to change.
    """

    def __init__(self, digests: Mapping[str, str | None]) -> None:
        """`digests` are those of a run that is resumed."""
        self._began_ns = time.time_ns()
        self._here = KnownFiles()
        self.files = {path: FileState(digest, ()) for path, digest in digests.items()}

    @property
    def digests(self) -> dict[str, str | None]:
        return {path: state.digest for path, state in self.files.items()}

    def rebuilt_here(self) -> list[str]:
        """Return the files that this machine has with other content. Only a node may have some."""
        return [
            path
            for path, state in self.files.items()
            if self._here.state(path, state).digest not in (None, state.digest)
        ]

    def add(self, loaded: Sequence[LoadedFile]) -> str | None:
        """Take what one process loaded. Returns a file that shows that the build has changed."""
        changed = []
        has_new_file = False
        for file in loaded:
            if file.path in self.files:
                if file.state.digest != self.files[file.path].digest:
                    changed.append(file.path)
            elif file.written_ns >= self._began_ns:
                has_new_file = True
            elif file.was_replaced:  # What it held is unknown, so no later content equals it.
                self.files[file.path] = FileState(None, ())
                changed.append(file.path)
            else:
                self.files[file.path] = file.state
        # A new file may come from a rebuild that has also changed what other processes loaded.
        # That does not reach a node which runs copies.
        if has_new_file and not any(file.is_copy for file in loaded):
            changed += self.rebuilt_here()
        return changed[0] if changed else None
