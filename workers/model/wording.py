"""Counts, lists, durations and paths, as messages and reports word them."""

import os
import posixpath
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePosixPath


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def listed(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def short_commit(commit: str) -> str:
    return commit[:12]


def file_name_as_text(path: str | os.PathLike[str]) -> str:
    """Replace the bytes of a file's name that are not UTF-8, since the store takes only text."""
    return os.fsencode(path).decode(errors="replace")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


@lru_cache(maxsize=2**14)
def within(root: str | None, file: str) -> str:
    """Return a file's path relative to `root` if it lies there, and else its whole path."""
    path = PurePosixPath(posixpath.normpath(file))
    return str(path.relative_to(root)) if root and path.is_relative_to(root) else str(path)
