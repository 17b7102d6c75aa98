"""Processes take turns at compiling one Triton kernel."""

import threading
import uuid
from types import SimpleNamespace

import pytest

from cudasan_batch.workers.python.hook import cudasan_compile_once as once

KERNEL = SimpleNamespace(hash=lambda: "kernel")
OPTIONS = {"num_warps": 4}


class Compiler:
    """Its first compilation lasts until `finish` is set, and may then fail."""

    def __init__(self, error=None):
        self.events = []
        self.began = threading.Event()
        self.finish = threading.Event()
        self._error = error
        once.PATCHES["triton.compiler.compiler"](self)
        self.first = threading.Thread(target=self._compile_first)
        self.first.start()
        self.began.wait()

    def compile(self, src, target=None, options=None):
        if target == "first":
            self.began.set()
            self.finish.wait()
        self.events.append(target)
        if target == "first" and self._error:
            raise self._error
        return f"binary for {target}"

    def _compile_first(self):
        try:
            self.compile(KERNEL, target="first", options=OPTIONS)
        except ValueError:
            self.events.append("failed")

    def end(self):
        self.finish.set()
        self.first.join()


@pytest.fixture(autouse=True)
def own_names(monkeypatch):
    monkeypatch.setattr(once, "_SOCKET_NAME", f"\0{uuid.uuid4()}-{{}}")


@pytest.mark.parametrize(
    ("error", "first"), [(None, ["first"]), (ValueError(), ["first", "failed"])]
)
def test_the_second_waits_until_the_first_has_ended(monkeypatch, error, first):
    compiler = Compiler(error)
    assert once.is_being_compiled(KERNEL, OPTIONS)
    monkeypatch.setattr(once, "sleep", lambda seconds: compiler.end())
    assert compiler.compile(KERNEL, target="second", options=OPTIONS) == "binary for second"
    assert compiler.events == [*first, "second"]
    assert not once.is_being_compiled(KERNEL, OPTIONS)


@pytest.mark.parametrize("difference", ["kernel", "options", "cache", "the wait is over"])
def test_no_other_compilation_waits(monkeypatch, difference):
    compiler = Compiler()
    monkeypatch.setattr(once, "sleep", lambda seconds: compiler.end())
    if difference == "cache":
        monkeypatch.setenv("TRITON_CACHE_DIR", "elsewhere")
    if difference == "the wait is over":
        monkeypatch.setattr(once, "_LONGEST_WAIT_SECONDS", 0)
    source = "kernel.ttir" if difference == "kernel" else KERNEL
    options = {"num_warps": 8} if difference == "options" else OPTIONS
    compiler.compile(source, target="second", options=options)
    compiler.end()
    assert compiler.events == ["second", "first"]


def test_a_name_that_cannot_be_bound_makes_nothing_wait(monkeypatch):
    monkeypatch.setattr(once, "_SOCKET_NAME", "/no such directory/{}")
    compiler = Compiler()
    monkeypatch.setattr(once, "sleep", lambda seconds: compiler.end())
    compiler.compile(KERNEL, target="second", options=OPTIONS)
    compiler.end()
    assert compiler.events == ["second", "first"]
