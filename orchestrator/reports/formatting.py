"""Wording that every report shares."""

import re
from typing import TYPE_CHECKING, Protocol

from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.wording import listed, within

if TYPE_CHECKING:
    from cudasan_batch.queries.read.runs import RunDefect

#: A line of the terminal: its text and its style.
Line = tuple[str, str]

INSIDE_NVIDIA = "Inside NVIDIA's libraries"

_TESTS_NAMED = 4

# Control characters, which a terminal would obey and XML forbids, and text-direction overrides.
_UNPRINTABLE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)")


class Located(Protocol):
    """A finding, a defect or a stack frame."""

    @property
    def function(self) -> str | None: ...
    @property
    def file(self) -> str | None: ...
    @property
    def line(self) -> int | None: ...


def printable(text: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def markdown(text: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text)).replace("\n", " ")


def place(where: Located, root: str | None) -> str:
    module = where.module if isinstance(where, Frame) else None
    source = f"{within(root, where.file)}:{where.line}" if where.file else module
    return " at ".join(filter(None, [where.function, source])) or "an unknown place"


def tests_hit(defect: "RunDefect") -> str:
    tests, suites = defect.tests, defect.suites
    if not tests:
        return f"no single test of {', '.join(suites)}"
    return f"{listed(tests, _TESTS_NAMED)} ({', '.join(suites[:_TESTS_NAMED])})"
