"""The store's tables and files, and how a run is written and opened."""
