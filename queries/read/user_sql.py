"""Opens every view of every run, for SQL that the product did not write."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import duckdb
import pyarrow as pa

from cudasan_batch.queries.history.branches import histories
from cudasan_batch.queries.history.changes import DefectRow, defect_rows
from cudasan_batch.queries.store.connection import open_sandbox, open_trusted, sql_file
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.layout import TABLES
from cudasan_batch.queries.store.reader import Store, user_errors
from cudasan_batch.queries.store.sql_values import add_table

#: A released column keeps its place, so the columns of later releases come last.
_DEFECTS = """
CREATE OR REPLACE TABLE defects AS
SELECT * EXCLUDE (closed_reason, owner), closed_reason, owner FROM defects
"""
_MAIN_RUNS = "CREATE TABLE main_runs AS FROM runs WHERE run_id IN (SELECT unnest($ids::VARCHAR[]))"

_INTERNAL_TYPES = re.compile(r"\b(INTERVAL|BIT|BIGNUM|UNION|VARIANT)\b")


@dataclass(frozen=True)
class _PublishedDefect(DefectRow):
    #: As in `findings`.
    fingerprint_v1: str | None
    owner: str | None


#: Takes defects, and returns their owners by fingerprint. Those are in a checkout, not in a store.
FindOwners = Callable[[Store, Sequence[DefectRow]], Mapping[str, str]]


def open_views(
    store: Store, sandbox: bool = False, find_owners: FindOwners | None = None
) -> duckdb.DuckDBPyConnection:
    """Open all views. With `sandbox`, the connection is shut off from the file system."""
    runs = store.catalog.load(list(store.catalog.runs), TABLES)
    connection = open_sandbox(runs, TABLES) if sandbox else open_trusted(runs, TABLES)
    connection.execute(sql_file("attempts") + sql_file("fully_checked"))
    rows = defect_rows(store, save=False)
    owners = find_owners(store, rows) if find_owners and rows else {}
    defects = [
        _PublishedDefect(
            **vars(row),
            fingerprint_v1=store.former_fingerprints.get(row.fingerprint),
            owner=owners.get(row.fingerprint),
        )
        for row in rows
    ]
    add_table(connection, "defects", _PublishedDefect, defects)
    connection.execute(_DEFECTS)
    main_runs = [run.run_id for history in histories(store.runs) for run in history]
    connection.execute(_MAIN_RUNS, {"ids": main_runs})
    return connection


def _numbered_if_repeated(names: Sequence[str]) -> Iterator[str]:
    """Give each repeated column name a number, since a row holds one value for each name."""
    taken = set(names)
    for position, name in enumerate(names):
        if name not in names[:position]:
            yield name
            continue
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        free = next(each for each in numbered if each not in taken)
        taken.add(free)
        yield free


def _with_plain_types(relation: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """Have DuckDB spell as text the columns that Arrow would give in an internal form."""
    casts = ["::VARCHAR" if _INTERNAL_TYPES.search(str(kind)) else "" for kind in relation.types]
    if not any(casts):
        return relation
    return relation.project(", ".join(f"#{n}{cast}" for n, cast in enumerate(casts, start=1)))


def run_sql(
    store: Store,
    statement: str,
    parameters: Mapping[str, str],
    find_owners: FindOwners | None = None,
) -> pa.Table:
    with user_errors():
        connection = open_views(store, sandbox=True, find_owners=find_owners)
        relation = connection.sql(statement, params=dict(parameters) or None)
        if relation is None:
            raise StoreError("there is no SQL query to answer")
        table = _with_plain_types(relation).to_arrow_table()
    return table.rename_columns(list(_numbered_if_repeated(relation.columns)))
