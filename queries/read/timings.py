"""What earlier runs tell about how long tests and sweeps take.

Every sweep reads this as it starts, so nothing here may load Arrow.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudasan_batch.queries.history.branches import is_whole
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import TuningRow

#: Several runs of each tool are read, so that one filtered or broken run does not hide the rest.
_RECENT_RUNS = 5

_CREATE_POSITIONS = """
CREATE TABLE positions AS
SELECT unnest($run_ids::VARCHAR[]) AS run_id,
       unnest(range(len($run_ids::VARCHAR[])))::INTEGER AS position"""

# `arg_max` passes over nulls, so a result without a time keeps the time of an earlier one.
_CREATE_LAST_RESULTS = """
CREATE VIEW last_results AS
SELECT tool, suite, test, any_value(test_key) AS test_key, max(position) AS position,
       arg_max(coalesce(solo_s, duration_s), position) AS seconds,
       arg_max(checked, position) AS checked,
       arg_max(verdict IN ('clean', 'findings'), position) AS used_cuda,
       arg_max(verdict = 'findings', position) AS had_findings,
       arg_max(outcome IN ('crashed', 'timeout') OR faulted, position) AS ended_process,
       arg_max_null(tried_gpus, position) AS tried_gpus,
       arg_max(outcome = 'skipped', position) AS skipped,
       arg_max_null(CASE WHEN tried_gpus IS NOT NULL THEN reason END, position) AS skip_reason,
       arg_max_null(fails_alone, position) AS fails_alone
FROM results JOIN positions USING (run_id)
WHERE outcome <> 'not-run'
GROUP BY tool, suite, test"""


def open_last_results(
    store: Store, run_ids: Sequence[str], more_tables: Sequence[str] = ()
) -> Reader:
    """Open these runs, which are given oldest first.

    The reader's table `positions` numbers the runs from 0. Its view `last_results` says how each
    test went the last time that it ran.
    """
    reader = store.only(run_ids, ["results", *more_tables])
    reader.rows(_CREATE_POSITIONS, run_ids=list(run_ids))
    reader.rows(_CREATE_LAST_RESULTS)
    return reader


class LastResult(NamedTuple):
    suite: str
    test: str
    #: How long it took, with the GPU to itself as far as that could be told.
    seconds: float | None
    had_findings: bool
    #: Whether it faulted, crashed or hung.
    ended_process: bool | None
    tried_gpus: int | None
    skipped: bool
    skip_reason: str | None
    fails_alone: bool | None


def _recent_sweeps(store: Store, tool: str) -> list[str]:
    # A varied test does other work than its own, so its time and its findings tell nothing.
    ordinary = (run for run in store.runs if not run.vary)
    sweeps = [
        run for run in ordinary if run.source in ("sweep", "merge") and tool in (run.tools or ())
    ]
    # A day's pull requests may each have run a few tests since the last whole run.
    last_whole = [run for run in sweeps if is_whole(run)][-1:]
    return sorted({run.run_id for run in [*last_whole, *sweeps[-_RECENT_RUNS:]]})


def recent_results(store: Store, suites: Collection[str], tool: str) -> Iterator[LastResult]:
    """Return the last result of each test of these suites, from recent sweeps of any branch."""
    run_ids = _recent_sweeps(store, tool)
    if not run_ids:
        return iter(())
    rows = open_last_results(store, run_ids).rows(
        """SELECT suite, test, seconds, had_findings, ended_process,
                  tried_gpus, skipped, skip_reason, fails_alone
           FROM last_results
           WHERE tool = $tool AND suite IN (SELECT unnest($suites::VARCHAR[]))""",
        tool=tool,
        suites=sorted(suites),
    )
    return map(LastResult._make, rows)


def recent_tunings(store: Store, runs: int) -> list[TuningRow]:
    """Return the last `runs` tunings of each suite, tool and GPU model, newest first."""
    seen: Counter[tuple[str, str, str]] = Counter()
    tunings = []
    for run in reversed(store.catalog.runs.values()):
        if run.row.get("vary"):
            continue
        for row in run.row.get("tuning") or []:
            key = (row["suite"], row["tool"], row["gpu_name"])
            seen[key] += 1
            if seen[key] <= runs:
                tunings.append(from_plain(TuningRow, row))
    return tunings


@dataclass(frozen=True)
class LastSweep:
    gpus: int
    #: The time before its first process and after its last result.
    fixed_seconds: float


def last_sweep(store: Store) -> LastSweep | None:
    timed = [run_id for run_id, run in store.catalog.runs.items() if run.row.get("timing")]
    rows = store.only(timed[-1:], ["runs", "results"]).records(
        LastSweep,
        """SELECT (SELECT count(DISTINCT gpu_uuid) FROM results) AS gpus,
                  (SELECT sum(spent.seconds) FROM (SELECT unnest(timing) AS spent FROM runs)
                   WHERE spent.part IN ('start-up', 'shutdown')) AS fixed_seconds
           FROM runs""",
    )
    return rows[0] if rows else None
