"""Which kernels a run checked, and which of its tests launched none."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from cudasan_batch.queries.history.branches import base_runs, is_whole
from cudasan_batch.queries.store.layout import LAUNCH_TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow


class KernelState(StrEnum):
    CHECKED = "checked"
    #: Only tests that the sanitizer did not watch to their end launched it.
    UNCHECKED = "unchecked"
    #: A kernel filter kept every launch of it from being checked.
    EXCLUDED = "excluded"
    NOT_LAUNCHED = "not-launched"


@dataclass(frozen=True, slots=True)
class KernelCoverage:
    tool: str
    kernel: str
    function: str
    #: Empty for a kernel that is known only by its launches.
    libraries: Sequence[str]
    file: str | None
    line: int | None
    state: KernelState
    tests: int


@dataclass(frozen=True, slots=True)
class IdleTest:
    suite: str
    test: str


def kernel_coverage(store: Store, run_id: str) -> list[KernelCoverage]:
    return store.only([run_id], LAUNCH_TABLES).records(
        KernelCoverage,
        "SELECT * EXCLUDE (run_id) FROM kernel_coverage ORDER BY tool, file, line, kernel",
    )


def idle_tests(store: Store, run_id: str) -> list[IdleTest]:
    """Return the tests that ran to their end, and launched nothing under any tool."""
    return store.only([run_id], ["results", *LAUNCH_TABLES]).records(
        IdleTest,
        """SELECT suite, test FROM launch_lists
           SEMI JOIN (FROM results WHERE outcome <> 'skipped' AND verdict <> 'skipped')
               USING (test_key)
           GROUP BY ALL HAVING max(len(kernel_keys)) = 0 AND bool_or(complete) ORDER BY ALL""",
    )


def coverage_base(store: Store, run: RunRow) -> RunRow | None:
    """Return the last whole run with coverage, of those that this one is compared with."""
    stated = run.baseline if store.has_run(run.baseline) else None
    runs = [store.run(stated)] if stated else base_runs(store, run, retries=True)
    return next((each for each in reversed(runs) if each.coverage and is_whole(each)), None)
