"""A store, opened in DuckDB."""

import glob
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.resources import files
from pathlib import Path

import duckdb

from .catalog import read_catalog
from .errors import StoreError
from .layout import TABLES, Row

VIEWS = (*TABLES, "defects")


def sql_file(name: str) -> str:
    return files(__package__).joinpath("views", f"{name}.sql").read_text(encoding="utf-8")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _new_connection() -> duckdb.DuckDBPyConnection:
    off = ("autoinstall_known_extensions", "python_enable_replacements")
    connection = duckdb.connect(config={**dict.fromkeys(off, False), "temp_directory": ""})
    connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
    return connection


class Store:
    """The runs that exist when it is opened. A store that does not exist is empty."""

    def __init__(self, path: Path, warn: Callable[[str], None], verify: bool = False) -> None:
        """`verify` checksums every file. Without it, that is done only if a query fails."""
        self.path = path.absolute()
        self._warn = warn
        self._warned: set[str] = set()
        self._catalog = read_catalog(self.path, self._warn_once, verify)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    @property
    def damaged(self) -> dict[str, str]:
        return self._catalog.damaged

    def _files(self, table: str) -> list[str]:
        return [str(run / f"{table}.parquet") for run in self._catalog.published]

    def _with_views(self, connection: duckdb.DuckDBPyConnection, published: dict[str, str]) -> None:
        for table in TABLES:
            sources = [published[table]] if self._catalog.published else []
            if self._catalog.unpublished[table] or not sources:
                from .schema import to_table

                rows = to_table(table, self._catalog.unpublished[table])
                connection.register(f"_unpublished_{table}", rows)
                sources.append(f"_unpublished_{table}")
            kind = "TABLE" if table == "runs" else "VIEW"
            union = " UNION ALL ".join(f"FROM {source}" for source in sources)
            connection.execute(f"CREATE {kind} {table} AS {union}")
        connection.execute(sql_file("witnesses"))
        connection.execute(sql_file("defects"))

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """For the product's own SQL. It can reach the file system."""
        connection = _new_connection()
        paths = {t: ", ".join(_literal(glob.escape(f)) for f in self._files(t)) for t in TABLES}
        scans = {t: f"read_parquet([{paths[t]}], hive_partitioning = false)" for t in TABLES}
        if self._catalog.published:
            one = _literal(glob.escape(self._files("runs")[0]))
            columns = connection.execute(
                f"DESCRIBE FROM read_parquet({one}, hive_partitioning = false)"
            )
            shape = json.dumps([{name: kind for name, kind, *_ in columns.fetchall()}])
            rows = json.dumps(list(self._catalog.published.values()))
            parsed = f"from_json({_literal(rows)}, {_literal(shape)})"
            scans["runs"] = f"(SELECT unnest(row) FROM (SELECT unnest({parsed}) AS row))"
        self._with_views(connection, scans)
        return connection

    def sandbox(self) -> duckdb.DuckDBPyConnection:
        """For the user's SQL.

        DuckDB cannot be made to read a directory without being able to COPY over it, so Arrow
        reads the files and DuckDB is shut off from the file system.
        """
        import pyarrow.dataset

        from .schema import SCHEMAS

        self.recheck()
        connection = _new_connection()
        for table in TABLES:
            dataset = pyarrow.dataset.dataset(self._files(table), SCHEMAS[table], "parquet")
            connection.register(f"_published_{table}", dataset)
        self._with_views(connection, {table: f"_published_{table}" for table in TABLES})
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        return connection

    def recheck(self) -> None:
        self._catalog = read_catalog(self.path, self._warn_once, verify=True)
        self.__dict__.pop("connection", None)

    def table(self, sql: str, **parameters: object) -> tuple[list[str], list[Row]]:
        """The columns and rows of one of the product's own queries."""
        with user_errors():
            try:
                return self._table(sql, parameters)
            except (duckdb.Error, UnicodeError):  # A file is damaged, or has just been removed.
                self.recheck()
                return self._table(sql, parameters)

    def _table(self, sql: str, parameters: Row) -> tuple[list[str], list[Row]]:
        cursor = self.connection.execute(sql, parameters)
        columns = [column[0] for column in cursor.description]
        return columns, [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]

    def rows(self, sql: str, **parameters: object) -> list[Row]:
        return self.table(sql, **parameters)[1]

    def has_run(self, run_id: str | None) -> bool:
        """Whether that run is there and can be read."""
        return bool(self.rows("SELECT 1 FROM runs WHERE run_id = $id", id=run_id))

    def run(self, reference: str) -> Row:
        """Find a run by its id, a unique prefix of one, or `latest`."""
        known = sorted(
            [row["run_id"] for row in self.rows("SELECT run_id FROM runs")] + [*self.damaged]
        )
        matches = (
            known[-1:] if reference == "latest" else [i for i in known if i.startswith(reference)]
        )
        if not matches:
            what = f"no run {reference!r}" if known else "no runs"
            raise StoreError(f"the store {self.path} has {what}")
        if len(matches) > 1:
            raise StoreError(
                f"{reference!r} matches {len(matches)} runs, such as {', '.join(matches[-3:])}"
            )
        if matches[0] in self.damaged:
            raise StoreError(f"run {matches[0]} cannot be read: {self.damaged[matches[0]]}")
        return self.rows("FROM runs WHERE run_id = $id", id=matches[0])[0]


@contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise StoreError(f"{error}\nThe views are {', '.join(VIEWS)}.") from None
