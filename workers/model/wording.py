"""Counts, lists, durations and paths, as messages and reports word them."""

import posixpath
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


@lru_cache(maxsize=2**14)
def within(root: str | None, file: str) -> str:
    """Relative to the repository, if it lies there."""
    path = PurePosixPath(posixpath.normpath(file))
    return str(path.relative_to(root)) if root and path.is_relative_to(root) else str(path)
