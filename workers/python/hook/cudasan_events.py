"""Makes the lines by which the plugins for pytest and lit tell the worker about their tests."""

from __future__ import annotations

import json
import re

#: The worker reads lines of up to 32,768 characters, and JSON may spell one character with 12.
_REASON_CHARS = 2_000

_LAST_WORD = re.compile(r"(?<!\S)\S*\Z")
_FIRST_WORD = re.compile(r"\A\S*")


def start_of(text: str, length: int) -> str:
    """Shorten a text between two words, since the worker could not mask a part of a secret."""
    return text if len(text) <= length else _LAST_WORD.sub("", text[:length])


def end_of(text: str, length: int) -> str:
    """Shorten a text as `start_of` does, but keep its end."""
    return text if len(text) <= length else _FIRST_WORD.sub("", text[-length:])


def event_line(event: str, test: str, reason: str = "") -> str:
    texts = [test, start_of(reason, _REASON_CHARS)] if reason else [test]
    return f"##cudasan## {event} {' '.join(map(json.dumps, texts))}"
