"""A listing that comes in parts, so that its first tests can start while others are listed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cudasan_batch.workers.model.test import Group

from .base import ListRequest

#: Lists one part. All groups of a suite are in one part.
ListPart = Callable[[], list[Group]]


@dataclass(frozen=True, kw_only=True)
class ListingParts:
    #: These are called side by side. Their tests wait for no other test, and none waits for them.
    early: Sequence[ListPart] = ()
    #: This is called once they have all returned, and gives whatever they have not.
    rest: ListPart


@runtime_checkable
class ListsInParts(Protocol):
    def list_parts(self, request: ListRequest) -> ListingParts:
        """Divide the work of `list_groups`, in its place. Raises Unlistable."""
