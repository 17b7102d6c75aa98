"""How every report words a place, a commit and a list of tests, and keeps a user's text as text.

The commands import this as they start, so it imports nothing slow.
"""

import re
from typing import TYPE_CHECKING, Protocol

from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.wording import listed, short_commit, within

if TYPE_CHECKING:
    from cudasan_batch.queries.read.bisections import Suspect
    from cudasan_batch.queries.read.defects import Defect

#: A line of the terminal: its text and its style.
Line = tuple[str, str]
Json = dict[str, object]

_TESTS_NAMED = 4
_SUSPECTS_NAMED = 5

# Control characters, which a terminal would obey and XML forbids, and text-direction overrides.
_UNPRINTABLE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$@#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)")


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
    """Escape the text, so that Markdown shows it as it is, on one line."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text)).replace("\n", " ")


def place(where: Located, root: str | None) -> str:
    module = where.module if isinstance(where, Frame) else None
    source = f"{within(root, where.file)}:{where.line}" if where.file else module
    return " at ".join(filter(None, [where.function, source])) or "an unknown place"


def tests_hit(defect: "Defect") -> str:
    if not defect.tests:
        return f"no single test of {', '.join(defect.suites)}"
    return f"{listed(defect.tests, _TESTS_NAMED)} ({', '.join(defect.suites[:_TESTS_NAMED])})"


def describe_commit(suspect: "Suspect") -> str:
    return f"{short_commit(suspect.commit)} {suspect.subject} ({suspect.author})"


def brought_by(defect: "Defect") -> str | None:
    """Name the commit that `bisect` found, or the commits that it could not tell apart."""
    if not defect.bisection:
        return None
    suspects = defect.bisection.suspects
    if len(suspects) == 1:
        return describe_commit(suspects[0])
    commits = [short_commit(suspect.commit) for suspect in suspects]
    if len(commits) <= _SUSPECTS_NAMED:
        return f"one of {', '.join(commits)}"
    return f"one of {len(commits):,} commits, from {commits[0]} to {commits[-1]}"
