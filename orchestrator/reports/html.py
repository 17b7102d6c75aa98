"""A run as one self-contained page. Its script draws rows from embedded data, a page at a time."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from cudasan_batch import __version__
from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.read.runs import BriefResult
from cudasan_batch.queries.store.records import ResultRow, Verdict
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.model.wording import duration, shortened

from .coverage import Coverage
from .coverage_tables import tables
from .formatting import Json, printable
from .page_defects import defects_data
from .page_texts import Texts
from .report import Report, repeat_command
from .summary import Limits, Request, list_lines
from .totals import counted_as

#: A reader whose browser blocks scripts sees the summary's lists instead, with these limits.
_WITHOUT_SCRIPTS = Request(
    limits=Limits(entries=100, of_one_group=100, known=None, reasons=50), here=False
)
#: In each group of results to look at, this many come with their command and log.
_RESULTS_WITH_COMMANDS = 50
# A template library has tens of thousands of kernels, with names of several kilobytes.
_MAX_COVERAGE_ROWS = 2000
_MAX_CELL_LENGTH = 400

_STYLES = ("base", "header", "defects", "results", "coverage")
#: The scripts share one scope, in this order. Each view adds its own tab, as data.js describes.
_SCRIPTS = (
    "data",
    "elements",
    "address",
    "sorting",
    "defect",
    "defects",
    "to_look_at",
    "results",
    "coverage",
    "theme",
    "scrolling",
    "report",
)


# The results.


def _result_cells(row: BriefResult, texts: Texts) -> list[object]:
    """Return the cells in the order in which data.js reads them."""
    verdict = counted_as(row)
    also = "with findings" if row.verdict != verdict else ""
    words = [row.tool, row.suite, row.test, row.outcome, verdict, also, row.reason or ""]
    seconds = row.duration_s and round(row.duration_s, 3)
    return [*map(texts.add, words), seconds]


def _command_and_log(row: ResultRow, root: str | None) -> list[str]:
    return [printable(repeat_command(row, root) or ""), printable(row.log or "")]


def _most_severe_first(report: Report) -> list[BriefResult]:
    groups = report.result_groups
    group_ranks = {row.id: rank for rank, group in enumerate(groups) for row in group.rows}

    def order(row: BriefResult) -> tuple[int, int]:
        """Put what went wrong first, then findings, then tests that never ran, then the rest."""
        group_rank = group_ranks.get(row.id)
        if group_rank is not None and row.outcome != Outcome.NOT_RUN:
            return 0, group_rank
        if row.verdict == Verdict.FINDINGS:
            return 1, 0
        if group_rank is not None:
            return 2, group_rank
        return 3, 0

    return sorted(report.brief_results, key=order)


def _results(report: Report, texts: Texts) -> Json:
    """Return every result, and the groups to look at, which refer to results by position."""
    rows = _most_severe_first(report)
    positions = {row.id: position for position, row in enumerate(rows)}
    return {
        "results": [_result_cells(row, texts) for row in rows],
        "resultGroups": [
            {
                "category": group.category,
                "reason": group.reason and printable(group.reason),
                "results": [positions[row.id] for row in group.rows],
                "repeats": [
                    _command_and_log(row, report.run.root)
                    for row in group.rows[:_RESULTS_WITH_COMMANDS]
                ],
            }
            for group in report.result_groups
        ],
    }


def _coverage(coverage: Coverage, texts: Texts) -> Json:
    return {
        "totals": [printable(line) for line in coverage.totals],
        "notes": [printable(note) for note in coverage.notes],
        "tables": [
            {
                "name": table.name,
                "title": table.title,
                "columns": table.columns,
                "total": len(table.rows),
                "rows": [
                    [texts.add(shortened(cell, _MAX_CELL_LENGTH)) for cell in row]
                    for row in table.rows[:_MAX_COVERAGE_ROWS]
                ],
            }
            for table in tables(coverage)
        ],
    }


# The page.


def _data(report: Report) -> Json:
    texts = Texts()
    return {
        "runId": report.run.run_id,
        "testsExplainVerdict": report.run.exit_code in (Exit.UNCHECKED, Exit.TEST_FAILED),
        **defects_data(report, texts),
        **_results(report, texts),
        "hasProblems": bool(report.obstacles),
        "coverage": _coverage(report.coverage, texts) if report.coverage else None,
        "texts": texts.all(),
    }


def _tone(report: Report) -> str:
    if report.passed:
        return "good"
    return "bad" if report.run.exit_code in (Exit.FINDINGS, Exit.TEST_FAILED) else "warn"


def render(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "duration": duration}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html").render(
        report=report,
        run=report.run,
        version=__version__,
        styles=_STYLES,
        scripts=_SCRIPTS,
        tone=_tone(report),
        data=_data(report),
        plain_lists="\n".join(text for text, _ in list_lines(report, _WITHOUT_SCRIPTS)),
    )
