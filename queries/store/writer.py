"""Writes one run: durably as results arrive, and as Parquet when it ends."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex
from typing import Any, Self

from cudasan_batch.workers.model.secrets import Secrets, map_texts

from . import journal, old_runs
from .conversion import from_plain
from .errors import StoreError, WriteError
from .layout import (
    COLUMNS,
    FIRST_TABLES,
    FORMAT,
    JOURNAL,
    LOGS,
    MANIFEST,
    PLAN,
    PROVISIONAL,
    TABLES,
    Entry,
    Row,
    check_format,
    checksum,
    is_live,
    key_of,
    lock_journal,
    new_run_id,
    sync,
    written_aside,
)
from .location import STORE_NAME
from .records import FindingRow, ResultRow, RunRow

_ROW_GROUP = 100_000

#: A killed writer loses nothing. A machine that loses power may lose this many seconds.
_SYNC_SECONDS = 1.0

Rows = tuple[list[ResultRow], list[FindingRow]]


def utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


@contextlib.contextmanager
def _writing(where: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise WriteError(f"cannot write to the store at {where}: {cause}") from None


def _typed(entry: Entry) -> Rows:
    return (
        [from_plain(ResultRow, row) for row in entry.get("results", [])],
        [from_plain(FindingRow, row) for row in entry.get("findings", [])],
    )


def _weight(rows: Sequence[Row]) -> int:
    """Estimate the memory that these rows take, in rows of results."""
    return len(rows) + sum(len(row.get("kernel_keys", ())) for row in rows) // 8


def _set_test_keys(tables: Mapping[str, Sequence[Any]]) -> None:
    for rows in tables.values():
        if rows and hasattr(rows[0], "test_key"):
            for row in rows:
                row.test_key = key_of(row.tool, row.suite, row.test)


class RunWriter:
    """Masks every row that it stores. By default, the secrets are those of the environment."""

    run: RunRow

    def __init__(self, directory: Path, secrets: Secrets | None) -> None:
        """Use `create` or `reopen`."""
        self.directory = directory
        self._secrets = secrets or Secrets(os.environ)
        self._files = {JOURNAL: open(directory / JOURNAL, "a+b", buffering=0)}  # noqa: SIM115
        self._synced_at = 0.0
        #: The key and the library of each kernel that the run has.
        self._kernels: set[tuple[int, str | None]] = set()
        lock_journal(self._files[JOURNAL])

    @property
    def store(self) -> Path:
        return self.directory.parents[1]

    @classmethod
    def create(cls, store: Path, run: RunRow, secrets: Secrets | None = None) -> Self:
        check_format(store)
        run_id = new_run_id(store, run.started_at)
        hidden = store / "runs" / f".{run_id}"
        with _writing(store):
            try:
                (hidden / LOGS).mkdir(parents=True)
                if not (store / "format").exists():
                    with written_aside(store / "format") as aside:
                        aside.write_text(f"{FORMAT}\n")
                    if store.name == STORE_NAME:  # Any other directory may hold the user's files.
                        (store / ".gitignore").write_text("*\n")
                writer = cls(hidden, secrets)
                writer.update(replace(run, run_id=run_id))
                writer.directory = hidden.rename(hidden.with_name(run_id))
                sync(hidden.parent)
            finally:
                shutil.rmtree(hidden, ignore_errors=True)
        return writer

    @classmethod
    def reopen(cls, directory: Path, secrets: Secrets | None = None) -> Self:
        if is_live(directory):
            raise StoreError(f"run {directory.name} is still running")
        with _writing(directory):
            writer = cls(directory, secrets)
            writer._recover(directory / JOURNAL)
            if (directory / PROVISIONAL).exists():
                writer._recover(directory / PROVISIONAL)
            elif (directory / MANIFEST).exists():
                writer._append(PROVISIONAL, {"results": old_runs.results_not_run(directory)})
        return writer

    def _recover(self, path: Path) -> None:
        """Learn the run's row and its kernels from a journal, and cut off any torn entry."""
        with open(path, "r+b") as file:
            for entry in journal.entries(file):
                for row in entry.get("runs", []):
                    self.run = from_plain(RunRow, old_runs.todays_run(row))
                for row in entry.get("kernels", []):
                    self._kernels.add((row["kernel_key"], row["library"]))
            file.truncate()

    def rows(self) -> Iterator[Rows]:
        """Yield what has been stored so far. The last item holds the provisional rows."""
        return map(_typed, journal.read_run(self.directory))

    def standing(self) -> Rows:
        """Return the provisional rows that no final row has replaced."""
        if not (self.directory / PROVISIONAL).exists():
            return [], []
        for entry in journal.read_run(self.directory):
            last = entry
        return _typed(last)

    def withdraw(self) -> None:
        """Make a reopened run live again."""
        with _writing(self.directory):
            for name in (MANIFEST, *(f"{table}.parquet" for table in TABLES)):
                (self.directory / name).unlink(missing_ok=True)
        self.update(replace(self.run, status="running", finished_at=None, exit_code=None))

    def _encoded(self, entry: Mapping[str, Sequence[object]]) -> bytes:
        texts = journal.texts_of(entry)
        if any(map(self._secrets.may_be_in, texts)):
            masked = {table: map_texts(rows, self._secrets.mask) for table, rows in entry.items()}
            _set_test_keys(masked)
            texts = journal.texts_of(masked)
        return journal.pack(texts)

    def _append(self, name: str, entry: Mapping[str, Sequence[object]]) -> None:
        data = memoryview(self._encoded(entry))
        with _writing(self.directory):
            if name not in self._files:
                self._files[name] = open(self.directory / name, "a+b", buffering=0)  # noqa: SIM115
            file = self._files[name]
            end = file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(end)  # A torn entry would hide any that came after it.
                raise
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                self._sync()

    def _sync(self) -> None:
        for file in self._files.values():
            os.fsync(file.fileno())
        self._synced_at = time.monotonic()

    def update(self, run: RunRow) -> None:
        self.run = self._secrets.masked(run)
        self._append(JOURNAL, {"runs": [self.run]})

    def add(
        self, results: Sequence[ResultRow], findings: Sequence[FindingRow], final: bool = True
    ) -> None:
        self.add_rows({"results": results, "findings": findings}, final)

    def add_rows(self, tables: Mapping[str, Sequence[Any]], final: bool = True) -> None:
        """Store records of any tables but `runs`: either all of them, or none.

        Each is given its run's id and its test's key. A kernel that the run has is left out.
        """
        kernels = {(row.kernel_key, row.library): row for row in tables.get("kernels", ())}
        if kernels:
            new = [row for key, row in kernels.items() if key not in self._kernels]
            tables = {**tables, "kernels": new}
        for row in (row for rows in tables.values() for row in rows):
            row.run_id = self.run.run_id
        _set_test_keys(tables)
        self._append(JOURNAL if final else PROVISIONAL, tables)
        self._kernels.update(kernels)

    def add_log(self, gzipped: bytes) -> str:
        """Store a log, and return its path within the store."""
        name = f"{LOGS}/{token_hex(6)}.log.gz"
        with _writing(self.directory):
            (self.directory / LOGS).mkdir(exist_ok=True)
            (self.directory / name).write_bytes(gzipped)
        return f"runs/{self.directory.name}/{name}"

    def save_plan(self, plan: object) -> None:
        with _writing(self.directory), written_aside(self.directory / PLAN) as aside:
            aside.write_text(json.dumps(self._secrets.masked(plan)))

    def publish(self, run: RunRow) -> None:
        """Write the Parquet files. An unfinished run also keeps what `resume` needs."""
        self.update(replace(run, finished_at=utc_now()))
        with _writing(self.directory):
            self._sync()
            # Reading the run's row from the manifest spares every query a file for each run.
            row = json.loads(journal.as_json(self.run))
            written = self._write_tables(row)
            paths = (self.directory / f"{table}.parquet" for table in written)
            files = {path.name: [path.stat().st_size, checksum(path)] for path in paths}
            sync(self.directory)
            manifest = {"format": FORMAT, "files": files, "columns": COLUMNS, "run": row}
            with written_aside(self.directory / MANIFEST) as aside:
                aside.write_text(json.dumps(manifest))
            sync(self.directory)
            if run.status == "finished":
                for name in (JOURNAL, PROVISIONAL, PLAN):
                    (self.directory / name).unlink(missing_ok=True)
        self.close()

    def _write_tables(self, run: Row) -> list[str]:
        """Return the tables that got a file. Those for coverage get one only if they have rows."""
        import pyarrow.parquet as pq

        from .schema import SCHEMAS, parquet_options, to_table

        files: dict[str, Any] = {}
        waiting: Entry = {table: [] for table in TABLES}
        waiting["runs"] = [run]
        weights = dict.fromkeys(TABLES, 0)

        def write(table: str) -> None:
            if table not in files:
                aside = stack.enter_context(written_aside(self.directory / f"{table}.parquet"))
                file = pq.ParquetWriter(aside, SCHEMAS[table], **parquet_options(table))
                files[table] = stack.enter_context(file)
            files[table].write_table(to_table(table, waiting[table]))
            waiting[table] = []
            weights[table] = 0

        with contextlib.ExitStack() as stack:
            for entry in journal.read_run(self.directory, launches=True):
                for table in entry.keys() - {"runs"}:
                    waiting[table] += entry[table]
                    weights[table] += _weight(entry[table])
                    if weights[table] >= _ROW_GROUP:
                        write(table)
            for table in TABLES:
                if waiting[table] or table in FIRST_TABLES:
                    write(table)
        return list(files)

    def discard(self) -> None:
        """Remove the run, as if it had never begun."""
        hidden = self.directory.rename(self.directory.with_name(f".{self.directory.name}"))
        shutil.rmtree(hidden)
        self.close()

    def close(self) -> None:
        for file in self._files.values():
            file.close()
