"""Stores existing logs as one run."""

import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import cast

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.judge.facts import AttributedFinding
from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.judge.results import most_severe, settle
from cudasan_batch.orchestrator.settings.rules import Suppressions, expected_in, silencing_rules
from cudasan_batch.orchestrator.settings.schema import Settings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import Attribution, FindingRow, ResultRow, RunRow, TestId
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.attempt import Attempt, Observation, ProcessInfo
from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.launches import Launched, Launches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.follower import Session
from cudasan_batch.workers.process.saved_logs import read_log
from cudasan_batch.workers.process.sessions import Log
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import MAX_LINE_CHARS

from .comparison import History
from .conclusion import RunFacts, conclude
from .rows import LaunchRows, finding_row, folded, result_row

_log = logging.getLogger(__name__)

_STDIN = Path("-")

#: The endings of a log's file name. A name that is nothing but an ending keeps it.
_LOG_ENDINGS = re.compile(r"(?<=.)(\.(log|txt|xml|out))?(\.gz)?$")


def _read(path: Path, secrets: Sequence[str]) -> Log:
    if path == _STDIN:
        return read_log("", cast(BufferedReader, sys.stdin.buffer), secrets)
    try:
        with open(path, "rb") as file:
            return read_log(path.name, file, secrets)
    except OSError as error:
        raise Unreadable(error.strerror) from None


def read_logs(
    paths: Sequence[Path], settings: Settings, warn: Callable[[str], None]
) -> list[tuple[Path, Log]]:
    """Read every log, or raise UsageError. Only a directory may also hold other files."""
    secrets = Secrets(os.environ, *settings.environments).values
    logs: list[tuple[Path, Log]] = []
    for given in dict.fromkeys(paths):
        count_before = len(logs)
        for path, log in _logs_at(given, secrets, warn):
            if log.lines_cut:
                warn(f"{path}: {log.lines_cut} lines were cut at {MAX_LINE_CHARS:,} characters")
            logs.append((path, log))
        if len(logs) == count_before:
            raise UsageError(f"{given}: no file in it holds sanitizer output")
    return logs


def _logs_at(
    given: Path, secrets: Sequence[str], warn: Callable[[str], None]
) -> Iterator[tuple[Path, Log]]:
    if not given.is_dir():
        try:
            yield given, _read(given, secrets)
        except Unreadable as error:
            raise UsageError(f"{given}: {error}") from None
        return
    for path in sorted(filter(Path.is_file, given.rglob("*"))):
        try:
            yield path, _read(path, secrets)
        except Unreadable as error:
            warn(f"skipped {path}: {error}")


def _name_of(path: Path) -> str:
    """Return the name that a log gives to its suite, and to its test if it names none."""
    return "stdin" if path == _STDIN else _LOG_ENDINGS.sub("", path.name)


def _with_ending(observed: Observation) -> Observation:
    """Give a test the outcome that its log suggests, so that it can be settled like any other."""
    if observed.outcome is not Outcome.UNKNOWN:
        return observed
    if observed.reason:
        return replace(observed, outcome=Outcome.CRASHED)
    return replace(observed, outcome=Outcome.FAILED if observed.ended_early else Outcome.PASSED)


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
    """Turns the sessions of some logs into rows."""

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
        only_test = None if len(session.tests) > 1 else next(iter(session.tests), name)
        findings: dict[str | None, list[FindingRow]] = defaultdict(list)
        for occurrence in session.occurrences.values():
            if not checks.silences(occurrence.finding):
                test = occurrence.test or only_test
                attribution = Attribution.STREAM if test else Attribution.BATCH
                found = AttributedFinding(occurrence.finding, occurrence.count, attribution)
                row = finding_row(tool, suite, test, found, self.suppressions)
                findings[test].append(replace(row, log=log))

        # Leaks print at exit, and a log cannot be run again to find whose they are.
        suspected = any(row.kind == Kind.LEAK and not row.suppressed_by for row in findings[None])
        for test, attempt in _attempts(session, name):
            result = settle(test, [attempt], findings[test], checks.expected, suspected=suspected)
            findings[test] = list(result.findings)
            # How a test ended is its own job's business. An import only says what was checked.
            stored = result_row(tool, suite, test, result)
            stored = replace(stored, outcome=Outcome.UNKNOWN, fails_run=False, log=log)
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


def store_logs(
    store: Path,
    logs: list[tuple[Path, Log]],
    run: RunRow,
    settings: Settings,
    suite: str | None,
    tool: str | None,
) -> str:
    """Store the logs as one run, and return its id."""
    writer = RunWriter.create(store, replace(run, source="import"))
    imported = Imported(settings)
    notes = []
    for path, log in logs:
        name = _name_of(path)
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
        notes=notes,
        suppressions=imported.suppressions.uses({}),
        expectations=settings.expect,
        # It is enough that one of the logs shows a use of the GPU.
        may_be_idle=tally.suites if tally.exercised else (),
    )
    open_store = partial(Store, store, _log.warning, refresh=False)
    history = History(earlier_runs=open_store, with_this_run=open_store)
    writer.publish(conclude(run, facts, history))
    return run.run_id
