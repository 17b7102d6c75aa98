"""Takes over pytest's loop: hands its tests to the driver, and reports what comes back."""

import argparse
import contextlib
import glob
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from cudasan_batch.workers.model.test import Test, numbered
from cudasan_batch.workers.python.hook.cudasan_libraries import LIBRARIES
from cudasan_batch.workers.python.hook.cudasan_options import (
    FOR_A_PART_OF_THE_TESTS,
    Selecting,
    override,
    without_selection,
)
from cudasan_batch.workers.python.hook.cudasan_saved_reports import DIRECTORY_VARIABLE
from cudasan_batch.workers.python.hook.cudasan_selection import Collector
from cudasan_batch.workers.suites.model import Collection

from . import OPTION
from .messages import Decision, End, Refusal, Remark, Selection, Start
from .replay import Replay

_DRIVER = f"{__package__}.driver"

#: With any of these options, pytest runs no test.
_RUNS_NOTHING = (
    *("help", "version", "markers", "cacheshow", "collectonly"),
    *("showfixtures", "show_fixtures_per_test", "setuponly", "setupplan"),
)
#: These options would be out of place in a command that repeats one test.
_ONLY_FOR_THIS_PROCESS = Selecting(
    with_value=("-n", "--numprocesses", "--dist", "--maxfail", "--junitxml", "--junit-xml"),
    switches=(OPTION, "-x", "--exitfirst", "--lf", "--last-failed", "--ff", "--sw", "--stepwise"),
)
_QUOTED_CHARS = 2_000


class _Driver:
    """The process that runs the sweep. It shares no modules, variables or signals with pytest."""

    def __init__(self, scratch: Path) -> None:
        self._output = scratch / "driver.log"
        ours, theirs = socket.socketpair()
        with theirs, self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _DRIVER, str(theirs.fileno())],
                env={**os.environ, DIRECTORY_VARIABLE: str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def send(self, message: Start | Selection | None) -> None:
        """None stops the sweep. A driver that has ended says why when it is next heard."""
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> list[Decision] | Remark | End | Refusal:
        try:
            message: list[Decision] | Remark | End | Refusal = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            last_words = self._output.read_text(errors="replace")[-_QUOTED_CHARS:]
            reason = f"{OPTION}: the sweep ended with status {status}\n{last_words}"
            pytest.exit(reason.strip(), pytest.ExitCode.INTERNAL_ERROR)
        return message

    def close(self) -> None:
        # A process that pytest has forked may hold the connection open, so closing it is no signal.
        self.send(None)
        self._connection.close()
        self._process.wait()


def _named_paths(config: pytest.Config) -> dict[str, str]:
    """Return the path in each argument that names tests, before pytest knows all its options."""
    words = config.known_args_namespace.file_or_dir
    paths = {word: word.partition("::")[0] for word in words}
    # The value of an option that a conftest.py has yet to add is among those words too.
    return {word: path for word, path in paths.items() if os.path.exists(path)}


def _common_path(config: pytest.Config) -> str:
    """Return the deepest path that holds all that pytest is about to collect."""
    start = config.invocation_params.dir
    paths = list(_named_paths(config).values())
    if not paths and start == config.rootpath:
        paths = [path for each in config.getini("testpaths") for path in glob.glob(each)]
    return os.path.commonpath([os.path.abspath(path) for path in paths or [str(start)]])


def _program() -> tuple[str, ...]:
    """`python -m pytest` would make the working directory importable, which `pytest` does not."""
    script = os.path.abspath(sys.argv[0])
    is_script = Path(script).name in ("pytest", "py.test") and os.access(script, os.X_OK)
    return (script,) if is_script else (sys.executable, "-m", "pytest")


def _refuse_debuggers(options: argparse.Namespace) -> None:
    if getattr(options, "usepdb", False) or getattr(options, "trace", False):
        raise pytest.UsageError(f"{OPTION} runs tests in other processes, so it has no debugger")


class SanitizedSession(Collector):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        words = [str(word) for word in config.invocation_params.args]
        arguments = without_selection(words, _ONLY_FOR_THIS_PROCESS)
        self._command = (*_program(), *arguments)
        self._last_lines: list[str] = []
        #: Whether pytest has tests for the sweep, and the run has yet to pass.
        self._needs_a_pass = False
        self._driver: _Driver | None = None
        options = config.known_args_namespace
        if any(getattr(options, name, None) for name in _RUNS_NOTHING):
            return
        _refuse_debuggers(options)
        scratch = tempfile.TemporaryDirectory(prefix="cudasan-")
        config.add_cleanup(scratch.cleanup)
        self._scratch = Path(scratch.name)
        self._driver = _Driver(self._scratch)
        config.add_cleanup(self._driver.close)
        paths = _named_paths(config)
        others = tuple(word for word in arguments if word not in paths)
        self._driver.send(Start(options.cudasan, _common_path(config), others, scratch.name))
        # A library that is imported while tests are collected must not take most of a GPU.
        for library in LIBRARIES:
            os.environ.update(library.always)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        """Exit 0 only if the run has passed, whatever other plugins make of its tests."""
        override(config, FOR_A_PART_OF_THE_TESTS)
        ending: Any = yield
        if self._needs_a_pass and not (ending.excinfo or ending.get_result()):
            print(f"{OPTION}: the tests have not passed under the sanitizer", file=sys.stderr)
            ending.force_result(pytest.ExitCode.TESTS_FAILED)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._needs_a_pass = bool(self._driver and session.items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        options = session.config.option
        collection_failed = session.testsfailed and not options.continue_on_collection_errors
        if not self._driver or collection_failed or not session.items:
            return None  # pytest's own loop runs no test either, and says why.
        tests, items = self._tests(session)
        config = session.config
        command = self._command
        targets = tuple(word for word in config.args if word in command)
        collection = Collection(command, str(config.invocation_params.dir), targets, tests)
        max_failures = max(1, options.maxfail - session.testsfailed) if options.maxfail else 0
        self._driver.send(Selection(collection, max_failures))

        replay = Replay(session, items, self._scratch)
        try:
            self._follow(self._driver, config, replay)
        except KeyboardInterrupt:
            has_ended = bool(self._last_lines)
            if not has_ended:
                self._driver.send(None)
                self._follow(self._driver, config, replay, is_interrupted=True)
            raise
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        return True

    def _tests(self, session: pytest.Session) -> tuple[tuple[Test, ...], dict[str, pytest.Item]]:
        """Return the tests as a listing would give them, and the item of each by its name."""
        items, fields = zip(*self.listed(session.items), strict=True)
        tests = numbered([Test(**each) for each in fields])
        return tuple(tests), {test.name: item for test, item in zip(tests, items, strict=True)}

    def _follow(
        self, driver: _Driver, config: pytest.Config, replay: Replay, is_interrupted: bool = False
    ) -> None:
        """Report what the driver tells, until its sweep has ended."""
        while True:
            match driver.receive():
                case list(decisions):
                    replay.report(decisions)
                case Remark(text):
                    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
                        terminal.write_line(text, yellow=True)
                case Refusal(reason):
                    raise pytest.UsageError(f"{OPTION}: {reason}")
                case End() as end:
                    self._last_lines = list(end.lines)
                    self._needs_a_pass = not end.passed
                    replay.report(end.decisions)
                    if not is_interrupted:
                        replay.conclude(end)
                    return

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._last_lines:
            terminalreporter.section("cudasan-batch")
        for line in self._last_lines:
            terminalreporter.write_line(line)
