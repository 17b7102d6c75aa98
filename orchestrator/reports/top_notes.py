"""The notes at the top of a report, which a reader must know before trusting its verdict."""

import shlex
from collections.abc import Iterator

from cudasan_batch.orchestrator.judge.gate import outgrown_rules
from cudasan_batch.queries.history.branches import (
    base_runs,
    has_main_history,
    history_up_to,
    other_jobs,
)
from cudasan_batch.queries.store.layout import run_directory
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.transfer import awaits_upload
from cudasan_batch.workers.model.note import EXAMPLES_SHOWN
from cudasan_batch.workers.model.wording import count, listed, short_commit

_NAMES_IN_A_NOTE = 20


def top_notes(store: Store, run: RunRow) -> list[str]:
    return [
        *_partial_run_notes(run),
        *_outgrown_rule_notes(run),
        *_other_run_notes(store, run),
        *_baseline_notes(store, run),
        *_upload_notes(store, run),
    ]


def _partial_run_notes(run: RunRow) -> Iterator[str]:
    if run.left_out is None:
        return
    planned = run.planned or 0
    noun = "result" if len(run.tools or ()) > 1 else "test"
    note = f"This run has {planned:,} of {count(planned + run.left_out, noun)}"
    if run.changed_since:
        note += f", going by the changes since {short_commit(run.changed_since)}"
    if run.chosen:
        note += ": " + ", ".join(f"{each.results:,} {each.reason}" for each in run.chosen)
    note += "."
    if run.left_out:
        note += " It says nothing of the others."
    yield note


def _outgrown_rule_notes(run: RunRow) -> Iterator[str]:
    defects = [
        f"{each.fingerprint} ({count(each.shown, 'line')}, {each.accepted} accepted)"
        for each in outgrown_rules(run).values()
    ]
    if defects:
        yield (
            "A suppressed defect counts again when it shows on a further line:"
            f" {listed(defects, _NAMES_IN_A_NOTE)}."
        )


def _belong_together(one: RunRow, other: RunRow) -> bool:
    """Tell whether two runs are jobs of one CI run, or are both shards outside CI."""
    if one.ci_run or other.ci_run:
        return one.ci_run == other.ci_run
    return bool(one.shard and other.shard)


def _other_run_notes(store: Store, run: RunRow) -> Iterator[str]:
    if run.missing_suites:
        suites = count(len(run.missing_suites), "suite")
        names = listed(run.missing_suites, _NAMES_IN_A_NOTE)
        yield f"This run lacks {suites} that the last full run had: {names}"
    failed_jobs = [
        f"{job.run_id} (shard {job.shard})" if job.shard else job.run_id
        for job in other_jobs(store, run)
        if job.exit_code and _belong_together(job, run)
    ]
    if failed_jobs:
        jobs = count(len(failed_jobs), "other job")
        yield (
            f"{jobs} of this commit did not pass: {listed(failed_jobs, _NAMES_IN_A_NOTE)}."
            " `cudasan-batch merge` gives one verdict for all."
        )


def _baseline_notes(store: Store, run: RunRow) -> Iterator[str]:
    if run.git_dirty and not history_up_to(store, run):
        cause = "Tracked files differed from the commit"
        if run.untracked_sources:
            cause = f"Git does not track {listed(run.untracked_sources, EXAMPLES_SHOWN)}"
        yield f"{cause}, so this run changes no defect's status."
    fails_on_new = run.gate is not None and run.gate.fail_on == "new"
    if not (fails_on_new and run.failing) or run.baseline or base_runs(store, run):
        return
    lacks_history = not has_main_history(store, run)
    base = run.against or "an earlier commit"
    if run.on_main is False and not run.against and lacks_history:
        base = f"a main branch (main_branches has {', '.join(run.main_branches or ())})"
    other_labels = sorted({each.label for each in store.runs if each.label} - {run.label})
    if run.label:
        base += f" with the label {run.label}"
    elif other_labels:
        base += " without a label"
    yield f"The store has no run of {base}, so every defect counts as new."
    if other_labels and lacks_history:
        labels = listed(other_labels, _NAMES_IN_A_NOTE)
        yield f"To compare with other runs, give their --label: {labels}."


def _upload_notes(store: Store, run: RunRow) -> Iterator[str]:
    if store.bucket and awaits_upload(run_directory(store.path, run.run_id)):
        command = f"cudasan-batch upload {run.run_id} --store {shlex.quote(store.bucket.url)}"
        yield f"This run is on this machine alone. `{command}` sends it."
