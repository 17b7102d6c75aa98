"""Which runs `prune` spares, however old they are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cudasan_batch.queries.history.branches import (
    base_runs,
    histories,
    is_whole,
    other_jobs,
    without_merged_parts,
)
from cudasan_batch.queries.history.checkpoints import states_after
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow


def _outside_histories(store: Store) -> list[list[RunRow]]:
    """Return each label's runs that are in no history, such as those of pull requests."""
    in_history = {run.run_id for history in histories(store) for run in history}
    by_label = defaultdict(list)
    for run in without_merged_parts(store.runs):
        if run.run_id not in in_history:
            by_label[run.label].append(run)
    return list(by_label.values())


def latest_runs(store: Store, keep: int) -> set[str]:
    """Return the latest `keep` runs of each label and main branch, and of its other branches."""
    if not keep:
        return set()
    series = [*histories(store), *_outside_histories(store)]
    latest = {run.run_id for runs in series for run in runs[-keep:]}
    # A damaged run is in no history, and may be readable again once its files are restored.
    newest = sorted([*store.catalog.runs, *store.damaged])[-keep:]
    return latest | (store.damaged.keys() & newest)


def _last_of_each_kind(runs: Sequence[RunRow]) -> set[str]:
    """Return each tool's last finished run, its last whole ones, and its last with coverage."""
    finished = [run for run in runs if run.status == "finished"]
    whole = [run for run in finished if is_whole(run)]
    # A run that was meant to have every suite has such a list, even if it is empty.
    with_every_suite = [run for run in whole if run.missing_suites is not None]
    with_coverage = [run for run in whole if run.coverage]
    last: set[str] = set()
    for kind in (finished, whole, with_every_suite, with_coverage):
        last.update({tool: run.run_id for run in kind for tool in run.tools or ()}.values())
    return last


def _last_sightings(store: Store, runs: Sequence[RunRow]) -> set[str]:
    """Return the runs that last showed an open defect. Without them it would be new again."""
    states = states_after(store, [runs], save=False)
    positions = states.ask("SELECT DISTINCT last FROM known WHERE unfixed")
    return {runs[position].run_id for (position,) in positions}


def _baselines(store: Store, latest: set[str]) -> Iterator[list[RunRow]]:
    """Yield what the next run of each main branch is compared with, and of each spared branch."""
    for history in histories(store):
        yield history
        # Only a finished run makes a defect known, so the last of those to show it is needed too.
        yield [run for run in history if run.status == "finished"]
    for runs in _outside_histories(store):
        for run in runs:
            if run.run_id in latest:
                yield base_runs(store, run)


def needed_by_gate(store: Store, latest: set[str]) -> set[str]:
    """Return the runs that the gate still compares with. `latest` are spared in any case."""
    needed: set[str] = set()
    distinct = {tuple(run.run_id for run in runs): runs for runs in _baselines(store, latest)}
    for runs in filter(None, distinct.values()):
        needed |= _last_of_each_kind(runs)
        needed |= _last_sightings(store, runs)
        needed |= {job.run_id for job in other_jobs(store, runs[-1])}
    return needed
