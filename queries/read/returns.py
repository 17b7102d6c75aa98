"""When defects came back after a fix, and with which commits."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cudasan_batch.queries.history.changes import Status, diff
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .defect_history import commits_leading_to, history_of
from .defects import Defect

#: How many runs to examine in which a defect showed after a pause. Each costs a comparison.
_RUNS_EXAMINED = 10
_IS_WANTED = """fingerprint IN (SELECT unnest(from_json($wanted, '["TEXT"]')))"""


@dataclass(frozen=True)
class Return:
    run: RunRow
    #: From the last run that checked the defect's tests to `run`, as "A..B".
    commits: str | None


def _after_a_pause(
    store: Store, history: Sequence[RunRow], defects: Sequence[Defect]
) -> dict[str, set[str]]:
    """Return, by run, the earlier defects that it showed and the run before it did not."""
    run_ids = [run.run_id for run in history]
    sightings = store.only(run_ids, ["findings"]).rows(
        f"SELECT fingerprint, list(DISTINCT run_id) FROM findings WHERE {_IS_WANTED} GROUP BY ALL",
        wanted=json.dumps([defect.fingerprint for defect in defects]),
    )
    first_runs = {defect.fingerprint: defect.first_run for defect in defects}
    run_before = {run_id: before for before, run_id in pairwise(run_ids)}
    by_run = defaultdict(set)
    for fingerprint, runs in sightings:
        showed_it = set(runs)
        for run_id in showed_it - {first_runs[fingerprint]}:
            if run_id in run_before and run_before[run_id] not in showed_it:
                by_run[run_id].add(fingerprint)
    return by_run


def _returns_in(store: Store, run: RunRow, candidates: set[str]) -> dict[str, Return]:
    # A defect also pauses if it is intermittent, or if its tests did not run.
    reopened = [
        change.fingerprint
        for change in diff(store, run)
        if change.status is Status.REOPENED and change.fingerprint in candidates
    ]
    test_keys = store.only([run.run_id], ["findings"]).rows(
        f"SELECT fingerprint, list(test_key) FROM findings WHERE {_IS_WANTED} GROUP BY ALL",
        wanted=json.dumps(reopened),
    )
    commits = commits_leading_to(store, run, dict(test_keys))
    return {fingerprint: Return(run, commits.get(fingerprint)) for fingerprint in reopened}


def last_returns(
    store: Store, history: Sequence[RunRow], defects: Sequence[Defect]
) -> dict[str, Return]:
    """Return the last return of each defect that came back in these runs, by its fingerprint."""
    after_a_pause = _after_a_pause(store, history, defects)
    runs = [run for run in history if run.run_id in after_a_pause]
    found: dict[str, Return] = {}
    for run in reversed(runs[-_RUNS_EXAMINED:]):
        candidates = after_a_pause[run.run_id] - found.keys()
        if candidates:
            found |= _returns_in(store, run, candidates)
    return found


def last_return(store: Store, defect: Defect) -> Return | None:
    """Return when the defect last came back on the main branch that last showed it."""
    return last_returns(store, history_of(store, defect), [defect]).get(defect.fingerprint)
