"""The one import hook, which calls our functions just before or after a module is executed.

A function that raises is noted in the report, and the import goes on.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from . import cudasan_libraries, cudasan_report

    Patch = Callable[[Any], None]
else:
    import cudasan_libraries
    import cudasan_report

_before: dict[str, list[Patch]] = {}
_after: dict[str, list[Patch]] = {}
_instead: dict[str, Callable[[str], None]] = {}
_executing: set[str] = set()


def before_import(name: str, action: Patch) -> None:
    _register(_before, name, action)


def after_import(name: str, patch: Patch) -> None:
    _register(_after, name, patch)


def after_imports(patches: Mapping[str, Patch]) -> None:
    for name, patch in patches.items():
        after_import(name, patch)


def instead_of_import(name: str, supply: Callable[[str], None] | None) -> None:
    """Have a function put a module into `sys.modules` when it is imported. None undoes that."""
    if supply:
        _instead[name] = supply
    else:
        _instead.pop(name, None)


def is_executing(name: str) -> bool:
    """Tell whether a module that we act on is in the middle of its import."""
    return name in _executing


def _register(table: dict[str, list[Patch]], name: str, patch: Patch) -> None:
    table.setdefault(name, []).append(patch)
    if name in sys.modules:  # A .pth file can import a module before we start.
        _apply([patch], name, sys.modules[name])


def _apply(patches: list[Patch], name: str, module: Any) -> None:
    for patch in patches:
        try:
            patch(module)
        except Exception:  # Another release of the library may differ in any way.
            library = cudasan_libraries.library_name_of(name)
            cudasan_report.note(cudasan_report.UNRECOGNISED, library)


class _Loader:
    """Stands in for one module's loader, which other modules may share, until it is executed."""

    def __init__(self, spec: Any) -> None:
        self._spec = spec
        self._loader = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: Any) -> Any:
        return None if spec.name in _instead else self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        name = self._spec.name
        if name in _instead:
            _instead[name](name)
            return
        _apply(_before.get(name, []), name, module)
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.discard(name)
        _apply(_after.get(name, []), name, module)


class _Finder:
    """Leaves the search to the other finders, and gives our loader to what they find."""

    def __init__(self) -> None:
        # Another finder may ask all finders in its turn, as numba-cuda's does.
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        is_wanted = name in _before or name in _after or name in _instead
        if not is_wanted or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        # A directory that merely has the name of a package has no loader.
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)
        return spec


_FINDER = _Finder()


def go_first() -> None:
    """Put our finder ahead of all others, since the first to find a module loads it."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)
