"""Which runs a store holds, and whether each can be read."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from . import journal, old_runs, transfer
from .errors import StoreError
from .files import Bucket
from .layout import (
    COLUMNS,
    FIRST_TABLES,
    FORMAT,
    MANIFEST,
    TABLES,
    Entry,
    Row,
    check_format,
    checksum,
    is_live,
    run_directories,
)


class _DamagedRun(Exception):
    """A run cannot be read. The message names the file."""


@dataclass
class StoredRun:
    directory: Path
    #: Its row of `runs`.
    row: Row
    #: If it is published, the size and the checksum of each table's file.
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: If it is live or its writer died, its rows.
    rows: Entry = field(default_factory=dict)
    #: The tables whose files have been checksummed.
    intact: set[str] = field(default_factory=set)
    #: Whether its files must be read through `old_runs`.
    is_old: bool = False
    #: The directory of the copy that `old_cache` has of its findings, once that has been verified.
    converted: Path | None = None
    #: Whether its files have exactly the columns that this release writes.
    has_todays_columns: bool = False

    def path(self, table: str) -> Path:
        return self.directory / f"{table}.parquet"

    @property
    def version(self) -> str:
        """A text that changes whenever the run's rows do."""
        if self.files and not self.is_old:
            return repr(self.files)
        # A journal may hold old rows too.
        counts = {table: len(rows) for table, rows in self.rows.items()}
        return f"{self.files or counts} {old_runs.rules_version()}"

    def damage(self, tables: Iterable[str], *, verify: bool) -> str | None:
        """Say what is wrong with these tables' files. Without `verify`, only sizes are compared."""
        unverified = set(tables) & (self.files.keys() - self.intact)
        for table in sorted(unverified):
            path = self.path(table)
            size, crc = self.files[table]
            try:
                if path.stat().st_size != size or (verify and checksum(path) != crc):
                    return f"{path} is damaged"
            except OSError as error:
                return f"{path} cannot be read ({error.strerror})"
            if verify:
                self.intact.add(table)
        return None


def _read_published(run: Path, columns: set[str]) -> StoredRun:
    """Read a run's manifest, and add its columns to `columns` unless they are today's."""
    path = run / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise StoreError(
                f"run {run.name} has the newer format {manifest['format']}: upgrade cudasan-batch"
            )
        row = old_runs.todays_run(dict(manifest["run"]))
        stored = StoredRun(run, row, is_old=old_runs.is_old(manifest))
        for table in TABLES:
            if table in FIRST_TABLES or f"{table}.parquet" in manifest["files"]:
                size, crc = manifest["files"][f"{table}.parquet"]
                stored.files[table] = size, crc
        stored.has_todays_columns = manifest.get("columns") == COLUMNS
        if not stored.has_todays_columns:
            columns.update(manifest.get("columns", []))
    except OSError as error:
        raise _DamagedRun(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, KeyError, TypeError):
        raise _DamagedRun(f"{path} is damaged") from None
    return stored


def _read_unpublished(run: Path, columns: set[str]) -> StoredRun | None:
    """Read a run's journal, and add its columns to `columns`. Returns None if it has no run."""
    status = "interrupted" if is_live(run) is False else "running"
    tables: Entry = defaultdict(list)
    try:
        for entry in journal.read_run(run):
            for table, rows in entry.items():
                tables[table] += rows
    except OSError:
        return None
    if not tables["runs"]:
        return None
    row = {**tables["runs"][-1], "status": status, "exit_code": None}
    tables["runs"] = [row]
    for table, rows in tables.items():
        if rows:
            columns.update(f"{table}.{name}" for name in rows[-1])
    return StoredRun(run, row, rows=dict(tables))


def _read_run(run: Path, columns: set[str]) -> StoredRun:
    # A run that is published just now loses its journal, so the manifest is tried last.
    unpublished = None if os.path.exists(run / MANIFEST) else _read_unpublished(run, columns)
    return unpublished or _read_published(run, columns)


class Catalog:
    """Opening it reads the manifests. A table's file is checksummed when it is first needed."""

    def __init__(self, store: Path, bucket: Bucket | None, warn: Callable[[str], None]) -> None:
        check_format(store)
        self._store = store
        self._bucket = bucket
        self._warn = warn
        #: The runs that can be read, by id, oldest first.
        self.runs: dict[str, StoredRun] = {}
        #: The row and the version of each run, damaged or not, whose manifest can be read.
        self.rows: dict[str, Row] = {}
        self.versions: dict[str, str] = {}
        #: What is wrong with each run that is left out.
        self.damaged: dict[str, str] = {}
        columns: set[str] = set()
        for run in run_directories(store):
            try:
                self._add(run.name, _read_run(run, columns))
            except _DamagedRun as damage:
                self._leave_out(run.name, str(damage))
        if unknown := sorted(columns.difference(COLUMNS)):
            warn(f"a later release stored {', '.join(unknown)}: upgrade cudasan-batch to see that")

    def _add(self, run_id: str, run: StoredRun) -> None:
        self.runs[run_id] = run
        self.rows[run_id] = run.row
        self.versions[run_id] = run.version
        if self._bucket:  # Its files are fetched only when they are needed.
            return
        if damage := run.damage(TABLES, verify=False):
            self._leave_out(run_id, damage)

    def _leave_out(self, run_id: str, damage: str) -> None:
        self.runs.pop(run_id, None)
        self.damaged[run_id] = damage
        self._warn(f"{damage}, so run {run_id} is left out")

    def load(self, run_ids: Iterable[str], tables: Collection[str]) -> list[StoredRun]:
        """Fetch and verify these tables of these runs, and return the runs that are undamaged."""
        wanted = {run_id: self.runs[run_id] for run_id in run_ids if run_id in self.runs}
        if self._bucket:
            lacking = [
                run.path(table)
                for run in wanted.values()
                for table in tables
                if run.damage([table], verify=True)
            ]
            transfer.fetch(self._bucket, self._store, lacking)
        for run_id, run in wanted.items():
            if damage := run.damage(tables, verify=True):
                self._leave_out(run_id, damage)
        return [run for run_id, run in wanted.items() if run_id in self.runs]
