"""Moves runs between a bucket and its local directory.

Each run has names of its own, so any number of jobs can write at once. A run's manifest goes
last, and without one the run is not there: an upload that stops part-way is simply repeated.
"""

import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from .errors import WriteError
from .files import Bucket, Directory
from .layout import FORMAT, JOURNAL, LOGS, MANIFEST, check_format, run_directories

T = TypeVar("T")

#: In a local run, it tells which manifest the bucket has, and whether that is the last.
_IN_BUCKET, _FINAL = "in-bucket", b"final "

_AT_ONCE = 16


def _for_each(job: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(pool.map(job, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _stamp(manifest: bytes) -> bytes:
    try:
        final: bool = json.loads(manifest)["run"]["status"] == "finished"
    except (ValueError, KeyError, TypeError):
        final = False
    return _FINAL * final + hashlib.sha256(manifest).hexdigest().encode()


def _fetch_manifest(bucket: Bucket, store: Path, name: str) -> None:
    local = Directory(store)
    if (manifest := bucket.read(f"{name}/{MANIFEST}")) is None:
        return
    if (stamp := _stamp(manifest)) == local.read(f"{name}/{_IN_BUCKET}"):
        return
    new = Directory(hidden := store / "runs" / f".{secrets.token_hex(8)}")
    new.write(MANIFEST, manifest)
    new.write(_IN_BUCKET, stamp)
    if not stamp.startswith(_FINAL) or local.read(f"{name}/{MANIFEST}") != manifest:
        local.remove(name)
    try:
        hidden.rename(store / name)
    except OSError:  # Another process on this machine was first.
        shutil.rmtree(hidden)


def refresh(bucket: Bucket, store: Path) -> None:
    """Afterwards the directory has the manifest of every run in the bucket."""
    local = Directory(store)
    stamps = {
        f"runs/{run.name}": None if (run / JOURNAL).exists() else Directory(run).read(_IN_BUCKET)
        for run in run_directories(store)
    }
    listed = {name for name in bucket.names("runs") if name.removeprefix("runs/")[:1].isdecimal()}
    if not (stated := bucket.read("format")):
        bucket.check_exists()
    elif stated != local.read("format"):
        local.write("format", stated)
    for name, stamp in stamps.items():
        if stamp and name not in listed:  # It has been pruned.
            local.remove(name)
    unfinished = {name for name, stamp in stamps.items() if stamp and not stamp.startswith(_FINAL)}
    wanted = (listed - stamps.keys()) | (listed & unfinished)
    _for_each(lambda name: _fetch_manifest(bucket, store, name), wanted)


def fetch(bucket: Bucket, store: Path, paths: Iterable[Path]) -> None:
    def one(path: Path) -> None:
        name = path.relative_to(store).as_posix()
        if (data := bucket.read(name)) is not None:
            Directory(store).write(name, data)

    _for_each(one, paths)


def prepare(bucket: Bucket, store: Path, writing: bool = True) -> None:
    """Before a run: a bucket that is not there should not be found out after a night's work."""
    refresh(bucket, store)
    check_format(store)
    if writing and bucket.read("format") is None:
        bucket.write("format", f"{FORMAT}\n".encode())


def awaits_upload(run: Path) -> bool:
    manifest = Directory(run).read(MANIFEST)
    return manifest is not None and _stamp(manifest) != Directory(run).read(_IN_BUCKET)


def upload(bucket: Bucket, run: Path, mark: bool = True) -> bool:
    """Returns whether the bucket lacked it. `mark` is for a run in the bucket's own directory."""
    local, name = Directory(run), f"runs/{run.name}"

    def send(file: str) -> None:
        if (data := local.read(file)) is None:
            raise WriteError(f"cannot upload {local.where(file)}: it is missing")
        bucket.write(f"{name}/{file}", data)

    manifest, there = local.read(MANIFEST) or b"", bucket.read(f"{name}/{MANIFEST}")
    # A copy from before a `resume` must not replace the finished run.
    lacking = there is None or not (there == manifest or _stamp(there).startswith(_FINAL))
    if lacking:
        if there is not None:
            bucket.remove(f"{name}/{MANIFEST}")
        _for_each(send, [*json.loads(manifest)["files"], *local.names(LOGS)])
        send(MANIFEST)
    if mark:
        local.write(_IN_BUCKET, _stamp(manifest))
    return lacking
