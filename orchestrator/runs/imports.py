"""Stores existing logs as one run."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from io import BufferedReader
from pathlib import Path
from typing import cast

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.judge.facts import Attempt, AttributedFinding
from cudasan_batch.orchestrator.judge.gate import Tally, concluded
from cudasan_batch.orchestrator.judge.results import judge
from cudasan_batch.orchestrator.settings.rules import Suppressions, expected_in, unused_notes
from cudasan_batch.orchestrator.settings.schema import Settings
from cudasan_batch.queries.store.records import (
    Attribution,
    FindingRow,
    ResultRow,
    RunRow,
    TestId,
    Verdict,
)
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.launches import Launched, Launches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.saved_logs import read_log
from cudasan_batch.workers.process.sessions import Log, Session
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import MAX_LINE_CHARS

from .rows import LaunchRows, finding_row, folded, result_row

#: When logs disagree about a test, the later of these wins: they are not tries of one another.
GRAVITY = [Verdict.SKIPPED, Verdict.NO_CUDA, Verdict.CLEAN, Verdict.UNCHECKED, Verdict.FINDINGS]


def _read(path: Path, secrets: Sequence[str]) -> Log:
    if str(path) == "-":
        return read_log("", cast(BufferedReader, sys.stdin.buffer), secrets)
    try:
        with open(path, "rb") as file:
            return read_log(path.name, file, secrets)
    except OSError as error:
        raise Unreadable(error.strerror) from None


def read_logs(
    paths: Sequence[Path], settings: Settings, warn: Callable[[str], None]
) -> list[tuple[Path, Log]]:
    """All of them, or an error. Only in a directory may some files be no logs."""
    logs: list[tuple[Path, Log]] = []
    secrets = Secrets(os.environ, *settings.environments).values
    for given in dict.fromkeys(paths):
        directory, before = given.is_dir(), len(logs)
        for path in sorted(filter(Path.is_file, given.rglob("*"))) if directory else [given]:
            try:
                logs.append((path, log := _read(path, secrets)))
            except Unreadable as error:
                if not directory:
                    raise UsageError(f"{path}: {error}") from None
                warn(f"skipped {path}: {error}")
                continue
            if log.lines_cut:
                warn(f"{path}: {log.lines_cut} lines were cut at {MAX_LINE_CHARS:,} characters")
        if len(logs) == before:
            raise UsageError(f"{given}: no file in it holds sanitizer output")
    return logs


def _with_ending(observed: Observation) -> Observation:
    """How the log says that a test ended. Its result does not claim to know."""
    if observed.outcome is not Outcome.UNKNOWN:
        return observed
    ended = Outcome.FAILED if observed.ended_early else Outcome.PASSED
    return replace(observed, outcome=Outcome.CRASHED if observed.reason else ended)


def _attempts(session: Session, name: str) -> Iterator[tuple[str, Attempt]]:
    outside, used_cuda = session.outside, Notice.NO_CUDA not in session.notices
    missing = outside.unchecked_reason
    if not session.tests:
        outcome = Outcome.CRASHED if Notice.DIED in session.notices else Outcome.UNKNOWN
        yield name, Attempt(Observation(outcome, fault=outside.fault), None, missing, used_cuda)
    elif outside.fault:
        missing = missing or "a device fault outside any test ended the checks"
    for test, observed in session.tests.items():
        yield test, Attempt(_with_ending(observed), None, missing, used_cuda)
        if observed.fault:
            missing = missing or "it ran after a device fault"


@dataclass
class Imported:
    """The rows of some logs."""

    settings: Settings
    results: dict[TestId, ResultRow] = field(default_factory=dict)
    findings: list[FindingRow] = field(default_factory=list)
    #: Of the sessions that recorded launches. The test is None for what came outside any.
    launches: dict[TestId, Launches] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.suppressions = Suppressions(self.settings.suppress, date.today())

    def add(self, session: Session, name: str, tool: str, suite: str, log: str | None) -> None:
        silenced = [rule.pattern for rule in self.settings.silence]
        # With one test or none, there is no doubt about whose a finding is.
        only = None if len(session.tests) > 1 else next(iter(session.tests), name)
        own: dict[str | None, list[FindingRow]] = defaultdict(list)
        parsed: dict[str | None, dict[str, Finding]] = defaultdict(dict)
        for occurrence in session.occurrences.values():
            finding, test = occurrence.finding, occurrence.test or only
            if not (finding.record.api and any(each.matches(finding) for each in silenced)):
                attribution = Attribution.STREAM if test else Attribution.BATCH
                found = AttributedFinding(finding, occurrence.count, attribution)
                row = replace(finding_row(tool, suite, test, found, self.suppressions), log=log)
                own[test].append(row)
                parsed[test][finding.fingerprint] = finding
        # Leaks print at exit, and a log cannot be run again to find whose they are.
        suspected = any(row.kind == Kind.LEAK and not row.suppressed_by for row in own[None])
        rules = expected_in(self.settings.expect, suite)
        for test, attempt in _attempts(session, name):
            judgement = judge(test, [attempt], own[test], parsed[test], rules, suspected)
            own[test] = judgement.findings
            result = result_row(tool, suite, test, judgement)
            self._merge(replace(result, outcome=Outcome.UNKNOWN, log=log))
        self.findings += (row for rows in own.values() for row in rows)
        observations = [*session.tests.items(), (None if session.tests else name, session.outside)]
        if any(observed.launches for _, observed in observations):
            for owner, observed in observations:
                launches = self.launches.setdefault((tool, suite, owner), {})
                for symbol, each in (observed.launches or {}).items():
                    launches[symbol] = launches.get(symbol, Launched()) + each

    def launch_rows(self) -> LaunchRows:
        rows = LaunchRows()
        unchecked = {id[:2] for id, row in self.results.items() if not row.checked}
        for id, launches in self.launches.items():
            if id in self.results:
                rows.add_test(self.results[id], launches)
            else:
                rows.add_outside(*id[:2], launches, id[:2] not in unchecked)
        return rows

    def _merge(self, row: ResultRow) -> None:
        first = self.results.setdefault(row.id, row)
        first.verdict = max(first.verdict, row.verdict, key=GRAVITY.index)
        first.complete &= row.complete
        first.checked, first.faulted = first.checked and row.checked, first.faulted or row.faulted
        first.ended_early = first.ended_early or row.ended_early
        first.reason = first.reason or row.reason
        first.expected = sorted({*(first.expected or ()), *(row.expected or ())}) or None


def store_logs(
    store: Path,
    logs: list[tuple[Path, Log]],
    run: RunRow,
    settings: Settings,
    suite: str | None,
    tool: str | None,
) -> str:
    """Returns the run's id."""
    writer = RunWriter.create(store, replace(run, source="import"))
    imported, assumed = Imported(settings), False
    for path, log in logs:
        stem = re.sub(r"(?<=.)(\.(log|txt|xml|out))?(\.gz)?$", "", path.name)
        name = "stdin" if str(path) == "-" else stem
        stored = writer.add_log(log.gzipped) if log.gzipped else None
        for session in log.sessions:
            assumed |= not (tool or session.tool)
            imported.add(session, name, tool or session.tool or "memcheck", suite or name, stored)
    results, findings, tally = list(imported.results.values()), folded(imported.findings), Tally()
    writer.add_rows({"results": results, "findings": findings, **imported.launch_rows().take()})
    tally.add(results, findings)
    run = replace(
        writer.run,
        status="finished",
        tools=sorted({row.tool for row in results}),
        planned=len(results),
        coverage=bool(imported.launches),
    )
    remarks = [] if tally.exercised else tally.unexercised(())
    if assumed:
        remarks.append(Note(NoteKind.TOOL_ASSUMED))
    run = run.with_remarks([*remarks, *unused_notes(settings.expect, tally.expected)])
    uses = imported.suppressions.uses(tally.suppressed)
    writer.publish(concluded(run, tally, uses, tally.defects))
    return run.run_id
