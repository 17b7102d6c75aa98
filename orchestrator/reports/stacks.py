"""Tells which frames of a stack are the user's, and folds the others."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.names import bare_name, base_name
from cudasan_batch.workers.sanitizer.ownership import is_test_runner, own_host_frames

from .formatting import place

_INSTALLED = re.compile(
    r"/(?:site|dist)-packages/|/lib/python3[\d.]*/|^/usr/(?:include|lib|local/cuda[^/]*)/|^<"
)
#: A fold takes a line itself, so it does not pay for fewer frames.
_FEWEST_FOLDED = 3
#: How many of its innermost frames a stack shows if none of its frames is the user's.
_SHOWN_WITHOUT_SOURCE = 4


@lru_cache(maxsize=2**14)
def is_installed(file: str) -> bool:
    """Whether a source file came with Python, a package, the compiler or CUDA."""
    return bool(_INSTALLED.search(file))


@lru_cache(maxsize=2**16)
def _is_own(frame: Frame) -> bool:
    if not frame.file or is_installed(frame.file):
        return False
    return any(own_host_frames((frame,)))


def own_frames(stack: Sequence[Frame]) -> list[Frame]:
    """Return the user's frames that have a source file, innermost first."""
    inside_the_test = itertools.takewhile(lambda frame: not is_test_runner(frame.function), stack)
    return [frame for frame in inside_the_test if _is_own(frame)]


def own_callers(finding: FindingRow) -> list[Frame]:
    """Return the user's frames on both of a finding's stacks, innermost first."""
    return [*own_frames(finding.device_stack), *own_frames(finding.host_stack)]


def caller_to_quote(finding: FindingRow) -> Frame | None:
    """Return the user's line that led to a finding, unless the finding itself is on such a line."""
    if finding.file and not is_installed(finding.file):
        return None
    return next(iter(own_callers(finding)), None)


@lru_cache(maxsize=2**16)
def short_place(frame: Frame, root: str | None) -> str:
    """Name a frame without its template arguments and parameters, which can fill a screen."""
    function = frame.function and bare_name(frame.function)
    if frame.file:
        return place(Frame(function=function, file=frame.file, line=frame.line), root)
    module = base_name(frame.module or "")
    return " in ".join(filter(None, [function, module])) or "an unknown place"


@dataclass(frozen=True)
class Stretch:
    """Frames that follow each other in a stack."""

    frames: Sequence[Frame]
    #: Whether a report folds them into one line, since none of them is the user's.
    is_folded: bool


def stretches(stack: Sequence[Frame]) -> list[Stretch]:
    own = set(own_frames(stack))
    always_shown = 1 if own else _SHOWN_WITHOUT_SOURCE

    def can_fold(index: int) -> bool:
        return index >= always_shown and stack[index] not in own

    found = []
    for foldable, indexes in itertools.groupby(range(len(stack)), can_fold):
        frames = [stack[index] for index in indexes]
        found.append(Stretch(frames, is_folded=foldable and len(frames) >= _FEWEST_FOLDED))
    return found
