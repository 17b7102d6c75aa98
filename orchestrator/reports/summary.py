"""Lays out a run's report as lines for the terminal.

Each `Line` is a pair of a text and a style, and the empty style is plain.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.workers.model.wording import count, listed

from .defect_text import entry_lines, explanation_of
from .formatting import Line, place
from .report import Report
from .result_groups import ResultGroup
from .selection import Selection

_TESTS_NAMED = 3
_LOGS_SHOWN = 3
_BLANK_LINE = ("", "")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much of each list a summary shows."""

    #: The defects that have a whole entry, and how many of them may be of one group.
    entries: int = 10
    of_one_group: int = 3
    #: The known defects that do not fail the run. With None, they get whole entries too.
    known: int | None = 5
    #: The reasons why tests went wrong, in each category, and why tests were skipped.
    reasons: int = 10
    skip_reasons: int = 3


NO_LIMITS = Limits(
    entries=sys.maxsize,
    of_one_group=sys.maxsize,
    known=None,
    reasons=sys.maxsize,
    skip_reasons=sys.maxsize,
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a summary is to show."""

    selection: Selection = field(default_factory=Selection)
    limits: Limits = field(default_factory=Limits)
    #: Whether it has every note, and not only those that matter in this run.
    verbose: bool = False
    #: Whether a command may name a program by its path on this machine.
    here: bool = True


def _more(number: int, noun: str, indent: str = "") -> Iterator[Line]:
    if number:
        yield f"{indent}and {count(number, f'more {noun}')}, which `summary --all` lists", ""


# The defects.


def _top(defects: Sequence[Defect], report: Report, limits: Limits) -> list[Defect]:
    """Return the first defects. One large group does not push all others out of sight."""
    top: list[Defect] = []
    taken: Counter[int] = Counter()
    for defect in defects:
        if len(top) == limits.entries:
            break
        group = report.group_of(defect)
        taken[id(group)] += 1
        if not group or taken[id(group)] <= limits.of_one_group:
            top.append(defect)
    return top


def _entries(defects: Sequence[Defect], report: Report, request: Request) -> Iterator[Line]:
    """Yield the entries of the first defects.

    A group's defects are indented, and so is a defect that follows the fault before it.
    """
    top = report.with_findings(report.with_owners(_top(defects, report, request.limits)))
    shown = {defect.fingerprint for defect in top}
    last_group = None
    for defect in top:
        group = report.group_of(defect)
        if group and group is not last_group:
            yield f"{group.sentence}:", "bold"
            yield _BLANK_LINE
        last_group = group
        is_under_its_fault = report.order.faults.get(defect.fingerprint) in shown
        depth = int(group is not None) + int(is_under_its_fault)
        indent = "    " * depth
        for text, style in entry_lines(defect, report, here=request.here):
            yield indent + text, style
        yield _BLANK_LINE
    if len(top) < len(defects):
        yield from _more(len(defects) - len(top), "defect")
        yield _BLANK_LINE


def _known_defects(defects: Sequence[Defect], report: Report, limit: int) -> Iterator[Line]:
    yield "Known defects, which do not fail the run:", "bold"
    for defect in report.with_findings(defects[:limit], whole=False):
        headline = explanation_of(defect).headline
        yield f"  {defect.fingerprint}  {headline}, in {place(defect, defect.root)}", ""
    yield from _more(len(defects[limit:]), "defect", indent="  ")
    yield _BLANK_LINE


def _all_defects(report: Report, request: Request) -> Iterator[Line]:
    defects = report.unsuppressed_defects
    if request.limits.known is None:
        yield from _entries(defects, report, request)
        return
    # The urgent ones come first, with the known faults that they are listed under.
    positions = (number for number, each in enumerate(defects, 1) if each.fails_run or each.is_new)
    urgent = max(positions, default=0)
    yield from _entries(defects[:urgent], report, request)
    if defects[urgent:]:
        yield from _known_defects(defects[urgent:], report, request.limits.known)


def _selected_defects(report: Report, request: Request) -> Iterator[Line]:
    defects = request.selection.of(report, report.unsuppressed_defects)
    yield f"{count(len(defects), 'defect')} {request.selection.description}", "bold"
    yield _BLANK_LINE
    yield from _entries(defects, report, request)


# The tests.


def _tests_line(names: Sequence[str], tools: Sequence[str], reason: str) -> Line:
    tests = listed(names, _TESTS_NAMED)
    if len(names) > _TESTS_NAMED:
        tests = f"{count(len(names), 'test')}: {tests}"
    return f"  {tests} under {', '.join(tools)}: {reason}", ""


def _group_lines(report: Report, group: ResultGroup) -> Iterator[Line]:
    yield _tests_line(group.tests, group.tools, group.reason or group.outcome)
    logs = list(dict.fromkeys(row.log for row in group.rows if row.log))
    for log in logs[:_LOGS_SHOWN]:
        yield f"    log {report.log_location(log)}", "dim"


def _tests_to_look_at(report: Report, limit: int) -> Iterator[Line]:
    for category in report.to_look_at:
        groups = report.groups_of(category)
        if not groups:
            continue
        yield f"{category.capitalize()} tests:", "bold yellow"
        for group in groups[:limit]:
            yield from _group_lines(report, group)
        more = sum(len(group.tests) for group in groups[limit:])
        yield from _more(more, "test", indent="  ")
        yield _BLANK_LINE


def _skipped_tests(report: Report, limit: int) -> Iterator[Line]:
    if not report.skips:
        return
    yield "Skipped tests:", "bold"
    for each in report.skips[:limit]:
        names = [f"{test} ({each.suite})" for test in each.tests]
        yield _tests_line(names, each.tools, each.reason or "no reason given")
    more = sum(len(each.tests) for each in report.skips[limit:])
    yield from _more(more, "test", indent="  ")
    yield _BLANK_LINE


# The whole.


def _next_steps(report: Report) -> str:
    (first,) = report.with_findings(report.unsuppressed_defects[:1])
    if not report.verify_command(first):
        return "`show FINGERPRINT` tells more."
    steps = "`show FINGERPRINT` tells more, and `verify FINGERPRINT` checks a fix."
    return f"Repeat commands start at the root of a checkout. {steps}" if report.failing else steps


def _hints(report: Report) -> Iterator[str]:
    if report.unsuppressed_defects:
        yield _next_steps(report)
        yield from report.owner_problems
    acceptable = ["these defects"] if report.failing else []
    if report.failures_without_a_rule and not report.passed:
        acceptable.append("these tests' failures")
    if acceptable:
        what = " and ".join(acceptable)
        yield f"`summary --suppressions` prints the settings that accept {what}."
    if any(defect.fails_run and defect.nvidia_library for defect in report.unsuppressed_defects):
        yield '[[suppress]] with nvidia_library = "*" accepts all those inside NVIDIA\'s libraries.'


def list_lines(report: Report, request: Request) -> Iterator[Line]:
    """Yield the defects and the tests. A selection leaves the tests out."""
    if request.selection:
        yield from _selected_defects(report, request)
        return
    yield from _all_defects(report, request)
    yield from _tests_to_look_at(report, request.limits.reasons)
    yield from _skipped_tests(report, request.limits.skip_reasons)


def summary_lines(report: Report, request: Request) -> Iterator[Line]:
    """Yield the summary. The verdict is repeated at the end, since the top may scroll away."""
    verdict_style = "bold green" if report.passed else "bold red"
    yield report.headline, verdict_style
    yield from ((note, "bold yellow") for note in report.top_notes)
    yield from ((problem, "red") for problem in report.problems)
    yield from ((total, "") for total in report.totals)
    yield _BLANK_LINE
    yield from list_lines(report, request)
    yield from ((hint, "dim") for hint in _hints(report))
    notes = report.notes if request.verbose else report.notes_that_matter
    yield from ((note, "dim") for note in notes)
    yield f"{report.headline} (run {report.run.run_id})", verdict_style
