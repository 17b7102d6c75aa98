"""The order in which defects deserve a reader's attention."""

from collections.abc import Collection, Iterable

from cudasan_batch.queries.read.runs import RunDefect
from cudasan_batch.workers.model.finding import Kind, Severity

#: What corrupts memory or ends the program, then what gives wrong results, then what only wastes.
_KINDS = (
    Kind.INVALID_ACCESS,
    Kind.MISALIGNED_ACCESS,
    Kind.HARDWARE_EXCEPTION,
    Kind.MALLOC_FREE,
    Kind.STREAM_ORDER,
    Kind.RACE,
    Kind.BARRIER,
    Kind.UNINITIALIZED_READ,
    Kind.API_ERROR,
    Kind.OTHER,
    Kind.LEAK,
    Kind.UNUSED_MEMORY,
)
_RANKS: dict[str, int] = {kind: rank for rank, kind in enumerate(_KINDS)}


def gravest_first(defects: Iterable[RunDefect], failing: Collection[str]) -> list[RunDefect]:
    """The user's own first, and of those the ones that fail the run. Ties keep their order."""
    return sorted(
        defects,
        key=lambda defect: (
            defect.suppressed_by is not None,
            defect.nvidia_library is not None,
            defect.fingerprint not in failing,
            _RANKS.get(defect.kind, _RANKS[Kind.OTHER]),
            defect.severity != Severity.ERROR,
        ),
    )
