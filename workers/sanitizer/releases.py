"""What NVIDIA's release notes say of each release of compute-sanitizer."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from cudasan_batch.workers.model.finding import Finding, Kind, Record
from cudasan_batch.workers.model.gpu import Gpu, version_numbers

from .messages import is_use_before_allocation
from .ownership import name_of

#: The numbers of a version, such as (2025, 4, 1).
Release = tuple[int, ...]

_TURING = (7, 5)
#: This release dropped Maxwell, Pascal and Volta.
_NEEDS_TURING = (2025, 3)
#: The first release for a compute capability and those above it: Blackwell; Ada and Hopper.
_FIRST_RELEASES = {(10, 0): (2024, 4), (8, 9): (2022, 3)}
_FIXED_STREAM_ORDER = (2025, 4, 1)
_FIXED_INITCHECK_LEAK = (2026, 4)
#: No earlier release has been seen to check a process that was forked before CUDA started.
_CHECKS_FORKS = (2026, 4)
#: The notes were read up to the release before this one. Nothing is claimed of later releases.
_FIRST_UNREAD = (2026, 5)


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def why_unsupported(version: str, gpu: Gpu) -> str | None:
    """Say why this release cannot check this GPU. The canary finds what the notes leave out."""
    release = version_numbers(version)
    if not release or not gpu.capability:
        return None
    refusal = (
        f"compute-sanitizer {version} does not support the {gpu.name}"
        f" (compute capability {_dotted(gpu.capability)})"
    )
    if release >= _NEEDS_TURING and gpu.capability < _TURING:
        return f"{refusal}: name one from CUDA 12 with --sanitizer"
    for capability, first in _FIRST_RELEASES.items():
        if gpu.capability >= capability and release < first:
            return f"{refusal}: it needs {_dotted(first)} or later"
    return None


def remarks(version: str) -> list[str]:
    """Return what `doctor` says about this release."""
    release = version_numbers(version)
    if not release:
        return []
    said = []
    if release >= _NEEDS_TURING:
        said.append(f"for GPUs of compute capability {_dotted(_TURING)} (Turing) and later")
    if release < _FIXED_STREAM_ORDER:
        said.append(f"{_dotted(_FIXED_STREAM_ORDER)} fixes a false report of stream-ordered races")
    return said


def checks_forks(version: str) -> bool:
    return version_numbers(version) >= _CHECKS_FORKS


def leaks_stream_ordered_memory(version: str) -> bool:
    """Tell whether initcheck leaks device memory with cudaMallocAsync. An unknown release may."""
    return version_numbers(version) < _FIXED_INITCHECK_LEAK


@dataclass(frozen=True, kw_only=True)
class _FalseReport:
    """A report that the notes call false in some programs."""

    #: The first release that can make it, where the notes tell.
    since: Release = ()
    #: The first release that does not make it, or that we know nothing about.
    until: Release
    matches: Callable[[Record], bool]
    #: A pattern that some function of the device stack must hold.
    function: str | None = None
    sentence: str

    def covers(self, release: Release, record: Record) -> bool:
        if not (self.since <= release < self.until and self.matches(record)):
            return False
        if self.function is None:
            return True
        # A kernel's template arguments name much that this access did not go through.
        names = (name_of(frame) or "" for frame in record.device_stack)
        return any(re.search(self.function, name, re.IGNORECASE) for name in names)


def _is(kind: Kind, subtype: str) -> Callable[[Record], bool]:
    return lambda record: record.kind is kind and record.subtype == subtype


def _is_bad_global_read(record: Record) -> bool:
    return _is_unwritten_global(record) or _is(Kind.INVALID_ACCESS, "global read")(record)


def _is_invalid_access(record: Record) -> bool:
    return record.kind is Kind.INVALID_ACCESS


_is_unwritten_global = _is(Kind.UNINITIALIZED_READ, "global")
_is_unwritten_shared = _is(Kind.UNINITIALIZED_READ, "shared")

_BULK_COPY = r"cp_async_bulk(?!_tensor)|bulk_copy"

# A record does not name its instruction, so a note about one instruction needs a function that
# wraps it. Notes that fit any race or any read of global memory are left out: they would cast
# doubt on every real defect. The first row that covers a record wins.
_FALSE_REPORTS = [
    _FalseReport(
        until=_FIXED_STREAM_ORDER,
        matches=is_use_before_allocation,
        sentence="Before 2025.4.1, this report is false if the memory was allocated on the null"
        " stream and the stream that uses it was created later.",
    ),
    _FalseReport(
        until=(2026, 4),
        matches=_is_bad_global_read,
        function=r"cp_async\w*zfill|pipeline_memcpy_async",
        sentence="Before 2026.4, this report can be false if the copy is a cp.async that fills"
        " its destination with zeros.",
    ),
    _FalseReport(
        since=(2024, 2),
        until=(2026, 2, 1),
        matches=_is_invalid_access,
        function=_BULK_COPY,
        sentence="Before 2026.2.1, this report can be false if the copy is a cp.async.bulk with"
        " ignore_oob, or before 2026.2 with cp_mask.",
    ),
    _FalseReport(
        since=(2025, 4),
        until=(2026, 1),
        matches=_is_unwritten_global,
        function=_BULK_COPY,
        sentence="Before 2026.1, initcheck can report a cp.async.bulk that reads written memory.",
    ),
    _FalseReport(
        until=(2026, 3),
        matches=_is_unwritten_global,
        function=r"atomicExch",
        sentence="Before 2026.3, initcheck can report an atomic exchange falsely.",
    ),
    _FalseReport(
        until=_FIRST_UNREAD,
        matches=_is_unwritten_global,
        function=r"tensormap|tcgen05",
        sentence="initcheck does not follow every tensormap and tcgen05 instruction, so this"
        " report can be false.",
    ),
    _FalseReport(
        since=(2025, 4),
        until=(2026, 2, 1),
        matches=_is_unwritten_shared,
        sentence="Before 2026.2.1, initcheck can report shared memory that was written.",
    ),
    _FalseReport(
        since=(2026, 2, 1),
        until=(2026, 4),
        matches=_is_unwritten_shared,
        sentence="Before 2026.4, this report can be false if the kernel uses Cluster Launch"
        " Control, or a cp.async that fills its destination with zeros.",
    ),
    _FalseReport(
        until=_FIRST_UNREAD,
        matches=_is(Kind.UNINITIALIZED_READ, "host api"),
        sentence="This report can be false if the copy is to the host, and its only unwritten"
        " bytes are the padding of structs that a kernel filled.",
    ),
    _FalseReport(
        since=(2025, 3),  # It came with CUDA 13.0.
        until=_FIRST_UNREAD,
        matches=_is(Kind.BARRIER, "divergent thread(s) in block"),
        function=r"^cooperative_groups::",
        sentence="This report can be false if CUDA 13.0 compiled the kernel, since it"
        " synchronizes through cooperative groups.",
    ),
]


def known_false_report(version: str, finding: Finding) -> str | None:
    """Say when such a finding is false, if NVIDIA's notes say so of this release."""
    release = version_numbers(version)
    if not release:
        return None
    covering = (each for each in _FALSE_REPORTS if each.covers(release, finding.record))
    return next((each.sentence for each in covering), None)
