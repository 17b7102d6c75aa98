"""Whether a run that checked less than another could have missed one particular finding."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from cudasan_batch.queries.store.records import FindingRow, SilenceRule
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.library_filters import may_skip
from cudasan_batch.workers.model.names import base_name, matches

from .narrowing import Flags, Narrowing, kinds_turned_off, narrowings

#: The tools that see a pool's blocks in place of the buffers in them.
_TRACK_BUFFERS = ("memcheck", "initcheck")

#: A finding of these kinds shows that its option was on, even if its log does not tell the flags.
_IMPLIED_FLAGS: dict[str, list[str]] = {
    Kind.LEAK: ["--leak-check=full"],
    Kind.STREAM_ORDER: ["--track-stream-ordered-races=all"],
    Kind.UNUSED_MEMORY: ["--track-unused-memory"],
}

#: A filter on a plain word, which reads the same in a mangled name as in a demangled one.
_WORD_FILTER = re.compile(r"(?:kns|kernel_substring)=(?!_Z)([A-Za-z_]+)")


@dataclass(frozen=True, kw_only=True)
class CheckedWith:
    """How a run checked a test."""

    #: None for an imported log.
    flags: tuple[str, ...] | None
    #: None if a release that did not store this made the run.
    pools_kept: bool | None = False
    #: Whether the sweep stopped reporting use before allocation, which its own allocator causes.
    excused_allocator: bool = False
    #: Whether that was after a try with pools on, which shows the project's own such defects.
    tried_with_pools: bool = False
    silenced: frozenset[SilenceRule] = frozenset()
    #: The rules that declared errors of the test as expected.
    expected: frozenset[str] = frozenset()


def _is_before_allocation(row: FindingRow) -> bool:
    return row.kind == Kind.STREAM_ORDER and "before" in (row.subtype or "")


def _functions(row: FindingRow) -> list[str]:
    frames = [*row.device_stack, *(row.other_access or ())]
    return [frame.function for frame in frames if frame.function]


def _is_on_device(row: FindingRow) -> bool:
    return bool(row.device_stack or row.kernel)


def _words(filters: Collection[str]) -> list[str | None]:
    """Return the word that each filter looks for, or None if it is of another form."""
    return [match[1] if match else None for match in map(_WORD_FILTER.fullmatch, filters)]


def _filter_may_skip(row: FindingRow, now: Flags, then: Flags) -> bool:
    if not _is_on_device(row):
        return False
    if not row.kernel or now.filters_by_place:
        return True
    chosen = now.every("kernel-name")
    if chosen and chosen != then.every("kernel-name"):
        name = row.kernel.partition("<")[0]
        if not any(word and word in name for word in _words(chosen)):
            return True
    signatures = " ".join([row.kernel, *_functions(row)])
    return any(not word or word in signatures for word in _words(now.exclusions - then.exclusions))


def _is_in_skipped_library(row: FindingRow) -> bool:
    kernel_is_unknown = row.kernel is None and row.nvidia_library is not None
    return _is_on_device(row) and (kernel_is_unknown or any(map(may_skip, _functions(row))))


_HIDES: dict[Narrowing, Callable[[FindingRow, Flags, Flags], bool]] = {
    Narrowing.LEAKS: lambda row, *_: row.kind == Kind.LEAK,
    Narrowing.PADDING: lambda row, *_: row.kind == Kind.INVALID_ACCESS,
    Narrowing.STREAM_ORDER: lambda row, *_: (
        row.kind == Kind.STREAM_ORDER and not _is_before_allocation(row)
    ),
    Narrowing.ALLOCATION_ORDER: lambda row, *_: _is_before_allocation(row),
    Narrowing.KERNELS: _filter_may_skip,
    Narrowing.LAUNCHES: lambda row, *_: _is_on_device(row),
    Narrowing.LIBRARY_KERNELS: lambda row, *_: _is_in_skipped_library(row),
    # NVIDIA's suppressions are for API errors and for the reports of these two tools.
    Narrowing.SUPPRESSIONS: lambda row, *_: (
        row.kind == Kind.API_ERROR or row.tool in ("initcheck", "racecheck")
    ),
    Narrowing.API_ERRORS: lambda row, *_: row.kind == Kind.API_ERROR,
    Narrowing.RACES: lambda row, *_: row.kind == Kind.RACE and row.severity != "error",
    Narrowing.UNUSED_MEMORY: lambda row, *_: row.kind == Kind.UNUSED_MEMORY,
    Narrowing.ADDRESS_SPACES: lambda row, *_: (
        row.tool == "initcheck" and row.kind != Kind.API_ERROR
    ),
    Narrowing.OTHER_CHECKS: lambda row, now, then: row.kind in kinds_turned_off(now, then),
}


def _only_our_allocator_caused(now: CheckedWith, then: CheckedWith) -> bool:
    """Earlier releases reported such uses before allocation. Today's reports only real ones."""
    return now.excused_allocator and (now.tried_with_pools or then.pools_kept is None)


def _hiding_flags(row: FindingRow, now: CheckedWith, then: CheckedWith) -> Iterator[Narrowing]:
    if now.flags is None and then.flags is None:
        return
    flags = Flags(now.flags or ())
    earlier = Flags(then.flags or _IMPLIED_FLAGS.get(row.kind, ()))
    for way in narrowings(flags, earlier):
        is_excused = way is Narrowing.ALLOCATION_ORDER and _only_our_allocator_caused(now, then)
        if not is_excused and _HIDES[way](row, flags, earlier):
            yield way


def _pools_hide(row: FindingRow, now: CheckedWith, then: CheckedWith) -> bool:
    if not now.pools_kept or then.pools_kept or row.tool not in _TRACK_BUFFERS:
        return False
    if row.kind == Kind.API_ERROR or _is_before_allocation(row):
        return False  # A project's own defect of these kinds shows with its pools on too.
    variables = row.invocation.variables if row.invocation else ()
    return then.pools_kept is False or any(each.is_switch for each in variables)


def _silences(rule: SilenceRule, row: FindingRow) -> bool:
    if row.kind != Kind.API_ERROR or not row.api_call:
        return False
    conditions = [
        (rule.call, [row.api_call.name]),
        (rule.error, [row.api_call.error, str(row.api_call.code)]),
        (rule.library, [base_name(frame.module) for frame in row.host_stack if frame.module]),
    ]
    return all(
        glob is None or any(matches(name, glob) for name in names) for glob, names in conditions
    )


def what_hides(row: FindingRow, now: CheckedWith, then: CheckedWith) -> list[str]:
    """Name what may hide a finding now, although it showed then. Each fits after "with"."""
    ways = [way.value for way in _hiding_flags(row, now, then)]
    if ways and now.flags is None:
        ways = ["flags that its log does not tell"]
    if _pools_hide(row, now, then):
        ways.append("its pools kept")
    if any(_silences(rule, row) for rule in now.silenced - then.silenced):
        ways.append("a rule that silences it")
    if now.expected - then.expected:
        ways.append("an error that is now expected")
    return ways
