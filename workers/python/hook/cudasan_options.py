"""The options that a sweep overrides, or does not take from inherited variables."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

#: With this variable, pytest collects what its command names, and not only its tests' files.
ALL_FILES_VARIABLE = "CUDASAN_ALL_FILES"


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

#: The sweep chooses the processes, and none of them runs every test. So none can judge the suite's
#: coverage, or tell which snapshots are unused and may be deleted.
FOR_A_PART_OF_THE_TESTS: dict[str, object] = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "distload": False,
    "cov_fail_under": 0,
    "warn_unused_snapshots": True,
    "update_snapshots": False,
    "update_new_snapshots_only": False,
}
#: The first of these would hide tests, or fail a part of the suite.
FOR_OUR_PROCESSES: dict[str, object] = {
    **FOR_A_PART_OF_THE_TESTS,
    "maxfail": 0,
    "lf": False,
    "stepwise": False,
    "stepwise_skip": False,
    "usepdb": False,
    "fail_on_flaky": False,
    # These would order the tests by a cache that our own processes write.
    "failedfirst": False,
    "newfirst": False,
    # pytest-timeout has no value that turns off a limit from the ini file.
    "session_timeout": 10**9,
    # With these, our processes would erase or overwrite each other's files.
    "cacheclear": False,
    "xmlpath": None,
    "log_file": os.devnull,
    "cov_report": {},
    "htmlpath": None,
    "report_log": None,
    "json_report": False,
}

#: One word may hold switches, then -k, -m or -n, and then its value, as `-vkslow` does.
_JOINED = re.compile(r"-([lqsvx]*)([kmn])(.*)", re.DOTALL)


def override(config: Any, values: Mapping[str, object]) -> None:
    """Set those of these options that pytest has. Some plugins read its first, early parse."""
    for options in (config.option, config.known_args_namespace):
        for name, value in values.items():
            if hasattr(options, name):
                setattr(options, name, value)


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
