"""What a reader must know before trusting a run's verdict. Every report puts it first."""

import shlex
from collections.abc import Iterator

from cudasan_batch.queries.history.branches import base_runs, has_main_history, other_jobs
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.transfer import awaits_upload
from cudasan_batch.workers.model.wording import count, listed

_NAMED = 20


def _of_part(run: RunRow) -> Iterator[str]:
    if run.left_out is None:
        return
    planned, noun = run.planned or 0, "result" if len(run.tools or ()) > 1 else "test"
    total, since = count(planned + run.left_out, noun), (run.changed_since or "")[:10]
    reasons = ", ".join(f"{each.results:,} {each.reason}" for each in run.chosen or ())
    yield (
        f"This run has {planned:,} of {total}"
        + f", going by the changes since {since}" * bool(since)
        + f": {reasons}" * bool(reasons)
        + "."
        + " It says nothing of the others." * bool(run.left_out)
    )


def _of_other_runs(store: Store, run: RunRow) -> Iterator[str]:
    if missing := run.missing_suites:
        suites = count(len(missing), "suite")
        yield f"This run lacks {suites} that the last full run had: {listed(missing, _NAMED)}"
    red = [
        f"{each.run_id} (shard {each.shard})" if each.shard else each.run_id
        for each in other_jobs(store, run)
        if each.exit_code
    ]
    if red:
        yield (
            f"{count(len(red), 'other job')} of this commit did not pass: {listed(red, _NAMED)}."
            " `cudasan-batch merge` gives one verdict for all."
        )


def _of_base(store: Store, run: RunRow) -> Iterator[str]:
    label = "with this label " * bool(run.label)
    if run.git_dirty and has_main_history(store, run):
        yield "Tracked files differed from the commit, so this run changes no defect's status."
    if not (run.gate and run.gate.fail_on == "new") or run.baseline:
        return
    if run.failing and not base_runs(store, run):
        where = f"of {run.against}" if run.against else "of a commit that this one builds on"
        yield f"The store has no run {label}{where}, so every defect counts as new."
    elif run.on_main is False and not (run.against or has_main_history(store, run)):
        yield (
            f"The store has no run {label}of a main branch ({', '.join(run.main_branches or ())}),"
            " so a defect that an earlier commit of any branch had counts as known."
        )


def _of_upload(store: Store, run: RunRow) -> Iterator[str]:
    if store.bucket and awaits_upload(store.path / "runs" / run.run_id):
        url = shlex.quote(store.bucket.url)
        yield f"This run is on this machine alone. `cudasan-batch upload --store {url}` sends it."


def run_warnings(store: Store, run: RunRow) -> list[str]:
    return [
        *_of_part(run),
        *_of_other_runs(store, run),
        *_of_base(store, run),
        *_of_upload(store, run),
    ]
