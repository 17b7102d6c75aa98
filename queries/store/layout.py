"""The files of a store.

format                       the format's number
.gitignore                   keeps a store with the default name out of git
runs/ID/journal              every row so far, until the run has finished
runs/ID/provisional          rows that final ones are to replace, until the run has finished
runs/ID/plan.json            what was asked for, until the run has finished
runs/ID/{runs,results,findings}.parquet
runs/ID/{launch_lists,kernels}.parquet   with coverage
runs/ID/manifest.json        publishes them: their sizes, checksums and columns, and the run's row
runs/ID/logs/*.log.gz
cache/                       checkpoints of the histories, which can be made again
cache/converted/ID/          the findings of an old run in today's shape, likewise
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import IO, Any

from .conversion import column_paths
from .errors import StoreError
from .records import ROW_TYPES

#: A new column, nested field or table does not raise it. A change to an existing one does.
FORMAT = 1

TABLES = tuple(ROW_TYPES)

#: Every published run has these. A run from before any other table has no rows in that one.
FIRST_TABLES = ("runs", "results", "findings")

#: The views `launches` and `kernel_coverage` read these.
LAUNCH_TABLES = ("launch_lists", "kernels")

COLUMNS = [path for table, kind in ROW_TYPES.items() for path in column_paths(table, kind)]

JOURNAL = "journal"
PROVISIONAL = "provisional"
PLAN = "plan.json"
MANIFEST = "manifest.json"
LOGS = "logs"
CACHE = "cache"
CONVERTED = f"{CACHE}/converted"

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

#: The smallest difference between the times in two ids.
_ID_TICK = timedelta(microseconds=16)

Row = dict[str, Any]

#: One entry of a journal: rows by table. A `runs` row replaces the one before it.
Entry = dict[str, list[Row]]


def key_of(tool: str, suite: str, test: str | None) -> int:
    """Return a `test_key`. History joins on it, since a year of names is too slow to scan."""
    name = "\0".join([tool, suite] if test is None else [tool, suite, test])
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8], signed=True)


def kernel_key(kernel: str) -> int:
    return int.from_bytes(hashlib.sha256(kernel.encode(errors="replace")).digest()[:6])


def check_format(store: Path) -> None:
    try:
        stated = (store / "format").read_text(errors="replace").strip()
    except FileNotFoundError:
        return
    except OSError as error:
        raise StoreError(f"cannot open the store {store}: {error.strerror}") from None
    if not stated.isdecimal():
        raise StoreError(f"{store / 'format'} does not hold a store's format number")
    if int(stated) > FORMAT:
        raise StoreError(
            f"the store {store} has format {stated}, which is newer than this release's {FORMAT}:"
            " upgrade cudasan-batch"
        )


def is_run_id(name: str) -> bool:
    """Tell a run from a directory of the user's, which `prune` would remove as a damaged run."""
    return bool(_RUN_ID.fullmatch(name))


def run_directory(store: Path, run_id: str) -> Path:
    return store / "runs" / run_id


def run_directories(store: Path) -> list[Path]:
    """Return the runs' directories, oldest first: an id starts with its time."""
    try:
        with os.scandir(store / "runs") as entries:
            names = [each.name for each in entries if is_run_id(each.name) and each.is_dir()]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StoreError(f"cannot list the runs of the store {store}: {error.strerror}") from None
    return [run_directory(store, name) for name in sorted(names)]


def time_in(run_id: str) -> datetime:
    return datetime.strptime(run_id[:15], "%Y%m%d-%H%M%S") + _ID_TICK * int(run_id[16:20], 16)


def new_run_id(store: Path, started: datetime) -> str:
    """Make an id that sorts after all in the store, even one from a clock that was ahead."""
    if runs := run_directories(store):
        started = max(started, time_in(runs[-1].name) + _ID_TICK)
    return f"{started:%Y%m%d-%H%M%S}-{started.microsecond >> 4:04x}{secrets.token_hex(2)}"


def lock_journal(journal: IO[bytes]) -> None:
    try:
        fcntl.flock(journal, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        raise StoreError(
            f"the file system of {Path(journal.name).parents[2]} has no working flock"
            f" ({error.strerror}), by which a live run is told from a dead one: mount it with"
            " flock, or keep the store on another file system or on S3"
        ) from None


def is_live(run: Path) -> bool | None:
    """Tell whether a run is being written. Returns None if this file system cannot tell.

    A writer holds a lock on the journal, which the kernel drops when the writer dies.
    """
    try:
        with open(run / JOURNAL, "rb") as journal:
            fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    except OSError:
        return None
    return False


def checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return total


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a name to write to, which becomes `path` whole or not at all."""
    aside = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield aside
        sync(aside)
        os.replace(aside, path)
    finally:
        aside.unlink(missing_ok=True)
