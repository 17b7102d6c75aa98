"""The options that leave tests out, which a sweep does not take from inherited variables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple


class Selecting(NamedTuple):
    with_value: tuple[str, ...]
    switches: tuple[str, ...]


#: Those after the first five, and most switches, belong to plugins.
PYTEST = Selecting(
    with_value=(
        "-k",
        "-m",
        "--deselect",
        "--ignore",
        "--ignore-glob",
        "--splits",
        "--group",
        "--shard-id",
        "--num-shards",
        "--test-group",
        "--test-group-count",
    ),
    switches=("--collect-only", "--co", "--setup-only", "--setup-plan", "--testmon", "--picked"),
)
LIT = Selecting(
    with_value=(
        "--filter",
        "--filter-out",
        "--unsupported",
        "--max-tests",
        "--num-shards",
        "--run-shard",
    ),
    switches=("--filter-failed", "--exclude-xfail", "--no-execute"),
)

#: One word may hold switches, then -k, -m or -n, and then its value, as `-vkslow` does.
_JOINED = re.compile(r"-([lqsvx]*)([kmn])(.*)", re.DOTALL)


def _separated(word: str) -> list[str]:
    joined = _JOINED.fullmatch(word)
    if not joined:
        return [word]
    switches, letter, value = joined.groups()
    option = f"-{letter}={value}" if value else f"-{letter}"
    return [f"-{switches}", option] if switches else [option]


def has_selection(words: Sequence[str], selecting: Selecting) -> bool:
    names = (part.partition("=")[0] for word in words for part in _separated(word))
    return any(name in selecting.with_value + selecting.switches for name in names)


def without_selection(words: Sequence[str], selecting: Selecting) -> list[str]:
    kept = []
    rest = (part for word in words for part in _separated(word))
    for word in rest:
        name, has_value, _ = word.partition("=")
        if name in selecting.with_value:
            if not has_value:
                next(rest, None)
        elif name not in selecting.switches:
            kept.append(word)
    return kept
