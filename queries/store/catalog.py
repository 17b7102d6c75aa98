"""Which runs a store holds, and whether each can be read."""

import json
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

    def path(self, table: str) -> Path:
        return self.directory / f"{table}.parquet"

    @property
    def version(self) -> str:
        """It changes whenever the run's rows do."""
        if self.files and not self.is_old:
            return repr(self.files)
        # A journal may hold old rows too.
        counts = {table: len(rows) for table, rows in self.rows.items()}
        return f"{self.files or counts} {old_runs.rules_version()}"

    def damage(self, tables: Iterable[str], verify: bool) -> str | None:
        for table in sorted(self.files.keys() & set(tables) - self.intact):
            path, (size, crc) = self.path(table), self.files[table]
            try:
                if path.stat().st_size != size or (verify and checksum(path) != crc):
                    return f"{path} is damaged"
            except OSError as error:
                return f"{path} cannot be read ({error.strerror})"
            self.intact |= {table} if verify else set()
        return None


def _published(run: Path, columns: set[str]) -> StoredRun | str:
    """Or what is wrong with it."""
    path = run / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise StoreError(
                f"run {run.name} has the newer format {manifest['format']}: upgrade cudasan-batch"
            )
        stored = StoredRun(
            run, old_runs.todays_run(dict(manifest["run"])), is_old=old_runs.is_old(manifest)
        )
        for table in TABLES:
            if table in FIRST_TABLES or f"{table}.parquet" in manifest["files"]:
                size, crc = manifest["files"][f"{table}.parquet"]
                stored.files[table] = size, crc
        columns.update(manifest.get("columns", []))
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError):
        return f"{path} is damaged"
    return stored


def _unpublished(run: Path, columns: set[str]) -> StoredRun | None:
    live = is_live(run) is not False
    tables: Entry = defaultdict(list)
    try:
        for entry in journal.read_run(run):
            for table, rows in entry.items():
                tables[table] += rows
    except OSError:
        return None
    if not tables["runs"]:
        return None
    row = {**tables["runs"][-1], "status": "running" if live else "interrupted", "exit_code": None}
    tables["runs"] = [row]
    for table, rows in tables.items():
        columns.update(f"{table}.{name}" for last in rows[-1:] for name in last)
    return StoredRun(run, row, rows=dict(tables))


class Catalog:
    """Opening it reads the manifests. A table's file is checksummed when it is first needed."""

    def __init__(self, store: Path, bucket: Bucket | None, warn: Callable[[str], None]) -> None:
        check_format(store)
        self._store, self._bucket, self._warn = store, bucket, warn
        #: By id, oldest first.
        self.runs: dict[str, StoredRun] = {}
        #: The row and the version of each run, damaged or not, whose manifest can be read.
        self.rows: dict[str, Row] = {}
        self.versions: dict[str, str] = {}
        #: What is wrong with each run that is left out.
        self.damaged: dict[str, str] = {}
        columns: set[str] = set()
        for run in run_directories(store):
            found = None if (run / MANIFEST).exists() else _unpublished(run, columns)
            self._add(run.name, found or _published(run, columns))
        if unknown := sorted(columns.difference(COLUMNS)):
            warn(f"a later release stored {', '.join(unknown)}: upgrade cudasan-batch to see that")

    def _add(self, run_id: str, run: StoredRun | str) -> None:
        if isinstance(run, str):
            self._leave_out(run_id, run)
            return
        self.runs[run_id], self.rows[run_id], self.versions[run_id] = run, run.row, run.version
        if not self._bucket and (damage := run.damage(TABLES, verify=False)):
            self._leave_out(run_id, damage)

    def _leave_out(self, run_id: str, damage: str) -> None:
        self.runs.pop(run_id, None)
        self.damaged[run_id] = damage
        self._warn(f"{damage}, so run {run_id} is left out")

    def load(self, run_ids: Iterable[str], tables: Collection[str]) -> list[StoredRun]:
        """Those of these runs whose files of these tables are whole."""
        wanted = {id: self.runs[id] for id in run_ids if id in self.runs}
        if self._bucket:
            lacking = (r.path(t) for r in wanted.values() for t in tables if r.damage([t], True))
            transfer.fetch(self._bucket, self._store, lacking)
        for id, run in wanted.items():
            if damage := run.damage(tables, verify=True):
                self._leave_out(id, damage)
        return [run for id, run in wanted.items() if id in self.runs]
