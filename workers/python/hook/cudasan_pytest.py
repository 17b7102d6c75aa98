"""Lists and selects a suite's tests from inside pytest, and prints their test events.

This runs in the suite's interpreter, so it imports only its siblings and keeps to Python 3.8.
"""

from __future__ import annotations

import json
import os
import re
import select
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from . import cudasan_driver, cudasan_imports, cudasan_options, cudasan_pools, cudasan_report
else:
    import cudasan_driver
    import cudasan_imports
    import cudasan_options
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
_INHERITS_OPTIONS = "--cudasan-inherits-options"


def _write(text: str) -> None:
    os.write(_STREAM, f"\n{text}\n".encode(errors="replace"))


def _announce(event: str, test: str, reason: str = "") -> None:
    texts = [test, reason[:1000]] if reason else [test]
    _write(f"##cudasan## {event} {' '.join(map(json.dumps, texts))}")


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail)
    if not isinstance(report.longrepr, tuple):
        return ""
    _, _, message = report.longrepr
    return re.sub(r"^Skipped(: |$)", "", str(message))


def _has_skip_mark(item: Any) -> bool:
    """Tell whether a test is sure to skip, whichever tests run before it."""
    for mark in item.iter_markers("skipif"):
        conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
        # A condition in a string is evaluated only when the test is set up.
        if any(not isinstance(each, str) and each for each in conditions):
            return True
    decorated = [getattr(item, "function", None), getattr(item, "cls", None)]
    skipped_by_unittest = any(getattr(each, "__unittest_skip__", False) for each in decorated)
    return skipped_by_unittest or item.get_closest_marker("skip") is not None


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
            problem = {"skip": f"skipped at collection: {_skip_reason(report)}".rstrip(": ")}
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


