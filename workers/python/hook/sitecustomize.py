"""Turns off pool allocators as their libraries are imported, and notes which of those are.

Python imports this at start-up, in the suite's own interpreter. It also loads our half of lit.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _PoolSwitches:
    def __init__(self) -> None:
        self._ours = ours = importlib.import_module("cudasan_allocators")
        self._torch = ours.TORCH_BACKEND in os.environ.get(ours.TORCH, "")
        self._jax = os.environ.get(ours.JAX) == ours.JAX_ALLOCATOR

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # Many a conftest.py assigns these variables before it imports the library.
        if name == "torch" and self._torch:
            os.environ.update(self._ours.with_torch_backend(os.environ))
        elif name == "jax" and self._jax:
            os.environ[self._ours.JAX] = self._ours.JAX_ALLOCATOR
        return self._cupy(path) if name == "cupy" else None

    def _cupy(self, path: Any) -> Any:
        specs = (each.find_spec("cupy", path) for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_without_pool(module: Any) -> None:
                execute(module)
                module.cuda.set_allocator(module.cuda.malloc_async)

            spec.loader.exec_module = execute_without_pool
        return spec


class _ImportWatcher:
    """Notes which packages with a pool allocator are in use. It finds nothing itself."""

    def __init__(self, path: str) -> None:
        self._path, self._unseen = path, {"torch", "jax", "cupy", "cudf"}
        self._note("python")

    def _note(self, name: str) -> None:
        try:
            with open(self._path, "a") as file:
                print(name, file=file)
        except OSError:  # The batch has ended, or this process runs on another machine.
            self._unseen.clear()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # A package that is only looked for, or is not installed, gets to none of its modules.
        package, _, module = name.partition(".")
        if module and package in self._unseen:
            self._unseen.discard(package)
            self._note(package)


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    elsewhere = [entry for entry in sys.path if entry != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("CUDASAN_NO_CUPY_POOL") == "1":
    sys.meta_path.insert(0, _PoolSwitches())
if "CUDASAN_IMPORTS" in os.environ:
    sys.meta_path.insert(0, _ImportWatcher(os.environ["CUDASAN_IMPORTS"]))
if "CUDASAN_LIT" in os.environ:
    importlib.import_module("cudasan_lit").install()
_run_the_one_that_this_hides()
