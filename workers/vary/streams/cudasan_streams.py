"""The pytest plugin that makes a non-blocking stream the current one of PyTorch and of CuPy.

All tests of a process get the same stream, and so do both libraries. So what a fixture or an
earlier test has left on the GPU stays in order, as it was on the default stream.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ..cudasan_marks import Marks, report_as_skipped
from .cudasan_markers import DEFAULT_HANDLES, Markers

if TYPE_CHECKING:
    from cudasan_batch.workers.python.hook import cudasan_imports
else:
    import cudasan_imports

_marks = Marks()


def _after_each_call(owner: Any, name: str, action: Callable[[], None]) -> None:
    function = getattr(owner, name, None)
    if function is None:  # Not every release has each way to choose a stream.
        return

    @functools.wraps(function)
    def call_and_act(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        action()
        return result

    setattr(owner, name, call_and_act)


class _PyTorch:
    def __init__(self, torch: Any, handle: int | None) -> None:
        self._cuda = torch.cuda
        # PyTorch makes all of its streams non-blocking.
        self._stream = self._cuda.ExternalStream(handle) if handle else self._cuda.Stream()
        self.handle: int = self._stream.cuda_stream
        _after_each_call(torch._C, "_cuda_setStream", self._tell_of_default)
        _after_each_call(torch._C, "_accelerator_setStream", self._tell_of_default)
        _after_each_call(torch.cuda.Stream, "__enter__", self._tell_of_default)

    def _tell_of_default(self) -> None:
        if self._cuda.current_stream().cuda_stream in DEFAULT_HANDLES:
            _marks.say("chose-default")

    def use(self) -> None:
        self._cuda.set_stream(self._stream)


class _CuPy:
    def __init__(self, cupy: Any, handle: int | None) -> None:
        self._cuda = cupy.cuda
        if handle:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # CuPy 14 prefers a way that CuPy 13 lacks.
                self._stream = self._cuda.ExternalStream(handle)
        else:
            self._stream = self._cuda.Stream(non_blocking=True)
        self.handle: int = self._stream.ptr
        # At the end of a `with` block, CuPy returns to the last stream that was entered.
        self._stream.__enter__()
        for stream_class in (self._cuda.Stream, self._cuda.ExternalStream):
            _after_each_call(stream_class, "__enter__", self._tell_of_default)
            _after_each_call(stream_class, "use", self._tell_of_default)

    def _tell_of_default(self) -> None:
        if self._cuda.get_current_stream().ptr in DEFAULT_HANDLES:
            _marks.say("chose-default")

    def use(self) -> None:
        self._stream.use()


_LIBRARIES: dict[str, type[_PyTorch | _CuPy]] = {"torch": _PyTorch, "cupy": _CuPy}


class StreamsPlugin:
    def __init__(self) -> None:
        self._libraries: dict[str, _PyTorch | _CuPy] = {}
        self._handle: int | None = None
        self._markers: Markers | None = None
        self._is_in_test = False
        for name in _LIBRARIES:
            cudasan_imports.after_import(name, self._on_import)

    def _on_import(self, module: Any) -> None:
        if self._is_in_test:
            self._use_stream()

    def _adopt_imported_libraries(self) -> None:
        for name, adopt in _LIBRARIES.items():
            module = sys.modules.get(name)
            is_new = name not in self._libraries and not cudasan_imports.is_executing(name)
            if module and is_new and module.cuda.is_available():
                self._libraries[name] = adopt(module, self._handle)
                self._handle = self._libraries[name].handle

    def _use_stream(self) -> None:
        self._adopt_imported_libraries()
        if not self._handle:
            return
        for library in self._libraries.values():
            library.use()
        self._markers = self._markers or Markers()
        self._markers.launch(self._handle)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        self._is_in_test = True
        yield
        self._is_in_test = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._use_stream()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any) -> Iterator[None]:
        outcome: Any = yield
        report = outcome.get_result()
        if report.when != "call":
            return
        if self._handle:
            _marks.say("ran")
        elif report.passed:
            report_as_skipped(item, report, "it uses neither PyTorch nor CuPy with a GPU")


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(StreamsPlugin())
