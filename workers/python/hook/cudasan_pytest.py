"""Lists and selects a suite's tests from inside pytest, and prints their test events.

This runs in the suite's interpreter, so it imports only its siblings and keeps to Python 3.8.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from . import cudasan_imports, cudasan_pools, cudasan_report
else:
    import cudasan_imports
    import cudasan_pools
    import cudasan_report

# pytest has put its own import hook first. With `python_files = *.py` it loads every module.
cudasan_imports.go_first()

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


def _announce(event: str, test: str) -> None:
    _write(f"##cudasan## {event} {json.dumps(test)}")


class Identity(NamedTuple):
    """Names an item in a way that does not depend on which other files are collected."""

    file: str
    #: The part of its node id that follows the file.
    name: str
    #: How many items before it have the same file and name.
    occurrence: int


class Collector:
    """Remembers the order in which items were collected, since a plugin may shuffle them."""

    def __init__(self) -> None:
        self._order: dict[int, int] = {}

    def pytest_itemcollected(self, item: Any) -> None:
        self._order.setdefault(id(item), len(self._order))

    def identities(self, items: list[Any]) -> dict[int, Identity]:
        """Return the identity of each item, by the item's id()."""
        identities = {}
        counts: Counter[tuple[str, str]] = Counter()
        for item in sorted(items, key=lambda item: self._order.get(id(item), len(self._order))):
            if id(item) not in identities:
                file = str(item.path)
                name = item.nodeid.partition("::")[2]
                identities[id(item)] = Identity(file, name, counts[file, name])
                counts[file, name] += 1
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
        if is_file:  # Importing it may end the process, so its name is saved first.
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
        for item in sorted(items.values(), key=lambda item: identities[id(item)].occurrence):
            identity = identities[id(item)]
            test = {"name": item.nodeid, "file": identity.file, "occurrence": identity.occurrence}
            tests.append((identity.file, test))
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
        self._queue = [(name, items.get(Identity(*rest))) for name, *rest in self._selection]
        session.items[:] = [item for _, item in self._queue if item]

    def _take_token(self) -> bool:
        try:
            return self._tokens is None or bool(os.read(self._tokens, 1))
        except BlockingIOError:
            return False

    def _run_test(self, name: str, item: Any, next_item: Any) -> None:
        self._outcome = "passed"
        _announce("started", name)
        with cudasan_report.running_test(name), cudasan_pools.watching_test():
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        _announce(self._outcome, name)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool | None:
        options = session.config.option
        collection_failed = session.testsfailed and not options.continue_on_collection_errors
        if options.collectonly or collection_failed:
            return None  # pytest's own loop says why nothing runs.
        following = iter([item for _, item in self._queue if item][1:])
        for name, item in self._queue:
            if not self._take_token():
                break  # pytest tears down the remaining fixtures when its session ends.
            if item:
                self._run_test(name, item, next(following, None))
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
        files = dict.fromkeys(file for _, file, *_ in selection)
        config.args[:] = [os.path.relpath(file) for file in files]
        config.option.pyargs = False
        config.pluginmanager.register(Runner(selection, config.option.cudasan_tokens))
