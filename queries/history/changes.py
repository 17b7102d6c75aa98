"""What became of each defect: in one run, and over all histories."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from operator import itemgetter

from cudasan_batch.queries.store.closures import Closure, reason_for
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .branches import base_runs, histories, is_whole, without_merged_parts
from .checkpoints import states_after
from .states import DefectStates, history_sql


class Status(StrEnum):
    NEW = "new"
    REOPENED = "reopened"
    PERSISTING = "persisting"
    NOT_CHECKED = "not-checked"
    FIXED = "fixed"
    CLOSED = "closed"


_RANK = {status: rank for rank, status in enumerate(Status)}


@dataclass(frozen=True)
class Change:
    """What became of one defect."""

    fingerprint: str
    status: Status
    tool: str
    kind: str
    severity: str
    function: str | None
    file: str | None
    line: int | None
    tests: int
    suppressed: bool
    first_run: str
    last_run: str
    #: Why it does not count as fixed, or why it was closed.
    reason: str | None
    #: The lines that make a known defect new.
    new_lines: Sequence[int]


@dataclass(frozen=True)
class TrendPoint:
    run_id: str
    day: str
    #: Whether the run was neither filtered nor broken.
    whole: bool
    defects: int


def _states_before(store: Store, run: RunRow, base: str | None) -> DefectStates:
    """Reading a run may show that it is damaged, which changes the runs to compare with."""
    while True:
        damaged_before = len(store.damaged)
        states = states_after(store, [[store.run(base)] if base else base_runs(store, run)])
        if len(store.damaged) == damaged_before:
            return states


def _changes_in_last_run(store: Store, states: DefectStates) -> list[Change]:
    run_ids = [run.run_id for run in states.runs]
    *earlier, run_id = run_ids
    rows = states.ask(
        history_sql("changes"), position=len(earlier), run=run_id, previous=max(earlier, default="")
    )
    changes = []
    for fingerprint, new_lines, status, first, last, reason, closed_after, *description in rows:
        if status == Status.CLOSED:
            reason = reason_for(store.files, Closure(fingerprint, closed_after))
        history = [run_ids[first], run_ids[last], reason, new_lines or []]
        changes.append(Change(fingerprint, Status(status), *description, *history))
    return changes


def _seen_but_not_recorded(store: Store, states: DefectStates) -> set[str]:
    """Return the last run's defects that an earlier run counted, but stored no record of."""
    *earlier, run = states.runs
    lacking = {
        position: each.run_id
        for position, each in enumerate(earlier)
        if store.lacks_some_records(each.run_id)
    }
    if not lacking:
        return set()
    unfixed = states.ask(
        "SELECT DISTINCT last, fingerprint FROM known WHERE history = 0 AND unfixed"
    )
    last_seen = [(lacking[last], fingerprint) for last, fingerprint in unfixed if last in lacking]
    return store.counted_with_another(run.run_id, last_seen)


def diff(store: Store, run: RunRow, base: str | None = None) -> list[Change]:
    """Compare a run with its history or, if `base` names one, with that run alone."""
    states = _states_before(store, run, base)
    states.add([run])
    states.keep()
    changes = {each.fingerprint: each for each in _changes_in_last_run(store, states)}
    if first_seen := {name for name, each in changes.items() if each.first_run == run.run_id}:
        for fingerprint in first_seen & _seen_but_not_recorded(store, states):
            changes[fingerprint] = replace(changes[fingerprint], status=Status.PERSISTING)
    return sorted(
        changes.values(),
        key=lambda each: (_RANK[each.status], each.suppressed, -each.tests, each.fingerprint),
    )


def open_tests(store: Store, runs: Sequence[RunRow]) -> set[int]:
    """Return the keys of the tests whose defects are neither fixed nor suppressed by these runs."""
    sql = "SELECT DISTINCT test_key FROM known WHERE unfixed AND NOT suppressed"
    return {key for (key,) in states_after(store, [runs]).ask(sql)}


