"""The packages that a fork server has imported, which a forked process sees only once it asks.

Until a test imports such a package, `sys.modules` lacks it, as it would after a plain start. That
import is the moment to check that the package would have been loaded in the same way.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from . import cudasan_imports, cudasan_installed, cudasan_report
else:
    import cudasan_imports
    import cudasan_installed
    import cudasan_report

#: No library reads the variables that pytest and we set for ourselves.
_OWN_PREFIXES = ("PYTEST_", "CUDASAN_", "COVERAGE_FILE")


def _variables() -> set[tuple[str, str]]:
    return {each for each in os.environ.items() if not each[0].startswith(_OWN_PREFIXES)}


def _origin(name: str) -> str | None:
    origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
    return origin if origin and os.path.isabs(origin) else None


def _is_standard(path: str) -> bool:
    directories = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
    return path.startswith(directories) and not cudasan_installed.package_directory_of(path)


def _hash_tritons_files() -> None:
    """Triton hashes its own files before its first kernel, and remembers the result."""
    for name in ("triton.runtime.cache", "triton.compiler.compiler"):
        triton_key = getattr(sys.modules.get(name), "triton_key", None)
        if triton_key:
            triton_key()


def _draw_new_seeds() -> None:
    """NumPy and PyTorch seed their generators as they are imported."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


class Preloaded:
    def __init__(self, packages: Sequence[str], refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        #: The file of each top-level module that the imports added.
        self._origins: dict[str, str] = {}
        #: For each package, itself and the top-level modules that its import may have used.
        self._comes_with: dict[str, list[str]] = {}
        #: What the start-up hook noted during each package's import.
        self._notes: dict[str, list[tuple[str, str]]] = {}
        #: For each top-level module that no test has imported yet, its entries of `sys.modules`.
        self._hidden: dict[str, dict[str, Any]] = {}
        for package in packages:
            if importlib.util.find_spec(package):
                self._import(package)
        _hash_tritons_files()
        self._variables = _variables()

    @property
    def is_empty(self) -> bool:
        return not self._comes_with

    def _import(self, package: str) -> None:
        known = set(sys.modules)
        with cudasan_report.holding_notes() as notes:
            importlib.import_module(package)
        added = {name: _origin(name) for name in sys.modules.keys() - known if "." not in name}
        self._origins.update({name: origin for name, origin in added.items() if origin})
        # Nothing shows which modules this package shares with the earlier ones, so it gets all
        # of theirs. One of those may even be the package itself.
        earlier_packages = self._comes_with.keys()
        self._comes_with[package] = [name for name in self._origins if name not in earlier_packages]
        self._notes[package] = notes

    def hide(self) -> None:
        """Make a forked process look as if it had imported nothing but the standard library."""
        with contextlib.suppress(AttributeError):  # Another release may have no such generator.
            _draw_new_seeds()
        self._refuse_if_shadowed(list(self._origins))
        for name, origin in self._origins.items():
            if not (_is_standard(origin) or name.startswith("cudasan_")):
                self._hidden[name] = {}
                cudasan_imports.instead_of_import(name, self._reveal)
        for name in list(sys.modules):
            package = name.partition(".")[0]
            if package in self._hidden:
                self._hidden[package][name] = sys.modules.pop(name)

    def _refuse_if_shadowed(self, names: Sequence[str]) -> None:
        for name in names:
            spec = PathFinder.find_spec(name)
            found = spec and spec.origin
            if found and os.path.realpath(found) != os.path.realpath(self._origins[name]):
                self._refuse(f"{found} comes before the {name} that was imported")

    def _reveal(self, package: str) -> None:
        """Put a hidden module back, in place of importing it."""
        changed = sorted({name for name, _ in self._variables ^ _variables()})
        if changed:
            self._refuse(f"{changed[0]} is changed before {package} is imported")
        names = self._comes_with.get(package, [package])
        self._refuse_if_shadowed(names)
        for name in self._hidden.keys() & names:
            if name != package and name in sys.modules:
                self._refuse(f"{name} is replaced before {package} is imported")
            sys.modules.update(self._hidden.pop(name))
            cudasan_imports.instead_of_import(name, None)
        for event, subject in self._notes.get(package, ()):
            cudasan_report.note(event, subject)
