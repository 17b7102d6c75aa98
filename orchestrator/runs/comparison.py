"""Measures a run that has ended against its history, by the rules that its row holds."""

from collections.abc import Callable
from dataclasses import replace

from cudasan_batch.orchestrator.judge.gate import Tally, gating_defects
from cudasan_batch.orchestrator.settings.schema import Settings
from cudasan_batch.queries.history import changes as history
from cudasan_batch.queries.history.branches import missing_suites
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import GateRules, RunRow
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind


def gate_rules(settings: Settings, fail_on: str) -> GateRules:
    return GateRules(
        fail_on=fail_on,
        fail_on_batch_leaks=settings.fail_on_batch_leaks,
        fail_on_missing_suites=settings.fail_on_missing_suites,
        removed_suites=list(settings.removed_suites),
    )


def _known(store: Store, run: RunRow) -> set[str]:
    if run.baseline and not store.has_run(run.baseline):
        return set()  # It has been damaged or pruned since the run began.
    changes = history.diff(store, store.run(run.run_id), run.baseline)
    return {each.fingerprint for each in changes if each.status is history.Status.PERSISTING}


def with_missing_suites(run: RunRow, tally: Tally, store: Store) -> RunRow:
    """For a run that is meant to have every suite. The store need not hold the run itself."""
    rules = run.gate or GateRules()
    missing = [
        suite
        for suite in missing_suites(store, run, tally.suites)
        if not any(matches(suite, glob) for glob in rules.removed_suites)
    ]
    if missing and rules.fail_on_missing_suites:
        run = run.with_remarks([*(run.remarks or ()), Note(NoteKind.MISSING_SUITES, names=missing)])
    return replace(run, missing_suites=missing)


def failing_fingerprints(run: RunRow, tally: Tally, open_store: Callable[[], Store]) -> set[str]:
    """Opening the store reads all of the run's rows, so that is done only if history is needed."""
    found = gating_defects(run, tally)
    only_new = run.gate and run.gate.fail_on == "new"
    return found - _known(open_store(), run) if found and only_new else found
