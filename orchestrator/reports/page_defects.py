"""The defects of a run, as the page's script reads them."""

from collections.abc import Sequence

from cudasan_batch.orchestrator.runs.command_line import short_command
from cudasan_batch.queries.history.changes import Change
from cudasan_batch.queries.read.runs import RunDefect
from cudasan_batch.queries.store.records import FindingRow, RunRow
from cudasan_batch.workers.model.finding import Frame

from .follow_ups import FollowUp, FollowUps
from .formatting import Located, place, printable
from .overview import Overview
from .page_texts import Json, Texts
from .sites import by_last_run, sites_of
from .sources import source_of
from .stacks import folded, own_frames, own_place, short_place

#: Later defects are listed without source, stacks or record, so that the page stays small.
DETAILED = 2000
_LINES_QUOTED = 10


def _source(where: Located, label: str | None, run: RunRow, texts: Texts) -> Json:
    excerpt = source_of(where, run)
    return {
        "place": printable(place(where, run.root)),
        "label": label,
        "line": where.line,
        "lines": [(number, texts.add(text)) for number, text in excerpt.lines],
        "notice": excerpt.notice,
    }


def _sources(rows: Sequence[FindingRow], change: Change, run: RunRow, texts: Texts) -> list[Json]:
    quoted = [
        _source(row, "new line" if row.line in change.new_lines else None, run, texts)
        for row in rows[:_LINES_QUOTED]
        if row.file
    ]
    own = own_place(rows[0])
    if own and (own.file, own.line) != (rows[0].file, rows[0].line):
        quoted.append(_source(own, "called from", run, texts))
    return quoted


def _stack(stack: Sequence[Frame], root: str | None, texts: Texts) -> list[Json]:
    own = set(own_frames(stack))
    return [
        {
            "folded": fold,
            "own": [index for index, frame in enumerate(frames) if frame in own],
            "frames": [texts.add(short_place(frame, root)) for frame in frames],
        }
        for fold, frames in folded(stack)
    ]


def _detail(rows: Sequence[FindingRow], change: Change, run: RunRow, texts: Texts) -> Json:
    first = rows[0]
    return {
        "message": printable(first.message),
        "command": printable(short_command(first.command, run.root, first.kind) or ""),
        "formerly": first.fingerprint_v1,
        "test": printable(first.test or ""),
        "sources": _sources(rows, change, run, texts),
        "device": _stack(first.device_stack, run.root, texts),
        "host": _stack(first.host_stack, run.root, texts),
        "record": [texts.add(line) for line in (first.raw or "").splitlines()],
        "log": first.log and printable(first.log),
    }


def _heading(change: Change, where: Located, root: str | None) -> Json:
    return {
        "fingerprint": change.fingerprint,
        "status": change.status,
        "tool": change.tool,
        "kind": change.kind,
        "severity": change.severity,
        "place": printable(place(where, root)),
        "first": change.first_run,
        "last": change.last_run,
        "reason": change.reason and printable(change.reason),
        "newLines": list(change.new_lines),
        "group": "unseen",
        "suppressedBy": "a rule, when it was last seen" * change.suppressed,
    }


def _seen(defect: RunDefect, overview: Overview) -> Json:
    seen: Json = {
        "group": "new" if overview.is_new(defect) else "known",
        "message": printable(defect.message),
        "suppressedBy": printable(defect.suppressed_by or ""),
        "library": printable(defect.nvidia_library or ""),
        "occurrences": defect.occurrences,
        "lines": list(defect.lines),
        "tests": [printable(test) for test in defect.tests],
        "suites": [printable(suite) for suite in defect.suites],
    }
    if defect.suppressed_by:
        return seen | {"group": "suppressed", "status": "suppressed"}
    return seen | {"group": "nvidia"} if defect.nvidia_library else seen


def _follow_up(known: FollowUp) -> Json:
    texts = {"owner": known.owner, "issue": known.issue, "broughtBy": known.commit}
    return {name: printable(text) for name, text in texts.items() if text}


def defects(overview: Overview, follow_ups: FollowUps, texts: Texts) -> list[Json]:
    """Those that the run saw, and then those that it did not."""
    changes = {change.fingerprint: change for change in overview.changes}
    seen = {defect.fingerprint: defect for defect in overview.new_first}
    listed = [*(changes[fingerprint] for fingerprint in seen), *overview.no_longer_seen]
    sites = sites_of(overview.store, listed[:DETAILED])
    known: dict[str, FollowUp] = {}
    for run_id, wanted in by_last_run(listed).items():
        known |= follow_ups.of(wanted, run_id)
    runs = {run.run_id: run for run in overview.store.runs}
    entries = []
    for change in listed:
        defect, rows = seen.get(change.fingerprint), sites.get(change.fingerprint)
        run = runs.get(change.last_run, overview.run)
        entry = _heading(change, rows[0] if rows else defect or change, run.root)
        entry |= _follow_up(known[change.fingerprint])
        if defect:
            entry |= _seen(defect, overview)
        if rows:
            entry |= _detail(rows, change, run, texts)
        entries.append(entry)
    return entries
