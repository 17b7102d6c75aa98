"""Which of a run's defects the reader has asked for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cudasan_batch.queries.history.changes import Status
from cudasan_batch.queries.read.defects import Defect

from .defect_text import status_of
from .report import Report


def _plain_name(owner: str) -> str:
    return owner.strip().removeprefix("@").casefold()


@dataclass(frozen=True)
class Selection:
    """A defect must have one of the statuses and one of the owners, where any are named."""

    statuses: Collection[str] = ()
    owners: Collection[str] = ()

    def __bool__(self) -> bool:
        return bool(self.statuses or self.owners)

    @property
    def description(self) -> str:
        """The selection in words, as in "with the status new and the owner @kernels"."""
        named = {"status": self.statuses, "owner": self.owners}
        parts = (f"the {name} {' or '.join(values)}" for name, values in named.items() if values)
        return f"with {' and '.join(parts)}"

    def _has_status(self, defect: Defect) -> bool:
        status = status_of(defect)
        counts_as_new = status == Status.REOPENED and Status.NEW in self.statuses
        return counts_as_new or status in self.statuses

    def _has_owner(self, defect: Defect) -> bool:
        names = map(_plain_name, (defect.owner or "").split(","))
        return not set(map(_plain_name, self.owners)).isdisjoint(names)

    def of(self, report: Report, usual: Sequence[Defect]) -> Sequence[Defect]:
        """Select among the `usual` defects or, if a status is named, among all."""
        defects = usual
        if self.statuses:
            defects = list(filter(self._has_status, [*report.defects, *report.unseen_defects]))
        if self.owners:
            defects = list(filter(self._has_owner, report.with_owners(defects)))
        return defects
