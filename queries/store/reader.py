"""A store, opened in DuckDB."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from cudasan_batch.workers.model.secrets import map_texts

from . import old_runs, transfer
from .catalog import Catalog
from .connection import VIEWS, open_shared, show_runs
from .conversion import as_stored, columns_of, from_plain
from .errors import StoreError
from .files import Directory, Files, bucket_of
from .layout import FIRST_TABLES, Row
from .location import holds_store
from .records import RunRow

T = TypeVar("T")

#: A list of all runs leaves these out, since they are slow to convert.
_LONG_COLUMNS = dict.fromkeys(["tuning", "timing", "suppressions"])


class Reader:
    """Runs the product's own SQL."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection

    def rows(self, sql: str, **parameters: object) -> list[tuple[Any, ...]]:
        with user_errors():
            return self.connection.execute(sql, map_texts(parameters, as_stored)).fetchall()

    def table(self, sql: str, **parameters: object) -> tuple[list[str], list[Row]]:
        with user_errors():
            cursor = self.connection.execute(sql, map_texts(parameters, as_stored))
            columns = [column[0] for column in cursor.description]
            return columns, [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]

    def records(self, record_type: type[T], sql: str, **parameters: object) -> list[T]:
        """Return a query's rows as records. Its columns must be exactly the record's fields."""
        columns, rows = self.table(sql, **parameters)
        kind: type = record_type
        if differing := columns_of(kind).keys() ^ set(columns):
            raise TypeError(f"{kind.__name__} and its query differ in {sorted(differing)}")
        return [from_plain(record_type, row) for row in rows]

    def values(self, sql: str, **parameters: object) -> list[Any]:
        """Return the values of a query that has one column."""
        (column,), rows = self.table(sql, **parameters)
        return [row[column] for row in rows]


class Store:
    """The runs that exist when it is opened. A store that does not exist is empty."""

    def __init__(self, path: Path, warn: Callable[[str], None], refresh: bool = True) -> None:
        """Open a store. Without `refresh`, a bucket is read as it was when last opened."""
        self.path = path.absolute()
        self.bucket = bucket_of(self.path)
        self.files: Files = self.bucket or Directory(self.path)
        if self.bucket and refresh:
            transfer.refresh(self.bucket, self.path)
        self.catalog = Catalog(self.path, self.bucket, warn)
        self._last_findings: tuple[set[str], Reader] | None = None

    def check_exists(self) -> None:
        """Raise StoreError if the store is not there, as when its name is mistyped."""
        # A bucket's local directory is there as soon as the bucket is named.
        exists = holds_store(self.path) if self.bucket else self.path.is_dir()
        if not exists:
            raise StoreError(f"the store {self.where()} does not exist, so it has no runs")

    @property
    def damaged(self) -> dict[str, str]:
        return self.catalog.damaged

    @cached_property
    def runs_and_damaged(self) -> list[RunRow]:
        return [from_plain(RunRow, row | _LONG_COLUMNS) for row in self.catalog.rows.values()]

    @property
    def runs(self) -> list[RunRow]:
        """The readable runs, oldest first, without `tuning`, `timing` and `suppressions`."""
        return [run for run in self.runs_and_damaged if run.run_id not in self.damaged]

    def only(self, run_ids: Iterable[str], tables: Sequence[str] = FIRST_TABLES) -> Reader:
        """Open these tables of these runs. No other file is read or fetched."""
        return Reader(open_shared(self.catalog.load(run_ids, tables), tables))

    def findings(self, run_ids: Iterable[str]) -> Reader:
        """Open these runs' findings. The last reader is reused, since old runs are slow to open."""
        wanted = set(run_ids)
        if not self._last_findings or self._last_findings[0] != wanted:
            self._last_findings = wanted, self.only(sorted(wanted), ["findings"])
        return self._last_findings[1]

    def show(self, reader: Reader, run_ids: Iterable[str], tables: Sequence[str]) -> None:
        """Make a reader's views of these tables show other runs."""
        show_runs(reader.connection, self.catalog.load(run_ids, tables), tables)

    def where(self, name: str = "") -> str:
        """Return where a person finds a file that a row names, such as a log."""
        return self.files.where(name)

    def has_run(self, run_id: str | None) -> bool:
        """Tell whether that run is there and can be read."""
        return bool(run_id and self.catalog.load([run_id], FIRST_TABLES))

    def run(self, reference: str) -> RunRow:
        """Find a run by its id, a unique prefix of one, or `latest`."""
        known = sorted([*self.catalog.runs, *self.damaged])
        if reference == "latest":
            matches = known[-1:]
        else:
            matches = [run_id for run_id in known if run_id.startswith(reference)]
        if not matches:
            what = f"no run {reference!r}" if known else "no runs"
            raise StoreError(f"the store {self.where()} has {what}")
        if len(matches) > 1:
            raise StoreError(
                f"{reference!r} matches {len(matches)} runs, such as {', '.join(matches[-3:])}"
            )
        (run_id,) = matches
        if not self.has_run(run_id):
            raise StoreError(f"run {run_id} cannot be read: {self.damaged[run_id]}")
        stored = self.catalog.runs[run_id]
        if stored.is_old:  # Only the views have all that is derived for it.
            return self.only([run_id], ["runs", "findings"]).records(RunRow, "FROM runs")[0]
        return from_plain(RunRow, stored.row)

    def lacks_some_records(self, run_id: str) -> bool:
        """Tell whether the run may have counted defects of which it stored no record."""
        return old_runs.lacks_some_records(self.catalog.rows[run_id])

    def counted_with_another(self, run_id: str, last_seen: Sequence[tuple[str, str]]) -> set[str]:
        """Return the defects of a run that such runs counted as occurrences of another defect.

        `last_seen` has such a run and a fingerprint for each defect that was last seen in one.
        """
        if not last_seen:
            return set()
        reader = self.only({run_id, *(old_id for old_id, _ in last_seen)}, ["findings"])
        sightings = [list(each) for each in last_seen]
        sql = old_runs.COUNTED_WITH_ANOTHER
        return set(reader.values(sql, run_id=run_id, last_seen=sightings))

    @cached_property
    def former_fingerprints(self) -> dict[str, str]:
        """The fingerprint of version 1 of each defect that an old run showed."""
        return dict(self._ask_old_findings(old_runs.FORMER_FINGERPRINTS))

    @cached_property
    def changed_fingerprints(self) -> list[tuple[str, str]]:
        """Today's fingerprint and that of version 2, wherever an old run shows them to differ."""
        return self._ask_old_findings(old_runs.CHANGED_FINGERPRINTS)

    def _ask_old_findings(self, sql: str) -> list[tuple[Any, ...]]:
        old = [run_id for run_id, run in self.catalog.runs.items() if run.is_old]
        return self.only(old, ["findings"]).rows(sql) if old else []


@contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise StoreError(f"{error}\nThe views are {', '.join(VIEWS)}.") from None
