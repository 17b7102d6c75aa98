"""The order in which every report lists defects, which is the order in which to fix them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from cudasan_batch.queries.read.defects import Defect, SourceFrames
from cudasan_batch.workers.model.access import Direction
from cudasan_batch.workers.model.finding import Frame, Kind, Severity
from cudasan_batch.workers.model.names import bare_name, is_ambiguous
from cudasan_batch.workers.model.wording import count, within

from .stacks import is_installed, own_frames

#: First the kinds that corrupt memory or end the program, then wrong results, then wasted memory.
_MOST_SEVERE_FIRST = (
    Kind.INVALID_ACCESS,
    Kind.MISALIGNED_ACCESS,
    Kind.HARDWARE_EXCEPTION,
    Kind.MALLOC_FREE,
    Kind.STREAM_ORDER,
    Kind.RACE,
    Kind.DEFAULT_STREAM,
    Kind.BARRIER,
    Kind.UNINITIALIZED_READ,
    Kind.API_ERROR,
    Kind.OTHER,
    Kind.LEAK,
    Kind.UNUSED_MEMORY,
)
_KIND_RANKS: dict[str, int] = {kind: rank for rank, kind in enumerate(_MOST_SEVERE_FIRST)}
_BAD_ACCESSES = (Kind.INVALID_ACCESS, Kind.MISALIGNED_ACCESS, Kind.STREAM_ORDER)
_WRITING = (Direction.WRITE, Direction.ATOMIC)

_SMALLEST_GROUP = 3
#: Stacks are slow to read, so groups are sought among this many of the first defects.
_MOST_GROUPED = 200
#: Functions of these names only pass a call on. They are on the stacks of unrelated defects.
_DISPATCHERS = frozenset(
    {"<lambda>", "__call__", "apply", "backward", "forward", "inner", "main", "run", "wrapper"}
)

#: Takes defects, and returns the frames of each by its fingerprint.
ReadFrames = Callable[[Sequence[Defect]], Mapping[str, SourceFrames]]


class _Rank(NamedTuple):
    """A defect goes later for each of these, and the earlier fields count for more."""

    is_suppressed: bool
    is_passed_over: bool
    is_known: bool
    is_no_bad_write: bool
    kind: int
    is_warning: bool
    is_in_library: bool


@dataclass(frozen=True)
class Group:
    """Defects of one kind that have one helper on all of their stacks."""

    helper: Frame
    defects: Sequence[Defect]

    @property
    def sentence(self) -> str:
        first = self.defects[0]
        defects = count(len(self.defects), f"{first.kind} defect")
        helper = f"{self.helper.function} ({within(first.root, self.helper.file or '')})"
        return f"{defects} have {helper} on their stacks, and may have one cause"


@dataclass(frozen=True)
class Order:
    defects: Sequence[Defect]
    #: The group of each defect that is in one, or is listed under a fault that is, by fingerprint.
    groups: Mapping[str, Group]
    #: For each defect that is listed under a fault, the fingerprint of that fault.
    faults: Mapping[str, str]


def _is_in_library(defect: Defect) -> bool:
    return bool(defect.nvidia_library or (defect.file and is_installed(defect.file)))


def _rank(defect: Defect) -> _Rank:
    return _Rank(
        is_suppressed=defect.suppressed_by is not None,
        is_passed_over=not defect.fails_run,
        is_known=not defect.is_new,
        is_no_bad_write=not (defect.access in _WRITING and defect.kind in _BAD_ACCESSES),
        kind=_KIND_RANKS.get(defect.kind, _KIND_RANKS[Kind.OTHER]),
        is_warning=defect.severity != Severity.ERROR,
        is_in_library=_is_in_library(defect),
    )


def _among_equals(defect: Defect) -> tuple[int, str, int, str]:
    return -len(defect.tests), defect.file or "", defect.line or 0, defect.fingerprint


def _faults_before(defects: Sequence[Defect]) -> dict[str, str]:
    """Return the fault that came before each defect, where neither of the two is suppressed."""
    unsuppressed = [defect for defect in defects if not defect.suppressed_by]
    firsts = {defect.fingerprint for defect in unsuppressed if not defect.after_fault}
    return {
        defect.fingerprint: defect.after_fault
        for defect in unsuppressed
        if defect.after_fault and defect.after_fault in firsts
    }


def _called_by_the_test(host_stack: Sequence[Frame]) -> Iterator[Frame]:
    """Yield the project's functions, and the public functions of libraries that they call.

    The outermost function of the project is the test itself.
    """
    own = own_frames(host_stack)
    for frame, caller in pairwise(host_stack):
        if not own or frame == own[-1]:
            return
        is_public = is_installed(frame.file or "") and not (frame.function or "").startswith("_")
        if frame in own or (is_public and caller in own):
            yield frame


def _helpers(stacks: SourceFrames) -> list[Frame]:
    """Return the functions on a defect's stacks that may be its cause, innermost first."""
    helpers = {}
    for frame in [*own_frames(stacks.device), *_called_by_the_test(stacks.host)]:
        name = bare_name(frame.function or "")
        if name and name not in _DISPATCHERS and not is_ambiguous(name):
            helpers[name, frame.file] = Frame(function=name, file=frame.file)
    return list(helpers.values())


