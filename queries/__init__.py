"""The Parquet store, and the questions that DuckDB answers from it."""

from .errors import StoreError
from .notebook import connect

__all__ = ["StoreError", "connect"]
