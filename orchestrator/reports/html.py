"""A run as one self-contained page. Its script draws rows from embedded data, a page at a time."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from cudasan_batch import __version__
from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.runs import BriefResult
from cudasan_batch.queries.store.records import ResultRow, RunRow, Verdict
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.model.wording import duration, shortened

from .coverage import Coverage, tables
from .formatting import Json, Located, brought_by, place, printable, short_commit
from .report import Report, repeat_command
from .sentences import counted_as
from .sources import own_frames, own_place, short_place, source_of, stretches

#: Later defects are listed without source, stacks or record, so that the page stays small.
DETAILED_DEFECTS = 2000
_PLACES_QUOTED = 10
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
    "defect",
    "defects",
    "to_look_at",
    "results",
    "coverage",
    "report",
)


class _Texts:
    """Texts that the page's data holds once, and refers to by number.

    Frames, reasons and the lines of records repeat so often that they would fill the page.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def add(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def all(self) -> list[str]:
        return [printable(text) for text in self._numbers]


# The defects.


def _source(where: Located, label: str | None, run: RunRow, texts: _Texts) -> Json:
    excerpt = source_of(where, run)
    return {
        "place": printable(place(where, run.root)),
        "label": label,
        "line": where.line,
        "lines": [(number, texts.add(text)) for number, text in excerpt.lines],
        "notice": excerpt.notice,
    }


def _sources(defect: Defect, run: RunRow, texts: _Texts) -> list[Json]:
    sources = []
    for finding in defect.findings[:_PLACES_QUOTED]:
        if finding.file:
            label = "new line" if finding.line in defect.new_lines else None
            sources.append(_source(finding, label, run, texts))
    first = defect.findings[0]
    caller = own_place(first)
    if caller and (caller.file, caller.line) != (first.file, first.line):
        sources.append(_source(caller, "called from", run, texts))
    return sources


def _stack(stack: Sequence[Frame], root: str | None, texts: _Texts) -> list[Json]:
    own = set(own_frames(stack))
    return [
        {
            "folded": stretch.is_folded,
            "own": [index for index, frame in enumerate(stretch.frames) if frame in own],
            "frames": [texts.add(short_place(frame, root)) for frame in stretch.frames],
        }
        for stretch in stretches(stack)
    ]


def _first_finding(defect: Defect, run: RunRow, texts: _Texts) -> Json:
    finding = defect.findings[0]
    return {
        "place": printable(place(finding, defect.root)),
        "message": printable(finding.message),
        "command": printable(repeat_command(finding, defect.root) or ""),
        "test": printable(finding.test or ""),
        "sources": _sources(defect, run, texts),
        "device": _stack(finding.device_stack, defect.root, texts),
        "host": _stack(finding.host_stack, defect.root, texts),
        "record": [texts.add(line) for line in (finding.raw or "").splitlines()],
        "log": finding.log and printable(finding.log),
    }


def _group(defect: Defect) -> str:
    """Return the key of its heading in defects.js."""
    if defect.is_unseen:
        return "unseen"
    if defect.suppressed_by:
        return "suppressed"
    if defect.nvidia_library:
        return "nvidia"
    return "new" if defect.is_new else "known"


def _defect(defect: Defect, last_run: RunRow, report: Report, texts: _Texts) -> Json:
    group = _group(defect)
    entry: Json = {
        "fingerprint": defect.fingerprint,
        "group": group,
        "status": "suppressed" if group == "suppressed" else defect.status,
        "tool": defect.tool,
        "kind": defect.kind,
        "severity": defect.severity,
        "place": printable(place(defect, defect.root)),
        "first": defect.first_run,
        "last": defect.last_run,
        "newLines": defect.new_lines,
    }
    optional_texts = {
        "message": defect.message,
        "reason": defect.not_checked,
        "suppressedBy": defect.suppressed_by,
        "library": defect.nvidia_library,
        "owner": defect.owner,
        "issue": defect.issue,
        "broughtBy": brought_by(defect),
        "mayBeFalse": report.known_false_reports.get(defect.fingerprint),
    }
    entry |= {name: printable(text) for name, text in optional_texts.items() if text}
    if not defect.is_unseen:
        entry |= {
            "occurrences": defect.occurrences,
            "lines": defect.lines,
            "tests": [printable(test) for test in defect.tests],
            "suites": [printable(suite) for suite in defect.suites],
        }
    if defect.findings:
        entry |= _first_finding(defect, last_run, texts)
    return entry


def _run(run: RunRow) -> Json:
    return {
        "time": f"{run.started_at:%Y-%m-%d %H:%M} UTC",
        "commit": printable(short_commit(run.git_commit or "")),
        "branch": printable(run.git_branch or ""),
    }


def _defects(report: Report, texts: _Texts) -> Json:
    defects = report.with_owners([*report.defects_new_first, *report.unseen_defects])
    defects[:DETAILED_DEFECTS] = report.with_findings(defects[:DETAILED_DEFECTS])
    runs = report.runs_that_saw(defects)
    return {
        "runs": {run_id: _run(run) for run_id, run in runs.items()},
        "defects": [
            _defect(each, runs.get(each.last_run, report.run), report, texts) for each in defects
        ],
    }


# The results.


def _result_cells(row: BriefResult, texts: _Texts) -> list[object]:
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
        group_rank = group_ranks.get(row.id)
        if group_rank is not None and row.outcome != Outcome.NOT_RUN:
            return 0, group_rank
        if row.verdict == Verdict.FINDINGS:
            return 1, 0
        if group_rank is not None:
            return 2, group_rank
        return 3, 0

    return sorted(report.brief_results, key=order)


def _results(report: Report, texts: _Texts) -> Json:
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


def _coverage(coverage: Coverage, texts: _Texts) -> Json:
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
    texts = _Texts()
    return {
        "runId": report.run.run_id,
        "testsExplainVerdict": report.run.exit_code in (Exit.UNCHECKED, Exit.TEST_FAILED),
        **_defects(report, texts),
        **_results(report, texts),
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
    )
