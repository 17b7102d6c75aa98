"""What is to be done with a defect's issue.

The rules compare two states, and never ask what changed last night. So a call that is repeated
does nothing, and one that was missed is made up for by the next.
"""

from enum import StrEnum

from cudasan_batch.queries.history.changes import DefectRow

from .github import Issue
from .marks import mark_in


class Action(StrEnum):
    OPEN = "open"
    REOPEN = "reopen"
    CLOSE = "close"


def ending_of(defect: DefectRow) -> str | None:
    """Name the way in which a defect ended, or return None if it is open.

    A defect that returns and is fixed again has another ending.
    """
    if defect.status == "open":
        return None
    # A suppressed defect is still seen, so its last run changes every night.
    return defect.status if defect.status == "suppressed" else f"{defect.status}-{defect.last_run}"


def action_for(defect: DefectRow, issue: Issue | None) -> Action | None:
    ending = ending_of(defect)
    if issue is None:
        return None if ending else Action.OPEN
    mark = mark_in(issue.body)
    closed_by_us_for = mark.ending if mark else None
    if issue.closed_at is None:
        # If we have closed it for this ending before, a person has reopened it and wants it open.
        return Action.CLOSE if ending and ending != closed_by_us_for else None
    if ending or issue.is_dismissed:
        return None
    # A person who closed it may have merged a fix that no run has checked yet.
    is_seen_since = defect.last_seen > issue.closed_at
    return Action.REOPEN if closed_by_us_for or is_seen_since else None
