class StoreError(Exception):
    """The store cannot do what was asked. The message says why."""


class WriteError(StoreError):
    """A run could not be stored in full. What was stored before is intact."""
