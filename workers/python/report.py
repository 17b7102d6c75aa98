"""Reads what the start-up hook noted in a process, and tells which libraries the process used."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook.cudasan_libraries import LIBRARIES
from cudasan_batch.workers.python.hook.cudasan_report import REPORT_VARIABLE as REPORT_VARIABLE

from .hook import cudasan_report as events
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
    #: The libraries that one of our patches did not fit.
    unrecognised: frozenset[str] = frozenset()
    #: The paths of the native libraries that Python code loaded.
    native_files: frozenset[str] = frozenset()
    #: The modules and libraries that may be the project's, each with its signature when first read.
    code_files: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Note:
    event: str
    subject: str
    test: str | None


def _read_notes(path: Path) -> list[_Note]:
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    notes = []
    for line in lines:
        try:
            notes.append(_Note(**json.loads(line)))
        except ValueError:  # The line is still being written, or its writer was killed.
            continue
    return notes


def _code_files(notes: Iterable[_Note]) -> dict[str, tuple[int, ...]]:
    signatures: dict[str, tuple[int, ...]] = {}
    for note in notes:
        if note.event == events.READ:
            path, signature = json.loads(note.subject)
            signatures.setdefault(path, tuple(signature))
    return signatures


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


def read_report(path: Path, program: Program, modules: Collection[str]) -> HookReport:
    """Read a report, whose process may still run. `modules` are those on its host stacks."""
    notes = _read_notes(path)

    def subjects(event: str) -> frozenset[str]:
        return frozenset(note.subject for note in notes if note.event == event)

    def tests(event: str) -> frozenset[str | None]:
        return frozenset(note.test for note in notes if note.event == event)

    hook_ran = bool(subjects(events.STARTED))
    libraries = subjects(events.IMPORTED) | _marked_libraries(program, modules)
    if is_python(program.argv) and not hook_ran:  # As under `python -I`, any may be in use.
        libraries |= {library.name for library in LIBRARIES if library.package}
    return HookReport(
        is_python=hook_ran,
        libraries=libraries,
        pool_picked=tests(events.POOL_PICKED),
        configs_left_out=tests(events.CONFIGS_LEFT_OUT),
        unrecognised=subjects(events.UNRECOGNISED),
        native_files=subjects(events.LOADED),
        code_files=_code_files(notes),
    )
