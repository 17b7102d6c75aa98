"""Says why a sweep that did not show a defect falls short of proving that the defect is gone."""

import os
from collections.abc import Iterator

from cudasan_batch.queries.store.records import ResultRow, Verdict
from cudasan_batch.workers.model.attempt import Condition
from cudasan_batch.workers.model.secrets import MissingSecret
from cudasan_batch.workers.sanitizer.checks import SMALL_PADDING
from cudasan_batch.workers.suites.listing import UNLISTED

from .evidence import Evidence
from .request import (
    libraries_without_pool,
    recorded_options,
    recorded_without_pool,
    with_switches,
)

_WITHOUT_GPU_WORK = {Verdict.SKIPPED: "was skipped", Verdict.NO_CUDA: "made no CUDA call"}


def doubts_about(evidence: Evidence) -> list[str]:
    """Return why the defect may be there, although this sweep did not show it."""
    if path := evidence.foreign_path:
        return [f"the tests use {path}, outside {evidence.request.checkout.root}: build them here"]
    # Each of these would bring on the next, so only the first is told.
    gaps = (
        evidence.problems
        or [f"{row.suite} cannot be listed: {row.reason}" for row in evidence.results_of(UNLISTED)]
        or list(_inconclusive_tests(evidence))
        or evidence.missing_launches
    )
    return [
        *(str(MissingSecret(name)) for name in evidence.missing_secrets),
        *gaps,
        *_pools_back_on(evidence),
        *_lost_padding(evidence),
        *_possible_renames(evidence),
    ]


def _inconclusive_tests(evidence: Evidence) -> Iterator[str]:
    suite = evidence.request.defect.first.suite
    for test in evidence.request.tests:
        rows = evidence.results_of(test)
        if not rows:
            yield f"{suite} has no test {test}" if test else f"{suite} has no tests"
        for row in rows if test else _tests_that_use_the_gpu(rows):
            if not row.conclusive:
                yield f"{row.test} {_why_inconclusive(row)}"


def _tests_that_use_the_gpu(rows: list[ResultRow]) -> list[ResultRow]:
    """Leave out the tests that have no GPU work, unless the suite has no others."""
    if all(row.verdict in _WITHOUT_GPU_WORK for row in rows):
        return rows
    return [row for row in rows if row.verdict not in _WITHOUT_GPU_WORK or row.ended_early]


def _why_inconclusive(row: ResultRow) -> str:
    reason = f": {row.reason}" if row.reason else ""
    if not row.checked:
        return f"was unchecked{reason}"
    if row.faulted:
        return f"ran into another device fault{reason}"
    if row.verdict in _WITHOUT_GPU_WORK:
        return _WITHOUT_GPU_WORK[row.verdict] + reason
    if row.ended_early:
        return "failed, and may not have got as far as the defect"
    return f"was incomplete{reason}"


def _pools_back_on(evidence: Evidence) -> Iterator[str]:
    """Yield a doubt for each pool that was off when the defect showed, and is on now.

    A variable or an argument in today's settings wins over the sweep's switch for a pool.
    """
    were_off = recorded_without_pool(evidence.request.defect.first)
    for work in evidence.work:
        if not work.checks.turns_pools_off:
            continue
        program = with_switches(work)
        are_off = libraries_without_pool(program.environment(os.environ), program.argv)
        for library in sorted(were_off - are_off):
            yield f"the pool allocator of {library} was off and is now on, which may hide it"


def _lost_padding(evidence: Evidence) -> Iterator[str]:
    padding = dict(recorded_options(evidence.request.defect.first)).get("padding")
    if padding in (None, str(SMALL_PADDING)):
        return
    for test in evidence.request.tests:
        for row in evidence.results_of(test):
            if any(Condition.SMALL_PADDING in each.conditions for each in row.tries or ()):
                yield f"{row.test} ran out of memory, and then had less padding than when it showed"


def _possible_renames(evidence: Evidence) -> Iterator[str]:
    """Yield a doubt for each new defect of the same kind.

    A defect gets another fingerprint when its function is renamed.
    """
    defect = evidence.request.defect
    for row in evidence.findings:
        if row.kind == defect.first.kind and row.fingerprint not in defect.known_fingerprints:
            where = row.function or "an unknown place"
            yield f"there is a new {row.kind} in {where}, which may be this one under another name"
