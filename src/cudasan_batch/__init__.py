"""cudasan-batch. `cudasan_batch.queries.connect` opens a store from Python."""

__version__ = "1.0.0"
