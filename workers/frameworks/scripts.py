"""A Python script, or a directory of them. Each is one test, which runs as a plain command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Program, Test

from .base import Capture, EventReader, Framework, Target
from .command import Command
from .script_files import has_tests_for_pytest, scripts_in

SCRIPT = "script"


class Scripts(Framework):
    """Its program has the suite's path as its one target, where each test puts its own file."""

    isolates = True
    runs_python = True

    def claims(self, path: Path) -> bool:
        """A directory is taken for one of scripts only once nothing else is found in it."""
        return path.suffix == ".py" and path.is_file() and not has_tests_for_pytest(path)

    def program_for(self, target: Target) -> Program:
        program = target.program(target.which(target.python), str(target.path))
        return replace(program, targets=(str(target.path),))

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        if not program.targets:
            raise Unlistable(f"a suite of kind {SCRIPT} needs a path, and not a command")
        path = Path(program.targets[0])
        files = scripts_in(path) if path.is_dir() else [path]
        return [Test(file.name, str(file)) for file in files]

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        (test,) = tests
        command = replace(program, argv=tuple(self.repeat(program, test)))
        return Command().select(command, tests, scratch)

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return Command().event_reader(program, tests)

    def repeat(self, program: Program, test: Test) -> list[str]:
        python, _, *arguments = program.argv
        return [python, test.file, *arguments]

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        return {test.file for test in tests if test.file}
