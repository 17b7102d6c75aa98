"""Has the tests with an open defect record their launches.

History then knows whether a test that no longer shows the defect still launches its kernel, and
whether other tests have checked the kernel of a test that is gone.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from cudasan_batch.orchestrator.plan.work import SuiteKey, Work
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.queries.history.branches import base_runs, history_up_to
from cudasan_batch.queries.history.changes import tests_with_open_kernels
from cudasan_batch.queries.store.layout import key_of
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.attempt import Condition


@dataclass
class OpenDefects:
    #: The keys of the tests that have one. A defect of no single test has the key of its suite.
    test_keys: set[int] = field(default_factory=set)
    #: Those for which other tests may stand in, if they prove to be gone.
    replaceable: dict[SuiteKey, set[int]] = field(default_factory=lambda: defaultdict(set))


def _open_defects(path: Path, run: RunRow) -> OpenDefects:
    # The sweep's own thread opens the store too, and warns of what is damaged.
    store = Store(path, lambda _: None, refresh=False)
    base = base_runs(store, run, retries=True)
    histories = [base]
    # The view `defects` follows these runs. They differ from the base after a force push.
    earlier = history_up_to(store, run)[:-1]
    if earlier and earlier != base:
        histories.append(earlier)
    if run.baseline and store.has_run(run.baseline):
        histories.append([store.run(run.baseline)])
    found = OpenDefects()
    if not any(histories):
        return found
    for test in tests_with_open_kernels(store, histories):
        found.test_keys.add(test.key)
        if test.is_replaceable and not run.filter:
            found.replaceable[test.suite, test.tool].add(test.key)
    return found


def find_open_defects(store: Path, run: RunRow) -> Future[OpenDefects]:
    """Read the history while suites are listed and workers start."""
    pool = ThreadPoolExecutor(1)
    found = pool.submit(_open_defects, store, run)
    pool.shutdown(wait=False)
    return found


def _suites_that_lost_a_test(all_work: Sequence[Work], defects: OpenDefects) -> set[SuiteKey]:
    unseen = {work.key: set(defects.replaceable.get(work.key, ())) for work in all_work}
    for work in all_work:
        if unseen[work.key]:
            unseen[work.key] -= {key_of(work.tool, work.suite, t.name) for t in work.group.tests}
    return {suite for suite, test_keys in unseen.items() if test_keys}


def record_launches(queues: Sequence[SuiteQueue], defects: OpenDefects) -> None:
    """Choose the tests that record their launches. A suite's queues must all come together."""
    if not defects.test_keys:
        return
    lost_a_test = _suites_that_lost_a_test([queue.work for queue in queues], defects)
    for queue in queues:
        work = queue.work
        if work.key in lost_a_test or key_of(work.tool, work.suite, None) in defects.test_keys:
            work.checks = replace(work.checks, coverage=True)
            continue
        for test in work.tests:
            if key_of(work.tool, work.suite, test) in defects.test_keys:
                queue.require(test, Condition.LAUNCHES)
