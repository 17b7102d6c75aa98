"""The findings that stand for a defect in a report: one for each source line."""

from collections import defaultdict
from collections.abc import Iterable

from cudasan_batch.queries.history.changes import Change
from cudasan_batch.queries.read import runs
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow


def by_last_run(changes: Iterable[Change]) -> dict[str, dict[str, Change]]:
    by_run: dict[str, dict[str, Change]] = defaultdict(dict)
    for change in changes:
        by_run[change.last_run][change.fingerprint] = change
    return by_run


def sites_of(store: Store, changes: Iterable[Change]) -> dict[str, list[FindingRow]]:
    """From the last run that saw each defect. A line that is new comes first."""
    return {
        fingerprint: sorted(rows, key=lambda row: row.line not in wanted[fingerprint].new_lines)
        for run_id, wanted in by_last_run(changes).items()
        for fingerprint, rows in runs.sites(store, run_id, wanted).items()
    }
