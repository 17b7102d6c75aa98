from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FINDINGS = 1
    USAGE = 2
    UNCHECKED = 3
    TEST_FAILED = 4
    INTERRUPTED = 130


class UsageError(Exception):
    """Bad usage or settings. Nothing has run."""
