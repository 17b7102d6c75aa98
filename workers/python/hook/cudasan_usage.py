"""Notes which GPU libraries a Python process imports, and which files of code it loads."""

from __future__ import annotations

import functools
import json
import os
from importlib.machinery import ExtensionFileLoader, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from . import cudasan_imports, cudasan_installed, cudasan_libraries, cudasan_report
else:
    import cudasan_imports
    import cudasan_installed
    import cudasan_libraries
    import cudasan_report

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"


def _note_read(path: str) -> None:
    """Note a file as it is now, so that the worker can tell whether it is rebuilt later."""
    # PyTorch alone imports a thousand modules, none of which can be the project's.
    if cudasan_installed.package_directory_of(path):
        if not cudasan_installed.local_origin_of(path):
            return
    elif path.startswith(_STANDARD_LIBRARY):
        return
    try:
        path = os.path.abspath(path)
        status = os.stat(path)
    except OSError:
        return
    signature = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    cudasan_report.note(cudasan_report.READ, json.dumps([path, signature]))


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
        _note_read(path)


def _watch_source_modules() -> None:
    get_code = SourceFileLoader.get_code

    def note_and_get(self: SourceFileLoader, fullname: str) -> Any:
        _note_read(os.fsdecode(self.path))
        return get_code(self, fullname)

    SourceFileLoader.get_code = note_and_get  # type: ignore[method-assign, assignment]


def _watch_rewritten_modules(rewrite: Any) -> None:
    """pytest has a loader of its own for conftest.py, test files and plugins."""
    create_module = rewrite.AssertionRewritingHook.create_module

    def note_and_create(self: Any, spec: Any) -> Any:
        _note_read(os.fsdecode(spec.origin))
        return create_module(self, spec)

    rewrite.AssertionRewritingHook.create_module = note_and_create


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
    _watch_source_modules()
    cudasan_imports.after_import("_pytest.assertion.rewrite", _watch_rewritten_modules)
    cudasan_imports.after_import("ctypes", _watch_ctypes)
