"""Every question that the end of a run asks about the runs before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.queries.history import changes
from cudasan_batch.queries.read.baseline import Baseline, accepted_lines_in, failures_in, last_runs
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ResultRow, RunRow
from cudasan_batch.workers.model.test import Outcome

from .less_checking import LessChecking, less_checking


def _last_crash(row: ResultRow) -> str | None:
    """Return the message of a test's last try that crashed."""
    crashes = [each for each in row.tries or () if each.counts and each.outcome == Outcome.CRASHED]
    return crashes[-1].message if crashes else None


def _way_of_failing(row: ResultRow) -> tuple[object, ...]:
    """Return what two results must share to count as the same failure.

    Only a crash's message is compared. Others hold values and times, which differ from night to
    night.
    """
    cause = _last_crash(row) if row.outcome == Outcome.CRASHED else None
    return row.test_key, row.outcome, bool(row.faulted), cause


@dataclass(frozen=True, kw_only=True)
class History:
    """A run's store, which is opened only when a question needs it."""

    #: Returns a store that has the earlier runs. It may have been opened before the run ended.
    earlier_runs: Callable[[], Store]
    #: Opens the store anew. That reads all of the run's own rows, which may be millions.
    with_this_run: Callable[[], Store]

    def known_defects(self, run: RunRow) -> set[str]:
        """Return the fingerprints of the run that its baseline has too."""
        store = self.with_this_run()
        if run.baseline and not store.has_run(run.baseline):
            return set()  # The baseline has been damaged or pruned since the run began.
        differences = changes.diff(store, store.run(run.run_id), run.baseline)
        return {
            each.fingerprint for each in differences if each.status is changes.Status.PERSISTING
        }

    def less_checking(
        self, run: RunRow, tally: Tally, *, expects_every_suite: bool
    ) -> LessChecking | None:
        """Return where the run checked less than its baseline, or None if it has no baseline."""
        baseline = Baseline(self.earlier_runs(), run)
        if not baseline.exists:
            return None
        return less_checking(run, tally, baseline, expects_every_suite=expects_every_suite)

    def failed_before(self, run: RunRow, failures: Sequence[ResultRow]) -> set[int] | None:
        """Return the keys of the tests that failed alike in the baseline, or None without one."""
        store = self.earlier_runs()
        runs = last_runs(store, run, retries=False)
        if not runs:
            return None
        earlier = {_way_of_failing(row) for row in failures_in(store, runs)}
        return {row.test_key for row in failures if _way_of_failing(row) in earlier}

    def accepted_lines(self, run: RunRow) -> dict[str, int]:
        """Return on how many lines the baseline accepted or showed each of its defects."""
        store = self.earlier_runs()
        accepted: dict[str, int] = {}
        for run_id in {each.run_id for each in last_runs(store, run, retries=True).values()}:
            for fingerprint, lines in accepted_lines_in(store, run_id).items():
                accepted[fingerprint] = max(lines, accepted.get(fingerprint, 0))
        return accepted
