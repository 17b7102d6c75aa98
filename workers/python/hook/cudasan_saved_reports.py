"""Carries pytest's own reports from a sanitized process to the `pytest --cudasan` that shows them.

A test has one file for each way in which its tries ended, and the latest such try is kept.
"""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any

DIRECTORY_VARIABLE = "CUDASAN_PYTEST_REPORTS"


def _path(directory: str, test: str, outcome: str) -> str:
    digest = hashlib.sha256(ascii(test).encode()).hexdigest()
    return os.path.join(directory, f"{digest}.{outcome}")


def save(config: Any, directory: str, test: str, outcome: str, reports: list[Any]) -> None:
    """`outcome` is "passed", "skipped" or "failed"."""
    serialize = config.hook.pytest_report_to_serializable
    plain = [serialize(config=config, report=report) for report in reports]
    # Another tool's process may be saving the same test.
    aside = os.path.join(directory, str(os.getpid()))
    with open(aside, "w") as file:
        # A test may record any object as a property.
        json.dump(plain, file, default=str, skipkeys=True)
    os.replace(aside, _path(directory, test, outcome))


def take(config: Any, directory: str, test: str, outcome: str) -> list[Any]:
    """Return the reports of a test's latest try with this outcome, or none if it has none."""
    path = _path(directory, test, outcome)
    if not os.path.exists(path):
        return []
    with open(path) as file:
        plain = json.load(file)
    os.remove(path)
    for each in plain:
        each["location"] = tuple(each["location"])
        if isinstance(each["longrepr"], list):  # pytest insists that a skip's is a tuple.
            each["longrepr"] = tuple(each["longrepr"])
    return [config.hook.pytest_report_from_serializable(config=config, data=each) for each in plain]
