"""Finds pytest's items for the tests that the worker has chosen, as they were listed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pytest

#: The worker reads lines of up to 32,768 characters, and a test's events carry its name.
_LONGEST_NAME = 30_000


def has_skip_mark(item: Any) -> bool:
    """Tell whether a test is sure to skip, whichever tests run before it."""
    for mark in item.iter_markers("skipif"):
        conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
        # A condition in a string is evaluated only when the test is set up.
        if any(not isinstance(each, str) and each for each in conditions):
            return True
    decorated = [getattr(item, "function", None), getattr(item, "cls", None)]
    skipped_by_unittest = any(getattr(each, "__unittest_skip__", False) for each in decorated)
    return skipped_by_unittest or item.get_closest_marker("skip") is not None


def _locks_of(item: Any) -> list[str]:
    """Name a test's xdist groups, whose tests must not run beside one another."""
    marks = item.iter_markers("xdist_group")
    names = (mark.args[0] if mark.args else mark.kwargs.get("name", "default") for mark in marks)
    return sorted({f"xdist_group {name}" for name in names})


def _names_of(item: Any) -> dict[str, str]:
    """A digest stands for parameters whose id is too long, as that of a whole prompt may be."""
    if len(json.dumps(item.nodeid)) <= _LONGEST_NAME:
        return {"name": item.nodeid}
    digest = hashlib.sha256(ascii(item.nodeid).encode()).hexdigest()[:16]
    return {"name": f"{item.nodeid.partition('[')[0]}[{digest}]", "shared_name": item.nodeid}


def _place_of(item: Any) -> tuple[str, str]:
    """Return an item's file, and the part of its node id that follows the file."""
    return str(item.path), item.nodeid.partition("::")[2]


class Identity(NamedTuple):
    """Names an item in a way that does not depend on which other files are collected."""

    file: str
    #: The part of its node id that follows the file.
    name: str
    #: How many items before it have the same file and name.
    occurrence: int


class Collector:
    """Remembers the order in which items were collected, since a plugin may shuffle them."""

    def __init__(self) -> None:
        self._order: dict[int, int] = {}

    def pytest_itemcollected(self, item: Any) -> None:
        self._order.setdefault(id(item), len(self._order))

    def identities(self, items: list[Any]) -> dict[int, Identity]:
        """Return the identity of each item, by the item's id()."""
        identities = {}
        counts: Counter[tuple[str, str]] = Counter()
        for item in sorted(items, key=lambda item: self._order.get(id(item), len(self._order))):
            if id(item) not in identities:
                file, name = _place_of(item)
                identities[id(item)] = Identity(file, name, counts[file, name])
                counts[file, name] += 1
        return identities

    def listed(self, items: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield each distinct item, with the fields of its `Test`."""
        identities = self.identities(items)
        distinct = {id(item): item for item in items}.values()
        # The first of two items with one id must get the plain name, however they were shuffled.
        for item in sorted(distinct, key=lambda item: identities[id(item)].occurrence):
            identity = identities[id(item)]
            fields = {
                **_names_of(item),
                "file": identity.file,
                "occurrence": identity.occurrence,
                "has_skip_mark": has_skip_mark(item),
                "has_dependency_mark": item.get_closest_marker("dependency") is not None,
                "has_serial_mark": item.get_closest_marker("serial") is not None,
                "locks": _locks_of(item),
            }
            yield item, fields


def _set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


class Selection(Collector):
    """Holds the tests that the worker has chosen, and collects each file only when it must."""

    def __init__(self, config: Any, *, has_all_files: bool) -> None:
        super().__init__()
        self._config = config
        #: Whether it collects all that the listing did, at once.
        self.has_all_files = has_all_files
        #: The file and the name of each item, before any hook has deselected it.
        self._collected: set[tuple[str, str]] = set()
        self._chosen: list[tuple[str, Identity]] = []
        #: The chosen tests that had a skip mark when they were listed.
        self._marked: set[str] = set()
        self._items: dict[Identity, Any] = {}
        self._files: set[str] = set()
        self._first_files: set[str] = set()
        self._directories: dict[Any, Any] = {}
        #: The variables and the working directory as the last collection left them.
        self._environment: dict[str, str] = {}
        self._directory = ""

    def read(self) -> bool:
        """Read the worker's choice, and tell whether it adds files for pytest to collect."""
        with open(self._config.option.cudasan_select) as file:
            rows = json.load(file)
        self._chosen = [(name, Identity(*identity)) for name, _, *identity in rows]
        self._marked = {name for name, is_marked, *_ in rows if is_marked}
        if self.has_all_files:
            return False
        files = dict.fromkeys(identity.file for _, identity in self._chosen)
        new_files = [file for file in files if file not in self._files]
        self._files.update(new_files)
        self._first_files = self._first_files or set(files)
        self._order.clear()
        # The command line is the listing's, so the settings are too. Only these files are imported.
        start = self._config.invocation_params.dir
        self._config.args[:] = [os.path.relpath(file, start) for file in new_files]
        self._config.option.pyargs = False
        return bool(new_files)

    def tests(self) -> list[tuple[str, Any]]:
        """Return each chosen test's name and its item, which is None if it was not collected."""
        return [(name, self._items.get(identity)) for name, identity in self._chosen]

    def is_as_listed(self) -> bool:
        """Tell whether every test was collected, and none may be skipped for what others did."""
        for name, identity in self._chosen:
            item = self._items.get(identity)
            if item is None:
                return False
            came_after_tests = not self.has_all_files and identity.file not in self._first_files
            if came_after_tests and name not in self._marked and has_skip_mark(item):
                return False
        return True

    def has_deselected_test(self) -> bool:
        """A hook may choose tests by their place among all files, as pytest-split does."""
        missing = (identity for _, identity in self._chosen if identity not in self._items)
        return any((each.file, each.name) in self._collected for each in missing)

    def pytest_itemcollected(self, item: Any) -> None:
        super().pytest_itemcollected(item)
        self._collected.add(_place_of(item))

    @contextlib.contextmanager
    def as_before_any_test(self) -> Iterator[None]:
        """Hide the variables and the directory that tests have set from the next imports."""
        of_tests = dict(os.environ)
        directory = os.getcwd()
        before = self._environment
        _set_environment(before)
        os.chdir(self._directory)
        try:
            yield
        finally:
            set_by_imports = os.environ.items() - before.items()
            _set_environment({**of_tests, **dict(set_by_imports)})
            os.chdir(directory)

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_collect_directory(self, path: Any) -> Iterator[None]:
        """Keep one node for each directory, since that node has the fixtures of conftest.py."""
        outcome: Any = yield
        if not outcome.excinfo and outcome.get_result() is not None:
            outcome.force_result(self._directories.setdefault(path, outcome.get_result()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        identities = self.identities(session.items)
        self._items.update((identities[id(item)], item) for item in session.items)
        session.items[:] = [item for _, item in self.tests() if item]
        self._environment = dict(os.environ)
        self._directory = os.getcwd()
