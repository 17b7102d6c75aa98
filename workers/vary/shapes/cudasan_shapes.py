"""The pytest plugin that calls a test's body again with the sizes that the worker asks for.

Only the worker sees the sanitizer's records, so it chooses each call. With `--cudasan-size`, the
plugin needs no worker, and the test's one call has that size.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ..cudasan_marks import ANSWERS, Marks, keep_from_reruns, report_as_skipped
from .cudasan_sizes import fixed_data, line_of, places_in, sizes_in, with_size

if TYPE_CHECKING:
    from cudasan_batch.workers.python.hook import (
        cudasan_driver,
        cudasan_events,
        cudasan_launches,
        cudasan_report,
    )
else:
    import cudasan_driver
    import cudasan_events
    import cudasan_launches
    import cudasan_report

_LINE_CHARS = 1_000
_MOST_SIZES = 40

_marks = Marks()


def _lines_of(item: Any) -> Iterator[dict[str, Any]]:
    """Yield the values that each `parametrize` gives a test, by name."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    left = dict(given)
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = re.findall(r"\w+", names) if isinstance(names, str) else names
        yield {name: left.pop(name) for name in names if name in left}
    for name, value in left.items():  # These come from fixtures, or from `pytest_generate_tests`.
        yield {name: value}


def _sizes_of(item: Any) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for line in _lines_of(item):
        sizes.update(sizes_in({name: line[name] for name in line if _can_change(item, name)}))
    return dict(list(sizes.items())[:_MOST_SIZES])


def _can_change(item: Any, name: str) -> bool:
    """Tell whether only the body takes a parameter. A fixture would keep the old size."""
    fixtures = item._fixtureinfo  # pytest has no public way to ask this.
    definitions = (each[-1] for each in fixtures.name2fixturedefs.values() if each)
    if name not in fixtures.argnames or any(name in each.argnames for each in definitions):
        return False
    given = item.callspec.params[name]
    return item.funcargs is None or item.funcargs.get(name, given) is given


@contextlib.contextmanager
def _changed(item: Any, size: str, new: int) -> Iterator[None]:
    arguments = item.funcargs
    item.funcargs = with_size(arguments, size, new)
    try:
        yield
    finally:
        item.funcargs = arguments


def _announce_call(item: Any, size: str, old: int, new: int) -> None:
    names = {place.parameter for place in places_in(size)}
    line = next(each for each in _lines_of(item) if names <= each.keys())
    # The test combines each line of one `parametrize` with all lines of the others.
    independent = item.callspec.params.keys() - line.keys()
    left_out = names | {name for name in independent if sizes_in({name: item.funcargs.get(name)})}
    arguments = item._fixtureinfo.argnames
    others = {name: item.funcargs[name] for name in arguments if name not in left_out}
    try:
        doubt = fixed_data(inspect.unwrap(item.function), others, old, new)
        values = line_of(with_size(line, size, new))
    except Exception:  # A test's objects may do anything when they are looked at.
        doubt = "an argument that could not be looked at"
        values = None
    _marks.say(
        "calls",
        parameters=", ".join(line),
        values=values and cudasan_events.start_of(values, _LINE_CHARS),
        fixed_data=doubt,
    )


def _call_with(item: Any, size: str, new: int) -> str | None:
    """Call the body, and return the name of the exception that ended it, if one did."""
    try:
        with _changed(item, size, new):
            item.runtest()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # pytest's own outcomes are no `Exception`.
        return type(error).__name__
    return None


class SearchPlugin:
    """After a test has passed, calls its body again with each size that the worker names."""

    def __init__(self, answers: str) -> None:
        self._answers = open(answers, "rb")  # noqa: SIM115
        self._driver = cudasan_driver.Driver()

    def _ask(self, word: str, **facts: Any) -> Any:
        """Wait until the sanitizer has reported the last call, and ask for the next."""
        waits = cudasan_driver.NO_WAIT_VARIABLE not in os.environ and self._driver.has_context()
        status = self._driver.synchronize() if waits else 0
        cudasan_launches.end_round()
        _marks.say(word, status=status, **facts)
        return json.loads(self._answers.readline() or "null")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: Any) -> None:
        if not _sizes_of(item):
            pytest.skip("it has no size among its parameters")
        _marks.say("begins")

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: Any) -> Iterator[None]:
        outcome: Any = yield
        if outcome.excinfo:
            return
        sizes = _sizes_of(item)
        change = self._ask("passed", sizes=sizes)
        while change:
            size, new = change
            _announce_call(item, size, sizes[size], new)
            change = self._ask("called", raised=_call_with(item, size, new))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any) -> Iterator[None]:
        outcome: Any = yield
        report = outcome.get_result()
        if report.failed and report.when == "teardown":
            report.outcome = "passed"  # A fixture may object to the further calls.
        elif report.failed:
            report_as_skipped(item, report, "it fails with its own sizes")
        elif report.skipped:
            keep_from_reruns(item)


class RepeatPlugin:
    """Gives a test's one call the size that `--cudasan-size` states."""

    def __init__(self, change: str) -> None:
        self._size, _, new = change.partition("=")
        if not new.isdecimal():
            raise pytest.UsageError(f"--cudasan-size={change} is not like shape[0]=33")
        self._new = int(new)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> None:
        sizes = _sizes_of(item)
        if self._size not in sizes:
            known = " ".join(sizes) or "none"
            pytest.fail(f"the test has no size {self._size}. It has: {known}", pytrace=False)
        item.funcargs = with_size(item.funcargs, self._size, self._new)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--cudasan-size", help="change a size of each test, as in shape[0]=33")


def pytest_configure(config: Any) -> None:
    answers = os.path.join(os.path.dirname(cudasan_report.PATH or ""), ANSWERS)
    if config.option.cudasan_size:
        config.pluginmanager.register(RepeatPlugin(config.option.cudasan_size))
    elif cudasan_report.PATH and os.path.exists(answers):
        config.pluginmanager.register(SearchPlugin(answers))
