"""verification.py imports `describe_commit` from here."""

from .formatting import describe_commit

__all__ = ["describe_commit"]
