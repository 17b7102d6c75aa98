"""A run as JUnit XML, which has a failure or an error exactly when its exit code is not 0."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from cudasan_batch.orchestrator.runs.command_line import short_command
from cudasan_batch.queries.read import runs
from cudasan_batch.queries.store.records import FindingRow, ResultRow, TestId, Verdict

from .formatting import place, printable
from .overview import Overview

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(
        parent, tag, {name: printable(value) for name, value in attributes.items()}
    )
    element.text = text and printable(text)
    return element


def _inside(finding: FindingRow) -> str:
    return f" (inside NVIDIA's {finding.nvidia_library})" if finding.nvidia_library else ""


def _describe(finding: FindingRow, root: str | None) -> str:
    heading = f"{finding.fingerprint} in {place(finding, root)}{_inside(finding)}"
    command = short_command(finding.command, root, finding.kind)
    return "\n".join(filter(None, [heading, finding.raw, command]))


def _add_trouble(case: Element, tag: str, kind: str, row: ResultRow, root: str | None) -> None:
    _add(case, tag, short_command(row.command, root), type=kind, message=row.reason or kind)


def _fill(
    case: Element, result: ResultRow | None, findings: Sequence[FindingRow], overview: Overview
) -> None:
    """`result` is None for findings of no single test, and of a test that has not ended."""
    run = overview.run
    failing = [row for row in findings if row.fingerprint in overview.failing]
    if failing:
        details = "\n\n".join(_describe(row, run.root) for row in failing)
        first = min(failing, key=lambda row: bool(row.nvidia_library))
        _add(case, "failure", details, type=first.kind, message=first.message + _inside(first))
    elif result and overview.test_failed(result):
        _add_trouble(case, "failure", "failed", result, run.root)
    elif result and result.flaky and run.fail_on_flaky:
        _add_trouble(case, "failure", "flaky", result, run.root)
    if result and not result.checked:
        _add_trouble(case, "error", "unchecked", result, run.root)
    if result and not len(case) and result.verdict in (Verdict.SKIPPED, Verdict.NO_CUDA):
        _add(case, "skipped", message=result.reason or result.verdict)
    remarks = [_describe(r, run.root) for r in findings if r.fingerprint not in overview.failing]
    if result and result.flaky:
        remarks.append(f"flaky: {result.reason}")
    if remarks:
        _add(case, "system-out", "\n\n".join(remarks))


def _add_warnings(document: Element, overview: Overview) -> None:
    """As skipped cases, which CI systems list without failing the job."""
    if overview.warnings:
        name = "cudasan-batch.warnings"
        suite = _add(document, "testsuite", name=name)
        for warning in overview.warnings:
            _add(_add(suite, "testcase", classname=name, name=warning), "skipped", message=warning)


def _add_problems(document: Element, overview: Overview) -> None:
    problems = overview.problems
    if overview.run.status == "running":
        problems.append("the run has not finished")
    shown = any(element.tag in ("failure", "error") for element in document.iter())
    if problems or not (overview.passed or shown):
        suite = _add(document, "testsuite", name="cudasan-batch")
        case = _add(suite, "testcase", classname="cudasan-batch", name="run")
        _add(case, "error", type="unchecked", message="; ".join(problems) or overview.headline)


def _count(element: Element) -> None:
    for name, tag in _COUNTED.items():
        element.set(name, str(sum(1 for _ in element.iter(tag))))
    seconds = sum(float(case.get("time", 0)) for case in element.iter("testcase"))
    element.set("time", f"{seconds:.3f}")


def render(overview: Overview) -> str:
    run = overview.run
    findings: dict[TestId, list[FindingRow]] = defaultdict(list)
    for row in runs.unsuppressed_findings(overview.store, run.run_id):
        findings[row.id].append(row)
    results = {row.id: row for row in runs.results(overview.store, run.run_id)}
    document = Element("testsuites", name="cudasan-batch")
    _add_warnings(document, overview)
    suites: dict[str, Element] = {}
    started = f"{run.started_at:%Y-%m-%dT%H:%M:%S}"
    for id in dict.fromkeys([*results, *findings]):
        (tool, suite, test), result = id, results.get(id)
        if (name := f"{suite}.{tool}") not in suites:
            suites[name] = _add(document, "testsuite", name=name, timestamp=started)
        case = _add(suites[name], "testcase", classname=name, name=test or "(no single test)")
        case.set("time", f"{(result and result.duration_s) or 0:.3f}")
        _fill(case, result, findings.get(id, []), overview)
    _add_problems(document, overview)
    for element in [*document, document]:
        _count(element)
    indent(document)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(document, encoding="unicode")}\n'
