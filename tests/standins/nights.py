"""Runs written straight to a store."""

from dataclasses import replace
from datetime import datetime

from cudasan_batch.orchestrator.judge.gate import Tally, concluded
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow
from cudasan_batch.queries.store.writer import RunWriter, utc_now
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.note import Note, NoteKind

PLACE = {"tool": "memcheck", "suite": "unit"}
ENDINGS = {
    "clean": ("passed", "clean", True),
    "failed": ("failed", "clean", True),
    "timeout": ("timeout", "unchecked", False),
    "skipped": ("skipped", "skipped", True),
    "xfail": ("passed", "clean", True),
    "flaky": ("passed", "clean", True),
}


def result(test, ending="clean", **columns):
    """Other than those in ENDINGS, it has findings: with ! a fault too, and with ? a time-out."""
    outcome, verdict, complete = ENDINGS.get(ending, ("passed", "findings", "!" not in ending))
    if "?" in ending:
        outcome, complete = "timeout", False
    usual = {
        "outcome": outcome,
        "verdict": verdict,
        "complete": complete,
        "reason": "another try: crashed" if ending == "flaky" else None if complete else ending,
        "checked": outcome != "timeout",
        "faulted": "!" in ending,
        "flaky": ending == "flaky",
        "ended_early": ending in ("failed", "xfail"),
    }
    row = ResultRow(**{**PLACE, "test": test, **usual, **columns})
    row.conclusive = row.complete and not row.ended_early and row.verdict in ("clean", "findings")
    row.fails_run = row.outcome == "failed" and not row.faulted
    return row


def finding(test, spec, **columns):
    """`spec` is FINGERPRINT[@LINE], with a leading - if it is suppressed."""
    fingerprint, _, line = spec.lstrip("-").partition("@")
    frame = {"function": f"kernel_{fingerprint}", "file": "/repo/src/a.cu", "line": int(line or 1)}
    usual = {
        "test": test,
        "fingerprint": fingerprint,
        "fingerprint_version": 2,
        "kind": "invalid-access",
        "severity": "error",
        "message": "Invalid __global__ write of size 4 bytes",
        "kernel": frame["function"],
        "attribution": "confirmed" if test else "batch",
        "suppressed_by": "a rule" if spec.startswith("-") else None,
        "device_stack": [Frame(**frame)],
    }
    return FindingRow(**{**PLACE, **frame, **usual, **columns})


def begin(store, started_at=None, **run):
    started = datetime.fromisoformat(started_at) if started_at else utc_now()
    usual = {"source": "sweep", "tools": ["memcheck"], "root": "/repo", "started_at": started}
    row = from_plain(RunRow, {**usual, **run})
    problems = [Note(NoteKind.STOPPED, detail=each) for each in row.problems or ()]
    notes = [Note(NoteKind.GPU_INCIDENT, detail=each) for each in row.notes or ()]
    return RunWriter.create(store, row.with_remarks([*problems, *notes]))


def finish(writer, **run):
    writer.publish(replace(writer.run, status="finished", **run))


def night(store, tests, gpu="H100", **run):
    """`tests` maps a name, or None for the batch, to an ending or to its findings' specs."""
    results, findings, tally = [], [], Tally()
    for test, what in tests.items():
        if what not in ENDINGS:
            findings += [finding(test, spec) for spec in what.strip("!?").split()]
        if test:
            platform = {"gpu_name": gpu, "sanitizer_version": "2025.3.1", "duration_s": len(test)}
            results.append(result(test, what, **platform))
    tally.add(results, findings)
    writer = begin(store, **run)
    writer.add(results, findings)
    ended = concluded(writer.run, tally, [], tally.defects)
    writer.publish(replace(ended, status="finished", suppressions=writer.run.suppressions))
    return writer.run.run_id
