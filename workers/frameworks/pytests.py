"""pytest, in the suite's own interpreter. Its plugin is workers/python/hook/cudasan_pytest.py."""

import itertools
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.finding import Stack
from cudasan_batch.workers.model.test import Outcome, Program, Test
from cudasan_batch.workers.python.hook import cudasan_options
from cudasan_batch.workers.python.programs import is_python

from . import pytest_projects
from .base import (
    OPEN_ENDED,
    TOKENS,
    Capture,
    Ended,
    EventReader,
    Framework,
    GpuWait,
    NativeLimit,
    SharedFixture,
    Started,
    Target,
    TestEvent,
    Trouble,
    WantsAllFiles,
    WantsTests,
    listing_failed,
)

PYTEST = "pytest"

_STRING = r'"(?:[^"\\]|\\.)*"'
#: An event's word is followed by the test's name and perhaps a reason, as JSON strings.
_EVENT = re.compile(rf"##cudasan## (\w+) ({_STRING})(?: ({_STRING}))?\s*$")
_LIMIT = re.compile(r"##cudasan## limit (\d{1,9}(?:\.\d+)?)\s*$")
_FIXTURE = re.compile(r"##cudasan## fixture (begins|ends)\s*$")
_WAIT = re.compile(r"##cudasan## wait (?:begins|ends (\d{1,4}))\s*$")
_WANTS = re.compile(r"##cudasan## wants (tests|all files)\s*$")
_ENDINGS = {
    "passed": Ended(None, Outcome.PASSED),
    "flaky": Ended(None, Outcome.PASSED, failed_at_first=True),
    "xfailed": Ended(None, Outcome.PASSED, ended_early=True),
    "failed": Ended(None, Outcome.FAILED),
    "skipped": Ended(None, Outcome.SKIPPED),
    "marked": Ended(None, Outcome.SKIPPED, skipped_by_mark=True),
}

_SCRIPTS = ("pytest", "py.test")

#: A path after one of these is the option's value, and not a target.
_OPTIONS_WITH_PATHS = ("-c", "-m", "--rootdir", "--ignore", "--deselect")

#: pytest's exit statuses. A run that met collection errors counts as interrupted, or as failed if
#: it was told to go on. A plugin may also fail a run in which no test ran.
_OK = 0
_FAILED = 1
_INTERRUPTED = 2
_NO_TESTS = 5


@dataclass(frozen=True)
class _Collection:
    #: Each test, after the file or directory that it came from.
    tests: list[tuple[str, Test]]
    #: What pytest took for its rootdir.
    root: str
    #: What pytest took for the paths to collect.
    targets: list[str]


@dataclass(frozen=True)
class _FailedCollection:
    error: Unlistable
    #: The file that pytest was importing at the time, or an empty string.
    importing: str


class Pytest(Framework):
    runs_python = True
    takes_tokens = True
    takes_more_tests = True
    takes_node_ids = True
    shares_directories = True

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        collection = _collect(program, capture)
        if isinstance(collection, _FailedCollection):
            raise collection.error
        return [test for _, test in collection.tests]

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        file = scratch / "tests.json"
        selection = [
            (test.name, test.has_skip_mark, test.file, _node_of(test), test.occurrence)
            for test in tests
        ]
        file.write_text(json.dumps(selection))
        options = [f"--cudasan-select={file}"]
        if (scratch / TOKENS).exists():
            options.append(f"--cudasan-tokens={scratch / TOKENS}")
        if (scratch / OPEN_ENDED).exists():
            options.append("--cudasan-open-ended")
        return _with_plugin(program, scratch, *options)

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return read_event

    def repeat(self, program: Program, test: Test) -> list[str]:
        # With the suite's own paths, pytest would collect far more than this test.
        file = os.path.relpath(test.file, program.cwd)
        return [*program.without_targets(), f"{file}::{_node_of(test)}"]

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        return {test.file for test in tests if test.file}

    def detects(self, argv: Sequence[str]) -> bool:
        as_module = is_python(argv) and tuple(argv[1:3]) == ("-m", "pytest")
        return as_module or Path(argv[0]).name in _SCRIPTS

    def has_filter(self, argv: Sequence[str]) -> bool:
        if not self.detects(argv):
            return False
        arguments = argv[1:] if Path(argv[0]).name in _SCRIPTS else argv[3:]
        return cudasan_options.has_selection(arguments, cudasan_options.PYTEST)

    def claims(self, path: Path) -> bool:
        if path.is_dir():
            return any(path.rglob("test_*.py")) or any(path.rglob("*_test.py"))
        return path.suffix == ".py"

    def program_for(self, target: Target) -> Program:
        # The path is relative, because pytest takes any "[" in an argument for a parameter's id.
        path = os.path.relpath(target.path, target.template.cwd)
        word = f"{path}::{target.node}" if target.node else path
        program = target.program(target.which(target.python), "-m", "pytest", word)
        return replace(program, targets=(word,))

    def targets_in(self, argv: Sequence[str], cwd: str) -> tuple[str, ...]:
        return tuple(
            word
            for previous, word in itertools.pairwise(argv)
            if previous not in _OPTIONS_WITH_PATHS
            and os.path.exists(os.path.join(cwd, word.partition("::")[0]))
        )

    def suite_of_entry(self, program: Program, entry: str) -> str:
        return entry

    def bundles(self, programs: Sequence[Program]) -> list[list[int]]:
        return pytest_projects.bundles(programs)

    def list_together(
        self, programs: Sequence[Program], capture: Capture
    ) -> list[list[Test] | None]:
        listed = _list_together(dict(enumerate(programs)), capture)
        return [listed.get(index) for index in range(len(programs))]

    def body_of(self, test: Test) -> str | None:
        without_parameters = test.own_name.partition("[")[0]
        function = without_parameters.rpartition("::")[2]
        return f"{os.path.basename(test.file)}:{function}"

    def body_in(self, host_stack: Stack) -> str | None:
        for frame, caller in itertools.pairwise(host_stack):
            if caller.function == "pytest_pyfunc_call" and frame.file:
                return f"{Path(frame.file).name}:{frame.function}"
        return None