@dataclass(frozen=True)
class OpenTest:
    suite: str
    tool: str
    key: int
    #: Whether other tests may stand in for it. That ends once a full run has lacked it to no avail.
    is_replaceable: bool


#: A leak or an API error has no kernel, so no launch bears on it.
_OPEN_IN_A_KERNEL = """
SELECT suite, tool, test_key,
       bool_or(of_one_test AND (quiet > 0 OR greatest(listed, last) >= $last_full[history + 1]))
FROM known WHERE unfixed AND NOT suppressed AND launch IS NOT NULL GROUP BY ALL"""


def _last_full_run(history: Sequence[RunRow]) -> int:
    return max((position for position, run in enumerate(history) if not run.filter), default=0)


def tests_with_open_kernels(store: Store, histories: Sequence[Sequence[RunRow]]) -> list[OpenTest]:
    """Return the tests that have an open defect in a kernel, in any of these histories."""
    states = states_after(store, histories)
    rows = states.ask(_OPEN_IN_A_KERNEL, last_full=list(map(_last_full_run, histories)))
    return [OpenTest(*row) for row in rows]


_DEFECTS_IN_EACH_RUN = """
SELECT run_id, count(DISTINCT fingerprint) FROM findings WHERE suppressed_by IS NULL GROUP BY ALL"""


def trend(store: Store, run: RunRow, runs: int) -> list[TrendPoint]:
    """Count the defects in this run and the ones before it with the same label and branch."""
    alike = [
        each
        for each in store.runs
        if each.run_id <= run.run_id
        and (each.label, each.git_branch) == (run.label, run.git_branch)
        and not (run.on_main and each.on_main is False)
    ]
    shown = without_merged_parts(alike)[-runs:]
    reader = store.only((each.run_id for each in shown), ["findings"])
    counts = dict(reader.rows(_DEFECTS_IN_EACH_RUN))
    return [
        TrendPoint(
            run_id=each.run_id,
            day=f"{each.started_at:%Y-%m-%d}",
            whole=is_whole(each),
            defects=counts.get(each.run_id, 0),
        )
        for each in shown
    ]


@dataclass(frozen=True)
class DefectRow:
    fingerprint: str
    status: str
    tool: str
    kind: str
    severity: str
    function: str | None
    kernel: str | None
    file: str | None
    line: int | None
    tests: int
    first_seen: datetime
    last_seen: datetime
    first_run: str
    last_run: str
    #: The first run without it that led to its being fixed, and the commits since it last showed.
    fixed_run: str | None
    fixed_at: datetime | None
    fixed_in: str | None
    #: The share of its tests' runs in which it showed, while it was there.
    seen_rate: float
    #: What `close` was given, if that is its status.
    closed_reason: str | None


def defect_rows(store: Store, save: bool = True) -> list[DefectRow]:
    """Return the rows of the view `defects`. With `save`, checkpoints may be written."""
    return defect_rows_of(store, histories(store.runs), save=save)


def defect_rows_of(
    store: Store, all_histories: Sequence[Sequence[RunRow]], *, save: bool
) -> list[DefectRow]:
    """Return what became of each defect over these histories."""
    runs = [
        {
            "history": number,
            "position": position,
            "run_id": run.run_id,
            "started_at": run.started_at.isoformat(),
            "git_commit": run.git_commit,
        }
        for number, history in enumerate(all_histories)
        for position, run in enumerate(history)
    ]
    states = states_after(store, all_histories, save=save)
    rows = states.ask(history_sql("defects"), runs=json.dumps(runs))
    defects = []
    for *columns, closed_after in sorted(rows, key=itemgetter(0)):
        row = DefectRow(*columns)
        if closed_after:
            reason = reason_for(store.files, Closure(row.fingerprint, closed_after))
            row = replace(row, closed_reason=reason)
        defects.append(row)
    return defects
