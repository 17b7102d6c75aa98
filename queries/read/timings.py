"""What earlier sweeps tell about how long the next one will take."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from cudasan_batch.queries.history.branches import is_whole
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import TuningRow

#: For each tool, so that a filtered or broken run in between does not wipe the slate.
_RUNS_CONSULTED = 5


@dataclass(frozen=True, slots=True)
class LastResult:
    suite: str
    tool: str
    test: str
    solo_s: float
    had_findings: bool
    ended_its_process: bool


@dataclass(frozen=True)
class LastSweep:
    gpus: int
    #: Before its first process and after its last result.
    fixed_seconds: float


def last_results(
    store: Store, suites: Collection[str], tools: Collection[str]
) -> Iterator[LastResult]:
    sweeps = [run for run in store.runs if run.source in ("sweep", "merge")]
    for tool in tools:
        own = [run for run in sweeps if tool in (run.tools or ())]
        # A day's pull requests may each have run a few tests since the last whole run.
        whole = [run for run in own if is_whole(run)][-1:]
        recent = [run.run_id for run in (*whole, *own[-_RUNS_CONSULTED:])]
        yield from store.only(recent, ["results"]).records(
            LastResult,
            """SELECT suite, tool, test, arg_max(solo_s, run_id) AS solo_s,
                      arg_max(verdict = 'findings', run_id) AS had_findings,
                      arg_max(outcome IN ('crashed', 'timeout') OR faulted, run_id)
                          AS ended_its_process
               FROM results
               WHERE tool = $tool AND solo_s IS NOT NULL
                 AND suite IN (SELECT unnest($suites::VARCHAR[]))
               GROUP BY ALL""",
            tool=tool,
            suites=sorted(suites),
        )


def recent_tunings(store: Store, runs: int) -> list[TuningRow]:
    """Those of the last `runs` runs of each suite, tool and GPU model, newest first."""
    taken: Counter[tuple[str, str, str]] = Counter()
    tunings = []
    for run in reversed(store.catalog.runs.values()):
        for row in run.row.get("tuning") or []:
            taken[key := (row["suite"], row["tool"], row["gpu_name"])] += 1
            if taken[key] <= runs:
                tunings.append(from_plain(TuningRow, row))
    return tunings


def last_sweep(store: Store) -> LastSweep | None:
    timed = [id for id, run in store.catalog.runs.items() if run.row.get("timing")]
    rows = store.only(timed[-1:], ["runs", "results"]).records(
        LastSweep,
        """SELECT (SELECT count(DISTINCT gpu_uuid) FROM results) AS gpus,
                  (SELECT sum(spent.seconds) FROM (SELECT unnest(timing) AS spent FROM runs)
                   WHERE spent.part IN ('start-up', 'shutdown')) AS fixed_seconds
           FROM runs""",
    )
    return rows[0] if rows else None
