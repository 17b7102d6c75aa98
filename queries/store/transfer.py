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
from .layout import (
    CONVERTED,
    FORMAT,
    JOURNAL,
    LOGS,
    MANIFEST,
    check_format,
    is_run_id,
    run_directories,
)

T = TypeVar("T")

#: This file of a local run holds the stamp of the manifest that the bucket has.
_IN_BUCKET = "in-bucket"

#: This file of a local run holds the stamp of the manifest whose upload was last begun.
_UPLOAD_BEGUN = "upload-begun"

#: A stamp starts with this if its run has finished, and so will never change again.
_FINAL = b"final "

_AT_ONCE = 16


def _for_each(job: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(pool.map(job, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _is_finished(manifest: bytes) -> bool:
    try:
        return bool(json.loads(manifest)["run"]["status"] == "finished")
    except (ValueError, KeyError, TypeError):
        return False


def _stamp(manifest: bytes) -> bytes:
    digest = hashlib.sha256(manifest).hexdigest().encode()
    return _FINAL + digest if _is_finished(manifest) else digest


def _fetch_manifest(bucket: Bucket, store: Path, name: str) -> None:
    local = Directory(store)
    manifest = bucket.read(f"{name}/{MANIFEST}")
    if manifest is None:
        return
    stamp = _stamp(manifest)
    if stamp == local.read(f"{name}/{_IN_BUCKET}"):
        return
    hidden = store / "runs" / f".{secrets.token_hex(8)}"
    Directory(hidden).write(MANIFEST, manifest)
    Directory(hidden).write(_IN_BUCKET, stamp)
    if not stamp.startswith(_FINAL) or local.read(f"{name}/{MANIFEST}") != manifest:
        local.remove(name)
    try:
        hidden.rename(store / name)
    except OSError:  # Another process on this machine was first.
        shutil.rmtree(hidden)


def _local_stamp(run: Path) -> bytes | None:
    """Return None for a run that was made here, and is unfinished or not yet uploaded."""
    return None if (run / JOURNAL).exists() else Directory(run).read(_IN_BUCKET)


def refresh(bucket: Bucket, store: Path) -> None:
    """Give the local directory the manifest of every run in the bucket."""
    local = Directory(store)
    stamps = {f"runs/{run.name}": _local_stamp(run) for run in run_directories(store)}
    listed = {name for name in bucket.names("runs") if is_run_id(name.removeprefix("runs/"))}
    stated_format = bucket.read("format")
    if not stated_format:
        bucket.check_exists()
    elif stated_format != local.read("format"):
        local.write("format", stated_format)
    for name, stamp in stamps.items():
        if stamp and name not in listed:  # It has been pruned.
            local.remove(name)
            local.remove(f"{CONVERTED}/{name.removeprefix('runs/')}")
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
    """Check the bucket before a run, so that a wrong one does not cost a night's work."""
    refresh(bucket, store)
    check_format(store)
    if writing and bucket.read("format") is None:
        bucket.write("format", f"{FORMAT}\n".encode())


def awaits_upload(run: Path) -> bool:
    manifest = Directory(run).read(MANIFEST)
    return manifest is not None and _stamp(manifest) != Directory(run).read(_IN_BUCKET)


def upload_was_begun(run: Path) -> bool:
    """Tell a run whose upload failed from one that was never meant to leave this machine."""
    local = Directory(run)
    return local.read(_UPLOAD_BEGUN) == _stamp(local.read(MANIFEST) or b"")


def copy_unsent(store: Path, destination: Path) -> int:
    """Copy the runs whose upload failed into another store, and return their number."""
    runs = [run for run in run_directories(store) if awaits_upload(run) and upload_was_begun(run)]
    for run in runs:
        try:
            shutil.copytree(run, destination / "runs" / run.name, dirs_exist_ok=True)
        except OSError as error:
            raise WriteError(f"cannot copy run {run.name} to {destination}: {error}") from None
    return len(runs)


def upload(bucket: Bucket, run: Path, mark: bool = True) -> bool:
    """Send a run, and return whether the bucket lacked it.

    `mark` records the upload in the run, which is right only in the bucket's own directory.
    """
    local = Directory(run)
    name = f"runs/{run.name}"

    def send(file: str) -> None:
        data = local.read(file)
        if data is None:
            raise WriteError(f"cannot upload {local.where(file)}: it is missing")
        bucket.write(f"{name}/{file}", data)

    manifest = local.read(MANIFEST) or b""
    if mark:
        local.write(_UPLOAD_BEGUN, _stamp(manifest))
    uploaded = bucket.read(f"{name}/{MANIFEST}")
    # A copy from before a `resume` must not replace the finished run.
    lacking = uploaded is None or (uploaded != manifest and not _is_finished(uploaded))
    if lacking:
        if uploaded is not None:
            bucket.remove(f"{name}/{MANIFEST}")
        _for_each(send, [*json.loads(manifest)["files"], *local.names(LOGS)])
        send(MANIFEST)
    if mark:
        local.write(_IN_BUCKET, _stamp(manifest))
    return lacking
