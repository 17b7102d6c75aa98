"""Lists, selects and marks a suite's tests from inside pytest.

This runs in the suite's interpreter, so it imports nothing of ours and keeps to Python 3.8.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

import pytest

# Taken before pytest starts to capture, so that marks reach the sanitizer's pipe in any mode.
_STREAM = os.dup(1)
# Options that would hide tests, move them to other processes, or fail a part of the suite.
_NEUTRAL = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "maxfail": 0,
    "lf": False,
    "stepwise": False,
    "stepwise_skip": False,
    "usepdb": False,
    "cov_fail_under": 0,
}


def _write(text: str) -> None:
    os.write(_STREAM, f"\n{text}\n".encode(errors="replace"))


class Lister:
    def __init__(self, path: str) -> None:
        self._path = path
        self._tests: list[dict[str, str]] = []

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            last_line = str(report.longrepr).strip().rpartition("\n")[2].lstrip("E ")
            self._tests.append({"name": report.nodeid, "broken": f"collection error: {last_line}"})
        elif report.skipped:
            self._tests.append({"name": report.nodeid, "skip": "skipped at collection"})

    def pytest_collection_finish(self, session: Any) -> None:
        self._tests += [{"name": item.nodeid, "file": str(item.path)} for item in session.items]
        with open(self._path, "w") as listing:
            json.dump(self._tests, listing)


class Runner:
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files
        self._outcome = "passed"

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = {item.nodeid: item for item in items if item.nodeid in self._files}.values()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        self._outcome = "passed"
        _write(f"##cudasan## started {json.dumps(item.nodeid)}")
        ending: Any = yield
        if ending.excinfo is None:  # Otherwise pytest itself is being stopped.
            _write(f"##cudasan## {self._outcome} {json.dumps(item.nodeid)}")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._outcome = "failed"
            # pytest explains failures when it ends, and it may be stopped before then.
            _write(report.longreprtext[-4000:])
        elif report.skipped and self._outcome == "passed":
            ran = report.when == "call" and hasattr(report, "wasxfail")
            self._outcome = "passed" if ran else "skipped"
        if report.when == "teardown":
            # The driver's own log tells of device faults, and capture has swallowed it.
            for line in set(report.capstderr.splitlines()):
                if "[CUDA][E]" in line:
                    _write(line)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--cudasan-list", help="write the collected tests to this file")
    parser.addoption("--cudasan-select", help="run the tests in this file")


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_cmdline_main(config: Any) -> Iterator[None]:
    for options in (config.option, config.known_args_namespace):
        for name, value in _NEUTRAL.items():
            if hasattr(options, name):
                setattr(options, name, value)
    yield


def pytest_configure(config: Any) -> None:
    if config.option.cudasan_list:
        config.pluginmanager.register(Lister(config.option.cudasan_list))
    elif config.option.cudasan_select:
        with open(config.option.cudasan_select) as selection:
            files = json.load(selection)
        # The command line is the listing's, so node ids are too; only these files are imported.
        config.args[:] = map(os.path.relpath, dict.fromkeys(files.values()))
        config.option.pyargs = False
        config.pluginmanager.register(Runner(files))
