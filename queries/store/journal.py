"""A run's rows as they arrive. An entry is a length and compressed JSON: whole, or ignored.

A run has two such files. `journal` holds final rows. `provisional` holds what is known of tests
that are still to be run or attributed, and each of its rows stands until a final one replaces it.

Launch lists are most of a journal, and only publishing needs them. So they are compressed apart,
at the end of their entry, and other readers skip them.
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from . import old_runs
from .conversion import to_plain
from .layout import JOURNAL, PROVISIONAL, Entry, Row

_APART = "launch_lists"


def as_json(value: object) -> bytes:
    """Valid UTF-8, even if a name was not."""
    return json.dumps(value, ensure_ascii=False, default=to_plain).encode(errors="replace")


def encode(entry: Mapping[str, Sequence[object]]) -> bytes:
    body = zlib.compress(as_json({k: rows for k, rows in entry.items() if k != _APART}), 1)
    if entry.get(_APART):
        body += zlib.compress(as_json(entry[_APART]), 1)
    return len(body).to_bytes(4) + body


def entries(file: BinaryIO, launches: bool = False) -> Iterator[Entry]:
    """Stops at a torn entry, and leaves the file positioned before it."""
    while True:
        start, size, stream = file.tell(), int.from_bytes(file.read(4)), zlib.decompressobj()
        try:
            entry = json.loads(stream.decompress(body := file.read(size)))
            whole = stream.eof and len(body) == size
            # They are checked even if they are not wanted, so that all readers stop at one place.
            apart = stream.unused_data and zlib.decompress(stream.unused_data)
        except (zlib.error, ValueError):
            whole = False
        if not whole:
            file.seek(start)
            return
        yield entry | {_APART: json.loads(apart)} if launches and apart else entry


def _owner(finding: Row) -> object:
    """What a final row must be about, to replace this provisional finding."""
    return finding["test_key"] if finding["test"] is not None else _defect(finding)


def _defect(finding: Row) -> object:
    return finding["tool"], finding["suite"], finding["fingerprint"]


def read_run(directory: Path, launches: bool = False) -> Iterator[Entry]:
    """Every final entry, and last of all one with the provisional rows that still stand."""
    results: dict[int, Row] = {}
    findings: dict[object, dict[object, Row]] = {}
    if (directory / PROVISIONAL).exists():
        with open(directory / PROVISIONAL, "rb") as file:
            for entry in old_runs.todays_entries(entries(file), provisional=True):
                results |= {row["test_key"]: row for row in entry.get("results", [])}
                for row in entry.get("findings", []):
                    findings.setdefault(_owner(row), {})[row["fingerprint"], row["line"]] = row
    with open(directory / JOURNAL, "rb") as file:
        for entry in old_runs.todays_entries(entries(file, launches), provisional=False):
            for row in entry.get("results", []) if results or findings else []:
                results.pop(row["test_key"], None)
                findings.pop(row["test_key"], None)
            for row in entry.get("findings", []):
                findings.pop(_defect(row), None)
            yield entry
    standing = [row for rows in findings.values() for row in rows.values()]
    yield {"results": list(results.values()), "findings": standing}
