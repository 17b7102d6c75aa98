"""What a sweep with `--vary` takes from history, and what it says of its findings at the end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from cudasan_batch.orchestrator.plan.varied import ordinary_runs, runs_so_far
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.queries.read.variations import open_findings, unfixed_fingerprints
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, RunRow
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.variation import Change, Mode
from cudasan_batch.workers.vary.modes import ORDINARY, change_in, why_set_aside
from cudasan_batch.workers.vary.shapes import noise


def repeats_of(findings: Iterable[FindingRow]) -> tuple[tuple[str, Change], ...]:
    """Return the changes that showed these findings, each after the name of its test."""
    changes = ((row.test, change_in(row.variation)) for row in findings)
    return tuple(dict.fromkeys((test, change) for test, change in changes if test and change))


class VariedRun:
    """Tells which sizes to try again, and which findings an ordinary sweep has already."""

    def __init__(self, run: RunRow, store: Callable[[], Store], accepted: set[str]) -> None:
        """`accepted` holds the fingerprints that the settings suppress."""
        self._accepted = accepted
        self._run = run
        self._store = store

    @cached_property
    def _ordinary_defects(self) -> set[str]:
        store = self._store()
        return self._accepted | unfixed_fingerprints(store, ordinary_runs(store, self._run))

    @cached_property
    def _open_findings(self) -> list[FindingRow]:
        return open_findings(self._store(), runs_so_far(self._store(), self._run))

    def why_set_aside(self, finding: Finding) -> str | None:
        return why_set_aside(finding, self._ordinary_defects)

    def add_repeats(self, queues: Sequence[SuiteQueue]) -> None:
        """Have each open defect's size tried again. Another seed alone would make it look fixed."""
        for queue in queues:
            work = queue.work
            vary = work.checks.vary
            if vary and vary.mode is Mode.SHAPES and not vary.only_repeats:
                rows = (row for row in self._open_findings if (row.suite, row.tool) == work.key)
                work.checks = replace(work.checks, vary=replace(vary, repeats=repeats_of(rows)))

    def notes(self, findings: Sequence[FindingRow], *, any_test_ran: bool) -> Iterator[Note]:
        if not any_test_ran:
            yield Note(NoteKind.NOTHING_VARIED, self._run.vary)
        if self._run.seed:
            yield Note(NoteKind.SEED, number=self._run.seed)
        reported = [row for row in findings if not row.suppressed_by]
        doubtful = {row.fingerprint for row in reported if _is_in_doubt(row)}
        doubtful -= {row.fingerprint for row in reported if not _is_in_doubt(row)}
        counted = {
            NoteKind.LEFT_TO_ORDINARY: _set_aside(findings, [ORDINARY]),
            NoteKind.NOISE: _set_aside(findings, noise.CAUSES),
            NoteKind.MAY_BE_NOISE: doubtful,
        }
        for kind, fingerprints in counted.items():
            if fingerprints:
                yield Note(kind, names=sorted(fingerprints), number=len(fingerprints))


def _is_in_doubt(row: FindingRow) -> bool:
    return bool(row.variation and row.variation.fixed_data)


def _set_aside(findings: Sequence[FindingRow], reasons: Sequence[str]) -> set[str]:
    return {row.fingerprint for row in findings if row.suppressed_by in reasons}
