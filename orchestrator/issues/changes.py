"""Finds the changes that bring the issues in line with the store, and makes them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cudasan_batch.orchestrator.reports.report import Report
from cudasan_batch.queries.history.branches import finished_main_histories
from cudasan_batch.queries.history.changes import DefectRow, defect_rows_of
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.reader import Store

from . import github, texts
from .github import Issue
from .marks import Mark, mark_in, with_mark
from .rules import Action, action_for, ending_of


@dataclass(frozen=True)
class Change:
    action: Action
    fingerprint: str
    #: None if the issue is yet to be opened.
    issue: Issue | None
    #: The issue's new body.
    body: str
    #: A new issue has a title, and any other change has a comment.
    title: str = ""
    comment: str = ""


@dataclass(frozen=True)
class Plan:
    changes: Sequence[Change]
    #: How many further changes the limit leaves to a later call.
    postponed: int
    #: Why some owners may be missing.
    notes: Sequence[str]


@dataclass(frozen=True)
class _Sighting:
    """An open defect, as the report of the run that last showed it describes it."""

    row: DefectRow
    defect: Defect
    report: Report


def _by_fingerprint(issues: Iterable[Issue]) -> dict[str, Issue]:
    """Return the issue of each defect. If someone has copied an issue, the oldest one counts."""
    found: dict[str, Issue] = {}
    for issue in issues:
        mark = mark_in(issue.body)
        if mark:
            found.setdefault(mark.fingerprint, issue)
    return found


def _sightings(store: Store, rows: Iterable[DefectRow]) -> Iterator[_Sighting]:
    by_run: dict[str, dict[str, DefectRow]] = defaultdict(dict)
    for row in rows:
        by_run[row.last_run][row.fingerprint] = row
    for run_id in filter(store.has_run, by_run):
        wanted = by_run[run_id]
        report = Report(store, store.run(run_id))
        defects = [each for each in report.defects if each.fingerprint in wanted]
        for defect in report.with_owners(defects):
            yield _Sighting(wanted[defect.fingerprint], defect, report)


def _needs_an_issue(defect: Defect) -> bool:
    """Tell whether a defect can fail a run, and has no issue from a `[[triage]]` rule yet."""
    return not (defect.issue or defect.is_process_leak)


def _announcement(sighting: _Sighting, issue: Issue | None, label: str) -> Change:
    report = sighting.report
    (defect,) = report.with_findings([sighting.defect])
    fingerprint = defect.fingerprint
    if issue is None:
        body = texts.body(defect, report, label)
        return Change(Action.OPEN, fingerprint, None, body, title=texts.title(defect))
    body = with_mark(issue.body, Mark(fingerprint))
    comment = texts.reopening_comment(defect, report)
    return Change(Action.REOPEN, fingerprint, issue, body, comment=comment)


def _closing(row: DefectRow, issue: Issue) -> Change:
    body = with_mark(issue.body, Mark(row.fingerprint, ending_of(row)))
    return Change(Action.CLOSE, row.fingerprint, issue, body, comment=texts.closing_comment(row))


def plan(store: Store, listed: Iterable[Issue], label: str, limit: int) -> Plan:
    """Return at most `limit` changes of each kind. An issue of an unknown defect is left alone.

    Unfinished runs do not count, since a retry may yet show that the sweep caused a finding.
    """
    issues = _by_fingerprint(listed)
    due: dict[Action | None, list[DefectRow]] = defaultdict(list)
    for row in defect_rows_of(store, finished_main_histories(store.runs), save=False):
        due[action_for(row, issues.get(row.fingerprint))].append(row)

    sightings = list(_sightings(store, [*due[Action.OPEN], *due[Action.REOPEN]]))
    # Tonight's defect must not wait behind hundreds from the first night.
    sightings.sort(key=lambda each: each.row.first_run, reverse=True)
    returned = [each for each in sightings if each.row.fingerprint in issues]
    new = [
        each
        for each in sightings
        if each.row.fingerprint not in issues and _needs_an_issue(each.defect)
    ]
    ended = due[Action.CLOSE]

    announced = [*new[:limit], *returned[:limit]]
    changes = [
        *(_announcement(each, issues.get(each.row.fingerprint), label) for each in announced),
        *(_closing(row, issues[row.fingerprint]) for row in ended[:limit]),
    ]
    postponed = len(new) + len(returned) + len(ended) - len(changes)
    notes = {note for each in announced for note in each.report.owner_problems}
    return Plan(changes, postponed, sorted(notes))


def make(change: Change, label: str) -> Issue:
    """Make one change on GitHub, and return its issue. Raises GitHubError."""
    if change.issue is None:
        return github.open_issue(change.title, change.body, label)
    is_open = change.action is Action.REOPEN
    github.set_state(change.issue, is_open=is_open, body=change.body, comment=change.comment)
    return change.issue
