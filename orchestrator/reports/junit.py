"""A run as JUnit XML, which has a failure or an error exactly when its exit code is not 0."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from cudasan_batch.orchestrator.judge.gate import is_unexpectedly_flaky
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow, Verdict
from cudasan_batch.workers.model.test import Outcome

from .defect_text import explanation_lines
from .explanation import explain
from .formatting import printable
from .report import Report, repeat_command
from .result_groups import without_sanitizer

#: The attributes that hold a count, and the element that each of them counts.
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    printable_attributes = {name: printable(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, printable_attributes)
    element.text = text and printable(text)
    return element


def _library_mark(finding: FindingRow) -> str:
    return f" (inside NVIDIA's {finding.nvidia_library})" if finding.nvidia_library else ""


def _describe(finding: FindingRow, run: RunRow) -> str:
    lines = [
        *explanation_lines(finding, run),
        f"defect {finding.fingerprint}{_library_mark(finding)}",
        finding.after_fault and f"seen after the fault {finding.after_fault}: fix that first",
        finding.raw,
        repeat_command(finding, run.root),
    ]
    return "\n".join(filter(None, lines))


def _add_findings(case: Element, findings: Sequence[FindingRow], run: RunRow) -> None:
    details = "\n\n".join(_describe(finding, run) for finding in findings)
    first = findings[0]
    headline = explain(first.finding, run.root).headline
    _add(case, "failure", details, type=first.kind, message=headline + _library_mark(first))


def _add_result(case: Element, tag: str, category: str, row: ResultRow, root: str | None) -> None:
    message = row.reason or category
    if row.fails_without_sanitizer is not None:
        message += f" ({without_sanitizer(row.fails_without_sanitizer)})"
    _add(case, tag, repeat_command(row, root), type=category, message=message)


def _fill_case(
    case: Element, result: ResultRow | None, findings: Sequence[FindingRow], report: Report
) -> None:
    """Add a test's failure, error, skip and output to its case.

    `result` is None for findings of no single test, and of a test that has not ended.
    """
    root = report.run.root
    failing = [finding for finding in findings if finding.fingerprint in report.failing]
    passed_over = [finding for finding in findings if finding.fingerprint not in report.failing]
    excuse = report.excuse_for(result) if result else None

    if failing:
        _add_findings(case, failing, report.run)
    elif result and result.fails_run and not excuse:
        _add_result(case, "failure", "failed", result, root)
    elif result and is_unexpectedly_flaky(result) and report.run.fail_on_flaky:
        _add_result(case, "failure", "flaky", result, root)

    if result and not result.checked and not excuse:
        _add_result(case, "error", "unchecked", result, root)

    is_failure_or_error = len(case) > 0
    if result and not is_failure_or_error:
        if excuse:
            _add(case, "skipped", message=excuse)
        elif result.verdict in (Verdict.SKIPPED, Verdict.NO_CUDA):
            _add(case, "skipped", message=result.reason or result.verdict)

    output = [_describe(finding, report.run) for finding in passed_over]
    if result and failing and result.outcome == Outcome.FAILED and result.reason:
        output.append(f"failed: {result.reason}")
    if result and result.flaky:
        output.append(f"flaky: {result.reason}")
    if output:
        _add(case, "system-out", "\n\n".join(output))


def _add_tests(document: Element, report: Report) -> None:
    results = {row.id: row for row in report.results}
    findings = report.findings_by_test
    started = f"{report.run.started_at:%Y-%m-%dT%H:%M:%S}"
    suites: dict[str, Element] = {}
    for test_id in dict.fromkeys([*results, *findings]):
        tool, suite, test = test_id
        name = f"{suite}.{tool}"
        if name not in suites:
            suites[name] = _add(document, "testsuite", name=name, timestamp=started)
        case = _add(suites[name], "testcase", classname=name, name=test or "(no single test)")
        result = results.get(test_id)
        seconds = result.duration_s if result else None
        case.set("time", f"{seconds or 0:.3f}")
        _fill_case(case, result, findings.get(test_id, []), report)


def _add_top_notes(document: Element, report: Report) -> None:
    """Add a skipped case for each note, which CI systems list without failing the job."""
    verdict = [report.headline] if report.checked_less else []
    notes = [*verdict, *report.top_notes]
    if not notes:
        return
    name = "cudasan-batch.warnings"  # Users' CI filters on this name.
    suite = _add(document, "testsuite", name=name)
    for note in notes:
        case = _add(suite, "testcase", classname=name, name=note)
        _add(case, "skipped", message=note)


def _add_problems(document: Element, report: Report) -> None:
    """Add an error for the run itself if it has problems, or if no test explains its exit code."""
    problems = report.obstacles
    has_failures = any(element.tag in ("failure", "error") for element in document.iter())
    is_unexplained = not report.passed and not has_failures
    if problems or is_unexplained:
        suite = _add(document, "testsuite", name="cudasan-batch")
        case = _add(suite, "testcase", classname="cudasan-batch", name="run")
        _add(case, "error", type="unchecked", message="; ".join(problems) or report.headline)


def _add_counts(element: Element) -> None:
    for name, tag in _COUNTED.items():
        element.set(name, str(sum(1 for _ in element.iter(tag))))
    seconds = sum(float(case.get("time", 0)) for case in element.iter("testcase"))
    element.set("time", f"{seconds:.3f}")


def render(report: Report) -> str:
    document = Element("testsuites", name="cudasan-batch")
    _add_top_notes(document, report)
    _add_tests(document, report)
    _add_problems(document, report)
    for element in [*document, document]:
        _add_counts(element)
    indent(document)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(document, encoding="unicode")}\n'
