"""The lines by which a mode's plugin speaks to the worker. This keeps to Python 3.8."""

from __future__ import annotations

import json
import os
from typing import Any

_MARK = "##cudasan## vary "

#: The named pipe on which the worker answers. It lies beside the start-up hook's report.
ANSWERS = "vary-answers"


class Marks:
    """Make this before pytest starts to capture, so that the lines reach the sanitizer's pipe."""

    def __init__(self) -> None:
        self._descriptor = os.dup(1)

    def say(self, word: str, **facts: Any) -> None:
        os.write(self._descriptor, f"\n{_MARK}{json.dumps([word, facts])}\n".encode())


def read_mark(line: str) -> tuple[str, dict[str, Any]] | None:
    _, found, text = line.partition(_MARK)
    if not found:
        return None
    try:
        word, facts = json.loads(text)
    except (ValueError, TypeError):
        return None
    return (word, facts) if isinstance(facts, dict) else None


def report_as_skipped(item: Any, report: Any, reason: str) -> None:
    """Turn the report of a test that cannot be varied into a skip."""
    report.outcome = "skipped"
    report.longrepr = (str(item.path), 0, reason)
    keep_from_reruns(item)


def keep_from_reruns(item: Any) -> None:
    """Mark a skipped test, or the sweep would try it again after the tests before it."""
    item.add_marker("skip")