class Selection(Collector):
    """Holds the tests that the worker has chosen, and collects each file only when it must."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config = config
        self._chosen: list[tuple[str, Identity]] = []
        self._items: dict[Identity, Any] = {}
        self._files: set[str] = set()
        self._directories: dict[Any, Any] = {}

    def read(self) -> bool:
        """Read the worker's choice, and tell whether pytest has files to collect for it."""
        with open(self._config.option.cudasan_select) as file:
            self._chosen = [(name, Identity(*rest)) for name, *rest in json.load(file)]
        files = dict.fromkeys(identity.file for _, identity in self._chosen)
        new_files = [file for file in files if file not in self._files]
        self._files.update(new_files)
        self._order.clear()
        # The command line is the listing's, so the settings are too. Only these files are imported.
        start = self._config.invocation_params.dir
        self._config.args[:] = [os.path.relpath(file, start) for file in new_files]
        self._config.option.pyargs = False
        return bool(new_files)

    def tests(self) -> list[tuple[str, Any]]:
        """Return each chosen test's name and its item, which is None if it was not collected."""
        return [(name, self._items.get(identity)) for name, identity in self._chosen]

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_collect_directory(self, path: Any) -> Iterator[None]:
        """Keep one node for each directory, since that node has the fixtures of conftest.py."""
        outcome: Any = yield
        if not outcome.excinfo and outcome.get_result() is not None:
            outcome.force_result(self._directories.setdefault(path, outcome.get_result()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        identities = self.identities(session.items)
        self._items.update((identities[id(item)], item) for item in session.items)
        session.items[:] = [item for _, item in self.tests() if item]


class Runner:
    def __init__(self, selection: Selection, options: Any) -> None:
        self._selection = selection
        tokens = options.cudasan_tokens
        self._tokens = os.open(tokens, os.O_RDONLY | os.O_NONBLOCK) if tokens else None
        self._is_open_ended = options.cudasan_open_ended
        self._driver = cudasan_driver.Driver()
        self._waits_for_gpu = cudasan_driver.NO_WAIT_VARIABLE not in os.environ
        self._outcome = "passed"
        self._reason = ""
        self._was_rerun = False

    def _take_token(self) -> bool:
        try:
            return self._tokens is None or bool(os.read(self._tokens, 1))
        except BlockingIOError:
            return False

    def _wait_for_gpu(self) -> None:
        """Have the sanitizer report a test's last kernels while that test is still running."""
        if self._waits_for_gpu and self._driver.has_context():
            _write("##cudasan## wait begins")
            _write(f"##cudasan## wait ends {self._driver.synchronize()}")

    def _run_test(self, name: str, item: Any, next_item: Any) -> None:
        self._outcome = "passed"
        self._reason = ""
        self._was_rerun = False
        _announce("started", name)
        with cudasan_report.running_test(name), cudasan_pools.watching_test():
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        self._wait_for_gpu()
        if self._outcome == "skipped":
            _announce("marked" if _has_skip_mark(item) else "skipped", name, self._reason)
        elif self._outcome == "passed" and self._was_rerun:
            _announce("flaky", name)
        else:
            _announce(self._outcome, name)

    def _run_selection(self, session: Any) -> None:
        tests = self._selection.tests()
        items = [item for _, item in tests if item]
        # pytest tears down what the next item does not share. More tests of the file may yet come.
        may_follow = items[-1].getparent(pytest.File) if items and self._is_open_ended else None
        following = iter([*items[1:], may_follow])
        for name, item in tests:
            if not self._take_token():
                return  # pytest tears down the remaining fixtures when its session ends.
            if item:
                self._run_test(name, item, next(following))
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)

    def _wait_for_tokens(self) -> bool:
        """Ask for more tests, and return False if the worker closes the pipe instead."""
        assert self._tokens is not None
        pipe = select.poll()
        pipe.register(self._tokens, select.POLLIN)
        _write("##cudasan## wants tests")
        ((_, events),) = pipe.poll()
        return bool(events & select.POLLIN)

    def _prepare_more_tests(self, session: Any) -> bool:
        """Collect the next selection. What this process cannot collect is left to a new one."""
        failures = session.testsfailed
        if self._selection.read():
            session.config.hook.pytest_collection(session=session)
        items = [item for _, item in self._selection.tests()]
        session.testscollected = len(items)  # With none, pytest would exit with an error.
        if session.testsfailed > failures or not all(items):
            session.testsfailed = failures
            return False
        session.items[:] = items
        # The last test kept its file's fixtures. pytest has no public way to tear them down.
        session._setupstate.teardown_exact(items[0])
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        """Keep pytest-timeout from starting its timer, and pass its limit on."""
        _write(f"##cudasan## limit {settings.timeout:f}")
        return True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Iterator[None]:
        """Mark the setup and the teardown of each fixture that outlives a test."""
        if fixturedef.scope == "function":
            yield
            return
        # Finalizers run in reverse order, so these two surround the fixture's own.
        fixturedef.addfinalizer(lambda: _write("##cudasan## fixture ends"))
        _write("##cudasan## fixture begins")
        yield
        _write("##cudasan## fixture ends")
        fixturedef.addfinalizer(lambda: _write("##cudasan## fixture begins"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool | None:
        options = session.config.option
        collection_failed = session.testsfailed and not options.continue_on_collection_errors
        if options.collectonly or collection_failed:
            return None  # pytest's own loop says why nothing runs.
        self._run_selection(session)
        # Tests that were not collected stay with this process, and hold up the sweep until it ends.
        if self._is_open_ended and all(item for _, item in self._selection.tests()):
            while self._wait_for_tokens() and self._prepare_more_tests(session):
                self._run_selection(session)
        return True

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._outcome = "failed"
            # pytest explains failures when it ends, and it may be stopped before then.
            _write(report.longreprtext[-4000:])
        elif report.outcome == "rerun":  # pytest-rerunfailures will try again.
            self._was_rerun = True
            _write(report.longreprtext[-4000:])
        elif report.skipped and self._outcome in ("passed", "xfailed"):
            if report.when != "setup" and hasattr(report, "wasxfail"):
                self._outcome = "xfailed"
            elif not hasattr(report, "context"):  # Only a subtest's report has one.
                self._outcome = "skipped"
                self._reason = _skip_reason(report)
        if report.when == "teardown":
            # The driver's own log tells of device faults, and capture has swallowed it.
            for line in set(report.capstderr.splitlines()):
                if "[CUDA][E]" in line:
                    _write(line)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--cudasan-list", help="write the collected tests to this directory")
    parser.addoption("--cudasan-select", help="run the tests in this file")
    parser.addoption("--cudasan-tokens", help="take a byte from this pipe before each test")
    parser.addoption("--cudasan-open-ended", action="store_true", help="then wait for more tests")
    parser.addoption(_INHERITS_OPTIONS, action="store_true", help="PYTEST_ADDOPTS selects no tests")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(args: list[str]) -> None:
    """Take out the options by which an inherited PYTEST_ADDOPTS would leave tests out."""
    if _INHERITS_OPTIONS not in args:
        return
    inherited = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    for start in range(len(args)):
        end = start + len(inherited)
        if args[start:end] == inherited:
            args[start:end] = cudasan_options.without_selection(inherited, cudasan_options.PYTEST)
            return


def _share_base_directory(options: Any) -> None:
    """pytest empties --basetemp when it starts. Below a root, each process has a directory."""
    stated = getattr(options, "basetemp", None)
    if stated:
        os.makedirs(stated, exist_ok=True)
        os.environ["PYTEST_DEBUG_TEMPROOT"] = os.path.abspath(stated)
        options.basetemp = None


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_cmdline_main(config: Any) -> Iterator[None]:
    for options in (config.option, config.known_args_namespace):
        for name, value in _NEUTRAL.items():
            if hasattr(options, name):
                setattr(options, name, value)
    _share_base_directory(config.option)
    yield


def pytest_configure(config: Any) -> None:
    if config.option.cudasan_list:
        config.pluginmanager.register(Lister(config.option.cudasan_list))
    elif config.option.cudasan_select:
        selection = Selection(config)
        selection.read()
        config.pluginmanager.register(selection)
        config.pluginmanager.register(Runner(selection, config.option))
