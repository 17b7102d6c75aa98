"""Lists and selects a suite's tests from inside pytest, and prints their test events.

This runs in the suite's interpreter, so it imports only its siblings and keeps to Python 3.8.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import select
import shlex
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from . import (
        cudasan_driver,
        cudasan_imports,
        cudasan_launches,
        cudasan_limits,
        cudasan_options,
        cudasan_pools,
        cudasan_report,
        cudasan_saved_reports,
    )
    from .cudasan_events import end_of, event_line, start_of
    from .cudasan_selection import Collector, Selection, has_skip_mark
else:
    import cudasan_driver
    import cudasan_imports
    import cudasan_launches
    import cudasan_limits
    import cudasan_options
    import cudasan_pools
    import cudasan_report
    import cudasan_saved_reports
    from cudasan_events import end_of, event_line, start_of
    from cudasan_selection import Collector, Selection, has_skip_mark

# pytest has put its own import hook first. With `python_files = *.py` it loads every module.
cudasan_imports.go_first()

# Taken before pytest starts to capture, so that events reach the sanitizer's pipe in any mode.
# A file object keeps working while a test replaces `os.write`, as pyfakefs does.
_STREAM = open(os.dup(1), "wb", buffering=0, closefd=False)  # noqa: SIM115
_SEVERAL_PROCESSES = "several processes run these tests: give the suite their launcher as launcher"
_INHERITS_OPTIONS = "--cudasan-inherits-options"
_TRACEBACK_CHARS = 4_000


def _write(text: str) -> None:
    _STREAM.write(f"\n{text}\n".encode(errors="replace"))


cudasan_launches.announce_rounds_with(_write)


def _announce(event: str, test: str, reason: str = "") -> None:
    _write(event_line(event, test, reason))


def _failure_reason(report: Any) -> str:
    """Return the first line of a failure's message, or all of it if that line only leads in."""
    crash = getattr(report.longrepr, "reprcrash", None)
    # A missing fixture has an `errorstring`, and an unexpected pass has only a text.
    message = getattr(crash, "message", None) or getattr(report.longrepr, "errorstring", None)
    message = (message or report.longreprtext).strip()
    first_line = message.partition("\n")[0].rstrip()
    reason = message if first_line.endswith(":") else first_line
    return reason if report.when == "call" else f"in its {report.when}: {reason}"


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail)
    if not isinstance(report.longrepr, tuple):
        return ""
    _, _, message = report.longrepr
    return re.sub(r"^Skipped(: |$)", "", str(message))


def _claim(tokens: str) -> None:
    """Ranks that a script has started would share the tokens, and each test would run on one."""
    try:
        os.mkdir(f"{tokens}.claimed")
    except FileExistsError:
        _announce("trouble", _SEVERAL_PROCESSES)
        pytest.exit(_SEVERAL_PROCESSES)


class ListingPlugin(Collector):
    def __init__(self, directory: str) -> None:
        super().__init__()
        self._directory = directory
        self._problems: dict[str, tuple[str, dict[str, Any]]] = {}
        self._complete = False

    def _save(self, name: str, content: bytes) -> None:
        if "CUDASAN_SILENT_RANK" in os.environ:
            name = f"{os.getpid()}.{name}"  # The first rank alone has the plain name.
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
        tests += [(fields["file"], fields) for _, fields in self.listed(session.items)]
        config = session.config
        listing = {"tests": tests, "root": str(config.rootpath), "targets": config.args}
        self._save("tests.json", json.dumps(listing).encode())


