"""The frameworks by name, and which one a program uses."""

import mmap
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from .catch2 import Catch2
from .command import Command
from .gtest import GoogleTest
from .model import Framework, Program
from .pytests import Pytest

PLUGIN_DIRECTORY = str(Path(__file__).with_name("plugin"))
FRAMEWORKS: dict[str, Framework] = {
    "gtest": GoogleTest(),
    "catch2-v2": Catch2(2),
    "catch2-v3": Catch2(3),
    "pytest": Pytest(),
    "command": Command(),
}
# Help texts for static links, and imported symbols for shared ones.
_SIGNATURES = [
    (b"This program contains tests written using", "gtest"),
    (b"_ZN7testing8internal23MakeAndRegisterTestInfo", "gtest"),
    (b"--list-test-names-only", "catch2-v2"),
    (b"--allow-running-no-tests", "catch2-v3"),
    (b"_ZN5Catch7AutoReg", "catch2-v3"),
]


@lru_cache(maxsize=4096)
def _kind_of_binary(path: str, modified: int) -> str:
    with open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return "command"
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return next((kind for text, kind in _SIGNATURES if content.find(text) >= 0), "command")


def is_python(argv: Sequence[str]) -> bool:
    return re.fullmatch(r"python[\d.]*t?|pytest|py\.test|.*\.py", Path(argv[0]).name) is not None


def detect(argv: Sequence[str]) -> str:
    """Tell by reading, never by running."""
    program = Path(argv[0])
    if program.name in ("pytest", "py.test") or (
        is_python(argv) and [*argv[1:3]] == ["-m", "pytest"]
    ):
        return "pytest"
    try:
        return _kind_of_binary(argv[0], program.stat().st_mtime_ns)
    except OSError:
        return "command"


def environment_of(program: Program, base: Mapping[str, str]) -> dict[str, str]:
    merged = {name: value for name, value in {**base, **program.env}.items() if value is not None}
    # Any program may start Python: a wrapper script does.
    merged["PYTHONPATH"] = ":".join(filter(None, [PLUGIN_DIRECTORY, merged.get("PYTHONPATH")]))
    return merged
