"""Logs as results, without a store."""

import io

from cudasan_batch.orchestrator.judge.results import BY_SEVERITY
from cudasan_batch.orchestrator.runs.imports import Imported
from cudasan_batch.orchestrator.settings.schema import Settings
from cudasan_batch.workers.model.names import base_name
from cudasan_batch.workers.process.saved_logs import read_log


def sessions(content, name=""):
    data = content.encode() if isinstance(content, str) else content
    return read_log(name, io.BufferedReader(io.BytesIO(data))).sessions


def occurrences(content):
    return [each for session in sessions(content) for each in session.occurrences.values()]


def findings(content):
    return [each.finding for each in occurrences(content)]


def places(content):
    return {(f.record.kind, f.file and base_name(f.file), f.line) for f in findings(content)}


def results(content):
    imported = Imported(Settings(silence_presets=()))
    for session in sessions(content):
        imported.add(session, "log", "memcheck", "suite", None)
    return list(imported.results.values())


def verdict(content):
    return max((row.verdict for row in results(content)), key=BY_SEVERITY.index)


def prefixed(*lines):
    return "".join(f"========= {line}\n" for line in lines)