def read_event(line: str) -> TestEvent | None:
    if "##cudasan##" not in line:  # This rejects most lines faster than the pattern does.
        return None
    if limit := _LIMIT.search(line):
        return NativeLimit(float(limit[1]))
    if fixture := _FIXTURE.search(line):
        return SharedFixture(begins=fixture[1] == "begins")
    if wait := _WAIT.search(line):
        return GpuWait(int(wait[1]) if wait[1] else None)
    if wants := _WANTS.search(line):
        return WantsTests() if wants[1] == "tests" else WantsAllFiles()
    match = _EVENT.search(line)
    if not match:
        return None
    status, quoted_name, quoted_reason = match.groups()
    try:
        name = json.loads(quoted_name)
        reason = json.loads(quoted_reason) if quoted_reason else None
    except ValueError:
        return None
    if status == "started":
        return Started(name)
    if status == "trouble":
        return Trouble(name)
    ending = _ENDINGS.get(status)
    return ending and replace(ending, test=name, reason=reason)


def _node_of(test: Test) -> str:
    """Return the part of a node id that follows its file."""
    return test.own_name.partition("::")[2]


def _with_plugin(program: Program, scratch: Path, *options: str) -> Program:
    if "PYTEST_ADDOPTS" not in program.env:
        options += ("--cudasan-inherits-options",)
    # pytest-cov erases and merges the data files of all processes that share this path.
    own_files = {"COVERAGE_FILE": str(scratch / "coverage")}
    argv = program.argv
    # pytest takes every word after "--" for a path. A wrapper may have a "--" of its own.
    end = argv.index("--") if "--" in argv and Pytest().detects(argv) else len(argv)
    argv = (*argv[:end], "-p", "cudasan_pytest", *options, *argv[end:])
    return replace(program, argv=argv).with_variables(own_files)


def _collect(program: Program, capture: Capture) -> _Collection | _FailedCollection:
    with tempfile.TemporaryDirectory() as scratch:
        importing = Path(scratch, "importing")
        importing.touch()
        try:
            return _collect_into(Path(scratch), program, capture)
        except Unlistable as error:
            return _FailedCollection(error, os.fsdecode(importing.read_bytes()))


def _collect_into(scratch: Path, program: Program, capture: Capture) -> _Collection:
    collecting = _with_plugin(
        program, scratch, "--collect-only", "-qq", f"--cudasan-list={scratch}"
    )
    status, output, errors = capture(collecting)
    listing = scratch / "tests.json"
    if status not in (_OK, _FAILED, _INTERRUPTED, _NO_TESTS) or not listing.exists():
        raise listing_failed(status, output + errors)
    found = json.loads(listing.read_bytes())
    tests = [(path, Test(**fields)) for path, fields in found["tests"]]
    # A test that only some ranks collect must not go unnoticed.
    for other_rank in sorted(scratch.glob("*.tests.json")):
        known = {test.name for _, test in tests}
        theirs = json.loads(other_rank.read_bytes())["tests"]
        tests += [(path, Test(**fields)) for path, fields in theirs if fields["name"] not in known]
    # The plugin lists each collection error as a broken test.
    if status == _INTERRUPTED and not any(test.broken for _, test in tests):
        raise listing_failed(status, output + errors)
    return _Collection(tests, found["root"], found["targets"])


def _with_all_targets(programs: Sequence[Program]) -> Program:
    """Add the targets of the other programs to the first."""
    first, *others = programs
    added = tuple(target for program in others for target in program.targets)
    position = first.argv.index(first.targets[0]) + 1
    argv = first.argv[:position] + added + first.argv[position:]
    return replace(first, argv=argv, targets=first.targets + added)


def _owner_of(path: str, owners: Mapping[Path, int]) -> int | None:
    """Return the index of the program that has this path, or a directory above it, as a target."""
    for each in (Path(path), *Path(path).parents):
        if each in owners:
            return owners[each]
    return None


def _list_together(programs: Mapping[int, Program], capture: Capture) -> dict[int, list[Test]]:
    """List programs in one process. The result lacks each that has to be listed alone."""
    if len(programs) < 2:
        return {}
    owners = {
        path: index
        for index, program in programs.items()
        for path in pytest_projects.paths_of(program)
    }
    joined = _with_all_targets(list(programs.values()))
    collection = _collect(joined, capture)
    if isinstance(collection, _FailedCollection):
        culprit = _owner_of(collection.importing, owners)
        if culprit is None:
            return {}
        others = {index: program for index, program in programs.items() if index != culprit}
        return _list_together(others, capture)
    # Options can add paths, or move the rootdir so that node ids depend on the other paths.
    has_other_targets = sorted(collection.targets) != sorted(joined.targets)
    if has_other_targets or not all(path.is_relative_to(collection.root) for path in owners):
        return {}
    return _tests_by_owner(collection, owners)


def _tests_by_owner(collection: _Collection, owners: Mapping[Path, int]) -> dict[int, list[Test]]:
    paths = {path for path, _ in collection.tests}
    owner_by_path = {path: _owner_of(path, owners) for path in paths}
    listed: dict[int, list[Test]] = {}
    for path, test in collection.tests:
        owner = owner_by_path[path]
        if owner is None:
            return {}
        listed.setdefault(owner, []).append(test)
    # Another suite's file may have caused a collection error.
    return {
        owner: tests for owner, tests in listed.items() if not any(test.broken for test in tests)
    }
