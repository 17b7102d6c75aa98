"""A run as Markdown, for a CI job's summary."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.workers.model.wording import shortened

from .coverage import tables
from .formatting import INSIDE_NVIDIA, brought_by, markdown, place, printable, tests_hit
from .report import Report, repeat_command

# GitHub refuses a summary of more than 1 MiB.
_MAX_ROWS = 100
_MAX_COVERAGE_ROWS = 20
_MAX_CELL_LENGTH = 300
_MAX_COMMANDS = 20
_MAX_COMMAND_LENGTH = 4000

_Cells = Mapping[str, str | None]


class _Link(str):
    """A cell that is an address."""


def link(address: str) -> str:
    return f"<{quote(address, safe=':/?#@!$&()*+,;=%')}>"


def code_block(lines: Iterable[str], language: str) -> str:
    text = printable("\n".join(lines))
    # The fence must be longer than any row of backticks in the text.
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}{language}\n{text}\n{fence}"


def _cell(value: object) -> str:
    if value is None:
        return ""
    return link(value) if isinstance(value, _Link) else markdown(value)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(map(markdown, columns))} |"
    yield "|" + " --- |" * len(columns)
    for row in rows:
        yield f"| {' | '.join(map(_cell, row))} |"


def _section(title: str, rows: Sequence[_Cells], total: int) -> Iterator[str]:
    """`rows` are the first of `total` rows. A column that is empty in all of them is left out."""
    if rows:
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        cells = ([shortened(row[name] or "", _MAX_CELL_LENGTH) for name in columns] for row in rows)
        yield f"\n### {title}\n"
        yield from table(columns, cells)
    if total > len(rows):
        yield f"\nAnd {total - len(rows):,} more."


def _defect_cells(defect: Defect, report: Report) -> _Cells:
    return {
        "status": defect.status,
        "kind": defect.kind,
        "where": place(defect, defect.root),
        "tests": tests_hit(defect),
        "fingerprint": defect.fingerprint,
        "library": defect.nvidia_library,
        "may be false": report.known_false_reports.get(defect.fingerprint),
        "commit": brought_by(defect),
        "owner": defect.owner,
        "issue": defect.issue and _Link(defect.issue),
    }


def _defects(report: Report) -> Iterator[str]:
    sections = {
        "Defects": [each for each in report.unsuppressed_defects if not each.nvidia_library],
        INSIDE_NVIDIA: [each for each in report.unsuppressed_defects if each.nvidia_library],
    }
    for title, defects in sections.items():
        shown = report.with_owners(defects[:_MAX_ROWS])
        yield from _section(
            title, [_defect_cells(defect, report) for defect in shown], len(defects)
        )


def _unseen_defects(report: Report) -> Iterator[str]:
    rows = [
        {
            "status": defect.status,
            "kind": defect.kind,
            "where": place(defect, defect.root),
            "fingerprint": defect.fingerprint,
            "reason": defect.not_checked,
        }
        for defect in report.unseen_defects[:_MAX_ROWS]
    ]
    return _section("No longer seen", rows, len(report.unseen_defects))


def _tests_to_look_at(report: Report) -> Iterator[str]:
    for category in report.to_look_at:
        results = [row for group in report.groups_of(category) for row in group.rows]
        rows = [
            {"tool": row.tool, "suite": row.suite, "test": row.test, "reason": row.reason}
            for row in results[:_MAX_ROWS]
        ]
        yield from _section(f"{category.capitalize()} tests", rows, len(results))


def _coverage(report: Report) -> Iterator[str]:
    if not report.coverage:
        return
    for each in tables(report.coverage):
        shown = each.rows[:_MAX_COVERAGE_ROWS]
        rows = [dict(zip(each.columns, row, strict=True)) for row in shown]
        yield from _section(each.title, rows, len(each.rows))
    yield f"\n{markdown(' '.join(report.coverage.notes))}"


def _commands(report: Report) -> Iterator[str]:
    commands = {}
    for defect in report.unsuppressed_defects[:_MAX_COMMANDS]:
        title = f"{defect.fingerprint}, {defect.kind} in {place(defect, defect.root)}"
        commands[title] = repeat_command(defect, defect.root)
    commands["The sweep"] = report.sweep_command
    shown = {
        title: command
        for title, command in commands.items()
        if command and len(command) <= _MAX_COMMAND_LENGTH
    }
    if shown:
        yield "\n### To repeat\n\nRun these from the root of a checkout."
    for title, command in shown.items():
        yield f"\n{markdown(shortened(title, _MAX_CELL_LENGTH))}:\n\n{code_block([command], 'sh')}"


def render(report: Report) -> str:
    facts = [*report.problems, report.commits, *report.totals]
    notes = [*report.owner_problems, *report.notes, f"Run {report.run.run_id}"]
    lines = [
        f"## cudasan-batch: {markdown(report.headline)}\n",
        *(f"> {markdown(warning)}\n" for warning in report.warnings),
        *(f"- {markdown(fact)}" for fact in facts if fact),
        *_defects(report),
        *_unseen_defects(report),
        *_tests_to_look_at(report),
        *_coverage(report),
        *_commands(report),
        "",
        *(f"- {markdown(note)}" for note in notes),
    ]
    return "\n".join(lines) + "\n"
