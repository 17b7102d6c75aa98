"""The notes on how a sweep's results came about, such as which pools were off."""

from collections.abc import Sequence

from cudasan_batch.orchestrator.judge.results import Result
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.model.attempt import Condition, Doubt, ProcessInfo
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.sanitizer.flags import filters_dropped

from .repeat import left_out_library_kernels

#: The notes that name the suites in which a result came about under a condition, or has a doubt.
_NOTES_ON_SUITES: dict[Condition | Doubt, NoteKind] = {
    Condition.SMALL_PADDING: NoteKind.SMALL_PADDING,
    Condition.NO_ALLOCATION_ORDER: NoteKind.ALLOCATION_ORDER_UNCHECKED,
    Doubt.POOL_PICKED: NoteKind.POOL_PICKED,
    Doubt.CONFIGS_LEFT_OUT: NoteKind.CONFIGS_LEFT_OUT,
}
#: The kinds of note that results give rise to, in the order in which they are shown.
_NOTES_ON_RESULTS = (
    NoteKind.LATE_LOSS,
    NoteKind.POOLS_OFF,
    NoteKind.POOLS_NEEDED,
    NoteKind.LIBRARY_KERNELS_LEFT_OUT,
    NoteKind.UNRECOGNISED_LIBRARY,
    NoteKind.FILTERS_DROPPED,
    *_NOTES_ON_SUITES.values(),
    NoteKind.NEEDED_EARLIER_TESTS,
    NoteKind.NEEDED_EMPTY_NODE,
    NoteKind.CHILD_KILLED,
)


class ResultNotes:
    """Gathers one note of each kind on how the results came about."""

    def __init__(self, stored: Sequence[Note]) -> None:
        self._names = {n.kind: set(n.names) for n in stored if n.kind in _NOTES_ON_RESULTS}
        self._last_process: ProcessInfo | None = None

    @property
    def notes(self) -> list[Note]:
        kinds = (kind for kind in _NOTES_ON_RESULTS if kind in self._names)
        return [Note(kind, names=sorted(self._names[kind])) for kind in kinds]

    def _add(self, kind: NoteKind, *names: str) -> None:
        self._names.setdefault(kind, set()).update(names)

    def add(self, work: Work, test: str, result: Result) -> None:
        if result.needs_earlier_tests:
            self._add(NoteKind.NEEDED_EARLIER_TESTS, test)
        if result.needs_empty_node:
            self._add(NoteKind.NEEDED_EMPTY_NODE, test)
        if result.lost_a_child:
            self._add(NoteKind.CHILD_KILLED, test)
        if result.needs_pools:
            self._add(NoteKind.POOLS_NEEDED)
        for doubt in result.attempt.observed.doubts:
            self._add(_NOTES_ON_SUITES[doubt], work.suite)
        if result.attempt.process is not self._last_process:
            self._last_process = result.attempt.process
            self._add_process(work, result.attempt.process)

    def add_late_loss(self, where: str, message: str) -> None:
        self._add(NoteKind.LATE_LOSS, f"{message} ({where})")

    def _add_process(self, work: Work, process: ProcessInfo) -> None:
        for library in process.libraries.pools_off:
            self._add(NoteKind.POOLS_OFF, library)
        for library in process.libraries.unrecognised:
            self._add(NoteKind.UNRECOGNISED_LIBRARY, library)
        for condition in process.conditions:
            if condition in _NOTES_ON_SUITES:
                self._add(_NOTES_ON_SUITES[condition], work.suite)
        if left_out_library_kernels(process):
            self._add(NoteKind.LIBRARY_KERNELS_LEFT_OUT, work.tool)
        if process.flags and filters_dropped(work.checks, process.flags):
            self._add(NoteKind.FILTERS_DROPPED)
