"""Which frames of a stack are the user's own, and worth a reader's first look."""

import itertools
import re
from collections.abc import Sequence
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
_SHOWN_WITHOUT_SOURCE = 4


def is_installed(file: str) -> bool:
    """Whether a source file came with Python, a package, the compiler or CUDA."""
    return bool(_INSTALLED.search(file))


@lru_cache(maxsize=2**16)
def _is_own(frame: Frame) -> bool:
    if not frame.file or is_installed(frame.file):
        return False
    return any(own_host_frames((Frame(frame.function, frame.file, frame.line, frame.module),)))


def _before_the_runner(stack: Sequence[Frame]) -> list[Frame]:
    return list(itertools.takewhile(lambda frame: not is_test_runner(frame.function), stack))


def own_frames(stack: Sequence[Frame]) -> list[Frame]:
    """Innermost first. Each has a source file."""
    return [frame for frame in _before_the_runner(stack) if _is_own(frame)]


def own_place(finding: FindingRow) -> Frame | None:
    """The finding's own place if that is the user's, and otherwise the nearest caller that is."""
    if finding.file and not is_installed(finding.file):
        return Frame(function=finding.function, file=finding.file, line=finding.line)
    return next(iter(own_frames(finding.device_stack) or own_frames(finding.host_stack)), None)


@lru_cache(maxsize=2**16)
def short_place(frame: Frame, root: str | None) -> str:
    """Without template arguments and parameters, which can fill a screen."""
    function = frame.function and bare_name(frame.function)
    if frame.file:
        return place(Frame(function=function, file=frame.file, line=frame.line), root)
    return (
        " in ".join(filter(None, [function, base_name(frame.module or "")])) or "an unknown place"
    )


def folded(stack: Sequence[Frame]) -> list[tuple[bool, list[Frame]]]:
    """Every frame, in stretches. With each goes whether to fold it away."""
    own = set(own_frames(stack))
    leading = 1 if own else _SHOWN_WITHOUT_SOURCE
    foreign = [index >= leading and frame not in own for index, frame in enumerate(stack)]
    stretches = []
    for fold, pairs in itertools.groupby(zip(foreign, stack, strict=True), lambda pair: pair[0]):
        frames = [frame for _, frame in pairs]
        stretches.append((fold and len(frames) >= _FEWEST_FOLDED, frames))
    return stretches
