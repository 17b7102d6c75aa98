"""The defects in the page's data, which defects.js lists and defect.js shows."""

from collections.abc import Mapping, Sequence

from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.returns import Return
from cudasan_batch.queries.store.records import FindingRow, RunRow
from cudasan_batch.workers.model.access import Miss
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.wording import short_commit

from .defect_text import explanation_of, status_of
from .explanation import Site, explain
from .formatting import Json, brought_by, place, printable
from .page_texts import Texts
from .report import DETAILED_DEFECTS, Report, repeat_command
from .sources import source_of
from .stacks import caller_to_quote, own_frames, short_place, stretches

_DISTANCES = {
    Miss.PAST_END: "{bytes:,} B past",
    Miss.ACROSS_END: "across the end",
    Miss.BEFORE_START: "{bytes:,} B before",
    Miss.NULL: "null pointer",
    Miss.WILD: "wild pointer",
}


def _source(site: Site, run: RunRow, texts: Texts) -> Json:
    excerpt = source_of(site.frame, run)
    return {
        "place": printable(place(site.frame, run.root)),
        "label": site.label,
        "line": site.frame.line,
        "lines": [(number, texts.add(text)) for number, text in excerpt.lines],
        "notice": excerpt.notice,
    }


def _stack(stack: Sequence[Frame], root: str | None, texts: Texts) -> list[Json]:
    own = set(own_frames(stack))
    return [
        {
            "folded": stretch.is_folded,
            "own": [index for index, frame in enumerate(stretch.frames) if frame in own],
            "frames": [texts.add(short_place(frame, root)) for frame in stretch.frames],
        }
        for stretch in stretches(stack)
    ]


def _finding(finding: FindingRow, run: RunRow, texts: Texts) -> Json:
    explanation = explain(finding.finding, run.root)
    caller = caller_to_quote(finding)
    sites = [*explanation.sites, *([Site("called from", caller)] if caller else [])]
    return {
        "line": finding.line,
        "headline": printable(explanation.headline),
        "place": printable(explanation.place),
        "details": [texts.add(sentence) for sentence in explanation.details],
        "command": printable(repeat_command(finding, run.root) or ""),
        "test": printable(finding.test or ""),
        "sources": [_source(site, run, texts) for site in sites],
        "device": _stack(finding.device_stack, run.root, texts),
        "host": _stack(finding.host_stack, run.root, texts),
        "record": [texts.add(line) for line in (finding.raw or "").splitlines()],
        "log": finding.log and printable(finding.log),
    }


def _distance(finding: FindingRow) -> str | None:
    if finding.miss is Miss.PAST_END and not finding.distance_bytes:
        return "just past"
    wording = _DISTANCES.get(finding.miss) if finding.miss else None
    return wording and wording.format(bytes=abs(finding.distance_bytes or 0))


def _section(defect: Defect) -> str:
    """Return the key of its heading in defects.js."""
    if defect.is_unseen:
        return "unseen"
    if defect.suppressed_by:
        return "suppressed"
    return "new" if defect.is_new else "known"


def _sections(defects: Sequence[Defect], faults: Mapping[str, str]) -> dict[str, str]:
    """Return the heading under which each defect is listed, by fingerprint.

    A fault and the defects behind it share a heading, which is "new" if one of them is.
    """
    sections = {defect.fingerprint: _section(defect) for defect in defects}
    for follower, fault in faults.items():
        if sections[follower] == "new":
            sections[fault] = "new"
    return sections | {follower: sections[fault] for follower, fault in faults.items()}


def _defect(defect: Defect, report: Report) -> Json:
    first = defect.findings[0]
    group = report.group_of(defect)
    entry: Json = {
        "fingerprint": defect.fingerprint,
        "status": status_of(defect),
        "tool": defect.tool,
        "kind": defect.kind,
        "severity": defect.severity,
        "headline": printable(explanation_of(defect).headline),
        "place": printable(place(first, defect.root)),
        "first": report.first_run_of(defect).run_id,
        "last": defect.last_run,
        "newLines": defect.new_lines,
    }
    optional_texts = {
        "access": first.access,
        "distance": _distance(first),
        "reason": defect.not_checked,
        "suppressedBy": defect.suppressed_by,
        "library": defect.nvidia_library,
        "owner": defect.owner,
        "issue": defect.issue,
        "broughtBy": brought_by(defect),
        "mayBeFalse": report.known_false_reports.get(defect.fingerprint),
        "afterFault": defect.after_fault,
        "group": group.sentence if group else None,
    }
    entry |= {name: printable(text) for name, text in optional_texts.items() if text}
    if first.distance_bytes is not None:
        entry["bytes"] = abs(first.distance_bytes)
    if report.verify_command(defect):
        entry["canVerify"] = True
    if not defect.is_unseen:
        entry |= {
            "occurrences": defect.occurrences,
            "lines": defect.lines,
            "tests": [printable(test) for test in defect.tests],
            "suites": [printable(suite) for suite in defect.suites],
        }
    return entry


def _run(run: RunRow) -> Json:
    return {
        "day": f"{run.started_at:%Y-%m-%d}",
        "time": f"{run.started_at:%H:%M} UTC",
        "commit": printable(short_commit(run.git_commit or "")),
        "branch": printable(run.git_branch or ""),
    }


def _return(came_back: Return) -> Json:
    ends = came_back.commits.split("..") if came_back.commits else []
    return {"run": came_back.run.run_id, "commits": printable("..".join(map(short_commit, ends)))}


def defects_data(report: Report, texts: Texts) -> Json:
    """Return the defects, and the runs that they name."""
    defects = report.in_detail([*report.defects, *report.unseen_defects])
    sections = _sections(defects, report.order.faults)
    entries = {
        defect.fingerprint: _defect(defect, report) | {"section": sections[defect.fingerprint]}
        for defect in defects
    }
    for defect in defects[:DETAILED_DEFECTS]:
        last_run = report.last_run_of(defect)
        findings = [_finding(finding, last_run, texts) for finding in defect.findings]
        entries[defect.fingerprint]["findings"] = findings
    returns = report.returns(defects[:DETAILED_DEFECTS])
    for fingerprint, came_back in returns.items():
        entries[fingerprint]["cameBack"] = _return(came_back)
    runs = [
        *map(report.first_run_of, defects),
        *map(report.last_run_of, defects),
        *(each.run for each in returns.values()),
    ]
    by_id = {run.run_id: run for run in runs}
    return {
        "runs": {run_id: _run(run) for run_id, run in by_id.items()},
        "defects": list(entries.values()),
    }
