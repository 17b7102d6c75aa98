"""Reads what the start-up hook noted in a process, and tells which libraries the process used."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook.cudasan_libraries import LIBRARIES
from cudasan_batch.workers.python.hook.cudasan_report import REPORT_VARIABLE as REPORT_VARIABLE

from .hook import cudasan_report as events
from .overheads import Span, seconds_compiling
from .programs import binary_holds, files_run_by, is_python


@dataclass(frozen=True, kw_only=True)
class HookReport:
    """In a set of tests, None stands for the time outside any test, and for a whole script."""

    #: Our hook ran, in the process or in one of its children.
    is_python: bool = False
    libraries: frozenset[str] = frozenset()
    #: The tests during which a pool was in force, although we had turned pools off.
    pool_picked: frozenset[str | None] = frozenset()
    #: The tests in which an autotuner launched only some of a kernel's configurations.
    configs_left_out: frozenset[str | None] = frozenset()
    #: Each test of which a child process was killed, with the name of the signal.
    killed_children: frozenset[tuple[str | None, str]] = frozenset()
    #: The libraries that one of our patches did not fit.
    unrecognised: frozenset[str] = frozenset()
    #: The paths of the native libraries that Python code loaded.
    native_files: frozenset[str] = frozenset()
    #: The modules and libraries that may be the project's, each with its signature when first read.
    code_files: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def _marked_libraries(program: Program, modules: Collection[str]) -> set[str]:
    binaries = files_run_by(program.argv, program.cwd)
    # A wrapper hides the program that it starts, but the stacks name that program.
    binaries |= {module for module in modules if os.path.isabs(module) and ".so" not in module}
    names = set()
    for library in LIBRARIES:
        marks = [mark.encode() for mark in library.marks]
        on_stacks = any(mark in module for module in modules for mark in library.marks)
        if on_stacks or any(binary_holds(path, *marks) for path in binaries):
            names.add(library.name)
    return names


class ReportReader:
    """Follows the report of one process, which may still run. Each line is read once."""

    def __init__(self, path: Path, program: Program) -> None:
        self._path = path
        self._program = program
        self._bytes_read = 0
        #: What has been noted, and in which tests, by event.
        self._subjects: dict[str, set[str]] = defaultdict(set)
        self._tests: dict[str, set[str | None]] = defaultdict(set)
        self._code_files: dict[str, tuple[int, ...]] = {}
        self._spans: list[Span] = []
        self._killed_children: set[tuple[str | None, str]] = set()

    def _new_lines(self) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._bytes_read)
                text = file.read()
        except FileNotFoundError:
            return []
        # What follows the last line break is still being written.
        whole_lines = text[: text.rfind(b"\n") + 1]
        self._bytes_read += len(whole_lines)
        return whole_lines.splitlines()

    def _catch_up(self) -> None:
        for line in self._new_lines():
            try:
                note = json.loads(line)
            except ValueError:  # Its writer was killed.
                continue
            self._add(**note)

    def _add(self, event: str, subject: Any, test: str | None) -> None:
        if event in events.SPANS:
            began, ended = subject
            self._spans.append(Span(event, began, ended, in_test=test is not None))
        elif event == events.CHILD_KILLED:
            self._killed_children.add((test, subject))
        elif event == events.READ:
            path, signature = json.loads(subject)
            self._code_files.setdefault(path, tuple(signature))
        else:
            self._subjects[event].add(subject)
            self._tests[event].add(test)

    def compiling_since(self, moment: float) -> float:
        """Return for how long finished compilations have run since a moment of the running test."""
        self._catch_up()
        return seconds_compiling(self._spans, moment)

    def take_spans(self) -> list[Span]:
        """Return the spans of time that have been noted since the last call."""
        self._catch_up()
        spans = self._spans
        self._spans = []
        return spans

    def read(self, modules: Collection[str]) -> HookReport:
        """Return all that has been noted so far. `modules` are those on the host stacks."""
        self._catch_up()
        hook_ran = bool(self._subjects[events.STARTED])
        libraries = self._subjects[events.IMPORTED] | _marked_libraries(self._program, modules)
        if is_python(self._program.argv) and not hook_ran:
            # As under `python -I`, any may be in use.
            libraries |= {library.name for library in LIBRARIES if library.package}
        return HookReport(
            is_python=hook_ran,
            libraries=frozenset(libraries),
            pool_picked=frozenset(self._tests[events.POOL_PICKED]),
            configs_left_out=frozenset(self._tests[events.CONFIGS_LEFT_OUT]),
            killed_children=frozenset(self._killed_children),
            unrecognised=frozenset(self._subjects[events.UNRECOGNISED]),
            native_files=frozenset(self._subjects[events.LOADED]),
            code_files=dict(self._code_files),
        )
