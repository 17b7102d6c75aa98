"""What a command runs, told by reading and never by running it."""

import itertools
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class _Interpreter:
    name: str
    #: Options that give it code in place of a script.
    inline: str
    #: Options whose value is the next word.
    valued: str


_INTERPRETERS = (
    _Interpreter(r"python[\d.]*t?", r"-[a-zA-VYZ]*[cm].*", r"-[a-zA-Z]*[WX]"),
    _Interpreter(r"(ba|da|k|z)?sh", r"-[a-zA-Z]*[cs][a-zA-Z]*", r"-[a-zA-Z]*[oO]"),
    _Interpreter(r"perl|ruby|node|Rscript", r"-[a-z]*[eE]|--eval", r"-[Ir]"),
    _Interpreter(r"julia", r"-[eE]|--eval|--print", r"-[tpJL]|--threads|--procs"),
)


def is_python(argv: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?|pytest|py\.test|.*\.py", os.path.basename(argv[0])))


@lru_cache(maxsize=4096)
def _binary_holds(path: str, modified: int, texts: tuple[bytes, ...]) -> bool:
    with open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(text) >= 0 for text in texts)


def binary_holds(path: str, *texts: bytes) -> bool:
    """Whether this is an ELF file with any of these in it, such as a help text or a symbol."""
    try:
        return _binary_holds(path, os.stat(path).st_mtime_ns, texts)
    except OSError:
        return False


def _script(interpreter: _Interpreter, arguments: Sequence[str]) -> Iterator[str]:
    rest = iter(arguments)
    for word in rest:
        if not word.startswith("-"):
            yield word
            return
        if re.fullmatch(interpreter.inline, word):
            return
        if re.fullmatch(interpreter.valued, word):
            next(rest, None)


def _scripts(argv: Sequence[str]) -> Iterator[str]:
    """An interpreter need not come first: `mpirun -n 2 python3 check.py`."""
    for index, word in enumerate(argv):
        name, rest = os.path.basename(word), argv[index + 1 :]
        if name == "cmake" and "-P" in rest:
            yield from rest[rest.index("-P") + 1 :][:1]
            return
        for interpreter in _INTERPRETERS:
            if re.fullmatch(interpreter.name, name):
                yield from _script(interpreter, rest)
                return


def inline_code(argv: Sequence[str]) -> Iterator[str]:
    """The words that an interpreter among them would run as code, as after `sh -c`."""
    for index, word in enumerate(argv):
        for interpreter in _INTERPRETERS:
            if re.fullmatch(interpreter.name, os.path.basename(word)):
                rest = argv[index + 1 :]
                script = next(_script(interpreter, rest), None)
                own = rest if script is None else rest[: rest.index(script)]
                for option, value in itertools.pairwise(own):
                    if re.fullmatch(interpreter.inline, option):
                        yield value


def files_run_by(argv: Sequence[str], cwd: str) -> set[str]:
    """Executables and an interpreter's script. Any other file may be an output."""
    paths = {path for word in argv if os.access(path := os.path.join(cwd, word), os.X_OK)}
    paths |= {os.path.join(cwd, script) for script in _scripts(argv)}
    # System programs such as sh and mpirun may differ from node to node.
    return {
        path
        for path in paths
        if os.path.isfile(path) and not path.startswith(("/bin/", "/usr/bin/"))
    }
