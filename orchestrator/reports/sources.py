"""The source lines that a finding points at, as they were when its run checked them."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.wording import within

from .formatting import Located

_CONTEXT, _LINE_LENGTH = 3, 200
_MAX_BYTES = 20 * 2**20
# An imported log may name any path, and a report must not quote, say, a private key.
_SOURCE_FILE = re.compile(r"\.(?:cu|cuh|c|cc|cpp|cxx|h|hh|hpp|hxx|inl|py|cuf|f90)$", re.IGNORECASE)
_COMMIT = re.compile(r"[0-9a-fA-F]{4,64}")


@dataclass(frozen=True)
class Excerpt:
    #: Each with its number.
    lines: Sequence[tuple[int, str]] = ()
    #: Why the lines are missing, or may not be those that ran.
    notice: str | None = None


def _split(content: bytes) -> list[bytes]:
    return content.removeprefix(b"\xef\xbb\xbf").splitlines()


@lru_cache(maxsize=1024)
def _committed(root: str, commit: str, name: str) -> list[bytes] | None:
    """The run's checkout may be on another machine. Then the current directory is asked."""
    if not _COMMIT.fullmatch(commit):
        return None
    command = ["git", "-C", root if os.path.isdir(root) else ".", "cat-file", "blob"]
    offline = {**os.environ, "GIT_NO_LAZY_FETCH": "1"}
    try:
        answer = subprocess.run([*command, f"{commit}:{name}"], capture_output=True, env=offline)
    except (OSError, ValueError):
        return None
    return None if answer.returncode or len(answer.stdout) > _MAX_BYTES else _split(answer.stdout)


def _around(lines: list[bytes], line: int) -> list[tuple[int, str]]:
    numbers = range(max(1, line - _CONTEXT), min(len(lines), line + _CONTEXT) + 1)
    shown = numbers if line <= len(lines) else ()
    return [(n, lines[n - 1].decode(errors="replace").rstrip()[:_LINE_LENGTH]) for n in shown]


def _on_disk(path: Path, line: int, run: RunRow) -> Excerpt:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            return Excerpt()
        written = datetime.fromtimestamp(path.stat().st_mtime, UTC).replace(tzinfo=None)
        lines = _around(_split(path.read_bytes()), line)
    except (OSError, ValueError):
        return Excerpt()
    if run.finished_at and written > run.finished_at:
        return Excerpt(notice="The file has changed since the run, so its source is left out.")
    if run.source == "import":
        return Excerpt(lines, "This is the file at the import. The log may be of another version.")
    if written > run.started_at:
        return Excerpt(lines, "The file was written during the run, and may not be what ran.")
    return Excerpt(lines)


def source_of(frame: Located, run: RunRow) -> Excerpt:
    """From the run's commit if that is what it built, and else from a file untouched since."""
    if not (frame.file and frame.line and _SOURCE_FILE.search(frame.file)):
        return Excerpt()
    root = run.root or ""
    on_disk = _on_disk(Path(root, frame.file), frame.line, run)
    known_clean = run.git_dirty is False
    if not run.git_commit or (on_disk.lines and not on_disk.notice and not known_clean):
        return on_disk
    if not (lines := _committed(root, run.git_commit, within(root, frame.file))):
        return on_disk
    doubt = f"This is commit {run.git_commit[:12]}. The run also had uncommitted changes."
    return Excerpt(_around(lines, frame.line), doubt if run.git_dirty else None)
