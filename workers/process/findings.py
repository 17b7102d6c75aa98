"""What only a live process can tell about its findings, and when it has printed too many."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import psutil

from cudasan_batch.workers.frameworks.capabilities import FindsTestsInStacks
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.attempt import Occurrence
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.names import bare_name
from cudasan_batch.workers.model.test import Outcome, Test
from cudasan_batch.workers.python.empty_tensors import allocation_line
from cudasan_batch.workers.python.programs import binary_holds
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.demangle import demangled
from cudasan_batch.workers.sanitizer.follow_on import is_memory_fault
from cudasan_batch.workers.sanitizer.launchers import in_launcher_library
from cudasan_batch.workers.sanitizer.ownership import is_closed_library, shows_source
from cudasan_batch.workers.sanitizer.pytorch import uninitialized_use
from cudasan_batch.workers.sanitizer.rules import is_out_of_memory

from .batch import Batch
from .follower import Session

#: A record from the device weighs as much as this many from the host. Host records are slower to
#: pile up, and a large batch may well leak thousands of buffers.
_DEVICE_RECORD_WEIGHT = 25

#: A defect may follow suppressed records, so they get a minute: 1,700 are printed in a second.
_MAX_SUPPRESSED = 100_000


def may_only_follow(occurrence: Occurrence) -> bool:
    """Tell whether a finding may be a mere consequence of a fault that its process ran past.

    A test that fails for want of a killed kernel's results may leak, assert or misuse a call.
    """
    finding = occurrence.finding
    return bool(finding.after_fault) and not is_memory_fault(finding.record)


def without_consequences(session: Session, *, was_killed: bool) -> list[Occurrence]:
    """Return a process's occurrences. One that may only follow a fault needs its test to pass."""
    passed: set[str | None] = {
        test for test, observed in session.tests.items() if observed.outcome is Outcome.PASSED
    }
    if was_killed:
        passed.discard(next(reversed(session.tests), None))
    elif len(passed) == len(session.tests):
        passed.add(None)
    occurrences = session.occurrences.values()
    return [each for each in occurrences if each.test in passed or not may_only_follow(each)]


def can_be_announced(occurrence: Occurrence, checks: Checks) -> bool:
    """Tell whether a finding is certain enough to be shown before its process has ended."""
    record = occurrence.finding.record
    # Whether these two are findings at all depends on how their test ends.
    if may_only_follow(occurrence) or (occurrence.test and is_out_of_memory(record)):
        return False
    # Without its host stack, only a record with a source line has its final identity.
    return not checks.defers_host_stacks or shows_source(record)


