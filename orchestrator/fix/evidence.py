"""One sweep of a defect's tests, and why it may fall short of proving that the defect is gone."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.execute.placement import Placement
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.runs.stopping import Stop
from cudasan_batch.orchestrator.runs.sweep import Sweep, begin_run
from cudasan_batch.queries.history.launches import DefectKernel, KernelChecks
from cudasan_batch.queries.read import runs
from cudasan_batch.queries.read.reruns import findings_of
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow, Verdict
from cudasan_batch.workers.model.attempt import Condition
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.secrets import URL_PASSWORD, MissingSecret
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.python.programs import is_python
from cudasan_batch.workers.sanitizer.checks import SMALL_PADDING
from cudasan_batch.workers.suites.listing import UNLISTED

from .request import (
    DefectSettings,
    kernel_of,
    libraries_without_pool,
    recorded_options,
    recorded_without_pool,
    with_switches,
)

_WITHOUT_GPU_WORK = {Verdict.SKIPPED: "was skipped", Verdict.NO_CUDA: "made no CUDA call"}


@dataclass(frozen=True)
class Sighting:
    """The first record of the defect, and what was running when it came."""

    finding: Finding
    test: str | None
    work: Work


@dataclass
class Evidence:
    """What one sweep showed. After a sighting, it holds nothing else but the work."""

    request: DefectSettings
    sighting: Sighting | None = None
    work: list[Work] = field(default_factory=list)
    results: list[ResultRow] = field(default_factory=list)
    findings: list[FindingRow] = field(default_factory=list)
    #: Why the sweep did not start, or did not finish.
    problems: list[str] = field(default_factory=list)
    #: A sentence for each test that did not launch the defect's kernel, if the sanitizer tells.
    missing_launches: list[str] = field(default_factory=list)
    #: Whether the defect has a kernel, and the sanitizer cannot tell if that was launched.
    launches_unknown: bool = False

    def results_of(self, test: str | None) -> list[ResultRow]:
        """A suite that the user named may have another name than the defect's, and still counts."""
        rows = [row for row in self.results if test is None or row.test == test]
        return [row for row in rows if row.suite == self.request.defect.first.suite] or rows

    @property
    def foreign_path(self) -> str | None:
        """A path by which another checkout was tested, as in a build directory that was copied."""
        for work in self.work:
            argv = work.program.argv
            # Any checkout's interpreter will do.
            tested = argv[1:] if is_python(argv) else argv
            for word in (*tested, work.program.cwd):
                if self.request.checkout.leads_elsewhere(word):
                    return word
        return None

    @property
    def missing_secrets(self) -> list[str]:
        """The variables that are not set, and that are in the name of a test which is missing."""
        missing_tests = [test for test in self.request.tests if not self.results_of(test)]
        names = self.request.secrets.missing_from(missing_tests)
        return [name for name in names if name != URL_PASSWORD]  # A listing brings that itself.

    @property
    def lacks_the_tests(self) -> bool:
        """Whether the suite was listed in full, and has none of the defect's tests."""
        if self.sighting or self.problems or self.missing_secrets or self.results_of(UNLISTED):
            return False
        if any(row.outcome == Outcome.NOT_RUN for row in self.results):
            return False
        return not any(self.results_of(test) for test in self.request.tests)

    @property
    def is_worth_repeating(self) -> bool:
        timed_out = any(row.outcome == Outcome.TIMEOUT for row in self.results)
        return bool(self.work) and not self.foreign_path and not timed_out


def _sweep(
    request: DefectSettings,
    placement: Placement,
    store: Path,
    listener: events.Listener,
    stop: threading.Event,
) -> RunRow:
    with closing(begin_run(store, request)) as writer:
        Sweep(writer, request, placement, listener, Stop(None, stop)).run()
    return writer.run


def gather_evidence(request: DefectSettings, placement: Placement) -> Evidence:
    """Sweep the defect's tests until it shows. Raises KeyboardInterrupt if the user stops that.

    The sweep has a store of its own, so the user's history never learns of it.
    """
    evidence = Evidence(request)
    if kernel_of(request.defect.first) and placement.sanitizer:
        evidence.launches_unknown = not placement.sanitizer.dumps_launches
    fingerprint = request.defect.first.fingerprint
    stop = threading.Event()

    def listen(event: events.Event) -> None:
        if isinstance(event, events.BatchStarted) and event.work not in evidence.work:
            evidence.work.append(event.work)
        # This event comes before any rule of the settings can excuse the finding.
        if isinstance(event, events.FindingSeen) and not evidence.sighting:
            occurrence = event.occurrence
            if occurrence.finding.fingerprint == fingerprint:
                test = occurrence.in_test or next(iter(occurrence.suspects), None)
                evidence.sighting = Sighting(occurrence.finding, test, event.work)
                stop.set()

    with tempfile.TemporaryDirectory(prefix="cudasan-verify-") as scratch:
        try:
            run = _sweep(request, placement, Path(scratch), listen, stop)
        except NotFound as error:
            evidence.problems = [str(error)]
            return evidence
        if evidence.sighting:
            return evidence
        if run.exit_code == Exit.INTERRUPTED:
            raise KeyboardInterrupt
        _add_stored_rows(evidence, Store(Path(scratch), lambda _: None), run)
    return evidence


def _add_stored_rows(evidence: Evidence, store: Store, run: RunRow) -> None:
    evidence.results = runs.results(store, run.run_id)
    evidence.findings = findings_of(store, run.run_id)
    if run.status != "finished":
        evidence.problems = [note.sentence for note in run.problem_notes]
    evidence.missing_launches = list(_missing_launches(evidence, store, run))
    # A finding may get its final fingerprint only after it was printed, as with its host stack.
    for row in evidence.findings:
        if row.fingerprint == evidence.request.defect.first.fingerprint:
            work = next(each for each in evidence.work if each.suite == row.suite)
            evidence.sighting = Sighting(row.finding, row.test, work)
            break


def _missing_launches(evidence: Evidence, store: Store, run: RunRow) -> Iterator[str]:
    first = evidence.request.defect.first
    name = kernel_of(first)
    if not name:
        return
    run = replace(run, coverage=True)  # It has no coverage, but its tries record their launches.
    checks = KernelChecks(store, [row.test_key for row in evidence.results])
    for test in evidence.request.tests:
        rows = evidence.results_of(test)
        if not rows:
            continue
        kernel = DefectKernel(
            name=name,
            certain=bool(first.kernel),
            tool=rows[0].tool,
            suite=rows[0].suite,
            test_key=rows[0].test_key if test else None,
        )
        if not checks.was_checked(kernel, run):
            yield f"{test or kernel.suite} ran, but {name} was not launched and checked"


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
    """A variable or an argument in today's settings wins over the sweep's switch for a pool."""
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
    """A defect gets another fingerprint when its function is renamed."""
    defect = evidence.request.defect
    for row in evidence.findings:
        if row.kind == defect.first.kind and row.fingerprint not in defect.known_fingerprints:
            where = row.function or "an unknown place"
            yield f"there is a new {row.kind} in {where}, which may be this one under another name"
