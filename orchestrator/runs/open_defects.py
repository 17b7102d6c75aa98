"""Has the tests with an open defect record their launches.

History then knows whether a test that no longer shows the defect still launches its kernel.
"""

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.queries.history.branches import base_runs
from cudasan_batch.queries.history.checkpoints import states_after
from cudasan_batch.queries.store.layout import key_of
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.attempt import Condition

#: A leak or an API error has no kernel, so no launch bears on it.
_OPEN_IN_A_KERNEL = """
SELECT DISTINCT test_key FROM known WHERE unfixed AND NOT suppressed AND launch IS NOT NULL"""


def _tests_with_open_defects(path: Path, run: RunRow) -> set[int]:
    # The sweep's own thread opens the store too, and warns of what is damaged.
    store = Store(path, lambda _: None, refresh=False)
    earlier = [base_runs(store, run, retries=True)]
    if run.baseline and store.has_run(run.baseline):
        earlier.append([store.run(run.baseline)])
    if not any(earlier):
        return set()
    return {key for (key,) in states_after(store, earlier).ask(_OPEN_IN_A_KERNEL)}


def find_open_defects(store: Path, run: RunRow) -> Future[set[int]]:
    """Find the keys of the tests with an open defect, while suites are listed and workers start."""
    pool = ThreadPoolExecutor(1)
    test_keys = pool.submit(_tests_with_open_defects, store, run)
    pool.shutdown(wait=False)
    return test_keys


def record_launches(queue: SuiteQueue, test_keys: Collection[int]) -> None:
    if not test_keys:
        return
    work = queue.work
    if key_of(work.tool, work.suite, None) in test_keys:  # Any of its tests may be the cause.
        queue.conditions |= {Condition.LAUNCHES}
    for test in work.tests:
        if key_of(work.tool, work.suite, test) in test_keys:
            queue.require(test, Condition.LAUNCHES)
