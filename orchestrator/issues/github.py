"""Reads and changes a repository's issues through `gh api`.

The issues are listed, and not searched for, because GitHub's search lags behind a new issue.
Every text goes to `gh` as JSON on its standard input, and never as an argument.
"""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

from cudasan_batch.orchestrator.errors import UsageError

#: `gh` fills these in from GH_REPO, or else from the checkout.
_REPOSITORY = "repos/{owner}/{repo}"
#: GitHub asks for a second between changes, and blocks a client that makes them faster.
PAUSE_SECONDS = 1.0
_TIMEOUT_SECONDS = 600
#: With one of these set, `gh` would colour its JSON.
_COLOUR_VARIABLES = ("CLICOLOR_FORCE", "GH_FORCE_TTY")


class GitHubError(Exception):
    """A request failed. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Issue:
    number: int
    url: str = ""
    body: str = ""
    #: In UTC. It is None while the issue is open.
    closed_at: datetime | None = None
    #: Whether someone closed it as not planned, or as a duplicate.
    is_dismissed: bool = False
    #: GitHub refuses a workflow's comment on a locked issue.
    is_locked: bool = False


def _issue(fields: dict[str, Any]) -> Issue:
    closed_at = None
    if fields["state"] == "closed":
        closed_at = datetime.fromisoformat(fields["closed_at"]).replace(tzinfo=None)
    return Issue(
        number=fields["number"],
        url=fields["html_url"],
        body=fields["body"] or "",
        closed_at=closed_at,
        is_dismissed=fields.get("state_reason") in ("not_planned", "duplicate"),
        is_locked=fields["locked"],
    )


def _api(path: str, *flags: str, request: str = "") -> bytes:
    """Make a request once. One that seems to have failed may have had its effect."""
    environment = {
        name: value for name, value in os.environ.items() if name not in _COLOUR_VARIABLES
    }
    try:
        done = subprocess.run(
            ["gh", "api", f"{_REPOSITORY}/{path}", *flags],
            input=request.encode(),
            capture_output=True,
            env=environment,
            timeout=_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise UsageError(f"issues needs GitHub's CLI, gh, on PATH: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise GitHubError(f"gh got no answer in {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip()
        raise GitHubError(f"the request for {path.partition('?')[0]} failed: {message}")
    return done.stdout


def _parsed(answer: bytes) -> Any:
    try:
        return json.loads(answer)
    except ValueError:
        raise GitHubError(f"gh did not answer with JSON: {answer[:100]!r}") from None


def _list(path: str) -> list[Any]:
    # Releases of `gh` join pages in different ways, but with this filter all print an item a line.
    return [_parsed(line) for line in _api(path, "--paginate", "--jq", ".[]").splitlines()]


def _change(method: str, path: str, **fields: object) -> Any:
    time.sleep(PAUSE_SECONDS)
    return _parsed(_api(path, "--method", method, "--input", "-", request=json.dumps(fields)))


def labelled_issues(label: str) -> list[Issue]:
    """Return every open or closed issue with the label, oldest first."""
    found = _list(f"issues?labels={quote(label, safe='')}&state=all&direction=asc")
    return [_issue(each) for each in found if "pull_request" not in each]


def _has_label(labels: list[Any], label: str) -> bool:
    return any(each["name"].lower() == label.lower() for each in labels)


def ensure_label(label: str) -> None:
    if not _has_label(_list("labels"), label):
        _change("POST", "labels", name=label, description="Found by compute-sanitizer")


def open_issue(title: str, body: str, label: str) -> Issue:
    fields = _change("POST", "issues", title=title, body=body, labels=[label])
    # GitHub silently drops the label if the token may not set one.
    if not _has_label(fields["labels"], label):
        raise GitHubError(
            f"{fields['html_url']} did not get the label {label}, without which it would be opened"
            " again: add the label, and use a token with write access"
        )
    return _issue(fields)


def set_state(issue: Issue, *, is_open: bool, body: str, comment: str) -> None:
    """Close or reopen an issue, and comment on it.

    The comment goes last, so that a repeat after a failure does not post it twice.
    """
    state, reason = ("open", "reopened") if is_open else ("closed", "completed")
    _change("PATCH", f"issues/{issue.number}", state=state, state_reason=reason, body=body)
    if not issue.is_locked:
        _change("POST", f"issues/{issue.number}/comments", body=comment)
