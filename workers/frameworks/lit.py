"""LLVM's lit, in its own interpreter. Its plugin is workers/python/hook/cudasan_lit.py."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Outcome, Program, Test
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY, cudasan_options
from cudasan_batch.workers.python.programs import is_python

from .base import TOKENS, Capture, Ended, EventReader, Framework, Target, TestEvent, listing_failed
from .pytests import read_event
from .reasons import ErrorLine

_PROGRAMS = ("lit", "lit.py", "llvm-lit", "llvm-lit.py")
_CONFIGURATIONS = ("lit.cfg", "lit.cfg.py", "lit.site.cfg", "lit.site.cfg.py")
_HIDING_VARIABLES = ("LIT_FILTER", "LIT_FILTER_OUT", "LIT_NUM_SHARDS", "LIT_RUN_SHARD")
_FILTER = "--filter="

#: lit's own shell puts this before each line that a command prints.
_PRINTED = "# | "
#: These lines of a test's output are lit's own, or a trace of the commands that it runs.
_TRACE = re.compile(r"[#+] |-+$|RUN: |Exit Code: |Command Output |Script:")

#: This variable turns the plugin on, and holds its settings as JSON.
_PLUGIN_VARIABLE = "CUDASAN_LIT"


class Lit(Framework):
    takes_tokens = True
    shares_directories = True
    runs_tests_in_parallel = True

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        # If the plugin were not loaded, lit would otherwise run every test without the sanitizer.
        idle = program.with_arguments("--no-execute")
        with tempfile.TemporaryDirectory() as scratch:
            listing = Path(scratch, "tests.json")
            status, output, errors = capture(_with_plugin(idle, list_to=str(listing)))
            if status:
                raise listing_failed(status, output + errors)
            if not listing.exists():
                raise Unlistable("lit selected no tests, or its Python ignores PYTHONPATH")
            tests = [Test(name, file) for name, file in json.loads(listing.read_bytes())]
        if len({test.name for test in tests}) < len(tests):
            raise Unlistable("two of its tests have one name: give each lit suite its own")
        return tests

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        file = scratch / "tests"
        file.write_text(json.dumps([test.name for test in tests]))
        return _with_plugin(program, tests=str(file), tokens=str(scratch / TOKENS))

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return _Reader()

    def repeat(self, program: Program, test: Test) -> list[str]:
        own_path = program.env.get("PYTHONPATH")
        path = f"{PLUGIN_DIRECTORY}:{own_path}" if own_path else PLUGIN_DIRECTORY
        variables = [f"PYTHONPATH={path}", f"{_PLUGIN_VARIABLE}={_plugin_settings(program)}"]
        return ["env", *variables, *program.argv, f"{_FILTER}^{re.escape(test.name)}$"]

    def undo_repeat(self, argv: Sequence[str]) -> tuple[str, ...]:
        return tuple(word for word in argv if not word.startswith(_FILTER))

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        return {test.file for test in tests if os.path.isfile(test.file)}

    def detects(self, argv: Sequence[str]) -> bool:
        if len(argv) < 2:  # With no arguments, lit has no suite to run.
            return False
        words = argv[:2] if is_python(argv) else argv[:1]
        return any(Path(word).name in _PROGRAMS for word in words)

    def has_filter(self, argv: Sequence[str]) -> bool:
        return self.detects(argv) and cudasan_options.has_selection(argv, cudasan_options.LIT)

    def claims(self, path: Path) -> bool:
        return any(os.path.isfile(path / name) for name in _CONFIGURATIONS)

    def program_for(self, target: Target) -> Program | None:
        return target.program(target.which("lit"), str(target.path))

    def suite_of_entry(self, program: Program, entry: str) -> str:
        return entry


class _Reader:
    """Reads the events, which are those of pytest's plugin, and finds a failed test's error."""

    def __init__(self) -> None:
        self._error = ErrorLine()
        self._follows_trace = False

    def __call__(self, line: str) -> TestEvent | None:
        event = read_event(line)
        if event is None:
            self._read_output(line)
            return None
        error = self._error.text
        self._error = ErrorLine()
        if isinstance(event, Ended) and event.outcome is Outcome.FAILED and not event.reason:
            return replace(event, reason=error or "a command failed, and printed nothing")
        return event

    def _read_output(self, line: str) -> None:
        # lit's own shell prints each command on the line after its comment.
        if line.startswith(_PRINTED):
            self._error.add(line.removeprefix(_PRINTED))
        elif not (self._follows_trace or _TRACE.match(line)):
            self._error.add(line)
        self._follows_trace = line.startswith("# ")


def _plugin_settings(program: Program, **files: str) -> str:
    stated = [name for name, value in program.env.items() if value is not None]
    return json.dumps({"variables": stated, **files})


def _with_plugin(program: Program, **files: str) -> Program:
    settings = {_PLUGIN_VARIABLE: _plugin_settings(program, **files)}
    if "LIT_UNSUPPORTED" not in program.env:
        program = program.without_variables(["LIT_UNSUPPORTED"])
    return program.without_variables(_HIDING_VARIABLES).with_variables(settings)
