"""A node's files by their content, kept from sweep to sweep."""

import contextlib
import os
import re
import stat
from collections.abc import Collection
from pathlib import Path

from cudasan_batch.workers.suites.files import file_state

from .model import CacheSettings, ShippingError

#: Copies' paths go into scripts, globs and lists of directories as they are.
_PLAIN_PATH = re.compile(r"[\w./+-]+", re.ASCII)


class Cache:
    """Sweeps take hard links to its files, so it may drop any of them at any time."""

    def __init__(self, settings: CacheSettings) -> None:
        stated = settings.directory or f"/var/tmp/cudasan-batch-{os.getuid()}"
        directory = Path(stated).expanduser()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
        owners = {status.st_uid, directory.lstat().st_uid}
        if owners != {os.getuid()} or status.st_mode & stat.S_IWOTH:
            raise ShippingError(f"others can write to {directory}: name another cache_dir")
        directory = directory.resolve()
        if not _PLAIN_PATH.fullmatch(str(directory)):
            raise ShippingError(f"cache_dir may hold only letters, digits and ._+-/: {directory}")
        if os.statvfs(directory).f_flag & os.ST_NOEXEC:
            raise ShippingError(f"no program can run from {directory}: name another cache_dir")
        self._limit = settings.limit
        self._files, self.sweeps = directory / "by-content", directory / "sweeps"
        self._files.mkdir(mode=0o700, exist_ok=True)
        self.sweeps.mkdir(mode=0o700, exist_ok=True)

    def take(self, digest: str, link: Path) -> bool:
        """Whether it had that content. A crash or a test may have changed the file since."""
        link.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.link(self._files / digest, link)
            if file_state(str(link)).digest == digest:
                return True
            link.unlink()
            (self._files / digest).unlink()
        return False

    def keep(self, digest: str, file: Path) -> None:
        with contextlib.suppress(FileExistsError):
            os.link(file, self._files / digest)

    def make_room(self, coming: int, in_use: Collection[str]) -> None:
        """Drops the files that were used longest ago. Taking a link sets a file's change time."""
        statuses = {}
        for file in self._files.iterdir():
            with contextlib.suppress(FileNotFoundError):
                statuses[file] = file.stat()
        size = coming + sum(status.st_size for status in statuses.values())
        for file in sorted(statuses, key=lambda file: statuses[file].st_ctime_ns):
            if size > self._limit and file.name not in in_use:
                file.unlink(missing_ok=True)
                size -= statuses[file].st_size
