"""Unchecked, failed and flaky tests, grouped by what happened to them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cudasan_batch.queries.store.records import ResultRow
from cudasan_batch.workers.model.test import Outcome


@dataclass(frozen=True)
class TroubleGroup:
    #: "unchecked", "failed" or "flaky".
    trouble: str
    outcome: str
    reason: str | None
    rows: Sequence[ResultRow]


def grouped(troubles: Mapping[str, Sequence[ResultRow]]) -> list[TroubleGroup]:
    """Rare things first, so that one crash is not lost among 600 tests that never ran."""
    alike: dict[tuple[str, str, str | None], list[ResultRow]] = defaultdict(list)
    for trouble, rows in troubles.items():
        for row in rows:
            alike[trouble, row.outcome, row.reason].append(row)
    return sorted(
        (TroubleGroup(*key, rows) for key, rows in alike.items()),
        key=lambda group: (
            group.outcome not in (Outcome.TIMEOUT, Outcome.CRASHED, Outcome.FAILED),
            len(group.rows),
            group.outcome == Outcome.FAILED,
        ),
    )
