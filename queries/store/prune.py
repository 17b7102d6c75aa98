"""Removes old logs or whole runs."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from .layout import CACHE, LOGS, MANIFEST, is_live
from .reader import Store


@dataclass(frozen=True)
class PruneTarget:
    run_id: str
    name: str
    size: int


def choose(store: Store, older_than: timedelta, keep: int, whole_runs: bool) -> list[PruneTarget]:
    """Never a live run, or one of the latest `keep`."""
    cutoff = datetime.now(UTC).replace(tzinfo=None) - older_than
    started = {run.run_id: run.started_at for run in store.runs_and_damaged}
    ids, targets = sorted([*store.catalog.runs, *store.damaged]), []
    for id in ids[: max(0, len(ids) - keep)]:
        # With no age stated, even a run from a clock that was ahead is old enough.
        young = started[id] > cutoff if id in started else id > f"{cutoff:%Y%m%d-%H%M%S}~"
        if (older_than and young) or is_live(store.path / "runs" / id) is not False:
            continue
        name = f"runs/{id}" if whole_runs else f"runs/{id}/{LOGS}"
        inside = store.files.names(f"runs/{id}")
        if inside if whole_runs else name in inside:
            targets.append(PruneTarget(id, name, store.files.size(name)))
    return targets


def remove(store: Store, targets: list[PruneTarget]) -> None:
    whole = [target for target in targets if not target.name.endswith(LOGS)]
    for target in targets:
        if store.bucket and target in whole:  # So that no reader finds half a run.
            store.files.remove(f"{target.name}/{MANIFEST}")
        store.files.remove(target.name)
    if whole:
        store.files.remove(CACHE)
