"""The Parquet store, and the SQL that DuckDB runs on it."""

from cudasan_batch.queries.read.notebook import connect
from cudasan_batch.queries.store.errors import StoreError

__all__ = ["StoreError", "connect"]
