"""Everything that the store knows about one defect, over all runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cudasan_batch.queries.history.branches import base_runs, histories
from cudasan_batch.queries.history.changes import Status, defect_rows, diff
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import RunRow

from .defects import Defect, all_findings, grouped_findings

#: How many runs back to look for a defect's platforms, and for the last clean run before it.
_RUNS_CONSULTED = 30


def _whole_fingerprint(store: Store, findings: Reader, prefix: str) -> str:
    found: list[str] = findings.values(
        "SELECT DISTINCT fingerprint FROM findings WHERE starts_with(fingerprint, $prefix)",
        prefix=prefix,
    )
    if not found:
        raise StoreError(f"no fingerprint starts with {prefix!r} in the store {store.where()}")
    if len(found) > 1:
        raise StoreError(f"{len(found)} fingerprints start with {prefix!r}")
    return found[0]


def _test_keys_by_run(findings: Reader, fingerprint: str) -> dict[str, list[int]]:
    """Return the runs that showed a defect, oldest first, with the tests that showed it."""
    sql = """SELECT run_id, list(DISTINCT test_key) FROM findings
             WHERE fingerprint = $fingerprint GROUP BY run_id ORDER BY run_id"""
    return dict(findings.rows(sql, fingerprint=fingerprint))


def commits_leading_to(
    store: Store, run: RunRow, test_keys: Mapping[str, Collection[int]]
) -> dict[str, str]:
    """Return, for each defect, the commits from the last full check of one of its tests to a run.

    `test_keys` has the tests of each fingerprint. A defect whose commits are unknown is left out.
    """
    sql = """SELECT test_key FROM results
             WHERE conclusive AND test_key IN (SELECT unnest($keys::BIGINT[]))"""
    ranges = {}
    left = dict(test_keys)
    for earlier in reversed(base_runs(store, run)[-_RUNS_CONSULTED:]):
        if not left:
            break
        wanted = list({key for keys in left.values() for key in keys})
        checked = set(store.only([earlier.run_id], ["results"]).values(sql, keys=wanted))
        for fingerprint in [name for name, keys in left.items() if not checked.isdisjoint(keys)]:
            del left[fingerprint]
            if earlier.git_commit and run.git_commit:
                ranges[fingerprint] = f"{earlier.git_commit}..{run.git_commit}"
    return ranges


def _platforms(store: Store, test_keys: dict[str, list[int]]) -> Row:
    recent_runs = list(test_keys)[-_RUNS_CONSULTED:]
    pairs = [(run_id, key) for run_id in recent_runs for key in test_keys[run_id]]
    _, (platforms,) = store.only(recent_runs, ["results"]).table(
        """SELECT list_sort(list_distinct(list(gpu_name))) AS gpus,
                  list_sort(list_distinct(list(driver_version))) AS driver_versions,
                  list_sort(list_distinct(list(sanitizer_version))) AS sanitizer_versions
           FROM results SEMI JOIN (
               SELECT unnest($runs::VARCHAR[]) AS run_id, unnest($keys::BIGINT[]) AS test_key
           ) USING (run_id, test_key)""",
        runs=[run_id for run_id, _ in pairs],
        keys=[key for _, key in pairs],
    )
    return platforms


def defect_detail(store: Store, prefix: str) -> Defect:
    """Return the defect whose fingerprint starts so, with its history and all its last findings.

    If a main branch has shown the defect, the runs of other branches are left out.
    """
    findings = store.only(list(store.catalog.runs), ["findings"])
    fingerprint = _whole_fingerprint(store, findings, prefix)
    on_any_branch = _test_keys_by_run(findings, fingerprint)
    main_runs = {run.run_id for history in histories(store.runs) for run in history}
    on_main = {run_id: keys for run_id, keys in on_any_branch.items() if run_id in main_runs}
    test_keys = on_main or on_any_branch

    state = next((row for row in defect_rows(store) if row.fingerprint == fingerprint), None)
    first = store.run(state.first_run if state and state.first_run in test_keys else min(test_keys))
    last = store.run(state.last_run if state and state.last_run in test_keys else max(test_keys))

    (grouped,) = grouped_findings(store, last.run_id, fingerprint)
    runs: Row = {"root": last.root, "first_run": first.run_id, "last_run": last.run_id}
    defect = Defect(**grouped, **runs, **_platforms(store, test_keys))
    introduced_in = commits_leading_to(store, first, {fingerprint: test_keys[first.run_id]})
    return replace(
        defect,
        findings=all_findings(store, defect),
        state=state.status if state else None,
        runs=len(test_keys),
        first_seen=first.started_at,
        first_commit=first.git_commit,
        last_seen=last.started_at,
        last_commit=last.git_commit,
        introduced_in=introduced_in.get(fingerprint),
        fixed_run=state.fixed_run if state else None,
        fixed_at=state.fixed_at if state else None,
        fixed_in=state.fixed_in if state else None,
        seen_rate=state.seen_rate if state else None,
        closed_reason=state.closed_reason if state else None,
    )


def history_of(store: Store, defect: Defect) -> Sequence[RunRow]:
    """Return the runs of the main branch that last showed the defect, or none."""
    for history in histories(store.runs):
        if any(run.run_id == defect.last_run for run in history):
            return history
    return ()


def why_not_checked(store: Store, defect: Defect) -> str | None:
    """Say why the last run of its history neither showed the defect nor counted it as fixed."""
    history = history_of(store, defect)
    if not history or defect.state in (Status.FIXED, Status.CLOSED):
        return None
    latest = history[-1]
    if latest.run_id == defect.last_run:
        return None
    changes = diff(store, latest)
    change = next((each for each in changes if each.fingerprint == defect.fingerprint), None)
    return f"in run {latest.run_id}, {change.reason}" if change and change.reason else None
