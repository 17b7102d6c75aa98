"""The results of a run, as the page's script reads them."""

from cudasan_batch.orchestrator.runs.command_line import short_command
from cudasan_batch.queries.read import runs
from cudasan_batch.queries.read.runs import BriefResult
from cudasan_batch.queries.store.records import ResultRow, Verdict
from cudasan_batch.workers.model.test import Outcome

from .formatting import printable
from .overview import Overview
from .page_texts import Json, Texts
from .totals import counted_as
from .troubles import grouped

#: Of each group of troubles, this many tests come with their command and log.
_REPEATABLE = 50


def _cells(row: BriefResult, texts: Texts) -> list[object]:
    also = "with findings" if row.verdict != counted_as(row) else ""
    words = row.tool, row.suite, row.test, row.outcome, counted_as(row), also, row.reason or ""
    return [*map(texts.add, words), row.duration_s and round(row.duration_s, 3)]


def _repeat(row: ResultRow, root: str | None) -> list[str]:
    return [printable(short_command(row.command, root) or ""), printable(row.log or "")]


def results(overview: Overview, texts: Texts) -> Json:
    """Every result, the gravest first, and the groups of troubles, which name them by position."""
    groups = grouped(overview.troubles)
    ranks = {row.id: rank for rank, group in enumerate(groups) for row in group.rows}

    def order(row: BriefResult) -> tuple[int, int]:
        rank = ranks.get((row.tool, row.suite, row.test))
        if rank is not None and row.outcome != Outcome.NOT_RUN:
            return 0, rank
        if row.verdict == Verdict.FINDINGS:
            return 1, 0
        return (3, 0) if rank is None else (2, rank)

    rows = runs.brief_results(overview.store, overview.run.run_id)
    rows.sort(key=order)
    positions: dict[object, int] = {(r.tool, r.suite, r.test): n for n, r in enumerate(rows)}
    return {
        "results": [_cells(row, texts) for row in rows],
        "troubles": [
            {
                "trouble": group.trouble,
                "results": [positions[row.id] for row in group.rows],
                "repeats": [_repeat(row, overview.run.root) for row in group.rows[:_REPEATABLE]],
            }
            for group in groups
        ],
    }
