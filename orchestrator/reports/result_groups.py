"""Groups the results that went wrong in the same way."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from cudasan_batch.queries.store.records import ResultRow
from cudasan_batch.workers.model.test import Outcome

#: A number that is a value, unlike those in "float16" and "sum.cu:41".
_NUMBER = re.compile(r"(?<![\w.])(?<!\w:)-?(?:0x[0-9a-fA-F]+|\d+(?:\.\d*)?(?:e[-+]?\d+)?)")


class Category(StrEnum):
    """Why a result needs attention, apart from its findings. The JSON report's keys have these."""

    UNCHECKED = "unchecked"
    FAILED = "failed"
    #: A flaky result may be in another category too.
    FLAKY = "flaky"
    #: The test failed, and that does not fail the run.
    EXCUSED = "excused"


@dataclass(frozen=True)
class ResultGroup:
    """The results of one category that share an outcome and a reason."""

    category: Category
    outcome: str
    rows: Sequence[ResultRow]

    @property
    def tests(self) -> list[str]:
        return list(dict.fromkeys(f"{row.test} ({row.suite})" for row in self.rows))

    @property
    def tools(self) -> list[str]:
        return sorted({row.tool for row in self.rows})

    @property
    def reason(self) -> str | None:
        """The first result's reason. Those of other failed tests may differ in their numbers."""
        first = self.rows[0]
        reason = first.reason
        if any(row.reason != reason for row in self.rows):
            reason = f"{reason} (or the same with other numbers)"
        compared = {row.fails_without_sanitizer for row in self.rows} - {None}
        if len(compared) > 1:
            return f"{reason or self.outcome} (some of them pass without the sanitizer)"
        if compared:
            return f"{reason or self.outcome} ({without_sanitizer(bool(compared.pop()))})"
        return reason


def without_sanitizer(fails: bool) -> str:
    return "also fails without the sanitizer" if fails else "passes without the sanitizer"


def _shape_of_reason(row: ResultRow) -> str | None:
    """Return a result's reason, without the values of a failed assertion.

    One assertion fails with other values in each case of a test.
    """
    if row.reason and row.outcome == Outcome.FAILED:
        return _NUMBER.sub("0", row.reason)
    return row.reason


def _priority(group: ResultGroup) -> tuple[int, ...]:
    """Return a group's sort key.

    Failures, crashes and time-outs come first, and small groups before large ones, so that one
    crash is not lost among 600 tests that never ran. In a tie, a failure comes last.
    """
    return (
        group.outcome not in (Outcome.TIMEOUT, Outcome.CRASHED, Outcome.FAILED),
        len(group.rows),
        group.outcome == Outcome.FAILED,
    )


def group_results(categories: Mapping[Category, Sequence[ResultRow]]) -> list[ResultGroup]:
    alike: dict[tuple[Category, str, str | None], list[ResultRow]] = defaultdict(list)
    for category, rows in categories.items():
        for row in rows:
            alike[category, row.outcome, _shape_of_reason(row)].append(row)
    groups = [
        ResultGroup(category, outcome, rows) for (category, outcome, _), rows in alike.items()
    ]
    return sorted(groups, key=_priority)
