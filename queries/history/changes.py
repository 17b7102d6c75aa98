"""What became of each defect: in one run, and over all histories."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from operator import itemgetter

from cudasan_batch.queries.store.connection import sql_file
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .branches import base_runs, histories, is_whole, without_merged_parts
from .checkpoints import states_after


class Status(StrEnum):
    NEW = "new"
    REOPENED = "reopened"
    PERSISTING = "persisting"
    NOT_CHECKED = "not-checked"
    FIXED = "fixed"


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
    #: Why it does not count as fixed.
    reason: str | None
    #: The lines that make a known defect new.
    new_lines: Sequence[int]


@dataclass(frozen=True)
class TrendPoint:
    run_id: str
    day: str
    #: Neither filtered nor broken.
    whole: bool
    defects: int


def diff(store: Store, run: RunRow, base: str | None = None) -> list[Change]:
    damaged = None
    while damaged != len(store.damaged):  # Reading a run may show it to be damaged.
        damaged = len(store.damaged)
        states = states_after(store, [[store.run(base)] if base else base_runs(store, run)])
    states.add([run])
    states.keep()
    rows = states.ask(sql_file("changes", "history/sql"), position=len(states.runs) - 1)
    ids, rank = [each.run_id for each in states.runs], {s: n for n, s in enumerate(Status)}
    changes = []
    for name, lines, status, first, last, reason, *row in rows:
        row += ids[first], ids[last], reason, lines or []
        changes.append(Change(name, Status(status), *row))
    if any(each.first_run == run.run_id for each in changes):
        before = states.ask("SELECT DISTINCT last, name FROM known WHERE history = 0 AND standing")
        known = store.counted_with_another(run.run_id, ((ids[last], name) for last, name in before))
        changes = [
            replace(each, status=Status.PERSISTING)
            if each.fingerprint in known and each.first_run == run.run_id
            else each
            for each in changes
        ]
    return sorted(changes, key=lambda c: (rank[c.status], c.suppressed, -c.tests, c.fingerprint))


def open_tests(store: Store, runs: Sequence[RunRow]) -> set[int]:
    """The keys of the tests with a defect that stands, and is not suppressed, after these runs."""
    sql = "SELECT DISTINCT test_key FROM known WHERE standing AND NOT suppressed"
    return {key for (key,) in states_after(store, [runs]).ask(sql)}


def trend(store: Store, run: RunRow, runs: int) -> list[TrendPoint]:
    """The last `runs` runs with its label and branch, ending with it."""
    alike = [
        each
        for each in store.runs
        if each.run_id <= run.run_id
        and (each.label, each.git_branch) == (run.label, run.git_branch)
        and (each.on_main is not False or not run.on_main)
    ]
    shown = without_merged_parts(alike)[-runs:]
    counts = dict(
        store.only((each.run_id for each in shown), ["findings"]).rows(
            """SELECT run_id, count(DISTINCT fingerprint) FROM findings
               WHERE suppressed_by IS NULL GROUP BY ALL"""
        )
    )
    return [
        TrendPoint(r.run_id, f"{r.started_at:%Y-%m-%d}", is_whole(r), counts.get(r.run_id, 0))
        for r in shown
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
    fingerprint_v1: str | None


def defect_rows(store: Store, save: bool = True) -> list[DefectRow]:
    """`save` allows checkpoints to be written."""
    every = histories(store)
    runs = [
        {"history": history, "position": position, "run_id": run.run_id}
        | {"started_at": run.started_at.isoformat(), "git_commit": run.git_commit}
        for history, each in enumerate(every)
        for position, run in enumerate(each)
    ]
    rows = states_after(store, every, save).ask(
        sql_file("defects", "history/sql"), runs=json.dumps(runs)
    )
    return [DefectRow(*row) for row in sorted(rows, key=itemgetter(0))]
