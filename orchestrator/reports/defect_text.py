"""A finding's explanation with its source line, and a defect's entry in a list, as plain text."""

from collections.abc import Iterator

from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.records import FindingRow, RunRow

from .explanation import Explanation, Site, explain
from .formatting import Line, brought_by, tests_hit
from .report import Report, repeat_command
from .sources import source_of
from .stacks import caller_to_quote, short_place


def explanation_of(defect: Defect) -> Explanation:
    """Explain the first of a defect's findings, which must have been filled in."""
    return explain(defect.findings[0].finding, defect.root)


def _quoted(site: Site, run: RunRow) -> Iterator[str]:
    excerpt = source_of(site.frame, run)
    text = excerpt.text_of(site.frame.line)
    if text:
        remarks = [site.label, "may not be the line that ran" if excerpt.notice else ""]
        remark = f"  ({', '.join(filter(None, remarks))})" if any(remarks) else ""
        yield f"  {site.frame.line} | {text.strip()}{remark}"


def explanation_lines(finding: FindingRow, run: RunRow) -> list[str]:
    """Say what happened and where, and quote the source. The first line is the headline."""
    explanation = explain(finding.finding, run.root)
    lines = [explanation.headline, explanation.place]
    for site in explanation.sites:
        lines += _quoted(site, run)
    caller = caller_to_quote(finding)
    if caller:
        lines.append(f"called from {short_place(caller, run.root)}")
        lines += _quoted(Site("", caller), run)
    return [line for line in [*lines, *explanation.details] if line]


def status_of(defect: Defect) -> str:
    """Return the status that a list shows, in which a suppressed defect is not new or known."""
    if defect.suppressed_by and not defect.is_unseen:
        return "suppressed"
    return defect.status or ""


def _other_lines(defect: Defect) -> str | None:
    numbers = [str(line) for line in defect.lines if line != defect.findings[0].line]
    if not numbers:
        return None
    noun = "line" if len(numbers) == 1 else "lines"
    return f"{noun} {', '.join(numbers)}"


def _facts(defect: Defect, report: Report, *, here: bool) -> dict[str, str | None]:
    fault = defect.after_fault
    return {
        "also at": _other_lines(defect),
        "after": fault and f"the fault {fault}, which may be its cause: fix that first",
        "inside": defect.nvidia_library and f"NVIDIA's {defect.nvidia_library}",
        "doubt": report.known_false_reports.get(defect.fingerprint),
        "rule": defect.suppressed_by,
        "unseen": defect.not_checked,
        "tests": None if defect.is_unseen else tests_hit(defect),
        "commit": brought_by(defect),
        "owner": defect.owner,
        "issue": defect.issue,
        "repeat": repeat_command(defect, defect.root, here=here),
    }


def entry_lines(defect: Defect, report: Report, *, here: bool) -> Iterator[Line]:
    """Yield a defect's entry. It needs `Report.with_findings` and `Report.with_owners`.

    With `here`, the command may name a program by its path on this machine.
    """
    title = f"{defect.tool} {defect.kind} ({defect.severity})"
    style = "bold red" if defect.severity == "error" else "bold yellow"
    yield f"{defect.fingerprint}  {status_of(defect)}  {title}", style
    headline, *rest = explanation_lines(defect.findings[0], report.last_run_of(defect))
    yield f"  {headline}", "bold"
    yield from ((f"  {line}", "") for line in rest)
    for label, text in _facts(defect, report, here=here).items():
        if text:
            yield f"  {label:8}{text}", "dim" if label == "repeat" else ""
