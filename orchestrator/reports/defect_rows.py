"""A run's defects as rows, which `summary` prints as JSON, CSV or Markdown."""

from collections.abc import Iterator, Sequence

from cudasan_batch.orchestrator.runs.command_line import absolute_command
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.queries.store.records import FindingRow

from .defect_text import explanation_of
from .formatting import brought_by
from .report import Report, repeat_command

#: The columns of `findings` that describe an access.
ACCESS_COLUMNS = ("access", "access_bytes", "distance_bytes", "allocation_bytes", "argument")

_OF_THE_FINDING = ("function", "kernel", "file", "line", "message", "attribution", *ACCESS_COLUMNS)

#: Each is a field of `Defect` or of its first finding, unless `_row` computes it.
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
    "headline",
    *ACCESS_COLUMNS,
)


def access_columns(finding: FindingRow) -> Row:
    return {name: getattr(finding, name) for name in ACCESS_COLUMNS}


def _row(defect: Defect) -> Row:
    computed = {
        "command": absolute_command(defect.invocation) if defect.invocation else None,
        "repeat": repeat_command(defect, defect.root),
        "brought_by": brought_by(defect),
        "headline": explanation_of(defect).headline,
        **{name: getattr(defect.findings[0], name) for name in _OF_THE_FINDING},
    }
    return {name: computed[name] if name in computed else getattr(defect, name) for name in COLUMNS}


def defect_rows(report: Report, defects: Sequence[Defect]) -> Iterator[Row]:
    return map(_row, report.with_findings(report.with_owners(defects), whole=False))
