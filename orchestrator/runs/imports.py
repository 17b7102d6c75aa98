"""Stores existing logs as one run."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.judge.results import most_severe, settle
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.orchestrator.settings.rules import Suppressions, expected_in, silencing_rules
from cudasan_batch.orchestrator.settings.schema import Settings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow, TestId
from cudasan_batch.queries.store.writer import RunWriter, utc_now
from cudasan_batch.workers.model.attempt import Attempt, Observation, ProcessInfo
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.launches import Launched, Launches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.follower import Session
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.notices import Notice

from .ci_run import current_ci_run
from .comparison import History
from .conclusion import RunFacts, conclude, gate_rules, stated_silences
from .log_files import LogFiles
from .provenance import repository_root, with_provenance
from .rows import LaunchRows, as_printed, finding_row, folded, result_row

_log = logging.getLogger(__name__)


def _with_ending(observed: Observation) -> Observation:
    """Give a test the outcome that its log suggests, so that it can be settled like any other."""
    if observed.outcome is not Outcome.UNKNOWN:
        return observed
    if observed.ended_early:
        return replace(observed, outcome=Outcome.FAILED)
    return replace(observed, outcome=Outcome.CRASHED if observed.reason else Outcome.PASSED)


def _attempts(session: Session, name: str) -> Iterator[tuple[str, Attempt]]:
    """Yield the try that a session shows of each test. Without tests, it is one try of `name`."""
    outside = session.outside
    process = ProcessInfo(used_cuda=Notice.NO_CUDA not in session.notices)
    missing = outside.unchecked_reason
    if not session.tests:
        outcome = Outcome.CRASHED if Notice.DIED in session.notices else Outcome.UNKNOWN
        yield name, Attempt(Observation(outcome, fault=outside.fault), process, missing)
    elif outside.fault:
        missing = missing or "a device fault outside any test ended the checks"
    for test, observed in session.tests.items():
        yield test, Attempt(_with_ending(observed), process, missing)
        if observed.fault:
            missing = missing or "it ran after a device fault"


class Imported:
    """Turns some logs into rows. A session is one run of the sanitizer within a log."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._silenced = silencing_rules(settings, settings.silence_presets)
        self.suppressions = Suppressions(settings.suppress, date.today())
        #: Each test's result in each session.
        self._results: dict[TestId, list[ResultRow]] = defaultdict(list)
        self.findings: list[FindingRow] = []
        #: The launches in the sessions that recorded any. The test is None for those outside any.
        self.launches: dict[TestId, Launches] = {}

    @property
    def results(self) -> dict[TestId, ResultRow]:
        return {id: most_severe(rows) for id, rows in self._results.items()}

    def add(self, session: Session, name: str, tool: str, suite: str, log: str | None) -> None:
        checks = Checks(
            tool, silenced=self._silenced, expected=expected_in(self._settings.expect, suite)
        )
        # With one test or none, there is no doubt about whose a finding is.
        names = list(session.tests) or [name]
        only_test = names[0] if len(names) == 1 else None
        findings: dict[str | None, list[FindingRow]] = defaultdict(list)
        for occurrence in session.occurrences.values():
            if not checks.silences(occurrence.finding):
                test = occurrence.test or only_test
                row = finding_row(
                    tool, suite, test, as_printed(occurrence, test), self.suppressions
                )
                findings[test].append(replace(row, log=log))

        # Leaks print at exit, and a log cannot be run again to find whose they are.
        suspected = any(row.kind == Kind.LEAK and not row.suppressed_by for row in findings[None])
        for test, attempt in _attempts(session, name):
            result = settle(test, [attempt], findings[test], checks.expected, suspected=suspected)
            findings[test] = list(result.findings)
            # How a test ended is its own job's business. An import only says what was checked.
            stored = result_row(tool, suite, test, result)
            stored = replace(stored, outcome=Outcome.UNKNOWN, fails_run=False, log=log)
            stored.own_failure = stored.own_failure and not stored.checked
            self._results[stored.id].append(stored)
        self.findings += (row for rows in findings.values() for row in rows)
        self._add_launches(session, name, tool, suite)

    def _add_launches(self, session: Session, name: str, tool: str, suite: str) -> None:
        observations: dict[str | None, Observation] = {}
        observations.update(session.tests.items())
        observations[None if session.tests else name] = session.outside
        if not any(observed.launches for observed in observations.values()):
            return
        for test, observed in observations.items():
            launches = self.launches.setdefault((tool, suite, test), {})
            for symbol, launched in (observed.launches or {}).items():
                launches[symbol] = launches.get(symbol, Launched()) + launched

    def launch_rows(self) -> LaunchRows:
        rows = LaunchRows()
        results = self.results
        unchecked = {(row.tool, row.suite) for row in results.values() if not row.checked}
        for (tool, suite, test), launches in self.launches.items():
            if test is None:
                rows.add_outside(tool, suite, launches, checked=(tool, suite) not in unchecked)
            else:
                rows.add_test(results[tool, suite, test], launches)
        return rows


