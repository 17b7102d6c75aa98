"""Finds the logs that `import` was given, reads them, and names them."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import cast

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.settings.schema import Settings
from cudasan_batch.workers.model.errors import NotALog, Unreadable
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.wording import count, file_name_as_text
from cudasan_batch.workers.process.saved_logs import read_log
from cudasan_batch.workers.process.sessions import Log
from cudasan_batch.workers.sanitizer.text import MAX_LINE_CHARS

_STDIN = Path("-")

#: The endings of a log's file name. A name that is nothing but an ending keeps it.
_LOG_ENDINGS = re.compile(r"(?<=.)(\.(log|txt|xml|out))?(\.gz)?$", re.IGNORECASE)

#: A file with such a name was meant to be a log, whatever it holds.
_NAME_OF_A_LOG = re.compile(r"\.(log|out)(\.\d+)?(\.gz)?$", re.IGNORECASE)

#: A shorter number is more often a rank, a shard or an architecture. A year is no process id.
_PROCESS_ID = re.compile(r"(?<!\d)\d{3,7}(?![^\W_]|-\d\d-\d\d)")


@dataclass
class LogFiles:
    #: Each log, with the name that it gives to its suite, and to its test if it names none.
    logs: list[tuple[str, Log]] = field(default_factory=list)
    #: One problem for each log in a directory that could not be read.
    problems: list[Note] = field(default_factory=list)
    #: Whether only directories were given, which should hold every suite of the last such import.
    whole_directories: bool = True


def name_of(path: Path, *, sanitizer_only: bool) -> str:
    """Name a log after its file. The sanitizer expands `%p` only in the names of its own files."""
    if path == _STDIN:
        return "stdin"
    name = _LOG_ENDINGS.sub("", file_name_as_text(path.name))
    numbers = list(_PROCESS_ID.finditer(name))
    if not (sanitizer_only and numbers):
        return name
    start, end = numbers[-1].span()
    return f"{name[:start]}%p{name[end:]}"


def _read(path: Path, secrets: Sequence[str]) -> Log:
    if path == _STDIN:
        return read_log("", cast(BufferedReader, sys.stdin.buffer), secrets)
    try:
        with open(path, "rb") as file:
            return read_log(path.name, file, secrets)
    except OSError as error:
        raise Unreadable(error.strerror) from None


def _was_meant_as_log(path: Path) -> bool:
    """Tell it by the name, for a file whose content tells nothing."""
    if _NAME_OF_A_LOG.search(path.name):
        return True
    # A sanitizer that is killed leaves its report empty.
    return path.suffix.lower() in (".xml", ".txt") and path.stat().st_size == 0


class _Reader:
    def __init__(self, secrets: Sequence[str], warn: Callable[[str], None]) -> None:
        self.files = LogFiles()
        self._secrets = secrets
        self._warn = warn

    def add_file(self, path: Path) -> None:
        log = _read(path, self._secrets)
        if log.lines_cut:
            lines = count(log.lines_cut, "line")
            self._warn(f"{path}: {lines} had to be cut at {MAX_LINE_CHARS:,} characters")
        self.files.logs.append((name_of(path, sanitizer_only=log.sanitizer_only), log))

    def add_directory(self, directory: Path) -> None:
        logs_before = len(self.files.logs)
        problems_before = len(self.files.problems)
        for path in sorted(self._files_under(directory)):
            self._add_found_file(path)
        if len(self.files.logs) == logs_before:
            causes = [note.sentence for note in self.files.problems[problems_before:]]
            refusal = f"{directory}: no file in it holds sanitizer output that can be read"
            raise UsageError("\n".join([refusal, *causes]))

    def _files_under(self, directory: Path) -> Iterator[Path]:
        def cannot_list(error: OSError) -> None:
            self._add_problem(Path(error.filename), error.strerror)

        visited = set()
        for parent, subdirectories, names in os.walk(
            directory, onerror=cannot_list, followlinks=True
        ):
            real_parent = os.path.realpath(parent)
            if real_parent in visited:  # A link has led back to it.
                subdirectories.clear()
                continue
            visited.add(real_parent)
            yield from (Path(parent, name) for name in names)

    def _add_found_file(self, path: Path) -> None:
        # A README may quote a log, and opening a pipe would wait for ever.
        if path.stem.upper() == "README":
            self._warn(f"skipped {path}: it is a README")
            return
        if os.path.exists(path) and not os.path.isfile(path):
            self._warn(f"skipped {path}: it is no regular file")
            return
        try:
            self.add_file(path)
        except NotALog as error:
            if _was_meant_as_log(path):
                self._add_problem(path, f"{error} (move it away if it is no test's log)")
            else:
                self._warn(f"skipped {path}: {error}")
        except Unreadable as error:
            self._add_problem(path, str(error))

    def _add_problem(self, path: Path, cause: str | None) -> None:
        self.files.problems.append(
            Note(NoteKind.UNREADABLE_LOG, file_name_as_text(path), detail=cause)
        )


def read_logs(paths: Sequence[Path], settings: Settings, warn: Callable[[str], None]) -> LogFiles:
    """Read the logs. Raises UsageError if one of the paths gives none."""
    reader = _Reader(Secrets(os.environ, *settings.environments).values, warn)
    for given in dict.fromkeys(paths):
        if os.path.isdir(given):
            reader.add_directory(given)
            continue
        reader.files.whole_directories = False
        try:
            reader.add_file(given)
        except Unreadable as error:
            raise UsageError(f"{given}: {error}") from None
    return reader.files
