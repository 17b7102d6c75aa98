"""A run, for the terminal."""

from collections.abc import Iterator

from cudasan_batch.orchestrator.runs.command_line import short_command
from cudasan_batch.queries.read.runs import RunDefect
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ResultRow
from cudasan_batch.workers.model.wording import count, listed

from .follow_ups import FollowUp, FollowUps
from .formatting import INSIDE_NVIDIA, Line, place, tests_hit
from .overview import Overview
from .troubles import grouped

_DEFECTS, _TROUBLES, _TESTS_NAMED = 50, 10, 3
_REPEAT = "Repeat commands start at the root of a checkout. "
_NEXT = "`show FINGERPRINT` tells more, and `verify FINGERPRINT` checks a fix."
_ACCEPT = "`summary --suppressions` prints the settings that accept these defects."


def _defect(
    defect: RunDefect, status: str, follow_up: FollowUp, root: str | None
) -> Iterator[Line]:
    style = "bold red" if defect.severity == "error" else "bold yellow"
    yield f"{defect.fingerprint}  {status}  {defect.tool} {defect.kind} ({defect.severity})", style
    also = ", ".join(str(line) for line in defect.lines if line != defect.line)
    facts = {
        "in": place(defect, root) + (f", also lines {also}" if also else ""),
        "inside": defect.nvidia_library,
        "what": defect.message,
        "tests": tests_hit(defect),
        "commit": follow_up.commit,
        "owner": follow_up.owner,
        "issue": follow_up.issue,
        "repeat": short_command(defect.command, root, defect.kind, here=True),
    }
    for name, text in facts.items():
        if text:
            yield f"  {name:8}{text}", "dim" if name == "repeat" else ""
    yield "", ""


def _defects(overview: Overview, follow_ups: FollowUps) -> Iterator[Line]:
    defects = overview.active_defects
    shown = defects[:_DEFECTS]
    known = follow_ups.of([defect.fingerprint for defect in shown])
    first_inside = next((defect for defect in shown if defect.nvidia_library), None)
    for defect in shown:
        if defect is first_inside:
            yield f'{INSIDE_NVIDIA} (suppress them with nvidia_library = "*"):\n', "bold"
        status = overview.statuses[defect.fingerprint]
        yield from _defect(defect, status, known[defect.fingerprint], overview.run.root)
    if more := len(defects) - len(shown):
        yield f"and {more:,} more defects, which `summary --format csv` lists\n", ""


def _troubles(title: str, rows: list[ResultRow], store: Store) -> Iterator[Line]:
    groups = grouped({title: rows})
    yield f"{title}:", "bold yellow"
    for group in groups[:_TROUBLES]:
        names = list(dict.fromkeys(f"{row.test} ({row.suite})" for row in group.rows))
        who = listed(names, _TESTS_NAMED)
        if len(names) > _TESTS_NAMED:
            who = f"{count(len(names), 'test')}: {who}"
        tools = ", ".join(sorted({row.tool for row in group.rows}))
        yield f"  {who} under {tools}: {group.reason or group.outcome}", ""
        logs = list(dict.fromkeys(row.log for row in group.rows if row.log))
        yield from ((f"    log {store.where(log)}", "dim") for log in logs[:_TESTS_NAMED])
    if more := sum(len(group.rows) for group in groups[_TROUBLES:]):
        yield f"  and {more:,} more, which `report --html` lists", ""
    yield "", ""


def summary_lines(overview: Overview) -> Iterator[Line]:
    """The verdict comes first, and after a long list again last, where a terminal shows it."""
    run, follow_ups = overview.run, FollowUps(overview.store, overview.run)
    style = "bold green" if overview.passed else "bold red"
    yield overview.headline, style
    yield from ((warning, "bold yellow") for warning in overview.warnings)
    yield from ((problem, "red") for problem in overview.problems)
    yield from ((line, "") for line in overview.totals)
    yield "", ""
    yield from _defects(overview, follow_ups)
    for title, rows in overview.trouble_sections.items():
        if rows:
            yield from _troubles(title, rows, overview.store)
    if overview.active_defects:
        repeat = _REPEAT * any(defect.command for defect in overview.active_defects)
        hints = [repeat + _NEXT, *[_ACCEPT] * bool(overview.failing), *follow_ups.problems]
        yield from ((hint, "dim") for hint in hints)
    yield from ((note, "dim") for note in overview.notes)
    yield f"{overview.headline} (run {run.run_id})", style
