"""The Python API."""

import os
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def connect(store: str | os.PathLike[str] | None = None) -> "DuckDBPyConnection":
    """Open a store as a DuckDB connection with the views `runs`, `results`, `findings`, `defects`.

    A store is a directory or s3://BUCKET/PREFIX, by default $CUDASAN_STORE, else `.cudasan`. The
    connection sees the runs that exist now. A damaged run is left out with a warning, and a store
    of a newer format raises StoreError.
    """
    from cudasan_batch.queries.store.files import store_directory
    from cudasan_batch.queries.store.reader import Store

    from .user_sql import open_views

    path = store_directory(store or os.environ.get("CUDASAN_STORE") or ".cudasan")
    return open_views(Store(path, warnings.warn))
