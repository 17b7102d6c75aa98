"""The title, the body and the comments of a defect's issue.

GitHub finds @mentions and #references after it has read the Markdown, so no backslash stops them.
Users' text therefore stands only in code blocks, where GitHub looks for neither.
"""

import os
import re
from collections.abc import Iterable

from cudasan_batch.orchestrator.reports.defect_text import entry_lines, explanation_of
from cudasan_batch.orchestrator.reports.formatting import printable
from cudasan_batch.orchestrator.reports.markdown import code_block
from cudasan_batch.orchestrator.reports.report import Report
from cudasan_batch.queries.history.changes import DefectRow
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.names import bare_name
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.wording import short_commit, shortened

from .marks import Mark

# GitHub refuses a title of more than 256 characters, and a body of more than 65,536.
_TITLE_PART_LENGTH = 100
_LINE_LENGTH = 4000
_BLOCK_LENGTH = 30_000

_USER_OR_TEAM = re.compile(r"@[\w-]{1,39}(?:/[\w.-]{1,100})?", re.ASCII)
_ZERO_WIDTH_SPACE = "\u200b"

_ENDINGS = {
    "fixed": "The defect is fixed: its tests have been checked without it.",
    "suppressed": "A `[[suppress]]` rule now accepts the defect.",
    "closed": "The defect was ended with `cudasan-batch close`.",
}


def _shown(texts: Iterable[str], length: int) -> list[str]:
    """Mask each text before it is cut, since a part of a secret would not be recognized."""
    mask = Secrets(os.environ).mask
    return [shortened(printable(mask(text)), length) for text in texts]


def _block(lines: Iterable[str]) -> str:
    text = "\n".join(_shown(lines, _LINE_LENGTH))
    return code_block([shortened(text, _BLOCK_LENGTH)], "text")


def _run_line(name: str, run: RunRow) -> str:
    commit = run.git_commit and f"commit {short_commit(run.git_commit)}"
    branch = run.git_branch and f"branch {run.git_branch}"
    label = run.label and f"label {run.label}"
    return ", ".join(filter(None, [f"{name} run {run.run_id}", commit, branch, label]))


def _mentions(defect: Defect) -> str:
    """Mention the owners that are GitHub's users or teams. An owner can also be any other text."""
    words = re.split(r"[\s,]+", defect.owner or "")
    owners = list(filter(_USER_OR_TEAM.fullmatch, words))
    return f"Owner: {' '.join(owners)}" if owners else ""


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts)) + "\n"


def title(defect: Defect) -> str:
    place = bare_name(defect.function) if defect.function else defect.findings[0].suite
    what, where = _shown([explanation_of(defect).headline, place], _TITLE_PART_LENGTH)
    text = " ".join(f"{where}: {what} ({defect.fingerprint})".split())
    # A title has no code blocks.
    return re.sub("[@#]", rf"\g<0>{_ZERO_WIDTH_SPACE}", text)[:256]


def _description(defect: Defect, report: Report) -> str:
    entry = [line for line, _ in entry_lines(defect, report, here=False)]
    first = _run_line("first seen in", report.first_run_of(defect))
    return _block([*entry, "", first, _run_line("last seen in", report.run)])


def body(defect: Defect, report: Report, label: str) -> str:
    """Write a new issue's body. The defect must have its findings and its owner filled in."""
    return _paragraphs(
        str(Mark(defect.fingerprint)),
        _description(defect, report),
        _mentions(defect),
        f"`cudasan-batch show {defect.fingerprint}` prints its stacks and its history, and"
        f" `cudasan-batch verify {defect.fingerprint}` checks a fix.",
        "This issue is closed once the main branch is free of the defect, and reopened if the"
        " defect returns. Close it as not planned to keep it closed."
        f" Leave the label `{label}` on it, or another issue will be opened.",
    )


def reopening_comment(defect: Defect, report: Report) -> str:
    return _paragraphs("The defect is seen again.", _description(defect, report), _mentions(defect))


def closing_comment(defect: DefectRow) -> str:
    facts = {
        "last seen in run": defect.last_run,
        "first absent in run": defect.fixed_run,
        "fixed by the commits": defect.fixed_in,
        "reason:": defect.closed_reason,
    }
    lines = [f"{name} {value}" for name, value in facts.items() if value]
    return _paragraphs(_ENDINGS[defect.status], _block(lines))
