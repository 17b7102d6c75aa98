"""Lays out a run's report as lines for the terminal, and its defects as rows for JSON and CSV.

Each `Line` is a pair of a text and a style, and the empty style is plain.
"""

from collections.abc import Iterator

from cudasan_batch.orchestrator.runs.command_line import absolute_command
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.workers.model.wording import count, listed

from .formatting import INSIDE_NVIDIA, Line, brought_by, place, tests_hit
from .report import Report, ResultGroup, repeat_command

_DEFECTS_SHOWN = 50
_GROUPS_SHOWN = 10
_TESTS_NAMED = 3
_LOGS_SHOWN = 3
_BLANK_LINE = ("", "")

#: The columns of JSON and CSV. Each is a field of `Defect`, unless `defect_row` computes it.
COLUMNS = (
    "fingerprint",
    "status",
    "tool",
    "kind",
    "severity",
    "function",
    "kernel",
    "file",
    "line",
    "message",
    "tests",
    "occurrences",
    "attribution",
    "suppressed_by",
    "command",
    "nvidia_library",
    "repeat",
    "owner",
    "issue",
    "brought_by",
)


def defect_row(defect: Defect) -> Row:
    computed = {
        "command": absolute_command(defect.invocation) if defect.invocation else None,
        "repeat": repeat_command(defect, defect.root),
        "brought_by": brought_by(defect),
    }
    return {name: computed[name] if name in computed else getattr(defect, name) for name in COLUMNS}


def _defect_lines(defect: Defect, report: Report) -> Iterator[Line]:
    title = f"{defect.tool} {defect.kind} ({defect.severity})"
    style = "bold red" if defect.severity == "error" else "bold yellow"
    yield f"{defect.fingerprint}  {defect.status}  {title}", style
    where = place(defect, defect.root)
    other_lines = [str(line) for line in defect.lines if line != defect.line]
    if other_lines:
        where += f", also lines {', '.join(other_lines)}"
    details = {
        "in": where,
        "inside": defect.nvidia_library,
        "what": defect.message,
        "doubt": report.known_false_reports.get(defect.fingerprint),
        "tests": tests_hit(defect),
        "commit": brought_by(defect),
        "owner": defect.owner,
        "issue": defect.issue,
        "repeat": repeat_command(defect, defect.root, here=True),
    }
    for label, text in details.items():
        if text:
            style = "dim" if label == "repeat" else ""
            yield f"  {label:8}{text}", style
    yield _BLANK_LINE


def _all_defect_lines(report: Report) -> Iterator[Line]:
    defects = report.unsuppressed_defects
    shown = report.with_owners(defects[:_DEFECTS_SHOWN])
    # The defects inside NVIDIA's libraries are sorted last, so one heading covers them all.
    first_in_a_library = next((defect for defect in shown if defect.nvidia_library), None)
    for defect in shown:
        if defect is first_in_a_library:
            yield f'{INSIDE_NVIDIA} (suppress them with nvidia_library = "*"):\n', "bold"
        yield from _defect_lines(defect, report)
    more = len(defects) - len(shown)
    if more:
        yield f"and {more:,} more defects, which `summary --format csv` lists\n", ""


def _group_lines(report: Report, group: ResultGroup) -> Iterator[Line]:
    names = list(dict.fromkeys(f"{row.test} ({row.suite})" for row in group.rows))
    tests = listed(names, _TESTS_NAMED)
    if len(names) > _TESTS_NAMED:
        tests = f"{count(len(names), 'test')}: {tests}"
    tools = ", ".join(sorted({row.tool for row in group.rows}))
    yield f"  {tests} under {tools}: {group.reason or group.outcome}", ""
    logs = list(dict.fromkeys(row.log for row in group.rows if row.log))
    for log in logs[:_LOGS_SHOWN]:
        yield f"    log {report.log_location(log)}", "dim"


def _tests_to_look_at(report: Report) -> Iterator[Line]:
    for category in report.to_look_at:
        groups = report.groups_of(category)
        if not groups:
            continue
        yield f"{category.capitalize()} tests:", "bold yellow"
        for group in groups[:_GROUPS_SHOWN]:
            yield from _group_lines(report, group)
        more = sum(len(group.rows) for group in groups[_GROUPS_SHOWN:])
        if more:
            yield f"  and {more:,} more, which `report --html` lists", ""
        yield _BLANK_LINE


def _hints(report: Report) -> Iterator[str]:
    if report.failures_without_a_rule and not report.passed:
        yield "`summary --suppressions` prints the settings that accept these tests' failures."
    if not report.unsuppressed_defects:
        return
    next_steps = "`show FINGERPRINT` tells more, and `verify FINGERPRINT` checks a fix."
    if any(defect.invocation for defect in report.unsuppressed_defects):
        next_steps = f"Repeat commands start at the root of a checkout. {next_steps}"
    yield next_steps
    if report.failing:
        yield "`summary --suppressions` prints the settings that accept these defects."
    yield from report.owner_problems


def summary_lines(report: Report) -> Iterator[Line]:
    """Yield the summary. The verdict is repeated at the end, since the top may scroll away."""
    verdict_style = "bold green" if report.passed else "bold red"
    yield report.headline, verdict_style
    yield from ((warning, "bold yellow") for warning in report.warnings)
    yield from ((problem, "red") for problem in report.problems)
    yield from ((total, "") for total in report.totals)
    yield _BLANK_LINE
    yield from _all_defect_lines(report)
    yield from _tests_to_look_at(report)
    yield from ((hint, "dim") for hint in _hints(report))
    yield from ((note, "dim") for note in report.notes)
    yield f"{report.headline} (run {report.run.run_id})", verdict_style
