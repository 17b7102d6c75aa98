"""Joins the runs of several jobs into one."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.queries.read.runs import RunRows
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import GateRules, RunRow
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.note import Note, NoteKind

from .comparison import History
from .conclusion import RunFacts, conclude, gate_rules
from .merge_parts import JobRun, check_together, parts_in
from .merge_rows import copy_rows, merged_row
from .provenance import against


@dataclass(frozen=True, kw_only=True)
class MergeRequest:
    sources: Sequence[Path]
    store: Path
    settings: SettingsFile
    commit: str | None = None
    label: str | None = None
    fail_on: str | None = None
    against: str | None = None


def merge(request: MergeRequest, warn: Callable[[str], None]) -> RunRow:
    """Store and return the merged run. If the store has the same merge already, return that."""
    parts, source_problems = _find_parts(request, warn)
    check_together(parts, label_stated=bool(request.label))
    runs = [part.run for part in parts]
    rows = [RunRows(part.store, part.run.run_id) for part in parts]

    open_store = partial(Store, request.store, warn, refresh=False)
    store = open_store()
    _discard_killed_merges(store)
    history = History(earlier_runs=lambda: store, with_this_run=open_store)
    first_row = _first_row(request, runs, store)
    replaced, earlier_merge = _replaced_runs(runs, store)

    with closing(RunWriter.create(request.store, first_row)) as writer:
        try:
            tally = copy_rows(rows, writer)
            writer.update(replace(writer.run, merged_from=replaced, planned=tally.verdicts.total()))
            run = conclude(writer.run, _facts(writer.run, runs, tally, source_problems), history)
        except BaseException:
            writer.discard()
            raise
        if earlier_merge and _outcome(earlier_merge) == _outcome(run):
            writer.discard()
            return earlier_merge
        writer.publish(run)
    return run


def _find_parts(
    request: MergeRequest, warn: Callable[[str], None]
) -> tuple[list[JobRun], list[Note]]:
    """Return the runs to merge, and a problem for each source that has none.

    The job of such a source may have died before it began its run.
    """
    parts: dict[str, JobRun] = {}
    problems = []
    of_commit = f" of commit {request.commit}" if request.commit else ""
    for path in dict.fromkeys(request.sources):
        source = Store(path, warn)
        is_destination = source.path.resolve() == request.store.resolve()
        found = parts_in(source, request.commit, request.label, is_destination=is_destination)
        for part in found:
            parts[part.run.run_id] = part
        if not found:
            problems.append(Note(NoteKind.NOTHING_TO_MERGE, source.where(), detail=of_commit))
    if not parts:
        raise UsageError(problems[0].sentence)
    return [parts[id] for id in sorted(parts)], problems


def _discard_killed_merges(store: Store) -> None:
    for run in store.runs:
        if run.source == "merge" and run.status == "interrupted":
            RunWriter.reopen(store.catalog.runs[run.run_id].directory).discard()


def _first_row(request: MergeRequest, runs: Sequence[RunRow], store: Store) -> RunRow:
    settings = request.settings.parse()
    run = merged_row(runs, gate_rules(settings, settings.fail_on))
    fail_on = request.fail_on
    if request.against:
        run = against(run, Git(request.settings.root), request.against, lambda: store.runs)
        run = replace(run, baseline=None)
        fail_on = fail_on or "new"
    if fail_on:
        run = replace(run, gate=replace(run.gate or GateRules(), fail_on=fail_on))
    run = run.with_remarks([*(run.remarks or ()), _note_on_parts(runs, store)])
    return replace(run, label=request.label or run.label)


def _note_on_parts(runs: Sequence[RunRow], store: Store) -> Note:
    merged_before = {id for earlier in store.runs for id in earlier.merged_from or ()}
    ids = [run.run_id for run in runs]
    names = [f"{id} (merged before)" if id in merged_before else id for id in ids]
    return Note(NoteKind.MERGED, names=names)


def _replaced_runs(runs: Sequence[RunRow], store: Store) -> tuple[list[str], RunRow | None]:
    """Return the ids of the runs that this merge replaces, and the last merge of the same runs.

    A merge replaces its parts, and every earlier merge of only those.
    """
    replaced = {run.run_id for run in runs}
    replaced.update(id for run in runs for id in run.merged_from or ())
    same_merge = None
    for earlier in store.runs:
        its_parts = set(earlier.merged_from or ())
        if earlier.status == "finished" and its_parts and its_parts <= replaced:
            same_merge = earlier if its_parts == replaced else None
            replaced.add(earlier.run_id)
    return sorted(replaced), same_merge


def _facts(
    merged: RunRow, runs: Sequence[RunRow], tally: Tally, source_problems: Sequence[Note]
) -> RunFacts:
    notes = [*source_problems, *(merged.remarks or ())]
    if not (tally.suites or any(run.left_out for run in runs)):
        notes.append(Note(NoteKind.NO_PART_HAS_TESTS))
    # Every part has judged its own suites, except that a shard leaves its idle ones to the merge.
    idle_in_a_shard = {suite for run in runs for suite in run.unexercised or ()}
    may_be_idle = tally.suites - idle_in_a_shard
    has_problem = any(note.is_problem for note in notes) or bool(tally.idle_suites(may_be_idle))
    return RunFacts(
        tally=tally,
        notes=notes,
        suppressions=merged.suppressions or (),
        may_be_idle=may_be_idle,
        expects_every_suite=not has_problem,
    )


def _outcome(run: RunRow) -> tuple[object, ...]:
    """Return what two merges of the same parts must share for the second to add nothing."""
    problems = [note for note in run.remarks or () if note.is_problem]
    return run.label, run.gate, run.against, run.base_commit, problems, run.failing
