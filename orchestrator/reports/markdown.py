"""A run, for a CI job's summary."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

from cudasan_batch.orchestrator.runs.command_line import short_command, submit_command
from cudasan_batch.queries.read.runs import RunDefect
from cudasan_batch.workers.model.wording import shortened

from .commits import commit_line
from .coverage_tables import tables
from .follow_ups import FollowUp, FollowUps
from .formatting import INSIDE_NVIDIA, markdown, place, printable, tests_hit
from .overview import Overview
from .troubles import grouped

#: GitHub refuses a summary of more than 1 MiB.
_MAX_ROWS, _MAX_CELL, _MAX_COMMANDS, _MAX_COMMAND = 100, 300, 20, 4000
_MAX_COVERAGE_ROWS = 20
_Cells = Mapping[str, str | None]


class _Link(str):
    """A cell that is an address."""


def link(address: str) -> str:
    return f"<{quote(address, safe=':/?#@!$&()*+,;=%')}>"


def code_block(lines: Iterable[str], language: str) -> str:
    text = printable("\n".join(lines))
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}{language}\n{text}\n{fence}"


def _cell(value: object) -> str:
    return link(value) if isinstance(value, _Link) else "" if value is None else markdown(value)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(map(markdown, columns))} |"
    yield "|" + " --- |" * len(columns)
    for row in rows:
        yield f"| {' | '.join(map(_cell, row))} |"


def _section(title: str, rows: Sequence[_Cells], total: int) -> Iterator[str]:
    """`rows` are the first of `total`. A column that is empty in all of them is left out."""
    if rows:
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        cells = (
            [(text := row[name]) and shortened(text, _MAX_CELL) for name in columns] for row in rows
        )
        yield f"\n### {title}\n"
        yield from table(columns, cells)
    if total > len(rows):
        yield f"\nAnd {total - len(rows):,} more."


def _defect_cells(defect: RunDefect, follow_up: FollowUp, overview: Overview) -> _Cells:
    return {
        "status": overview.statuses[defect.fingerprint],
        "kind": defect.kind,
        "where": place(defect, overview.run.root),
        "tests": tests_hit(defect),
        "fingerprint": defect.fingerprint,
        "library": defect.nvidia_library,
        "commit": follow_up.commit,
        "owner": follow_up.owner,
        "issue": follow_up.issue and _Link(follow_up.issue),
    }


def _defects(overview: Overview, defects: list[RunDefect], follow_ups: FollowUps) -> Iterator[str]:
    for title, inside in [("Defects", False), (INSIDE_NVIDIA, True)]:
        own = [defect for defect in defects if bool(defect.nvidia_library) == inside]
        known = follow_ups.of([defect.fingerprint for defect in own[:_MAX_ROWS]])
        rows = [_defect_cells(each, known[each.fingerprint], overview) for each in own[:_MAX_ROWS]]
        yield from _section(title, rows, len(own))


def _no_longer_seen(overview: Overview) -> Iterator[str]:
    changes = overview.no_longer_seen
    rows = [
        {
            "status": change.status,
            "kind": change.kind,
            "where": place(change, overview.run.root),
            "fingerprint": change.fingerprint,
            "reason": change.reason,
        }
        for change in changes[:_MAX_ROWS]
    ]
    return _section("No longer seen", rows, len(changes))


def _troubles(overview: Overview) -> Iterator[str]:
    for title, results in overview.trouble_sections.items():
        rare_first = [row for group in grouped({title: results}) for row in group.rows]
        rows = [
            {"tool": row.tool, "suite": row.suite, "test": row.test, "reason": row.reason}
            for row in rare_first[:_MAX_ROWS]
        ]
        yield from _section(title, rows, len(results))


def _coverage(overview: Overview) -> Iterator[str]:
    if coverage := overview.coverage:
        for each in tables(coverage):
            rows = [dict(zip(each.columns, r, strict=True)) for r in each.rows[:_MAX_COVERAGE_ROWS]]
            yield from _section(each.title, rows, len(each.rows))
        yield f"\n{markdown(' '.join(coverage.notes))}"


def _commands(overview: Overview, defects: list[RunDefect]) -> Iterator[str]:
    run = overview.run
    commands = [
        (
            f"{d.fingerprint}, {d.kind} in {place(d, run.root)}",
            short_command(d.command, run.root, d.kind),
        )
        for d in defects[:_MAX_COMMANDS]
    ]
    commands.append(("The sweep", submit_command(run)))
    if usable := [(what, each) for what, each in commands if each and len(each) <= _MAX_COMMAND]:
        yield "\n### To repeat\n\nRun these from the root of a checkout."
    for what, command in usable:
        yield f"\n{markdown(shortened(what, _MAX_CELL))}:\n\n{code_block([command], 'sh')}"


def render(overview: Overview) -> str:
    run, follow_ups = overview.run, FollowUps(overview.store, overview.run)
    defects = overview.active_defects
    facts = [*overview.problems, commit_line(overview.store, run), *overview.totals]
    notes = [*follow_ups.problems, *overview.notes, f"Run {run.run_id}"]
    lines = [
        f"## cudasan-batch: {markdown(overview.headline)}\n",
        *(f"> {markdown(warning)}\n" for warning in overview.warnings),
        *(f"- {markdown(fact)}" for fact in facts if fact),
        *_defects(overview, defects, follow_ups),
        *_no_longer_seen(overview),
        *_troubles(overview),
        *_coverage(overview),
        *_commands(overview, defects),
        "",
        *(f"- {markdown(note)}" for note in notes),
    ]
    return "\n".join(lines) + "\n"
