"""Lists and selects a suite's tests from inside pytest, and prints their test events.

This runs in the suite's interpreter, so it imports nothing of ours and keeps to Python 3.8.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

# Taken before pytest starts to capture, so that events reach the sanitizer's pipe in any mode.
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


class Collector:
    """Knows each item in a way that does not depend on which other files are collected."""

    def __init__(self) -> None:
        self._order: dict[int, int] = {}

    def pytest_itemcollected(self, item: Any) -> None:
        self._order.setdefault(id(item), len(self._order))

    def identities(self, items: list[Any]) -> dict[int, tuple[str, str, int]]:
        """By id(): its file, the rest of its node id, and how many before it have the same."""
        identities = {}
        counts: Counter[tuple[str, str]] = Counter()
        # In the order of collection, because a plugin may have shuffled them since.
        for item in sorted(items, key=lambda item: self._order.get(id(item), len(self._order))):
            if id(item) not in identities:
                key = str(item.path), item.nodeid.partition("::")[2]
                identities[id(item)] = (*key, counts[key])
                counts[key] += 1
        return identities


class Lister(Collector):
    def __init__(self, directory: str) -> None:
        super().__init__()
        self._directory = directory
        self._problems: dict[str, tuple[str, dict[str, Any]]] = {}
        self._complete = False

    def _save(self, name: str, content: bytes) -> None:
        with open(os.path.join(self._directory, name), "wb") as file:
            file.write(content)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: Any) -> Iterator[None]:
        is_file = isinstance(collector, pytest.File)
        if is_file:  # It may end the process.
            self._save("importing", os.fsencode(collector.path))
        ending: Any = yield
        if ending.excinfo:
            return
        if is_file:
            self._save("importing", b"")
        report = ending.get_result()
        if report.failed:
            last_line = str(report.longrepr).strip().rpartition("\n")[2].lstrip("E ")
            problem = {"broken": f"collection error: {last_line}"}
        elif report.skipped:
            problem = {"skip": "skipped at collection"}
        else:
            return
        self._problems[report.nodeid] = str(collector.path), {"name": report.nodeid, **problem}

    def pytest_collection_modifyitems(self) -> None:
        self._complete = True  # pytest calls the next hook even when collection was cut short.

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        if not self._complete:
            return
        tests = list(self._problems.values())
        identities = self.identities(session.items)
        items = {id(item): item for item in session.items}
        # The first of two items with one id must get the plain name, however they were shuffled.
        for key in sorted(items, key=lambda key: identities[key][2]):
            file, _, occurrence = identities[key]
            tests.append(
                (file, {"name": items[key].nodeid, "file": file, "occurrence": occurrence})
            )
        config = session.config
        listing = {"tests": tests, "root": str(config.rootpath), "targets": config.args}
        self._save("tests.json", json.dumps(listing).encode())


class Runner(Collector):
    def __init__(self, selection: list[list[Any]], tokens: str | None) -> None:
        super().__init__()
        self._selection = selection
        self._tokens = os.open(tokens, os.O_RDONLY | os.O_NONBLOCK) if tokens else None
        #: Each selected test's name and item, or None if it was not collected.
        self._queue: list[tuple[str, Any]] = []
        self._outcome = "passed"

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        identities = self.identities(session.items)
        items = {identities[id(item)]: item for item in session.items}
        self._queue = [(name, items.get(tuple(identity))) for name, *identity in self._selection]
        session.items[:] = [item for _, item in self._queue if item]

    def _take_token(self) -> bool:
        try:
            return self._tokens is None or bool(os.read(self._tokens, 1))
        except BlockingIOError:
            return False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool | None:
        options = session.config.option
        if options.collectonly or (
            session.testsfailed and not options.continue_on_collection_errors
        ):
            return None  # pytest's own loop says why nothing runs.
        following = iter([item for _, item in self._queue if item][1:])
        for name, item in self._queue:
            if not self._take_token():
                break  # pytest tears down the remaining fixtures when its session ends.
            if item:
                self._outcome = "passed"
                _write(f"##cudasan## started {json.dumps(name)}")
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=next(following, None))
                _write(f"##cudasan## {self._outcome} {json.dumps(name)}")
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)
        return True

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._outcome = "failed"
            # pytest explains failures when it ends, and it may be stopped before then.
            _write(report.longreprtext[-4000:])
        elif report.skipped and self._outcome in ("passed", "xfailed"):
            if report.when != "setup" and hasattr(report, "wasxfail"):
                self._outcome = "xfailed"
            elif not hasattr(report, "context"):  # Only a subtest's report has one.
                self._outcome = "skipped"
        if report.when == "teardown":
            # The driver's own log tells of device faults, and capture has swallowed it.
            for line in set(report.capstderr.splitlines()):
                if "[CUDA][E]" in line:
                    _write(line)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--cudasan-list", help="write the collected tests to this directory")
    parser.addoption("--cudasan-select", help="run the tests in this file")
    parser.addoption("--cudasan-tokens", help="take a byte from this pipe before each test")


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
        with open(config.option.cudasan_select) as file:
            selection = json.load(file)
        # The command line is the listing's, so the settings are too. Only these files are imported.
        config.args[:] = map(os.path.relpath, dict.fromkeys(test[1] for test in selection))
        config.option.pyargs = False
        config.pluginmanager.register(Runner(selection, config.option.cudasan_tokens))
