"""Tells the plugin which size to try next, and gives each finding the size that it came under."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.variation import Change, Mode, Variation, Vary
from cudasan_batch.workers.sanitizer.follow_on import is_fault
from cudasan_batch.workers.sanitizer.ownership import is_in_library_kernel

from ..cudasan_marks import ANSWERS
from ..watch import Monitor, Watch, with_variation
from .search import Search, changes_to_try, search

Answer = Callable[[Change | None], None]

_UNCHANGED = Variation(mode=Mode.SHAPES)

#: No further size is tried once a test's calls have taken this many times as long as its own, and
#: at least this many seconds. A share of its time-out is the most that they get.
_TIMES_OWN_CALL = 4
_LEAST_SECONDS = 5
_SHARE_OF_TIMEOUT = 0.4


@contextlib.contextmanager
def answers_in(scratch: Path) -> Iterator[Answer]:
    """Make the pipe on which a process hears of its next call."""
    os.mkfifo(scratch / ANSWERS)
    # With both ends open here, neither side has to wait for the other to open it.
    with open(scratch / ANSWERS, "r+b", buffering=0) as pipe:

        def answer(change: Change | None) -> None:
            pipe.write(json.dumps(change and [change.size, change.new]).encode() + b"\n")

        yield answer


@dataclass
class _Test:
    began: float = field(default_factory=time.monotonic)
    sizes: Mapping[str, int] = field(default_factory=dict)
    search: Search | None = None
    #: The call that is running, and the fingerprints that it has shown.
    variation: Variation = _UNCHANGED
    shown: set[str] = field(default_factory=set)
    #: What it showed with its own sizes, which the ordinary sweep shows too.
    ordinary: set[str] = field(default_factory=set)
    faults_unchanged: bool = False


class ShapesWatch(Watch):
    def __init__(self, monitor: Monitor, vary: Vary, answer: Answer, timeout: float) -> None:
        self._monitor = monitor
        self._vary = vary
        self._answer = answer
        self._timeout = timeout
        self._test = _Test()

    def on_mark(self, word: str, facts: dict[str, Any], test: str) -> None:
        if word == "begins":
            self._test = _Test()
        elif word == "calls":
            self._test.variation = replace(self._test.variation, **facts)
        elif word == "passed":
            self._test.sizes = facts["sizes"]
            self._test.search = self._search_of(test)
            can_go_on = not (facts["status"] or self._test.faults_unchanged)
            self._call(next(self._test.search, None) if can_go_on else None)
        elif word == "called":
            self._call(None if facts["status"] else self._next_change())

    def _search_of(self, test: str) -> Search:
        sizes = self._test.sizes
        repeats = [change for name, change in self._vary.repeats if name == test]
        possible = [change for change in repeats if change.size in sizes]
        if self._vary.only_repeats:
            for change in set(repeats) - set(possible):
                self._monitor.leave_unchecked(test, f"it no longer has the size {change.size}")
            return search(sizes, possible, (), lambda: True)
        began = self._test.began
        own_seconds = time.monotonic() - began
        seconds = max(_LEAST_SECONDS, _TIMES_OWN_CALL * own_seconds)
        deadline = began + min(own_seconds + seconds, _SHARE_OF_TIMEOUT * self._timeout)
        others = changes_to_try(sizes, f"{self._vary.seed} {test}")
        return search(sizes, possible, others, lambda: time.monotonic() < deadline)

    def _next_change(self) -> Change | None:
        if not self._test.search:
            return None
        try:
            return self._test.search.send(frozenset(self._test.shown))
        except StopIteration:
            return None

    def _call(self, change: Change | None) -> None:
        state = self._test
        state.shown = set()
        state.variation = _UNCHANGED
        self.circumstances = ""
        if change:
            old = state.sizes[change.size]
            state.variation = replace(_UNCHANGED, size=change.size, old=old, new=change.new)
            self.circumstances = f" (with {change})"
            self._monitor.begin_call()
        self._answer(change)

    def on_finding(self, finding: Finding, test: str | None) -> Finding | None:
        state = self._test
        record = finding.record
        if not state.variation.size:
            state.ordinary.add(finding.fingerprint)
            if not is_fault(record):
                return None
            state.faults_unchanged = True
            return with_variation(finding, _UNCHANGED)  # It explains how its test ended.
        is_in_own_kernel = bool(record.device_stack) and not is_in_library_kernel(record)
        if finding.fingerprint in state.ordinary or not (is_fault(record) or is_in_own_kernel):
            return None
        state.shown.add(finding.fingerprint)
        return with_variation(finding, state.variation)
