"""Writes one run: durably as results arrive, and as Parquet when it ends."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from . import journal
from .errors import StoreError, WriteError
from .layout import (
    FORMAT,
    JOURNAL,
    LOGS,
    MANIFEST,
    PLAN,
    TABLES,
    Row,
    check_format,
    checksum,
    is_live,
    key_of,
    sync,
    written_aside,
)

_ROW_GROUP = 100_000
#: A killed writer loses nothing. A machine that loses power may lose this many seconds.
_SYNC_SECONDS = 1.0


def utc_now() -> str:
    return datetime.now(UTC).replace(tzinfo=None).isoformat()


@contextlib.contextmanager
def _writing(where: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise WriteError(f"cannot write to the store at {where}: {cause}") from None


class RunWriter:
    def __init__(self, directory: Path) -> None:
        """Use `create` or `reopen`."""
        self.directory = directory
        self.run: Row = {}
        self._journal = open(directory / JOURNAL, "a+b", buffering=0)  # noqa: SIM115
        self._synced = 0.0
        fcntl.flock(self._journal, fcntl.LOCK_EX)

    @classmethod
    def create(cls, store: Path, run: Row) -> Self:
        check_format(store)
        run = {"started_at": utc_now(), "status": "running", **run}
        started = datetime.fromisoformat(run["started_at"])
        run["run_id"] = (
            f"{started:%Y%m%d-%H%M%S}-{started.microsecond >> 4:04x}{secrets.token_hex(2)}"
        )
        unborn = store / "runs" / f".{run['run_id']}"
        with _writing(store):
            try:
                (unborn / LOGS).mkdir(parents=True)
                if not (store / "format").exists():
                    with written_aside(store / "format") as aside:
                        aside.write_text(f"{FORMAT}\n")
                writer = cls(unborn)
                writer.update(**run)
                writer.directory = unborn.rename(unborn.with_name(run["run_id"]))
                sync(unborn.parent)
            finally:
                shutil.rmtree(unborn, ignore_errors=True)
        return writer

    @classmethod
    def reopen(cls, directory: Path) -> Self:
        if is_live(directory):
            raise StoreError(f"run {directory.name} is still running")
        with _writing(directory):
            writer = cls(directory)
            with open(directory / JOURNAL, "rb") as file:
                for entry in journal.entries(file):
                    writer.run = entry.get("runs", [writer.run])[0]
                writer._journal.truncate(file.tell())
        return writer

    def entries(self) -> Iterator[journal.Entry]:
        with open(self.directory / JOURNAL, "rb") as file:
            yield from journal.entries(file)

    def withdraw(self) -> None:
        """Make a reopened run live again."""
        with _writing(self.directory):
            for name in (MANIFEST, *(f"{table}.parquet" for table in TABLES)):
                (self.directory / name).unlink(missing_ok=True)
        self.update(status="running", finished_at=None, exit_code=None)

    def _append(self, entry: journal.Entry) -> None:
        data = memoryview(journal.encode(entry))
        with _writing(self.directory):
            end = self._journal.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._journal.write(data) :]
            except OSError:
                self._journal.truncate(end)  # A torn entry would hide any that came after it.
                raise
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._journal.fileno())
                self._synced = time.monotonic()

    def _keyed(self, rows: Iterable[Row]) -> list[Row]:
        run_id = self.run["run_id"]
        return [
            {**row, "run_id": run_id, "test_key": key_of(row["tool"], row["suite"], row["test"])}
            for row in rows
        ]

    def update(self, **columns: object) -> None:
        self.run = {**self.run, **columns}
        self._append({"runs": [self.run]})

    def add(self, results: Sequence[Row], findings: Sequence[Row]) -> None:
        """All of these rows are stored, or none."""
        self._append({"results": self._keyed(results), "findings": self._keyed(findings)})

    def add_log(self, gzipped: bytes) -> str:
        """Returns its path within the store."""
        name = f"{LOGS}/{secrets.token_hex(6)}.log.gz"
        with _writing(self.directory):
            (self.directory / LOGS).mkdir(exist_ok=True)
            (self.directory / name).write_bytes(gzipped)
        return f"runs/{self.directory.name}/{name}"

    def save_plan(self, plan: Row) -> None:
        with _writing(self.directory), written_aside(self.directory / PLAN) as aside:
            aside.write_text(json.dumps(plan))

    def publish(self, status: str, not_run: Sequence[Row] = (), **columns: object) -> None:
        """`not_run` results stay out of the journal, so that a resumed run does not repeat them."""
        self.update(status=status, finished_at=utc_now(), **columns)
        with _writing(self.directory):
            self._write_tables(self._keyed(not_run))
            paths = (self.directory / f"{table}.parquet" for table in TABLES)
            files = {path.name: [path.stat().st_size, checksum(path)] for path in paths}
            sync(self.directory)
            # Reading the run's row from here spares every question a Parquet file for each run.
            run = json.loads(journal.as_json(self.run))
            with written_aside(self.directory / MANIFEST) as aside:
                aside.write_text(json.dumps({"format": FORMAT, "files": files, "run": run}))
            sync(self.directory)
            if status == "finished":
                (self.directory / JOURNAL).unlink()
                (self.directory / PLAN).unlink(missing_ok=True)
        self.close()

    def _write_tables(self, not_run: list[Row]) -> None:
        import pyarrow.parquet as pq

        from .schema import SCHEMAS, parquet_options, to_table

        with contextlib.ExitStack() as stack:
            files = {}
            for table in TABLES:
                aside = stack.enter_context(written_aside(self.directory / f"{table}.parquet"))
                file = pq.ParquetWriter(aside, SCHEMAS[table], **parquet_options(table))
                files[table] = stack.enter_context(file)
            waiting: journal.Entry = {"runs": [self.run], "results": not_run, "findings": []}
            for entry in self.entries():
                for table in ("results", "findings"):
                    waiting[table] += entry.get(table, [])
                    if len(waiting[table]) >= _ROW_GROUP:
                        files[table].write_table(to_table(table, waiting[table]))
                        waiting[table] = []
            for table, rows in waiting.items():
                files[table].write_table(to_table(table, rows))

    def discard(self) -> None:
        """For a run that never got as far as a plan."""
        shutil.rmtree(self.directory.rename(self.directory.with_name(f".{self.directory.name}")))
        self.close()

    def close(self) -> None:
        self._journal.close()
