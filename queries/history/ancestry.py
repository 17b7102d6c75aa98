"""Which runs are of commits that a run builds on, going by what git told when each run began."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from cudasan_batch.queries.store.records import RunRow

#: `RunRow.ancestors` has this many digits of each commit.
ANCESTOR_DIGITS = 12


@dataclass
class _Ancestors:
    ids: set[str] = field(default_factory=set)
    #: Every ancestor that was made after this time is in `ids`.
    since: datetime = datetime.max

    def add_those_of(self, run: RunRow) -> None:
        if run.ancestors is not None:
            self.ids.update(run.ancestors)
            self.since = min(self.since, run.ancestors_since or datetime.min)

    def lists(self, run: RunRow) -> bool:
        id = (run.git_commit or "")[:ANCESTOR_DIGITS]
        if 0 < len(id) < ANCESTOR_DIGITS:  # A flag stated it in short.
            return any(each.startswith(id) for each in self.ids)
        return id in self.ids

    def may_include(self, run: RunRow) -> bool:
        if self.lists(run):
            return True
        if not run.git_commit or self.since == datetime.min:
            return False
        return run.commit_time is None or run.commit_time <= self.since


def _is_sibling(earlier: RunRow, run: RunRow) -> bool:
    """Tell whether `earlier` builds on all that `run` does, as a commit that was amended did."""
    own, *built_on = run.ancestors or [""]
    its_own, *its_ancestors = earlier.ancestors or [""]
    return bool(built_on) and own != its_own and set(built_on) <= set(its_ancestors)


def of_ancestors(history: Sequence[RunRow], run: RunRow) -> list[RunRow]:
    """Leave out the runs of commits that `run` does not build on, as after a force push.

    A run lists only its nearest ancestors, so the runs of those tell of the ones before them.
    Where git could not tell, the order of the history stands.
    """
    if run.ancestors is None:
        return list(history)
    ancestors = _Ancestors()
    ancestors.add_those_of(run)
    for earlier in reversed(history):
        if ancestors.lists(earlier):
            ancestors.add_those_of(earlier)
    return [
        earlier
        for earlier in history
        if ancestors.may_include(earlier) and not _is_sibling(earlier, run)
    ]
