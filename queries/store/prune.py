"""Removes old logs or whole runs."""

from collections.abc import Container
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from .files import Directory
from .layout import CACHE, CONVERTED, LOGS, MANIFEST, is_live
from .reader import Store


@dataclass(frozen=True)
class PruneTarget:
    run_id: str
    name: str
    size: int

    @property
    def is_whole_run(self) -> bool:
        return self.name == f"runs/{self.run_id}"


def _runs_old_enough(store: Store, older_than: timedelta) -> list[str]:
    candidates = sorted([*store.catalog.runs, *store.damaged])
    if not older_than:  # Then even a run from a clock that was ahead is old enough.
        return candidates
    cutoff = datetime.now(UTC).replace(tzinfo=None) - older_than
    started = {run.run_id: run.started_at for run in store.runs_and_damaged}

    def is_old(run_id: str) -> bool:
        if run_id in started:
            return started[run_id] <= cutoff
        second = f"{cutoff:%Y%m%d-%H%M%S}"  # Without a manifest, only its id tells its time.
        return run_id[: len(second)] <= second

    return list(filter(is_old, candidates))


def choose(
    store: Store, older_than: timedelta, spared: Container[str], *, whole_runs: bool
) -> list[PruneTarget]:
    """Choose what to remove. Live runs and the `spared` ones are always left alone."""
    targets = []
    for run_id in _runs_old_enough(store, older_than):
        run = f"runs/{run_id}"
        if run_id in spared or is_live(store.path / run) is not False:
            continue
        inside = store.files.names(run)
        name = run if whole_runs else f"{run}/{LOGS}"
        exists = bool(inside) if whole_runs else name in inside
        if exists:
            targets.append(PruneTarget(run_id, name, store.files.size(name)))
    return targets


def remove(store: Store, targets: list[PruneTarget]) -> None:
    for target in targets:
        if store.bucket and target.is_whole_run:  # So that no reader finds half a run.
            store.files.remove(f"{target.name}/{MANIFEST}")
        store.files.remove(target.name)
        if target.is_whole_run:
            Directory(store.path).remove(f"{CONVERTED}/{target.run_id}")
    if any(target.is_whole_run for target in targets):
        # Another command may be reading the converted findings of the runs that stay.
        for checkpoint in set(store.files.names(CACHE)) - {CONVERTED}:
            store.files.remove(checkpoint)
