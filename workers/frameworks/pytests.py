"""pytest, in the suite's own interpreter. The other half is plugin/cudasan_pytest.py."""

import itertools
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.finding import Stack
from cudasan_batch.workers.model.test import Outcome, Program, Test

from . import pytest_projects
from .arguments import is_python
from .base import (
    TOKENS,
    Capture,
    Ended,
    EventReader,
    Framework,
    Started,
    Target,
    TestEvent,
    listing_failed,
)

_EVENT = re.compile(r'##cudasan## (started|passed|xfailed|failed|skipped) ("(?:[^"\\]|\\.)*")\s*$')


def read_event(line: str) -> TestEvent | None:
    match = _EVENT.search(line) if "##cudasan##" in line else None
    if not match:
        return None
    try:
        name = json.loads(match[2])
    except ValueError:
        return None
    if match[1] == "xfailed":
        return Ended(name, Outcome.PASSED, ended_early=True)
    return Started(name) if match[1] == "started" else Ended(name, Outcome(match[1]))


def _with_plugin(program: Program, *options: str) -> Program:
    return replace(program, argv=(*program.argv, "-p", "cudasan_pytest", *options))


@dataclass(frozen=True)
class _Collection:
    #: Each test with the file or directory that it came from.
    tests: list[tuple[str, Test]] = field(default_factory=list)
    #: What pytest took for its rootdir, and for the paths to collect.
    root: str = ""
    targets: list[str] = field(default_factory=list)
    failure: Unlistable | None = None
    #: The file that was being imported when it failed.
    culprit: str = ""


def _collect(program: Program, capture: Capture) -> _Collection:
    with tempfile.TemporaryDirectory() as scratch:
        listing, importing = Path(scratch, "tests.json"), Path(scratch, "importing")
        importing.touch()
        options = "--collect-only", "-qq", f"--cudasan-list={scratch}"
        try:
            status, output, errors = capture(_with_plugin(program, *options))
            # 2 also follows collection errors, which are listed as broken tests. 5 is no tests.
            if status not in (0, 2, 5) or not listing.exists():
                raise listing_failed(status, output + errors)
            found = json.loads(listing.read_bytes())
            tests = [(path, Test(**test)) for path, test in found["tests"]]
            if status == 2 and not any(test.broken for _, test in tests):
                raise listing_failed(status, output + errors)
        except Unlistable as error:
            return _Collection(failure=error, culprit=os.fsdecode(importing.read_bytes()))
    return _Collection(tests, found["root"], found["targets"])


def _joined(programs: Sequence[Program]) -> Program:
    first = programs[0]
    more = tuple(target for program in programs[1:] for target in program.targets)
    at = first.argv.index(first.targets[0]) + 1
    argv = first.argv[:at] + more + first.argv[at:]
    return replace(first, argv=argv, targets=first.targets + more)


def _owner(owners: Mapping[Path, int], path: str) -> int | None:
    return next((owners[p] for p in (Path(path), *Path(path).parents) if p in owners), None)


class Pytest(Framework):
    runs_python = True
    takes_tokens = True
    takes_node_ids = True
    shares_directories = True

    def detects(self, argv: Sequence[str]) -> bool:
        as_module = is_python(argv) and [*argv[1:3]] == ["-m", "pytest"]
        return as_module or Path(argv[0]).name in ("pytest", "py.test")

    def claims(self, path: Path) -> bool:
        if path.is_dir():
            return any(any(path.rglob(name)) for name in ("test_*.py", "*_test.py"))
        return path.suffix == ".py"

    def program_for(self, target: Target) -> Program:
        # Relative, because pytest takes a "[" anywhere in an argument for a parameter's id.
        path = os.path.relpath(target.path, target.template.cwd)
        word = f"{path}::{target.node}" if target.node else path
        program = target.program(target.which(target.python), "-m", "pytest", word)
        return replace(program, targets=(word,))

    def targets_in(self, argv: Sequence[str], cwd: str) -> tuple[str, ...]:
        # After an option, a path may be that option's value.
        return tuple(
            word
            for before, word in itertools.pairwise(argv)
            if before not in ("-c", "-m", "--rootdir", "--ignore", "--deselect")
            and os.path.exists(os.path.join(cwd, word.partition("::")[0]))
        )

    def suite_of_entry(self, program: Program, entry: str) -> str:
        return entry

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        collection = _collect(program, capture)
        if collection.failure:
            raise collection.failure
        return [test for _, test in collection.tests]

    def bundles(self, programs: Sequence[Program]) -> list[list[int]]:
        return pytest_projects.bundles(programs)

    def list_together(
        self, programs: Sequence[Program], capture: Capture
    ) -> list[list[Test] | None]:
        alone: list[list[Test] | None] = [None] * len(programs)
        if len(programs) < 2:
            return alone
        joined = _joined(programs)
        collection = _collect(joined, capture)
        owners = {p: i for i, each in enumerate(programs) for p in pytest_projects.paths_of(each)}
        if (culprit := _owner(owners, collection.culprit)) is not None:
            rest = self.list_together([*programs[:culprit], *programs[culprit + 1 :]], capture)
            return [*rest[:culprit], None, *rest[culprit:]]
        # Options can add paths, or move the rootdir so that ids depend on the other paths.
        as_asked = sorted(collection.targets) == sorted(joined.targets)
        if not as_asked or not all(path.is_relative_to(collection.root) for path in owners):
            return alone
        owner_of = {path: _owner(owners, path) for path in {path for path, _ in collection.tests}}
        listed: list[list[Test]] = [[] for _ in programs]
        for path, test in collection.tests:
            if (owner := owner_of[path]) is None:
                return alone
            listed[owner].append(test)
        # Another suite's file may have caused a collection error.
        return [
            tests if tests and not any(test.broken for test in tests) else None for tests in listed
        ]

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        return {test.file for test in tests if test.file}

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        selection = [(t.name, t.file, t.own_name.partition("::")[2], t.occurrence) for t in tests]
        (scratch / "tests.json").write_text(json.dumps(selection))
        options = [f"--cudasan-select={scratch / 'tests.json'}"]
        if (scratch / TOKENS).exists():
            options.append(f"--cudasan-tokens={scratch / TOKENS}")
        return _with_plugin(program, *options)

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return read_event

    def repeat(self, program: Program, test: Test) -> list[str]:
        # Run with the suite's own paths, pytest would collect far more than this test.
        kept = [each for each in program.argv if each not in program.targets]
        node = test.own_name.partition("::")[2]
        return [*kept, f"{os.path.relpath(test.file, program.cwd)}::{node}"]

    def body_of(self, test: Test) -> str | None:
        return f"{Path(test.file).name}:{test.own_name.partition('[')[0].rpartition('::')[2]}"

    def body_in(self, host_stack: Stack) -> str | None:
        for frame, caller in itertools.pairwise(host_stack):
            if caller.function == "pytest_pyfunc_call" and frame.file:
                return f"{Path(frame.file).name}:{frame.function}"
        return None
