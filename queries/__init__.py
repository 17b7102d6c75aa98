"""The Parquet store, and the SQL that DuckDB runs on it."""

import os
import warnings
from typing import TYPE_CHECKING

from cudasan_batch.queries.store.errors import StoreError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__all__ = ["StoreError", "connect"]


def connect(store: str | os.PathLike[str] | None = None) -> "DuckDBPyConnection":
    """Open a store as a DuckDB connection with the views `runs`, `results`, `findings`, `defects`.

    A store is a directory or s3://BUCKET/PREFIX, by default $CUDASAN_STORE, else `.cudasan`
    beside the settings. The connection sees the runs that exist now. A damaged run is left out with
    a warning. A store of a newer format raises StoreError.
    """
    # Every command imports this package, and DuckDB is slow to load.
    from cudasan_batch.queries.read.user_sql import open_views
    from cudasan_batch.queries.store.files import store_directory
    from cudasan_batch.queries.store.reader import Store

    path = store_directory(store or os.environ.get("CUDASAN_STORE") or None)
    return open_views(Store(path, warnings.warn))