def _placed_in_history(run: RunRow, git: Git) -> RunRow:
    """Add what git knows of the stated commit. No commit or branch is taken from the checkout."""
    commit = git.commit(run.git_commit or "HEAD")
    if not commit:
        return run
    flags = SweepRequest(commit=commit.id, branch=run.git_branch)
    as_a_sweep = with_provenance(run, git, flags, run.main_branches or ())
    if run.git_commit:
        return replace(as_a_sweep, git_branch=run.git_branch)
    if not run.git_branch and as_a_sweep.on_main is False:
        # The logs may be this checkout's, so they must not pass for those of a main branch.
        return replace(run, on_main=False)
    return run


def first_row(
    settings: Settings,
    *,
    label: str | None,
    commit: str | None,
    branch: str | None,
    fail_on: str | None,
) -> RunRow:
    """Return the row with which an import begins. A flag that is None is left to the settings."""
    root = repository_root(os.getcwd())
    run = RunRow(
        started_at=utc_now(),
        source="import",
        ci_run=current_ci_run(),
        label=label or settings.label,
        git_commit=commit,
        git_branch=branch,
        main_branches=list(settings.main_branches) or None,
        root=root,
        silenced=stated_silences(settings),
        gate=gate_rules(settings, fail_on or settings.fail_on),
    )
    return _placed_in_history(run, Git(root))


def store_logs(
    store: Path,
    files: LogFiles,
    run: RunRow,
    settings: Settings,
    suite: str | None,
    tool: str | None,
) -> RunRow:
    """Store the logs as one run, and return that run with its verdict."""
    writer = RunWriter.create(store, run, Secrets(os.environ, *settings.environments))
    imported = Imported(settings)
    notes = []
    for name, log in files.logs:
        stored_log = writer.add_log(log.gzipped) if log.gzipped else None
        for session in log.sessions:
            known_tool = tool or session.tool
            if not known_tool:
                notes = [Note(NoteKind.TOOL_ASSUMED)]
            imported.add(session, name, known_tool or "memcheck", suite or name, stored_log)

    results = list(imported.results.values())
    findings = folded(imported.findings)
    writer.add_rows({"results": results, "findings": findings, **imported.launch_rows().take()})
    tally = Tally()
    tally.add(results, findings)

    run = replace(
        writer.run,
        tools=sorted({row.tool for row in results}),
        planned=len(results),
        coverage=bool(imported.launches),
    )
    facts = RunFacts(
        tally=tally,
        notes=[*files.problems, *notes],
        suppressions=imported.suppressions.uses({}),
        expectations=settings.expect,
        # It is enough that one of the logs shows a use of the GPU.
        may_be_idle=tally.suites if tally.exercised or settings.allow_unexercised else (),
        expects_every_suite=files.whole_directories and not suite,
    )
    open_store = partial(Store, store, _log.warning, refresh=False)
    history = History(earlier_runs=open_store, with_this_run=open_store)
    run = conclude(run, facts, history)
    writer.publish(run)
    return run