class Annotator:
    """Completes each new occurrence of one process."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tests = list(batch.tests)
        #: The fingerprint of the first fault that the process ran past.
        self.first_fault: str | None = None
        #: They are kept, since the process may have ended by the time that its last record is read.
        self._code_files: set[str] = set()

    def annotate(self, occurrence: Occurrence, body: str | None, group: int) -> None:
        """Add the suspects, readable names, a kernel's library, an allocation and an earlier fault.

        `body` is the test function on the host stack, and `group` is the id of the process group.
        """
        finding = self._with_library(demangled(occurrence.finding), group)
        occurrence.finding = self._with_earlier_fault(_with_allocation_line(finding))
        if body:
            occurrence.suspects = tuple(self._tests_by_body.get(body, ()))

    def add_tests(self, tests: Sequence[Test]) -> None:
        self._tests += tests
        vars(self).pop("_tests_by_body", None)

    @cached_property
    def _tests_by_body(self) -> dict[str | None, list[str]]:
        adapter = framework(self._batch.program.kind)
        assert isinstance(adapter, FindsTestsInStacks), "only such a framework names a body"
        tests = defaultdict(list)
        for test in dict.fromkeys(self._tests):
            tests[adapter.body_of(test)].append(test.name)
        return tests

    def _with_earlier_fault(self, finding: Finding) -> Finding:
        if self.first_fault is None:
            if self._batch.runs_past_faults and is_memory_fault(finding.record):
                self.first_fault = finding.fingerprint
            return finding
        if finding.fingerprint == self.first_fault:
            return finding
        return replace(finding, after_fault=self.first_fault)

    def _with_library(self, finding: Finding, group: int) -> Finding:
        """Name the closed library that holds a race's kernel, since a race has no host stack."""
        record = finding.record
        if record.kind is not Kind.RACE or record.host_stack or shows_source(record):
            return finding
        kernel = record.device_stack[-1].function if record.device_stack else None
        library = self._closed_library_of(kernel, group) if kernel else None
        if not library:
            return finding
        stack = tuple(replace(frame, module=library) for frame in record.device_stack)
        return replace(finding, record=replace(record, device_stack=stack))

    def _closed_library_of(self, kernel: str, group: int) -> str | None:
        """In doubt a kernel is the user's, since a rule may accept the defects of NVIDIA's."""
        name = bare_name(kernel)
        # A C name could be any word in a library, and anyone may compile a kernel of CUB's.
        if "(" not in kernel or in_launcher_library(name):
            return None
        symbol = _start_of_symbol(name)
        self._code_files |= _loaded_code(group)
        closed = set(filter(is_closed_library, self._code_files))
        holders = [path for path in closed if binary_holds(path, symbol)]
        if not holders or any(binary_holds(path, symbol) for path in self._code_files - closed):
            return None
        return min(holders)


def _with_allocation_line(finding: Finding) -> Finding:
    use = uninitialized_use(finding.record)
    if not (use and use.file and use.line):
        return finding
    line = allocation_line(use.file, use.line)
    return replace(finding, record=replace(finding.record, allocation_line=line))


def _start_of_symbol(name: str) -> bytes:
    """Return how the mangled symbol of a C++ function with this name starts."""
    scopes = name.split("::")
    prefix = "_ZN" if len(scopes) > 1 else "_Z"
    return (prefix + "".join(f"{len(scope)}{scope}" for scope in scopes)).encode()


def _loaded_code(root: int) -> set[str]:
    """Return the programs and libraries that the descendants of a process have loaded."""
    try:
        descendants = psutil.Process(root).children(recursive=True)
    except psutil.Error:
        return set()
    files = set()
    for process in descendants:
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{process.pid}/maps").read_bytes().splitlines():
                _, permissions, _, _, _, *path = line.split(maxsplit=5)
                if path and b"x" in permissions:
                    files.add(os.fsdecode(path[0]))
    return files


@dataclass(slots=True)
class _Allowance:
    limit: int
    used: int = 0


class FloodLimit:
    """Tells when a test has printed too many records to be worth waiting for."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        max_suppressed = max(checks.max_records, _MAX_SUPPRESSED)
        self._reported = _Allowance(checks.max_records * _DEVICE_RECORD_WEIGHT)
        self._suppressed = _Allowance(max_suppressed * _DEVICE_RECORD_WEIGHT)
        #: The allowance that each occurrence draws on, by its `id`. Matching rules is slow.
        self._allowances: dict[int, _Allowance] = {}

    def reset(self) -> None:
        self._reported.used = 0
        self._suppressed.used = 0
        self._allowances.clear()

    def is_reached_by(self, occurrence: Occurrence) -> bool:
        """Count one more record of an occurrence, and tell whether that reaches the limit."""
        allowance = self._allowances.get(id(occurrence))
        if allowance is None:
            allowance = self._allowances[id(occurrence)] = self._allowance_for(occurrence)
        allowance.used += _DEVICE_RECORD_WEIGHT if occurrence.finding.record.device_stack else 1
        return allowance.used >= allowance.limit

    def _allowance_for(self, occurrence: Occurrence) -> _Allowance:
        if self._checks.accepts(occurrence.test, occurrence.finding):
            return self._suppressed
        return self._reported
