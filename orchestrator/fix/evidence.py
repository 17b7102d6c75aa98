"""One try at a defect's tests, and what it proves."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.execute.target import Placement
from cudasan_batch.orchestrator.judge.facts import AttributedFinding
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.reports.formatting import place
from cudasan_batch.orchestrator.runs.command_line import CommandLine
from cudasan_batch.orchestrator.runs.rows import finding_row
from cudasan_batch.orchestrator.runs.stopping import Stop
from cudasan_batch.orchestrator.runs.sweep import Sweep, begin_run
from cudasan_batch.orchestrator.settings.request import POOLS_OFF, Request
from cudasan_batch.queries.history.launches import DefectKernel, KernelChecks
from cudasan_batch.queries.read import runs
from cudasan_batch.queries.read.reruns import SuiteFindings, findings_of
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import Attribution, FindingRow, ResultRow, RunRow, Verdict
from cudasan_batch.workers.frameworks.arguments import is_python
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.suites.listing import UNLISTED

from .checkout import Checkout

_IDLE = {Verdict.SKIPPED: "was skipped", Verdict.NO_CUDA: "made no CUDA call"}


def _names(row: FindingRow) -> set[str]:
    return {row.fingerprint, row.fingerprint_v1 or row.fingerprint}


@dataclass
class Try:
    """It is a sweep into a store of its own, so the user's history never learns of it."""

    seen: SuiteFindings
    checkout: Checkout
    #: Each must be checked in full. None stands for every test of the suite.
    tests: Sequence[str | None]
    #: Why this GPU can show the defect, but not that it is gone.
    other_gpu: str | None = None
    #: The first record of the defect, and what was running then.
    shown: tuple[FindingRow, Work] | None = None
    work: list[Work] = field(default_factory=list)
    results: list[ResultRow] = field(default_factory=list)
    findings: list[FindingRow] = field(default_factory=list)
    problems: Sequence[str] = ()
    #: With coverage, what says that the defect's kernel was not launched.
    unlaunched: Sequence[str] = ()

    def run(self, request: Request, target: Placement) -> None:
        """It ends as soon as the defect shows. Raises NotFound."""
        enough, sought = threading.Event(), {row.fingerprint for row in self.seen.findings}

        def listen(event: events.Event) -> None:
            if isinstance(event, events.BatchStarted) and event.work not in self.work:
                self.work.append(event.work)
            # These come before any rule of the settings excuses them.
            if isinstance(event, events.FindingSeen) and not self.shown:
                work, occurrence = event.work, event.occurrence
                found = AttributedFinding(occurrence.finding, 1, Attribution.STREAM)
                test = occurrence.in_test or next(iter(occurrence.suspects), None)
                row = finding_row(work.tool, work.suite, test, found, request.suppressions)
                if sought & _names(row):
                    self.shown = row, work
                    enough.set()

        with tempfile.TemporaryDirectory(prefix="cudasan-verify-") as scratch:
            with closing(begin_run(Path(scratch), request)) as writer:
                code = Sweep(writer, request, target, listen, Stop(None, enough)).run()
            if self.shown:
                return
            if code is Exit.INTERRUPTED:
                raise KeyboardInterrupt
            store, run = Store(Path(scratch), lambda _: None), writer.run
            self.results = runs.results(store, run.run_id)
            self.findings = findings_of(store, run.run_id)
            self.problems = () if run.status == "finished" else run.problems or ()
            self.unlaunched = list(self._without_its_kernel(store, run))
        for row in self.findings:
            if sought & _names(row):
                self.shown = row, next(each for each in self.work if each.suite == row.suite)

    def _without_its_kernel(self, store: Store, run: RunRow) -> Iterator[str]:
        first = self.seen.findings[0]
        if not (name := first.kernel or (first.function if first.kind == Kind.RACE else None)):
            return
        checks = KernelChecks(store, [row.test_key for row in self.results])
        for test in self.tests:
            for row in self._results_of(test)[:1]:
                where = row.tool, row.suite, row.test_key if test else None
                if not checks.was_checked(DefectKernel(name, bool(first.kernel), *where), run):
                    yield f"{test or row.suite} ran, but {name} was not launched and checked"

    @property
    def elsewhere(self) -> str | None:
        """A path by which another checkout was tested, as in a build directory that was copied."""
        for program in (each.program for each in self.work):
            for word in (*program.argv[is_python(program.argv) :], program.cwd):
                if self.checkout.leads_elsewhere(word):
                    return word
        return None

    def _results_of(self, test: str | None) -> list[ResultRow]:
        rows = [row for row in self.results if test in (None, row.test)]
        return [row for row in rows if row.suite == self.seen.findings[0].suite] or rows

    @property
    def lacks_its_tests(self) -> bool:
        """Whether the suite was listed in full, and has none of them."""
        blind = self.problems or any(row.outcome == Outcome.NOT_RUN for row in self.results)
        return not (self.shown or blind or any(map(self._results_of, self.tests)))

    @property
    def worth_repeating(self) -> bool:
        timed_out = any(row.outcome == Outcome.TIMEOUT for row in self.results)
        return bool(self.work) and not (self.elsewhere or timed_out)

    def doubts(self) -> Iterator[str]:
        """Why the defect may be there although it did not show."""
        if path := self.elsewhere:
            yield f"the tests use {path}, outside {self.checkout.root}: build them here"
            return
        unlisted = [f"{r.suite} cannot be listed: {r.reason}" for r in self._results_of(UNLISTED)]
        yield from self.problems or unlisted or list(self._shortfalls()) or self.unlaunched
        yield from filter(None, [self.other_gpu])
        yield from self._pools_kept()
        yield from self._namesakes()

    def _shortfalls(self) -> Iterator[str]:
        for test in self.tests:
            rows = self._results_of(test)
            if test is None and any(row.verdict not in _IDLE for row in rows):
                rows = [row for row in rows if row.verdict not in _IDLE or row.ended_early]
            if not rows:
                suite = self.seen.findings[0].suite
                yield f"{suite} has no test {test}" if test else f"{suite} has no tests"
            yield from (f"{row.test} {why}" for row in rows if (why := _shortfall(row)))

    def _pools_kept(self) -> Iterator[str]:
        then = CommandLine.parse(self.seen.findings[0].command)
        for name in sorted(POOLS_OFF.keys() & then.env.keys()) if then else ():
            off = POOLS_OFF[name], then and then.env[name]
            if any(each.program.env.get(name) not in off for each in self.work):
                yield f"a pool allocator may now hide it, since {name} is not set as it was"

    def _namesakes(self) -> Iterator[str]:
        """A defect gets another fingerprint when its function is renamed."""
        kind = self.seen.findings[0].kind
        for row in self.findings:
            if row.kind == kind and self.seen.alongside.isdisjoint(_names(row)):
                where = place(row, self.checkout.root)
                yield f"there is a new {kind} in {where}, which may be this one under another name"


def _shortfall(row: ResultRow) -> str | None:
    """Why a result is no evidence that its test got as far as when it showed the defect."""
    reason = f": {row.reason}" if row.reason else ""
    if not row.was_checked:
        return f"was not checked{reason}"
    if row.faulted:
        return f"ran into another device fault{reason}"
    if not row.complete:
        return f"was not checked in full{reason}"
    if row.verdict in _IDLE:
        return _IDLE[row.verdict] + reason
    return "failed, and may not have got as far as the defect" if row.ended_early else None