class RunningPlugin:
    def __init__(self, selection: Selection, options: Any) -> None:
        self._selection = selection
        self._tokens = None
        if options.cudasan_tokens:
            pipe = os.open(options.cudasan_tokens, os.O_RDONLY | os.O_NONBLOCK)
            self._tokens = open(pipe, "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._is_open_ended = options.cudasan_open_ended
        self._driver = cudasan_driver.Driver()
        self._waits_for_gpu = cudasan_driver.NO_WAIT_VARIABLE not in os.environ
        self._saves_reports_in = os.environ.pop(cudasan_saved_reports.DIRECTORY_VARIABLE, None)
        self._reports: list[Any] = []
        self._outcome = "passed"
        self._reason = ""
        self._was_rerun = False

    def _take_token(self) -> bool:
        return self._tokens is None or bool(self._tokens.read(1))

    def _wait_for_gpu(self) -> None:
        """Have the sanitizer report a test's last kernels while that test is still running."""
        if self._waits_for_gpu and self._driver.has_context():
            _write("##cudasan## wait begins")
            _write(f"##cudasan## wait ends {self._driver.synchronize()}")

    def _save_reports(self, name: str, item: Any) -> None:
        if self._saves_reports_in:
            outcome = "passed" if self._outcome == "xfailed" else self._outcome
            directory = self._saves_reports_in
            with contextlib.suppress(OSError):  # Without them, the test is shown in fewer words.
                cudasan_saved_reports.save(item.config, directory, name, outcome, self._reports)

    def _run_test(self, name: str, item: Any, next_item: Any) -> None:
        self._outcome = "passed"
        self._reason = ""
        self._was_rerun = False
        self._reports = []
        _announce("started", name)
        with cudasan_report.running_test(name), cudasan_pools.watching_test():
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        if self._outcome == "passed" and not any(each.when == "call" for each in self._reports):
            self._outcome = "skipped"
            self._reason = "pytest did not call it"
        self._save_reports(name, item)
        self._wait_for_gpu()
        if self._outcome == "skipped":
            _announce("marked" if has_skip_mark(item) else "skipped", name, self._reason)
        elif self._outcome == "failed":
            _announce("failed", name, self._reason)
        elif self._outcome == "passed" and self._was_rerun:
            _announce("flaky", name)
        else:
            _announce(self._outcome, name)

    def _run_selection(self, session: Any) -> None:
        tests = self._selection.tests()
        items = [item for _, item in tests if item]
        # pytest tears down what the next item does not share. More like the last may come.
        may_follow = copy.copy(items[-1]) if items and self._is_open_ended else None
        following = iter([*items[1:], may_follow])
        for name, item in tests:
            if not self._take_token():
                return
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

    def _tear_down_to(self, session: Any, node: Any) -> bool:
        """Tear down the fixtures that a node does not share, and tell whether that went well."""
        try:
            session._setupstate.teardown_exact(node)  # pytest has no public way to do this.
        except BaseException as error:  # pytest's own outcomes are no `Exception`.
            _write(end_of(traceback.format_exc(), _TRACEBACK_CHARS))
            _announce("trouble", start_of(f"a fixture failed in its teardown: {error!r}", 300))
            return False
        return True

    def _collect_more_tests(self, session: Any) -> bool:
        """Collect the next selection, and tell whether that went well."""
        _, last_item = self._selection.tests()[-1]
        try:
            if self._selection.read():
                if not self._tear_down_to(session, last_item.getparent(pytest.File).parent):
                    return False
                with self._selection.as_before_any_test():
                    session.config.hook.pytest_collection(session=session)
        except Exception:  # A test may have removed the working directory, for one.
            return False
        return not session.testsfailed and self._selection.is_as_listed()

    def _prepare_more_tests(self, session: Any) -> bool:
        """What this process cannot collect is left to a new one."""
        # The worker knows of every failure. At exit, it would not know which of them pytest means.
        session.testsfailed = 0
        is_collected = self._collect_more_tests(session)
        items = [item for _, item in self._selection.tests()]
        session.testscollected = len(items)  # With none, pytest would exit with an error.
        if not is_collected:
            session.testsfailed = 0
            return False
        session.items[:] = items
        return self._tear_down_to(session, items[0])

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        """Keep pytest-timeout from starting its timer, and pass its limit on."""
        _write(f"##cudasan## limit {settings.timeout:f}")
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: Any) -> None:
        cudasan_limits.lift(item)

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

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            _write(end_of(report.longreprtext, _TRACEBACK_CHARS))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self, session: Any) -> Iterator[None]:
        """Tell the worker if its tests may need the files that they were listed with."""
        ending: Any = yield
        if self._selection.has_all_files:
            session.testsfailed = 0  # A file with an error matters only to its own tests.
        elif ending.excinfo or session.testsfailed or self._selection.has_deselected_test():
            _write("##cudasan## wants all files")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool | None:
        options = session.config.option
        collection_failed = session.testsfailed and not options.continue_on_collection_errors
        if options.collectonly or collection_failed:
            return None  # pytest's own loop says why nothing runs.
        if options.cudasan_tokens:
            _claim(options.cudasan_tokens)
        self._run_selection(session)
        # The worker learns of a test that was not collected only when this process ends.
        if self._is_open_ended and self._selection.is_as_listed():
            while self._wait_for_tokens() and self._prepare_more_tests(session):
                self._run_selection(session)
        self._tear_down_to(session, None)
        return True

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)
        if report.failed:
            if self._outcome != "failed":
                self._reason = _failure_reason(report)
            self._outcome = "failed"
            # pytest explains failures when it ends, and it may be stopped before then.
            _write(end_of(report.longreprtext, _TRACEBACK_CHARS))
        elif report.outcome in ("rerun", "retried"):  # A plugin will try again.
            self._was_rerun = True
            _write(end_of(report.longreprtext, _TRACEBACK_CHARS))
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


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: Any, args: list[str]) -> Iterator[None]:
    _drop_inherited_selection(args)
    options = early_config.known_args_namespace
    is_shown_elsewhere = cudasan_saved_reports.DIRECTORY_VARIABLE in os.environ
    if is_shown_elsewhere and getattr(options, "capture", None) == "no":
        options.capture = "fd"  # Only a report takes the output to `pytest --cudasan -s`.
    yield


def _drop_inherited_selection(args: list[str]) -> None:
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
    cudasan_options.override(config, cudasan_options.FOR_OUR_PROCESSES)
    _share_base_directory(config.option)
    yield


def pytest_configure(config: Any) -> None:
    if config.option.cudasan_list:
        config.pluginmanager.register(ListingPlugin(config.option.cudasan_list))
    elif config.option.cudasan_select:
        has_all_files = bool(os.environ.pop(cudasan_options.ALL_FILES_VARIABLE, None))
        selection = Selection(config, has_all_files=has_all_files)
        selection.read()
        config.pluginmanager.register(selection)
        config.pluginmanager.register(RunningPlugin(selection, config.option))
