"""A run as one JSON document, for scripts and coding agents.

docs/reference/formats.md lists its keys.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime

from cudasan_batch import __version__
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.returns import Return
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow, Verdict
from cudasan_batch.workers.model.names import bare_name
from cudasan_batch.workers.model.wording import within

from .defect_rows import access_columns
from .defect_text import explanation_lines, status_of
from .explanation import explain
from .formatting import Json, Located, brought_by
from .report import DETAILED_DEFECTS, Report, repeat_command
from .result_groups import Category
from .sources import source_of
from .stacks import own_callers


def _time(time: datetime | None) -> str | None:
    return f"{time:%Y-%m-%dT%H:%M:%S}Z" if time else None


def _run(run: RunRow) -> Json:
    return {
        "run_id": run.run_id,
        "label": run.label,
        "source": run.source,
        "status": run.status,
        "started_at": _time(run.started_at),
        "finished_at": _time(run.finished_at),
        "git_commit": run.git_commit,
        "git_branch": run.git_branch,
        "git_dirty": run.git_dirty,
        "tools": run.tools or [],
    }


def _verdict(report: Report) -> Json:
    return {
        "passed": report.passed,
        "exit_code": report.run.exit_code,
        "headline": report.headline,
        "reasons": report.reasons,
        "conditions": report.conditions,
        "warnings": report.top_notes,
    }


def _where(where: Located, run: RunRow) -> Json:
    return {
        "function": where.function and bare_name(where.function),
        "file": where.file and within(run.root, where.file),
        "line": where.line,
    }


def _finding(finding: FindingRow, run: RunRow) -> Json:
    return {
        **_where(finding, run),
        "kernel": finding.kernel,
        "headline": explain(finding.finding, run.root).headline,
        "explanation": "\n".join(explanation_lines(finding, run)),
        "source": source_of(finding, run).text_of(finding.line),
        **access_columns(finding),
        "message": finding.message,
        "stack": [_where(frame, run) for frame in own_callers(finding)],
        "suite": finding.suite,
        "test": finding.test,
        "repeat": repeat_command(finding, run.root),
    }


def _sighting(run: RunRow) -> Json:
    return {"run_id": run.run_id, "started_at": _time(run.started_at), "git_commit": run.git_commit}


def _defect(defect: Defect, came_back: Return | None, report: Report) -> Json:
    last_run = report.last_run_of(defect)
    findings = [_finding(finding, last_run) for finding in defect.findings]
    group = report.group_of(defect)
    return {
        "fingerprint": defect.fingerprint,
        "status": status_of(defect),
        "fails_run": defect.fails_run,
        "tool": defect.tool,
        "kind": defect.kind,
        "severity": defect.severity,
        **findings[0],
        "other_lines": findings[1:],
        "tests": defect.tests,
        "suites": defect.suites,
        "occurrences": defect.occurrences,
        "after_fault": defect.after_fault,
        "helper": group.helper.function if group else None,
        "nvidia_library": defect.nvidia_library,
        "known_false_report": report.known_false_reports.get(defect.fingerprint),
        "suppressed_by": defect.suppressed_by,
        "not_checked": defect.not_checked,
        "owner": defect.owner,
        "issue": defect.issue,
        "brought_by": brought_by(defect),
        "first_seen": _sighting(report.first_run_of(defect)),
        "came_back": came_back and _sighting(came_back.run) | {"commits": came_back.commits},
        "show": f"cudasan-batch show {defect.fingerprint}",
        "verify": report.verify_command(defect),
    }


def _defects(defects: Sequence[Defect], report: Report) -> list[Json]:
    returns = report.returns(defects[:DETAILED_DEFECTS])
    return [
        _defect(defect, returns.get(defect.fingerprint), report)
        for defect in report.in_detail(defects)
    ]


def _test(row: ResultRow, report: Report) -> Json:
    findings = report.findings_by_test.get(row.id, ())
    return {
        "suite": row.suite,
        "test": row.test,
        "tool": row.tool,
        "outcome": row.outcome,
        "reason": row.reason,
        "fails_without_sanitizer": row.fails_without_sanitizer,
        "fingerprints": list(dict.fromkeys(finding.fingerprint for finding in findings)),
        "repeat": repeat_command(row, report.run.root),
        "log": row.log and report.log_location(row.log),
    }


def _tests(category: Category, report: Report) -> list[Json]:
    return [_test(row, report) for group in report.groups_of(category) for row in group.rows]


def render(report: Report) -> str:
    document = {
        "version": __version__,
        "verdict": _verdict(report),
        "run": _run(report.run),
        "results": {verdict: report.verdict_counts.get(verdict, 0) for verdict in Verdict},
        "defects": _defects(report.defects, report),
        "unseen_defects": _defects(report.unseen_defects, report),
        **{f"{category}_tests": _tests(category, report) for category in report.to_look_at},
        "skipped_tests": [asdict(each) for each in report.skips],
        "notes": [*report.owner_problems, *report.notes],
        "sweep": report.sweep_command,
    }
    return json.dumps(document, indent=2) + "\n"
