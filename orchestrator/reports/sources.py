"""Quotes the source lines behind a finding, from the run's commit or from the disk."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.source_files import is_source_file
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.wording import short_commit, within

from .formatting import Located

_CONTEXT_LINES = 3
_LINE_LENGTH = 200
_MAX_FILE_BYTES = 20 * 2**20
_COMMIT = re.compile(r"[0-9a-fA-F]{4,64}")


@dataclass(frozen=True)
class Excerpt:
    #: The number and the text of each line.
    lines: Sequence[tuple[int, str]] = ()
    #: Why the lines are missing, or may not be those that ran.
    notice: str | None = None

    def text_of(self, line: int | None) -> str | None:
        return dict(self.lines).get(line or 0)


def _lines_around(lines: Sequence[bytes], line: int) -> list[tuple[int, str]]:
    if line > len(lines):
        return []
    first = max(1, line - _CONTEXT_LINES)
    quoted = lines[first - 1 : line + _CONTEXT_LINES]
    return [
        (number, text.decode("utf-8-sig", "replace").rstrip()[:_LINE_LENGTH])
        for number, text in enumerate(quoted, first)
    ]


@lru_cache(maxsize=1024)
def _committed_lines(root: str, commit: str, name: str) -> list[bytes] | None:
    if not _COMMIT.fullmatch(commit):
        return None
    # The run's checkout may be on another machine. The current directory may have the commit too.
    content = Git(root if os.path.isdir(root) else ".").file_at(commit, name)
    if content is None or len(content) > _MAX_FILE_BYTES:
        return None
    return content.splitlines()


@lru_cache(maxsize=256)
def _lines_on_disk(path: Path, written: datetime) -> list[bytes]:
    """Read a file. `written` keeps the cache from answering for a file that has changed."""
    return path.read_bytes().splitlines()


def _from_disk(path: Path, line: int, run: RunRow) -> Excerpt:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return Excerpt()
        written = datetime.fromtimestamp(path.stat().st_mtime, UTC).replace(tzinfo=None)
        lines = _lines_around(_lines_on_disk(path, written), line)
    except (OSError, ValueError):
        return Excerpt()
    if run.finished_at and written > run.finished_at:
        return Excerpt(notice="The file has changed since the run, so its source is left out.")
    if run.source == "import":
        return Excerpt(lines, "This is the file at the import. The log may be of another version.")
    if written > run.started_at:
        return Excerpt(lines, "The file was written during the run, and may not be what ran.")
    return Excerpt(lines)


def source_of(where: Located, run: RunRow) -> Excerpt:
    """Quote the run's commit if that is what it built, and else a file that has not changed."""
    # An imported log may name any path, and a report must not quote, say, a private key.
    if not (where.file and where.line and is_source_file(where.file)):
        return Excerpt()
    root = run.root or ""
    on_disk = _from_disk(Path(root, where.file), where.line, run)
    if not run.git_commit:
        return on_disk
    built_the_commit = run.git_dirty is False
    disk_has_what_ran = on_disk.lines and not on_disk.notice
    if disk_has_what_ran and not built_the_commit:
        return on_disk
    committed = _committed_lines(root, run.git_commit, within(root, where.file))
    if not committed:
        return on_disk
    lines = _lines_around(committed, where.line)
    if not run.git_dirty:
        return Excerpt(lines)
    commit = short_commit(run.git_commit)
    return Excerpt(lines, f"This is commit {commit}. The run also had uncommitted changes.")
