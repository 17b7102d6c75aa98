"""Opens every view of every run, for SQL that the product did not write."""

from collections.abc import Mapping

import duckdb
import pyarrow as pa

from cudasan_batch.queries.history.branches import histories
from cudasan_batch.queries.history.changes import DefectRow, defect_rows
from cudasan_batch.queries.store.connection import add_table, open_sandbox, open_trusted
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.layout import TABLES
from cudasan_batch.queries.store.reader import Store, user_errors


def open_views(store: Store, sandbox: bool = False) -> duckdb.DuckDBPyConnection:
    """A sandbox is shut off from the file system."""
    runs = store.catalog.load(list(store.catalog.runs), TABLES)
    connection = (open_sandbox if sandbox else open_trusted)(runs, TABLES)
    add_table(connection, "defects", DefectRow, defect_rows(store, save=False))
    connection.execute(
        "CREATE TABLE main_runs AS FROM runs WHERE run_id IN (SELECT unnest($ids::VARCHAR[]))",
        {"ids": [run.run_id for history in histories(store) for run in history]},
    )
    return connection


def run_sql(store: Store, statement: str, parameters: Mapping[str, str]) -> pa.Table:
    with user_errors():
        relation = open_views(store, sandbox=True).sql(statement, params=dict(parameters) or None)
        if relation is None:
            raise StoreError("there is no SQL query to answer")
        table = relation.to_arrow_table()
    # A join can give two columns one name, and a row could hold only one of them.
    names = table.column_names
    return table.rename_columns(
        [f"{name}_{n}" if (n := names[:i].count(name)) else name for i, name in enumerate(names)]
    )
