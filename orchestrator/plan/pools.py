"""Which pool allocators a suite's program has, and what the summary may say about them."""

import mmap
import os
from collections.abc import Container
from dataclasses import replace

from cudasan_batch.orchestrator.settings.request import POOLS_OFF
from cudasan_batch.workers.frameworks.arguments import is_python
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook import cudasan_allocators as allocators

#: For each library, how its variables in `POOLS_OFF` start.
_IN_PYTHON = {
    "CuPy": "CUDASAN_NO_CUPY",
    "JAX": "XLA_",
    "cudf.pandas": "CUDF_PANDAS_",
}

_CUDF_VARIABLE = "GTEST_CUDF_RMM_MODE"

_RMM_OPTION = "--rmm_mode"

_NO_TORCH_CACHE = "PYTORCH_NO_CUDA_MEMORY_CACHING"

#: With or without its pool, JAX must not take most of a GPU that others share.
_ALWAYS_SET = "XLA_PYTHON_CLIENT_PREALLOCATE"

_KEEP = "(keep_pools = true keeps them)"


def _switched(program: Program, prefix: str) -> bool:
    return all(program.env.get(k) == v for k, v in POOLS_OFF.items() if k.startswith(prefix))


def _without(program: Program, names: Container[str]) -> Program:
    return replace(program, env={k: v for k, v in program.env.items() if k not in names})


def _our_switches(program: Program, stated: Container[str]) -> set[str]:
    unchanged = (name for name, value in POOLS_OFF.items() if program.env.get(name) == value)
    return {name for name in unchanged if name not in stated} - {_ALWAYS_SET}


def left_on(program: Program, stated: Container[str]) -> Program:
    """Without our switches. `stated` are the variables that come from the settings."""
    return _without(program, _our_switches(program, stated))


def _with_torch_backend(program: Program, stated: Container[str]) -> Program:
    """Our backend joins the suite's own options, unless those choose an allocator."""
    own = left_on(program, stated).env
    options = (o for n in allocators.TORCH_VARIABLES for o in allocators.torch_options(own.get(n)))
    if any(map(allocators.is_backend, options)) or own.get(_NO_TORCH_CACHE) is not None:
        return _without(program, {allocators.TORCH} - own.keys())
    return replace(program, env={**program.env, **allocators.with_torch_backend(own)})


def _torch_is_switched(program: Program) -> bool:
    values = (program.env.get(name) or "" for name in allocators.TORCH_VARIABLES)
    return program.env.get(_NO_TORCH_CACHE) == "1" or allocators.TORCH_BACKEND in ",".join(values)


def _rmm_user(path: str) -> str | None:
    """Whose `main` a test binary has, told by its strings. None if it is not on this machine."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            if content.find(b"rmm_mode") < 0:
                return None
            marks = {"cuDF": _CUDF_VARIABLE.encode(), "cuGraph": b"cugraph"}
            return next((name for name, mark in marks.items() if content.find(mark) >= 0), None)
    except (OSError, ValueError):
        return None


class Pools:
    """Turns off the pools that take an argument, and remembers which suites had which."""

    def __init__(self) -> None:
        self._users: dict[str, str | None] = {}
        self._in_python: set[str] = set()
        self._in_binaries: set[str] = set()

    def turned_off(self, program: Program, stated: Container[str]) -> Program:
        program = _with_torch_backend(program, stated)
        if program.argv and is_python(program.argv):
            self._in_python.update(["PyTorch"] * _torch_is_switched(program))
            self._in_python.update(
                n for n, start in _IN_PYTHON.items() if _switched(program, start)
            )
        if program.kind != "gtest" or any(word.startswith(_RMM_OPTION) for word in program.argv):
            return program
        path = os.path.join(program.cwd, program.argv[0])
        if path not in self._users:
            self._users[path] = _rmm_user(path)
        if (user := self._users[path]) == "cuGraph":
            self._in_binaries.add(user)
            return replace(program, argv=(*program.argv, f"{_RMM_OPTION}=cuda"))
        if user and _switched(program, _CUDF_VARIABLE):
            self._in_binaries.add(user)
        return program

    def notes(self) -> list[Note]:
        names = sorted(self._in_python | self._in_binaries)
        return [Note(NoteKind.POOLS_OFF, names=names)] if names else []
