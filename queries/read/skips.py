"""The tests that a run skipped, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudasan_batch.queries.store.reader import Store


@dataclass(frozen=True)
class Skips:
    """The tests of one suite that were skipped for one reason, under any of `tools`."""

    suite: str
    reason: str | None
    tools: Sequence[str]
    tests: Sequence[str]


def skips(store: Store, run_id: str) -> list[Skips]:
    """Return the skipped tests, the most common reason first."""
    return store.only([run_id], ["results"]).records(
        Skips,
        """SELECT suite, reason, list_sort(list(DISTINCT tool)) AS tools,
                  list_sort(list(DISTINCT test)) AS tests
           FROM results WHERE verdict = 'skipped' AND checked
           GROUP BY suite, reason ORDER BY len(tests) DESC, suite, reason""",
    )
