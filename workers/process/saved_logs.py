"""Opens a saved log or an XML report, compressed or not, and gathers its sessions."""

import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.demangle import demangled
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import (
    DEFAULT_PREFIX,
    MAX_LINE_CHARS,
    TERMINAL_ESCAPE,
    with_plain_spaces,
)
from cudasan_batch.workers.sanitizer.xml_report import read_xml

from .follower import Session
from .log_formats import lack_of_output, refuse_other_formats, refuse_quoted_log
from .logs import CappedLog
from .sessions import Log, SessionReader, infer_tool

MAX_UNBROKEN_BYTES = 64 * 2**20

#: A file's format is told from about this much of its start.
_START_BYTES = 4096

_MAX_LABELS = 4096
#: A label is sought in this many characters at the start of a line.
_LABEL_CHARS = 120

# Julia's workers, ctest's test number, then the ranks of Open MPI, MPICH, Slurm and PyTorch.
_LABEL = re.compile(
    r"(?:^|\s)((?:\d+: +)?From worker \d+:|\d+: |\[\d+,\d+\]<std\w+>:|\[\d+\] |\[rank\d+\]:)"
)


class _Streams:
    """Tells apart the processes that share a log, by the label that starts each of their lines."""

    def __init__(self, secrets: Sequence[str]) -> None:
        #: The reader of each label. Lines without a label are under the empty one.
        self.readers: dict[str, SessionReader] = defaultdict(lambda: SessionReader(secrets))
        #: Whether the log has labels. It is None until the sanitizer's banner shows that.
        self._labelled: bool | None = None

    def feed(self, text: str) -> None:
        if self._labelled is None:
            self._labelled = _banner_has_label(text)
        if not self._labelled:
            self.readers[""].parser.feed(text)
            return
        by_label: dict[str, list[str]] = defaultdict(list)
        for line in TERMINAL_ESCAPE.sub("", text).splitlines(keepends=True):
            found = _LABEL.search(line, 0, _LABEL_CHARS)
            if found and (found[1] in self.readers or len(self.readers) < _MAX_LABELS):
                label = found[1].replace("stderr", "stdout")
                # Without a space, a label that ends in a colon would be part of a test's name.
                by_label[label].append(f"{line[: found.end()]} {line[found.end() :]}")
            else:
                by_label[""].append(line)
        for label, lines in by_label.items():
            self.readers[label].parser.feed("".join(lines))

    def close(self, damage: str | None) -> list[Session]:
        """Return the sessions of every stream. `damage` says why the log was cut short."""
        sessions: list[Session] = []
        for reader in self.readers.values():
            reader.parser.close()
            if damage:
                reader.notice(Notice.TEST_UNCHECKED, damage, None)
            reader.finish()
            if reader.parser.recognised:
                sessions += reader.sessions
            else:  # Whatever looked like a record here was another program's.
                sessions += (Session(tests=session.tests) for session in reader.sessions)
        return sessions


def _banner_has_label(text: str) -> bool | None:
    """Tell whether a label comes before the sanitizer's banner, or return None without a banner."""
    banner = text.find(f"{DEFAULT_PREFIX} C")
    if banner < 0:
        return None
    line_start = text.rfind("\n", 0, banner) + 1
    return _LABEL.search(TERMINAL_ESCAPE.sub("", text[line_start:banner])) is not None


def _chunks(stream: io.BufferedIOBase) -> Iterator[str]:
    """Yield a log's text in pieces, each of which ends with a line unless that is very long."""
    text = io.TextIOWrapper(stream, "utf-8-sig", "replace")  # type: ignore[type-var]
    unbroken = 0
    # The reads are small, because a read that meets the cut in a gzip file returns nothing.
    while chunk := text.read(8192) + text.readline(MAX_LINE_CHARS):
        unbroken = 0 if "\n" in chunk else unbroken + len(chunk)
        if unbroken > MAX_UNBROKEN_BYTES:
            raise Unreadable(f"a line is longer than {MAX_UNBROKEN_BYTES >> 20} MiB")
        yield chunk


def _read_text(stream: io.BufferedIOBase, start: bytes, secrets: Sequence[str]) -> Log:
    streams = _Streams(secrets)
    log = CappedLog(secrets)
    damage = None
    has_prefix = False
    try:
        for chunk in _chunks(stream):
            log.write(chunk.encode())
            has_prefix = has_prefix or f"{DEFAULT_PREFIX} " in chunk
            # Programs that write to one file at once can leave NULs in it.
            streams.feed(with_plain_spaces(chunk).replace("\0", ""))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        damage = f"the compressed file is damaged: {error}"
    sessions = streams.close(damage)
    # A program that logs in JSON may begin a log, but then the sanitizer's lines stand alone.
    if not any(Notice.BANNER in session.notices for session in sessions):
        refuse_quoted_log(start, has_sanitizer_output=has_prefix)
    if not any(session.sanitized for session in sessions):
        if damage:
            raise Unreadable(damage)
        raise lack_of_output(start, has_tests=any(session.tests for session in sessions))
    readers = streams.readers.values()
    return Log(
        sessions,
        log.gzipped(),
        lines_cut=sum(reader.parser.lines_cut for reader in readers),
        sanitizer_only=not any(reader.has_program_output for reader in readers),
    )


def _read_report(stream: io.BufferedIOBase) -> Log:
    reader = SessionReader()
    read_xml(stream, reader)
    reader.finish()
    return Log(reader.sessions, b"", sanitizer_only=True)


def _read_any(file: io.BufferedReader, secrets: Sequence[str]) -> Log:
    try:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        start = stream.peek(_START_BYTES).removeprefix(b"\xef\xbb\xbf")
        refuse_other_formats(start)
        is_xml = start.lstrip().startswith((b"<?xml", b"<!DOCTYPE", b"<ComputeSanitizerOutput"))
        return _read_report(stream) if is_xml else _read_text(stream, start, secrets)
    except (EOFError, zlib.error, OSError) as error:
        raise Unreadable(str(error)) from None


def _native_session(sessions: list[Session]) -> Session:
    """Gather the tests that ran only without the sanitizer. A job may run its tests both ways."""
    sanitized = {test for session in sessions if session.sanitized for test in session.tests}
    tests = {
        test: Observation(Outcome.UNKNOWN, unchecked_reason="it ran without the sanitizer")
        for session in sessions
        for test in session.tests
        if test not in sanitized
    }
    first_tool = next((session.tool for session in sessions if session.tool), None)
    return Session(first_tool, tests)


def read_log(name: str, file: io.BufferedReader, secrets: Sequence[str] = ()) -> Log:
    """Read a log, and mask the `secrets` in the copy that is kept. Raises Unreadable."""
    log = _read_any(file, secrets)
    sessions = [session for session in log.sessions if session.sanitized]
    occurrences = [each for session in sessions for each in session.occurrences.values()]
    for occurrence in occurrences:
        occurrence.finding = demangled(occurrence.finding)
    for session in sessions:
        session.tool = session.tool or infer_tool(session, name)
    native = _native_session(log.sessions)
    if native.tests:
        sessions.append(native)
    return replace(log, sessions=sessions)
