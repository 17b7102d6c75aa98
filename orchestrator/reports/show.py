"""One defect in full: for the terminal, as Markdown for an issue, and as a row."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

from cudasan_batch.orchestrator.runs.command_line import absolute_command
from cudasan_batch.queries.read import bisections
from cudasan_batch.queries.read.defect_history import defect_detail, why_not_checked
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.returns import Return, last_return
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.wording import count, short_commit

from .defect_rows import access_columns
from .defect_text import explanation_lines
from .explanation import explain
from .formatting import Line, brought_by, describe_commit, markdown, place
from .markdown import code_block, link
from .owners import Owners
from .report import repeat_command, verify_command
from .rule_blocks import expect_blocks, suppress_block
from .sources import Excerpt, source_of
from .stacks import short_place, stretches

_TESTS_SHOWN = 20
_FRAMES_SHOWN = 30
_RECORD_LINES_SHOWN = 40
_SUSPECTS_SHOWN = 20
_SUPPRESSION_REASON = "Known defect"


@dataclass(frozen=True, kw_only=True)
class DefectReport:
    """A defect with all of its fields filled in, and what else `show` tells about it."""

    defect: Defect
    source: Excerpt
    #: What happened and where, with the headline first.
    explanation: Sequence[str]
    #: When it last came back after a fix.
    came_back: Return | None
    #: Where its logs are, unless they have been pruned.
    logs: Sequence[str]
    #: Why its owner, its issue or its bisection may be missing.
    owner_problems: Sequence[str]
    #: The file that rules for it belong in.
    settings: Path
    verify_command: str | None


def read_defect_report(store: Store, prefix: str) -> DefectReport:
    defect = defect_detail(store, prefix)
    last_run = store.run(defect.last_run)
    owners = Owners(store, last_run)
    (defect,) = owners.assign([defect])
    return DefectReport(
        defect=replace(defect, not_checked=why_not_checked(store, defect)),
        source=source_of(defect, last_run),
        explanation=explanation_lines(defect.findings[0], last_run),
        came_back=last_return(store, defect),
        logs=_stored_logs(store, defect),
        owner_problems=owners.problems,
        settings=owners.settings,
        verify_command=verify_command(defect, last_run),
    )


def _stored_logs(store: Store, defect: Defect) -> list[str]:
    names = [defect.findings[0].log]
    if defect.bisection:
        names.append(bisections.log_name(defect.bisection.fingerprint))
    return [
        store.where(name)
        for name in names
        if name and name in store.files.names(posixpath.dirname(name))
    ]


@dataclass(frozen=True)
class _Section:
    """A section with no lines is left out."""

    title: str
    lines: Sequence[str]
    #: The language of its code block in Markdown. With None, its lines are a list.
    language: str | None = "text"


def _at_most(limit: int, lines: Sequence[str]) -> list[str]:
    if len(lines) <= limit:
        return list(lines)
    return [*lines[:limit], f"and {len(lines) - limit:,} more"]


def _known_false_report(defect: Defect) -> str | None:
    return next(filter(None, (row.known_false_report for row in defect.findings)), None)


def _ranks(defect: Defect) -> list[int]:
    return sorted({rank for row in defect.findings for rank in row.ranks or ()})


def _facts(defect: Defect) -> dict[str, str]:
    facts = {
        "inside": defect.nvidia_library and f"NVIDIA's {defect.nvidia_library}",
        "seen after": defect.after_fault and f"the fault {defect.after_fault}: fix that first",
        "ranks": ", ".join(map(str, _ranks(defect))),
        "may be false": _known_false_report(defect),
        "status": defect.state or "seen on no main branch",
        "closed because": defect.closed_reason,
        "open because": defect.not_checked,
        "suppressed by": defect.suppressed_by,
        "brought by": brought_by(defect),
        "owner": defect.owner,
        "issue": defect.issue,
    }
    return {name: text for name, text in facts.items() if text}


def _source_lines(report: DefectReport) -> Iterator[str]:
    for number, text in report.source.lines:
        marker = ">" if number == report.defect.line else " "
        yield f"{marker} {number:5} {text}"
    if report.source.notice:
        yield report.source.notice


def _stack_lines(stack: Sequence[Frame], root: str | None) -> list[str]:
    lines = []
    for stretch in stretches(stack):
        if stretch.is_folded:
            lines.append(f"({len(stretch.frames)} frames of libraries and the test runner)")
        else:
            lines += [short_place(frame, root) for frame in stretch.frames]
    return _at_most(_FRAMES_SHOWN, lines)


def _test_lines(defect: Defect) -> list[str]:
    lines = (
        f"{row.test or 'no single test'} ({row.suite}, {row.attribution})"
        for row in defect.findings
    )
    return _at_most(_TESTS_SHOWN, list(dict.fromkeys(lines)))


def _other_lines(defect: Defect) -> list[str]:
    """Explain one finding of each line but the first."""
    by_line: dict[tuple[str | None, int | None], FindingRow] = {}
    for row in defect.findings:
        by_line.setdefault((row.file, row.line), row)
    explanations = [explain(row.finding, defect.root) for row in list(by_line.values())[1:]]
    return _at_most(_TESTS_SHOWN, [f"{each.headline}, {each.place}" for each in explanations])


def _when(time: datetime | None, run_id: str | None, commit: str | None = None) -> str:
    text = f"{time:%Y-%m-%d %H:%M} UTC, run {run_id}"
    return f"{text}, commit {short_commit(commit)}" if commit else text


def _history_lines(report: DefectReport) -> Iterator[str]:
    defect = report.defect
    yield f"first seen {_when(defect.first_seen, defect.first_run, defect.first_commit)}"
    yield f"last seen {_when(defect.last_seen, defect.last_run, defect.last_commit)}"
    if defect.introduced_in:
        yield f"introduced in {defect.introduced_in}"
    if report.came_back:
        run = report.came_back.run
        yield f"came back {_when(run.started_at, run.run_id, run.git_commit)}"
    if report.came_back and report.came_back.commits:
        yield f"came back in {report.came_back.commits}"
    if defect.fixed_at:
        yield f"fixed {_when(defect.fixed_at, defect.fixed_run)}"
    if defect.fixed_in:
        yield f"fixed in {defect.fixed_in}"
    if defect.seen_rate and defect.seen_rate < 1:
        yield f"intermittent: it showed in {defect.seen_rate:.0%} of its runs"
    platforms = {
        "GPUs": defect.gpus,
        "drivers": defect.driver_versions,
        "sanitizers": defect.sanitizer_versions,
    }
    for label, names in platforms.items():
        if names:
            yield f"{label}: {', '.join(names)}"


def _bisection_section(bisection: bisections.Bisection) -> _Section:
    commits = f"{short_commit(bisection.good)}..{short_commit(bisection.bad)}"
    title = f"Bisection of {commits}, {bisection.finished_at:%Y-%m-%d}"
    lines = _at_most(_SUSPECTS_SHOWN, [describe_commit(each) for each in bisection.suspects])
    if bisection.remark:
        lines.append(bisection.remark)
    return _Section(title, lines, language=None)


def _evidence_sections(report: DefectReport) -> Iterator[_Section]:
    defect = report.defect
    finding = defect.findings[0]
    yield _Section("Source", list(_source_lines(report)))
    yield _Section("Its other lines", _other_lines(defect), language=None)
    yield _Section("Device stack", _stack_lines(finding.device_stack, defect.root))
    yield _Section("Host stack", _stack_lines(finding.host_stack, defect.root))
    yield _Section("Tests, when last seen", _test_lines(defect), language=None)
    history = list(_history_lines(report))
    yield _Section(f"History ({count(defect.runs, 'run')})", history, language=None)
    if defect.bisection:
        yield _bisection_section(defect.bisection)
    yield _Section("Record", _at_most(_RECORD_LINES_SHOWN, (finding.raw or "").splitlines()))


def _command_sections(report: DefectReport, *, here: bool) -> Iterator[_Section]:
    repeat = repeat_command(report.defect, report.defect.root, here=here)
    if repeat:
        yield _Section("To repeat it, from the root of a checkout", [repeat], language="sh")
    if report.verify_command:
        yield _Section("To check a fix", [report.verify_command], language="sh")


def _rule_sections(defect: Defect, file: Path) -> Iterator[_Section]:
    expectations = "\n\n".join(expect_blocks(file, defect)[:_TESTS_SHOWN])
    yield _Section("If a passing test provokes it on purpose", expectations.splitlines())
    suppression = suppress_block(file, defect, _SUPPRESSION_REASON)
    yield _Section(f"To suppress it, in {file.name}", suppression.splitlines())


def as_lines(report: DefectReport) -> Iterator[Line]:
    defect = report.defect
    yield f"{defect.fingerprint}  {defect.tool} {defect.kind} ({defect.severity})", "bold red"
    headline, *rest = report.explanation
    yield headline, "bold"
    yield from ((line, "") for line in rest)
    for name, text in _facts(defect).items():
        yield f"{name} {text}", ""
    sections = [
        *_evidence_sections(report),
        _Section("Log", report.logs),
        *_command_sections(report, here=True),
        *_rule_sections(defect, report.settings),
    ]
    for section in sections:
        if section.lines:
            yield f"\n{section.title}", "bold"
            yield from ((f"  {line}", "") for line in section.lines)


def as_markdown(report: DefectReport) -> str:
    """Lay out a defect for an issue. The text holds nothing that only this machine can use."""
    defect = report.defect
    title = f"{defect.kind} in {place(defect, defect.root)}"
    lines = [
        f"## {markdown(title)}\n",
        f"{code_block(report.explanation, 'text')}\n",
        f"- **Found by:** {markdown(defect.tool)}, as {markdown(defect.severity)}",
        f"- **Fingerprint:** {markdown(defect.fingerprint)}",
    ]
    for name, text in _facts(defect).items():
        value = link(text) if name == "issue" else markdown(text)
        lines.append(f"- **{name.capitalize()}:** {value}")
    for section in [*_evidence_sections(report), *_command_sections(report, here=False)]:
        if not section.lines:
            continue
        lines.append(f"\n### {markdown(section.title)}\n")
        if section.language is None:
            lines += [f"- {markdown(line)}" for line in section.lines]
        else:
            lines.append(code_block(section.lines, section.language))
    return "\n".join(lines)


def as_row(report: DefectReport) -> Row:
    defect = report.defect
    finding = defect.findings[0]
    return {
        "fingerprint": defect.fingerprint,
        "tool": defect.tool,
        "kind": defect.kind,
        "severity": defect.severity,
        "message": finding.message,
        "function": defect.function,
        "kernel": finding.kernel,
        "file": defect.file,
        "line": defect.line,
        "suppressed_by": defect.suppressed_by,
        "device_stack": [asdict(frame) for frame in finding.device_stack],
        "host_stack": [asdict(frame) for frame in finding.host_stack],
        "raw": finding.raw,
        "log": finding.log,
        "command": absolute_command(defect.invocation) if defect.invocation else None,
        "root": defect.root,
        "tests": [
            {"suite": row.suite, "test": row.test, "line": row.line, "attribution": row.attribution}
            for row in defect.findings
        ],
        "runs": defect.runs,
        "first_seen": defect.first_seen,
        "first_run": defect.first_run,
        "first_commit": defect.first_commit,
        "last_seen": defect.last_seen,
        "last_run": defect.last_run,
        "last_commit": defect.last_commit,
        "introduced_in": defect.introduced_in,
        "gpus": defect.gpus,
        "driver_versions": defect.driver_versions,
        "sanitizer_versions": defect.sanitizer_versions,
        "suppression": suppress_block(report.settings, defect, _SUPPRESSION_REASON),
        "nvidia_library": defect.nvidia_library,
        "status": defect.state,
        "fixed_run": defect.fixed_run,
        "fixed_at": defect.fixed_at,
        "fixed_in": defect.fixed_in,
        "seen_rate": defect.seen_rate,
        "after_fault": defect.after_fault,
        "not_checked": defect.not_checked,
        "reopened_in": report.came_back.commits if report.came_back else None,
        "repeat": repeat_command(defect, defect.root),
        "owner": defect.owner,
        "issue": defect.issue,
        "bisection": asdict(defect.bisection) if defect.bisection else None,
        "known_false_report": _known_false_report(defect),
        "closed_reason": defect.closed_reason,
        "headline": report.explanation[0],
        "explanation": "\n".join(report.explanation),
        **access_columns(finding),
    }
