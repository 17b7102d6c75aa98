"""A run as Markdown, for a CI job's summary."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.workers.model.wording import listed, shortened

from .coverage_tables import tables
from .defect_text import explanation_lines, explanation_of
from .formatting import brought_by, markdown, place, printable, tests_hit
from .report import Report, repeat_command

# GitHub refuses a summary of more than 1 MiB.
_MAX_ROWS = 100
_MAX_COVERAGE_ROWS = 20
_MAX_CELL_LENGTH = 300
_MAX_SKIP_REASONS = 10
_MAX_DETAILED = 20
_MAX_COMMAND_LENGTH = 4000
_TESTS_NAMED = 4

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
    """Lay out a titled table of the first of `total` rows, without its empty columns."""
    if rows:
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        cells = ([shortened(row[name] or "", _MAX_CELL_LENGTH) for name in columns] for row in rows)
        yield f"\n### {title}\n"
        yield from table(columns, cells)
    if total > len(rows):
        yield f"\nAnd {total - len(rows):,} more."


def _defect_cells(defect: Defect, report: Report) -> _Cells:
    group = report.group_of(defect)
    return {
        "status": defect.status,
        "kind": defect.kind,
        "what": explanation_of(defect).headline,
        "where": place(defect.findings[0], defect.root),
        "tests": tests_hit(defect),
        "fingerprint": defect.fingerprint,
        "after the fault": defect.after_fault,
        "helper": group.helper.function if group else None,
        "NVIDIA's library": defect.nvidia_library,
        "may be false": report.known_false_reports.get(defect.fingerprint),
        "commit": brought_by(defect),
        "owner": defect.owner,
        "issue": defect.issue and _Link(defect.issue),
    }


def _defects(shown: Sequence[Defect], report: Report) -> Iterator[str]:
    rows = [_defect_cells(defect, report) for defect in shown]
    yield from _section("Defects", rows, len(report.unsuppressed_defects))
    groups = filter(None, map(report.group_of, shown))
    for sentence in dict.fromkeys(group.sentence for group in groups):
        yield f"\n{markdown(sentence)}."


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


def _test_cells(tests: Sequence[str], tools: Sequence[str], reason: str | None) -> _Cells:
    return {"tests": listed(tests, _TESTS_NAMED), "tools": ", ".join(tools), "reason": reason}


def _tests_to_look_at(report: Report) -> Iterator[str]:
    for category in report.to_look_at:
        groups = report.groups_of(category)
        rows = [_test_cells(each.tests, each.tools, each.reason) for each in groups[:_MAX_ROWS]]
        yield from _section(f"{category.capitalize()} tests", rows, len(groups))


def _skipped_tests(report: Report) -> Iterator[str]:
    rows = [
        _test_cells([f"{test} ({each.suite})" for test in each.tests], each.tools, each.reason)
        for each in report.skips[:_MAX_SKIP_REASONS]
    ]
    return _section("Skipped tests", rows, len(report.skips))


def _coverage(report: Report) -> Iterator[str]:
    if not report.coverage:
        return
    for each in tables(report.coverage):
        shown = each.rows[:_MAX_COVERAGE_ROWS]
        rows = [dict(zip(each.columns, row, strict=True)) for row in shown]
        yield from _section(each.title, rows, len(each.rows))
    yield f"\n{markdown(' '.join(report.coverage.notes))}"


def _command(command: str | None) -> Iterator[str]:
    if command and len(command) <= _MAX_COMMAND_LENGTH:
        yield f"\n{code_block([command], 'sh')}"


def _details(shown: Sequence[Defect], report: Report) -> Iterator[str]:
    if shown or report.sweep_command:
        yield "\n### In detail\n\nCommands run from the root of a checkout."
    for defect in shown[:_MAX_DETAILED]:
        lines = explanation_lines(defect.findings[0], report.run)
        yield f"\n{markdown(defect.fingerprint)}, {markdown(defect.kind)}:\n"
        yield code_block((shortened(line, _MAX_CELL_LENGTH) for line in lines), "text")
        yield from _command(repeat_command(defect, defect.root))
    if report.sweep_command:
        yield "\nThe sweep:"
        yield from _command(report.sweep_command)


def render(report: Report) -> str:
    facts = [*report.problems, report.commits, *report.totals]
    notes = [*report.owner_problems, *report.notes_that_matter, f"Run {report.run.run_id}"]
    shown = report.in_detail(report.unsuppressed_defects[:_MAX_ROWS])
    lines = [
        f"## cudasan-batch: {markdown(report.headline)}\n",
        *(f"> {markdown(note)}\n" for note in report.top_notes),
        *(f"- {markdown(fact)}" for fact in facts if fact),
        *_defects(shown, report),
        *_unseen_defects(report),
        *_tests_to_look_at(report),
        *_skipped_tests(report),
        *_coverage(report),
        *_details(shown, report),
        "",
        *(f"- {markdown(note)}" for note in notes),
    ]
    return "\n".join(lines) + "\n"
