"""Notes which GPU libraries a Python process imports, and which native files it loads."""

from __future__ import annotations

import functools
import os
from importlib.machinery import ExtensionFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from . import cudasan_imports, cudasan_libraries, cudasan_report
else:
    import cudasan_imports
    import cudasan_libraries
    import cudasan_report


def _note_import(module: Any) -> None:
    library = cudasan_libraries.library_name_of(module.__name__)
    cudasan_report.note(cudasan_report.IMPORTED, library)


def _mapped_files(name: str) -> set[str]:
    """Return the loaded files that have this name, with or without a version after it."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = os.fsdecode(maps.read()).splitlines()
    except OSError:
        return set()
    paths = {line[line.index("/") :] for line in lines if name in line and "/" in line}
    return {path for path in paths if os.path.basename(path).startswith(name)}


def _note_loaded(name: str) -> None:
    # The dynamic linker searches for a name that has no directory.
    paths = {os.path.abspath(name)} if "/" in name else _mapped_files(name)
    for path in paths:
        cudasan_report.note(cudasan_report.LOADED, path)


def _watch_extension_modules() -> None:
    # A finder would miss the modules that are loaded by path, as PyTorch's extensions are.
    create_module = ExtensionFileLoader.create_module

    def create_and_note(self: ExtensionFileLoader, spec: Any) -> Any:
        module = create_module(self, spec)
        _note_loaded(os.fsdecode(spec.origin))
        return module

    ExtensionFileLoader.create_module = create_and_note  # type: ignore[method-assign]


def _watch_ctypes(ctypes: Any) -> None:
    load = ctypes.CDLL.__init__

    @functools.wraps(load)
    def load_and_note(library: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        load(library, name, *args, **kwargs)
        if name:  # None stands for the program itself.
            _note_loaded(os.fsdecode(name))

    ctypes.CDLL.__init__ = load_and_note


def install() -> None:
    cudasan_report.note(cudasan_report.STARTED, "Python")
    for library in cudasan_libraries.LIBRARIES:
        if library.package:
            cudasan_imports.before_import(library.package, _note_import)
    _watch_extension_modules()
    cudasan_imports.after_import("ctypes", _watch_ctypes)
