"""What a mode does in the worker, while one process runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.variation import Variation
from cudasan_batch.workers.sanitizer.identity import identify


class Monitor(Protocol):
    """The part of a process's monitor that a mode may use."""

    def finding(self, finding: Finding, place: str | None) -> None: ...

    def leave_unchecked(self, test: str, reason: str) -> None: ...

    def begin_call(self) -> None:
        """Learn that the running test begins again, with other buffers."""


class Watch:
    """The monitor passes on what a process prints. `test` is the test that was running."""

    #: Says how the running test is varied just now, for the reason of a crash or a time-out.
    circumstances = ""

    def on_mark(self, word: str, facts: dict[str, Any], test: str) -> None:
        raise NotImplementedError

    def on_launch(self, lines: Sequence[str], test: str | None) -> None:
        """Take the lines of a launch's record."""

    def on_finding(self, finding: Finding, test: str | None) -> Finding | None:
        """Return a finding with its variation, or None if the mode has no use for it."""
        raise NotImplementedError


def with_variation(finding: Finding, variation: Variation | None) -> Finding:
    """Return a finding with this variation, and with the fingerprint that goes with it."""
    return identify(replace(finding.record, variation=variation))
