"""The `issues` command."""

import os
import re
from typing import TYPE_CHECKING, Annotated

import typer

from cudasan_batch.orchestrator.errors import Exit, UsageError
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.wording import count

from .options import DEFAULT_STORE, Format, OutputFormat, StorePath
from .output import note, open_store, print_rows, tell

if TYPE_CHECKING:
    from collections.abc import Iterator

    from cudasan_batch.queries.store.reader import Store

_COLUMNS = ("action", "fingerprint", "issue", "title")
#: GitHub allows 50 characters, and would read a comma as the start of a second label.
_LABEL = re.compile(r"\w[\w :./-]{0,49}(?<! )")


def _tell_what_is_left_out(store: "Store") -> None:
    from cudasan_batch.queries.history.branches import (
        finished_main_histories,
        histories,
        is_finished,
    )

    if not finished_main_histories(store.runs):
        note("the store has no finished run of a main branch, and no other run counts")
        return
    for *_, latest in histories(store.runs):
        if not is_finished(latest):
            note(f"run {latest.run_id} is unfinished, so it opens and closes no issue")


def _changed(store: "Store", label: str, limit: int, *, dry_run: bool) -> "Iterator[Row]":
    """Make each change, and yield its row."""
    from cudasan_batch.orchestrator.issues import changes, github

    listed = github.labelled_issues(label)
    plan = changes.plan(store, listed, label, limit)
    for sentence in plan.notes:
        note(sentence)
    if plan.changes and not (listed or dry_run):
        github.ensure_label(label)
    for change in plan.changes:
        issue = change.issue if dry_run else changes.make(change, label)
        yield {
            "action": change.action,
            "fingerprint": change.fingerprint,
            "issue": issue and issue.url,
            "title": change.title or None,
        }
    if plan.postponed:
        note(f"--limit {limit} leaves {count(plan.postponed, 'issue')} to a later call")


def issues(
    issue_label: Annotated[
        str, typer.Option(metavar="NAME", help="The GitHub label by which the issues are found.")
    ] = "cudasan",
    limit: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Open, reopen and close at most N issues each."),
    ] = 20,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the changes, and make none.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Open a GitHub issue for each defect, and close it after the fix.

    It needs GitHub's CLI, gh, and is safe to repeat. It exits 3 if a request fails.
    """
    from cudasan_batch.orchestrator.issues.github import GitHubError

    if not _LABEL.fullmatch(issue_label):
        raise UsageError(
            f"--issue-label takes up to 50 letters, digits, spaces and :./-, not {issue_label!r}"
        )
    opened = open_store(store)
    _tell_what_is_left_out(opened)
    rows = []
    failure = None
    try:
        for row in _changed(opened, issue_label, limit, dry_run=dry_run):
            rows.append(row)
    except GitHubError as error:
        failure = Secrets(os.environ).mask(str(error))
    print_rows(_COLUMNS, rows, format)
    if failure:
        tell(f"error: {failure}\nIt is safe to run this again.")
        raise typer.Exit(Exit.UNCHECKED)
    tell(f"{'Would change' if dry_run else 'Changed'} {count(len(rows), 'issue')}.")
