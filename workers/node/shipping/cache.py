"""A node's files by their content, kept from sweep to sweep."""

import contextlib
import os
import re
import stat
from collections.abc import Collection
from pathlib import Path

from cudasan_batch.workers.suites.files import file_state

from .model import CacheSettings, ShippingError

#: The paths of copies go into scripts, globs and lists of directories without any quoting.
_PLAIN_PATH = re.compile(r"[\w./+-]+", re.ASCII)


def _safe_directory(stated: str | None) -> Path:
    """Create the cache's directory. Raises ShippingError if programs should not run from it."""
    directory = Path(stated or f"/var/tmp/cudasan-batch-{os.getuid()}").expanduser()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    owners = {status.st_uid, directory.lstat().st_uid}  # If it is a link, both ends count.
    if owners != {os.getuid()} or status.st_mode & stat.S_IWOTH:
        raise ShippingError(f"others can write to {directory}: name another cache_dir")
    directory = directory.resolve()
    if not _PLAIN_PATH.fullmatch(str(directory)):
        raise ShippingError(f"cache_dir may hold only letters, digits and ._+-/: {directory}")
    if os.statvfs(directory).f_flag & os.ST_NOEXEC:
        raise ShippingError(f"no program can run from {directory}: name another cache_dir")
    return directory


class Cache:
    """Sweeps take hard links to the cache's files, so it may drop any file at any time."""

    def __init__(self, settings: CacheSettings) -> None:
        directory = _safe_directory(settings.directory)
        self._limit = settings.limit
        self._files = directory / "by-content"
        #: Each running sweep has its copies in a directory under this one.
        self.sweeps = directory / "sweeps"
        self._files.mkdir(mode=0o700, exist_ok=True)
        self.sweeps.mkdir(mode=0o700, exist_ok=True)

    def take(self, digest: str, link: Path) -> bool:
        """Make `link` a hard link to this content. Returns False if the cache does not have it."""
        cached = self._files / digest
        link.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.link(cached, link)
            # A crash or a test may have changed the file since it was kept.
            if file_state(str(link)).digest == digest:
                return True
            link.unlink()
            cached.unlink()
        return False

    def keep(self, digest: str, file: Path) -> None:
        with contextlib.suppress(FileExistsError):
            os.link(file, self._files / digest)

    def make_room(self, coming_bytes: int, in_use: Collection[str]) -> None:
        """Drop the files that were used longest ago, except for the digests that are `in_use`."""
        statuses = {}
        for file in self._files.iterdir():
            with contextlib.suppress(FileNotFoundError):
                statuses[file] = file.stat()
        size = coming_bytes + sum(status.st_size for status in statuses.values())
        # Taking a link sets a file's change time, so that time tells when it was last used.
        for file in sorted(statuses, key=lambda file: statuses[file].st_ctime_ns):
            if size > self._limit and file.name not in in_use:
                file.unlink(missing_ok=True)
                size -= statuses[file].st_size
