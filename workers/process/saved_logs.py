"""Opens a saved log or an XML report, compressed or not, and gathers its sessions."""

import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence

from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.demangle import demangled
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.text import DEFAULT_PREFIX, MAX_LINE_CHARS, TERMINAL_ESCAPE
from cudasan_batch.workers.sanitizer.xml_report import read_xml

from .logs import CappedLog
from .sessions import Log, Session, SessionReader, infer_tool

_MAX_LABELS = 4096

# Julia's workers, ctest's test number, then the ranks of Open MPI, MPICH, Slurm and PyTorch.
_LABEL = re.compile(
    r"(?:^|\s)((?:\d+: +)?From worker \d+:|\d+: |\[\d+,\d+\]<std\w+>:|\[\d+\] |\[rank\d+\]:)"
)


class Streams:
    def __init__(self) -> None:
        self.readers: dict[str, SessionReader] = defaultdict(SessionReader)
        self._labelled: bool | None = None

    def feed(self, text: str) -> None:
        if self._labelled is None and (found := text.find(f"{DEFAULT_PREFIX} C")) >= 0:
            before = TERMINAL_ESCAPE.sub("", text[text.rfind("\n", 0, found) + 1 : found])
            self._labelled = _LABEL.search(before) is not None
        if not self._labelled:
            self.readers[""].parser.feed(text)
            return
        by_label: dict[str, list[str]] = defaultdict(list)
        for line in TERMINAL_ESCAPE.sub("", text).splitlines(keepends=True):
            label, key = _LABEL.search(line, 0, 120), ""
            if label and (label[1] in self.readers or len(self.readers) < _MAX_LABELS):
                key = label[1].replace("stderr", "stdout")
                # Or a label that ends in a colon would be read as part of a test's name.
                line = f"{line[: label.end()]} {line[label.end() :]}"
            by_label[key].append(line)
        for key, lines in by_label.items():
            self.readers[key].parser.feed("".join(lines))


MAX_UNBROKEN_BYTES = 64 * 2**20


def _read_text(stream: io.BufferedIOBase, secrets: Sequence[str]) -> Log:
    streams, log, unbroken, damage = Streams(), CappedLog(secrets), 0, None
    text = io.TextIOWrapper(stream, "utf-8-sig", "replace")  # type: ignore[type-var]
    try:
        # Small reads, because a read that meets the cut in a gzip file returns nothing.
        while chunk := text.read(8192) + text.readline(MAX_LINE_CHARS):
            unbroken = 0 if "\n" in chunk else unbroken + len(chunk)
            if unbroken > MAX_UNBROKEN_BYTES:
                raise Unreadable(f"a line is longer than {MAX_UNBROKEN_BYTES >> 20} MiB")
            log.write(chunk.encode())
            streams.feed(chunk.replace("\xa0", " "))  # As copying from a web page leaves spaces.
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        damage = f"the compressed file is damaged: {error}"
    sessions: list[Session] = []
    for reader in streams.readers.values():
        reader.parser.close()
        if damage:
            reader.notice(Notice.TEST_UNCHECKED, damage, None)
        reader.finish()
        if reader.parser.recognised:
            sessions += reader.sessions
        else:  # Whatever looked like a record here was another program's.
            sessions += (Session(tests=session.tests) for session in reader.sessions)
    if not any(session.sanitized for session in sessions):
        raise Unreadable(damage or "no sanitizer output in it, read as UTF-8 text")
    lines_cut = sum(reader.parser.lines_cut for reader in streams.readers.values())
    return Log(sessions, log.gzipped(), lines_cut)


def _read_report(stream: io.BufferedIOBase) -> Log:
    reader = SessionReader()
    read_xml(stream, reader)
    reader.finish()
    return Log(reader.sessions, b"")


def _read_any(file: io.BufferedReader, secrets: Sequence[str]) -> Log:
    try:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        start = stream.peek(64).removeprefix(b"\xef\xbb\xbf").lstrip()
        is_xml = start.startswith((b"<?xml", b"<!DOCTYPE", b"<ComputeSanitizerOutput"))
        return _read_report(stream) if is_xml else _read_text(stream, secrets)
    except (EOFError, zlib.error, OSError) as error:
        raise Unreadable(str(error)) from None


def _native_session(sessions: list[Session]) -> Session:
    """The tests that ran only without the sanitizer. A job may well run its tests both ways."""
    sanitized = {test for session in sessions if session.sanitized for test in session.tests}
    tests = {
        test: Observation(Outcome.UNKNOWN, unchecked_reason="it ran without the sanitizer")
        for session in sessions
        for test in session.tests
        if test not in sanitized
    }
    return Session(next(filter(None, (session.tool for session in sessions)), None), tests)


def read_log(name: str, file: io.BufferedReader, secrets: Sequence[str] = ()) -> Log:
    """The `secrets` are masked in the copy that is kept. Raises Unreadable."""
    log = _read_any(file, secrets)
    sessions = [session for session in log.sessions if session.sanitized]
    occurrences = [each for session in sessions for each in session.occurrences.values()]
    for occurrence in occurrences:
        occurrence.finding = demangled(occurrence.finding)
    for session in sessions:
        session.tool = session.tool or infer_tool(session, name)
    if (native := _native_session(log.sessions)).tests:
        sessions.append(native)
    return Log(sessions, log.gzipped, log.lines_cut)


__all__ = ["Log", "Session", "read_log"]
