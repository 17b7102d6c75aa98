"""Joins the runs of several jobs into one."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.queries.read.runs import RunRows
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import GateRules, RunRow
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.variation import varied_label

from .ci_run import current_ci_run
from .comparison import History
from .conclusion import RunFacts, conclude, gate_rules
from .merge_parts import Wanted, find_parts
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
    sources = [Store(path, warn) for path in dict.fromkeys(request.sources)]
    open_store = partial(Store, request.store, warn, refresh=False)
    store = open_store()
    wanted = Wanted(commit=request.commit, label=request.label, ci_run=current_ci_run())
    parts = find_parts(sources, store, wanted)
    runs = [job.run for job in parts.jobs]
    rows = [RunRows(job.store, job.run.run_id) for job in parts.jobs]
    earlier_rows = (RunRows(each.store, each.run.run_id) for each in parts.earlier_tries)

    _discard_killed_merges(store)
    history = History(earlier_runs=lambda: store, with_this_run=open_store)
    first_row = _first_row(request, runs, store)
    tries = [each.run for each in parts.earlier_tries]
    replaced, earlier_merge = _replaced_runs([*runs, *tries], store)

    with closing(RunWriter.create(request.store, first_row)) as writer:
        try:
            tally = copy_rows(rows, earlier_rows, writer)
            writer.update(replace(writer.run, merged_from=replaced, planned=tally.verdicts.total()))
            run = conclude(writer.run, _facts(writer.run, runs, tally, parts.notes), history)
        except BaseException:
            writer.discard()
            raise
        if earlier_merge and _outcome(earlier_merge) == _outcome(run):
            writer.discard()
            warn(f"no job has run since merge {earlier_merge.run_id}, so this is its result again")
            return earlier_merge
        writer.publish(run)
    return run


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
    merged_from = Note(NoteKind.MERGED, names=[part.run_id for part in runs])
    run = run.with_further_remarks(merged_from)
    return replace(run, label=varied_label(request.label or run.label, run.vary))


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
    merged: RunRow, runs: Sequence[RunRow], tally: Tally, notes_on_parts: Sequence[Note]
) -> RunFacts:
    notes = [*notes_on_parts, *(merged.remarks or ())]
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
    return run.label, run.gate, run.against, run.base_commit, run.problem_notes, run.failing
