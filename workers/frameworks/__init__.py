"""Each module here finds, lists and selects the tests of one framework.

The names below are what another package needs to add one. See docs/development.md.
"""

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Group, Outcome, Program, Test
from cudasan_batch.workers.python.programs import binary_holds

from .base import (
    TOKENS,
    Capture,
    CasesOf,
    Ended,
    EventReader,
    Framework,
    ListRequest,
    Started,
    Target,
    TestEvent,
    Trouble,
    listing_failed,
)

__all__ = [
    "TOKENS",
    "Capture",
    "CasesOf",
    "Ended",
    "EventReader",
    "Framework",
    "Group",
    "ListRequest",
    "Outcome",
    "Program",
    "Started",
    "Target",
    "Test",
    "TestEvent",
    "Trouble",
    "Unlistable",
    "binary_holds",
    "listing_failed",
]
