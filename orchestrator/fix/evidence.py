"""Sweeps a defect's tests once, and gathers what that sweep showed."""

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
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.secrets import URL_PASSWORD
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.python.programs import is_python
from cudasan_batch.workers.suites.listing import UNLISTED

from .request import (
    DefectSettings,
    kernel_of,
)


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
        """Return the results of one test, or with None of all. Those of the defect's suite win.

        A suite that the user named may have another name than the defect's, and still counts.
        """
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
