"""Every question that the end of a run asks about the runs before it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from cudasan_batch.queries.history import branches, changes
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.names import matches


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

    def missing_suites(
        self, run: RunRow, present: Collection[str], *, removed: Sequence[str]
    ) -> list[str]:
        """Return the last full run's suites that are neither present nor match a removed glob."""
        return [
            suite
            for suite in branches.missing_suites(self.earlier_runs(), run, present)
            if not any(matches(suite, glob) for glob in removed)
        ]
