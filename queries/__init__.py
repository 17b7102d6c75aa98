"""The Parquet store, and the questions that DuckDB answers from it."""