def _groups(equals: Sequence[Defect], stacks: Mapping[str, SourceFrames]) -> Iterator[Group]:
    """Yield the largest group first. Of two helpers with the same defects, take the inner one."""
    left = {defect.fingerprint: _helpers(stacks[defect.fingerprint]) for defect in equals}
    while True:
        uses = Counter(helper for helpers in left.values() for helper in helpers)
        if max(uses.values(), default=0) < _SMALLEST_GROUP:
            return
        ((helper, _),) = uses.most_common(1)
        members = [defect for defect in equals if helper in left.get(defect.fingerprint, ())]
        for defect in members:
            del left[defect.fingerprint]
        yield Group(helper, members)


def _groups_by_fingerprint(
    defects: Sequence[Defect], ranks: Mapping[str, _Rank], read_frames: ReadFrames
) -> dict[str, Group]:
    """Group only defects of one rank, so that no group changes what is to be fixed first."""
    first = [defect for defect in defects[:_MOST_GROUPED] if not defect.suppressed_by]
    by_rank = groupby(first, key=lambda defect: (ranks[defect.fingerprint], defect.kind))
    tiers = [list(equals) for _, equals in by_rank]
    large_tiers = [equals for equals in tiers if len(equals) >= _SMALLEST_GROUP]
    stacks = read_frames([defect for equals in large_tiers for defect in equals])
    return {
        defect.fingerprint: group
        for equals in large_tiers
        for group in _groups(equals, stacks)
        for defect in group.defects
    }


def in_order(defects: Sequence[Defect], read_frames: ReadFrames) -> Order:
    """Sort the defects. A group stays together, and a fault is followed by what came behind it."""
    ranks = {defect.fingerprint: _rank(defect) for defect in defects}

    def urgency(defect: Defect) -> tuple[object, ...]:
        return *ranks[defect.fingerprint], *_among_equals(defect)

    faults = _faults_before(defects)
    behind = defaultdict(list)
    for defect in sorted((each for each in defects if each.fingerprint in faults), key=urgency):
        fault = faults[defect.fingerprint]
        behind[fault].append(defect)
        # A new defect must not be lost far down the list, under a fault that is known.
        ranks[fault] = min(ranks[fault], ranks[defect.fingerprint])

    leaders = sorted((each for each in defects if each.fingerprint not in faults), key=urgency)
    groups = _groups_by_fingerprint(leaders, ranks, read_frames)
    listed: dict[str, Defect] = {}
    for leader in leaders:
        if leader.fingerprint in listed:
            continue
        group = groups.get(leader.fingerprint)
        for member in group.defects if group else [leader]:
            listed[member.fingerprint] = member
            for follower in behind.get(member.fingerprint, ()):
                listed[follower.fingerprint] = follower
    groups |= {follower: groups[fault] for follower, fault in faults.items() if fault in groups}
    return Order(list(listed.values()), groups, faults)
