"""A run's rows as they arrive. An entry is a length and compressed JSON: whole, or ignored.

A run has two such files. `journal` holds final rows. `provisional` holds what is known of tests
that are still to be run or attributed, and each of its rows counts until a final one replaces it.

Launch lists are most of a journal, and only publishing needs them. So they are compressed apart,
at the end of their entry, and other readers skip them.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from . import old_runs
from .conversion import to_plain
from .layout import JOURNAL, PROVISIONAL, Entry, Row

_LAUNCH_LISTS = "launch_lists"

_LENGTH_BYTES = 4


def as_json(value: object) -> bytes:
    """Return JSON that is valid UTF-8, even if a name was not."""
    return json.dumps(value, ensure_ascii=False, default=to_plain).encode(errors="replace")


def texts_of(entry: Mapping[str, Sequence[object]]) -> list[bytes]:
    """Return an entry as JSON. Its launch lists, if it has any, are a second text."""
    others = {table: rows for table, rows in entry.items() if table != _LAUNCH_LISTS}
    if entry.get(_LAUNCH_LISTS):
        return [as_json(others), as_json(entry[_LAUNCH_LISTS])]
    return [as_json(others)]


def pack(texts: Sequence[bytes]) -> bytes:
    body = b"".join(zlib.compress(text, level=1) for text in texts)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def _read_entry(file: BinaryIO, *, launches: bool) -> Entry | None:
    """Read the next entry. Returns None if it is torn, or if the file has ended."""
    size = int.from_bytes(file.read(_LENGTH_BYTES))
    body = file.read(size)
    stream = zlib.decompressobj()
    try:
        entry: Entry = json.loads(stream.decompress(body))
        # They are checked even if they are not wanted, so that all readers stop at one place.
        launch_lists = zlib.decompress(stream.unused_data) if stream.unused_data else None
    except (zlib.error, ValueError):
        return None
    if not stream.eof or len(body) != size:
        return None
    if launches and launch_lists:
        entry[_LAUNCH_LISTS] = json.loads(launch_lists)
    return entry


def entries(file: BinaryIO, *, launches: bool = False) -> Iterator[Entry]:
    """Yield the entries up to the first torn one, and leave the file positioned before that."""
    while True:
        start = file.tell()
        entry = _read_entry(file, launches=launches)
        if entry is None:
            file.seek(start)
            return
        yield entry


def _defect(finding: Row) -> object:
    return finding["tool"], finding["suite"], finding["fingerprint"]


class _ProvisionalRows:
    """The provisional rows that no final row has replaced so far."""

    def __init__(self) -> None:
        self._results: dict[int, Row] = {}
        #: By what a final row must be about to replace them: their test, or else their defect.
        self._findings: dict[object, dict[object, Row]] = defaultdict(dict)

    def add(self, provisional: Entry) -> None:
        for row in provisional.get("results", []):
            self._results[row["test_key"]] = row
        for row in provisional.get("findings", []):
            subject = _defect(row) if row["test"] is None else row["test_key"]
            self._findings[subject][row["fingerprint"], row["line"]] = row

    def replace_with(self, final: Entry) -> None:
        if not (self._results or self._findings):
            return
        for row in final.get("results", []):
            self._results.pop(row["test_key"], None)
            self._findings.pop(row["test_key"], None)
        for row in final.get("findings", []):
            self._findings.pop(_defect(row), None)

    def as_entry(self) -> Entry:
        findings = [row for rows in self._findings.values() for row in rows.values()]
        return {"results": list(self._results.values()), "findings": findings}


def read_run(directory: Path, *, launches: bool = False) -> Iterator[Entry]:
    """Yield every final entry, and then one with the provisional rows that none has replaced."""
    provisional = _ProvisionalRows()
    if (directory / PROVISIONAL).exists():
        with open(directory / PROVISIONAL, "rb") as file:
            for entry in old_runs.todays_entries(entries(file), provisional=True):
                provisional.add(entry)
    with open(directory / JOURNAL, "rb") as file:
        for entry in old_runs.todays_entries(entries(file, launches=launches), provisional=False):
            provisional.replace_with(entry)
            yield entry
    yield provisional.as_entry()
