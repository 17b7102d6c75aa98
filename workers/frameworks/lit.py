"""LLVM's lit, in its own interpreter. The other half is plugin/cudasan_lit.py."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Program, Test
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY

from .arguments import is_python
from .base import TOKENS, Capture, EventReader, Framework, Target, listing_failed
from .pytests import read_event

_PROGRAMS = ("lit", "lit.py", "llvm-lit", "llvm-lit.py")
_CONFIGURATIONS = ("lit.cfg", "lit.cfg.py", "lit.site.cfg", "lit.site.cfg.py")
_HIDING_VARIABLES = ("LIT_FILTER", "LIT_FILTER_OUT", "LIT_NUM_SHARDS", "LIT_RUN_SHARD")


def _orders(program: Program, **orders: str) -> str:
    """The value of CUDASAN_LIT."""
    stated = [name for name, value in program.env.items() if value is not None]
    return json.dumps({"variables": stated, **orders})


def _with_plugin(program: Program, **orders: str) -> Program:
    ours = {**dict.fromkeys(_HIDING_VARIABLES), "CUDASAN_LIT": _orders(program, **orders)}
    return replace(program, env={**program.env, **ours})


class Lit(Framework):
    runs_python = True
    takes_tokens = True
    shares_directories = True
    runs_tests_in_parallel = True

    def detects(self, argv: Sequence[str]) -> bool:
        # With no arguments it has no suite to run.
        words = argv[: 2 if is_python(argv) else 1]
        return len(argv) > 1 and any(Path(word).name in _PROGRAMS for word in words)

    def claims(self, path: Path) -> bool:
        return any(os.path.isfile(path / name) for name in _CONFIGURATIONS)

    def program_for(self, target: Target) -> Program | None:
        return target.program(target.which("lit"), str(target.path))

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        with tempfile.TemporaryDirectory() as scratch:
            listing = Path(scratch, "tests.json")
            # Were our half not loaded, lit would run the whole suite without the sanitizer.
            idle = replace(program, argv=(*program.argv, "--no-execute"))
            status, output, errors = capture(_with_plugin(idle, list_to=str(listing)))
            if status:
                raise listing_failed(status, output + errors)
            if not listing.exists():
                raise Unlistable("lit selected no tests, or its Python ignores PYTHONPATH")
            tests = [Test(name, file) for name, file in json.loads(listing.read_bytes())]
        if len({test.name for test in tests}) < len(tests):
            raise Unlistable("two of its tests have one name: give each lit suite its own")
        return tests

    def suite_of_entry(self, program: Program, entry: str) -> str:
        return entry

    def files(self, program: Program, tests: Sequence[Test]) -> set[str]:
        return {test.file for test in tests if os.path.isfile(test.file)}

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        (scratch / "tests").write_text(json.dumps([test.name for test in tests]))
        return _with_plugin(program, tests=str(scratch / "tests"), tokens=str(scratch / TOKENS))

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return read_event

    def repeat(self, program: Program, test: Test) -> list[str]:
        path = ":".join(filter(None, [PLUGIN_DIRECTORY, program.env.get("PYTHONPATH")]))
        ours = f"PYTHONPATH={path}", f"CUDASAN_LIT={_orders(program)}"
        return ["env", *ours, *program.argv, f"--filter=^{re.escape(test.name)}$"]

    def undo_repeat(self, argv: Sequence[str]) -> tuple[str, ...]:
        return tuple(word for word in argv if not word.startswith("--filter="))
