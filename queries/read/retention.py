"""Which runs `prune` spares, however old they are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cudasan_batch.queries.history.branches import (
    base_runs,
    is_whole,
    other_jobs,
    series,
    without_merged_parts,
)
from cudasan_batch.queries.history.checkpoints import states_after
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .baseline import Baseline


def _other_branches(store: Store) -> list[list[RunRow]]:
    """Return each label's runs that are in no series, such as those of pull requests."""
    in_series = {run.run_id for runs in series(store.runs) for run in runs}
    by_label = defaultdict(list)
    for run in without_merged_parts(store.runs):
        if run.run_id not in in_series:
            by_label[run.label].append(run)
    return list(by_label.values())


def latest_runs(store: Store, keep: int) -> set[str]:
    """Return the latest `keep` runs of each label and main branch, and of its other branches."""
    if not keep:
        return set()
    groups = [*series(store.runs), *_other_branches(store)]
    latest = {run.run_id for runs in groups for run in runs[-keep:]}
    # A damaged run is in no history, and may be readable again once its files are restored.
    newest = sorted([*store.catalog.runs, *store.damaged])[-keep:]
    return latest | (store.damaged.keys() & newest)


def _last_with_each_tool(runs: Sequence[RunRow]) -> list[RunRow]:
    return list({tool: run for run in runs for tool in run.tools or ()}.values())


def _measures(store: Store, runs: Sequence[RunRow]) -> list[RunRow]:
    """Return the runs that show how much the run after these ought to check."""
    finished = [run for run in runs if run.status == "finished"]
    unfiltered = [run for run in finished if not run.filter]
    # A run that was meant to have every suite has such a list, even if it is empty.
    full = [run for run in unfiltered if run.missing_suites is not None] or unfiltered
    passed = [run for run in full if run.exit_code == 0]
    whole = [run for run in full if is_whole(run)]
    with_coverage = [run for run in unfiltered if run.coverage and is_whole(run)]
    measures = []
    for kind in (finished, full, passed, whole, with_coverage):
        measures += _last_with_each_tool(kind)
    for run in _last_with_each_tool(full):
        if not is_whole(run):  # What it fell short of still holds for the next run.
            measures += Baseline(store, run).runs
    return measures


def _last_sightings(store: Store, runs: Sequence[RunRow]) -> set[str]:
    """Return the runs that last showed an open defect. Without them it would be new again."""
    states = states_after(store, [runs], save=False)
    positions = states.ask("SELECT DISTINCT last FROM known WHERE unfixed")
    return {runs[position].run_id for (position,) in positions}


def _baselines(store: Store, latest: set[str]) -> Iterator[list[RunRow]]:
    """Yield what the next run of each main branch is compared with, and of each spared branch."""
    for runs in series(store.runs):
        yield runs
        # Only a finished run makes a defect known, so the last of those to show it is needed too.
        yield [run for run in runs if run.status == "finished"]
    for runs in _other_branches(store):
        for run in runs:
            if run.run_id in latest:
                yield base_runs(store, run)


def needed_by_gate(store: Store, latest: set[str]) -> set[str]:
    """Return the runs that the gate still compares with. `latest` are spared in any case."""
    needed: set[str] = set()
    distinct = {tuple(run.run_id for run in runs): runs for runs in _baselines(store, latest)}
    for runs in filter(None, distinct.values()):
        needed |= {run.run_id for run in _measures(store, runs)}
        needed |= _last_sightings(store, runs)
        needed |= {job.run_id for job in other_jobs(store, runs[-1])}
    return needed
