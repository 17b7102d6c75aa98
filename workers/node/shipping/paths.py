"""Translates between the submitter's paths and those of a node's copies.

The copy of a file lies at the submitter's whole path, under one prefix.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

from .model import Manifest

_T = TypeVar("_T")

#: A slash starts an absolute path at the start of a text, after a separator, or after -I or -L.
_PATH_START = re.compile(r"""(?:^|(?<=[\s"'`=:;,(\[<>|&!@])|(?<=-[IL]))/(?!/)""")

_PATH_END = re.compile(r"""[\s"'`=:;,()\[\]<>|&\\]|$""")

_NAME_END = re.compile(f"/|{_PATH_END.pattern}")

_MAX_NAME_LENGTH = 255


def with_paths_changed(value: _T, change: Callable[[str], str]) -> _T:
    """Apply `change` to each string that has a slash, at any depth of collections and records."""
    return cast(_T, _changed(value, change))


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    # The exact types are tested, since enums and named tuples cannot be rebuilt in this way.
    if type(value) is str:
        return change(value) if "/" in value else value
    if type(value) in (tuple, list, frozenset):
        return type(value)(_changed(item, change) for item in value)
    if isinstance(value, Mapping):
        return {_changed(key, change): _changed(item, change) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        changes = {}
        for field in fields(value):
            old = getattr(value, field.name)
            new = _changed(old, change) if old else old
            if new != old:
                changes[field.name] = new
        # A listing may have a million tests, so a record without a path is not copied.
        return replace(value, **changes) if changes else value
    return value


def _with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found and path != "/":
            found.add(path)
            path = os.path.dirname(path)
    return found


def _possible_name_ends(text: str, slash: int) -> Iterator[int]:
    """Yield each place where the name after a slash may end. It may hold spaces and brackets."""
    for end in _NAME_END.finditer(text, slash + 1, slash + 1 + _MAX_NAME_LENGTH):
        yield end.start()
        if end[0] in ("/", "\n"):
            return


class Paths:
    """Rewrites the paths in any text, for the files and directories of some manifests."""

    def __init__(self, prefix: str, manifests: Iterable[Manifest]) -> None:
        self.prefix = prefix
        #: The files, and the directories that are the suites' own and not merely above them.
        self._sent: set[str] = set()
        for manifest in manifests:
            self._sent |= {*manifest.files, *manifest.directories}
            self._sent |= {os.path.dirname(path) for path in manifest.files} - {"/"}
        #: Everything that exists under the prefix.
        self._copied = _with_parents(self._sent)

    def to_copies(self, text: str) -> str:
        """Put the prefix before each path in the text that should lead to a copy."""

        def replacement(slash: re.Match[str]) -> str:
            return f"{self.prefix}/" if self._leads_to_copy(text, slash.start()) else "/"

        return _PATH_START.sub(replacement, text)

    def to_originals(self, text: str) -> str:
        return text.replace(self.prefix, "")

    def _end_of_copied(self, text: str, start: int) -> int:
        """Follow the path at `start` for as long as it exists among the copies."""
        end = start
        while text.startswith("/", end):
            name_ends = _possible_name_ends(text, end)
            known_ends = [each for each in name_ends if text[start:each] in self._copied]
            if not known_ends:
                break
            end = known_ends[-1]
        return end

    def _leads_to_copy(self, text: str, start: int) -> bool:
        copied_end = self._end_of_copied(text, start)
        if copied_end == start:
            return False
        path_end = _PATH_END.search(text, copied_end)
        path = os.path.normpath(text[start : path_end.start() if path_end else None])
        if path in self._sent:
            return True
        if os.path.exists(path):  # It is the node's own, as an interpreter or a data set may be.
            return False
        # It may be an output. That belongs beside the copies, unless its directory is the node's.
        nearest_copied = text[start:copied_end]
        return nearest_copied in self._sent or not os.path.exists(nearest_copied)


class OutputRestorer:
    """Removes a prefix from a stream, wherever its reads happen to end."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix.encode()
        #: The end of the last read, if it may be the start of the prefix.
        self._held_back = b""

    def __call__(self, data: bytes) -> bytes:
        """Return the output that can be passed on. Empty data is the end of the stream."""
        output = (self._held_back + data).replace(self._prefix, b"")
        self._held_back = self._partial_prefix_at_end(output) if data else b""
        return output.removesuffix(self._held_back)

    def _partial_prefix_at_end(self, output: bytes) -> bytes:
        for length in reversed(range(1, len(self._prefix))):
            if output.endswith(self._prefix[:length]):
                return self._prefix[:length]
        return b""
