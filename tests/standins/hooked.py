"""The autotune patches of the start-up hook, loaded into the test's own process."""

import contextlib
import importlib.util
import json
import sys

from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY

from . import autotuners


def our_modules():
    ours = ("cudasan_autotune", "cudasan_compile", "cudasan_launches", "cudasan_report")
    return [name for name in sys.modules if name.startswith(ours)]


class Process:
    """The hook's modules, newly loaded as in an interpreter that a sweep has started."""

    def __init__(self, monkeypatch, directory):
        self.setenv = monkeypatch.setenv
        self.report = directory / "report"
        self.report.touch()
        self.torch = autotuners.torch()
        monkeypatch.setitem(sys.modules, "torch", self.torch)
        monkeypatch.syspath_prepend(PLUGIN_DIRECTORY)
        for name in our_modules():
            monkeypatch.delitem(sys.modules, name)
        self.setenv("TRITON_CACHE_DIR", str(directory / "triton"))
        self.setenv("CUDASAN_REPORT", str(self.report))
        self.setenv("CUDASAN_AUTOTUNE", "all")
        self.setenv("CUDASAN_TOOL", "memcheck")
        self.start_test("first")
        self.patches = importlib.import_module("cudasan_autotune").PATCHES

    def start_test(self, name):
        self.setenv("CUDASAN_TEST", name)

    def patched(self, name, module=None):
        module = module or private_copy(name)
        self.patches[name](module)
        return module

    def notes(self):
        return [tuple(json.loads(line).values()) for line in self.report.read_text().splitlines()]


@contextlib.contextmanager
def hooked_process(monkeypatch, directory):
    yield Process(monkeypatch, directory)
    for name in our_modules():
        del sys.modules[name]


def private_copy(name):
    """Execute one of Triton's modules again, so that a patch of it reaches no other test."""
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
