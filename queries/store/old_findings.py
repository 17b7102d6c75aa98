"""Gives the findings of old runs the columns that today's parser would, for `old_runs.py`.

Each distinct record is parsed once, and SQL joins the result to the stored rows. The parser is
imported only when it is needed, since most stores have no old run.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cudasan_batch.workers.model.access import Access
from cudasan_batch.workers.model.finding import ApiCall, Finding, Frame, Kind, Record, Severity
from cudasan_batch.workers.model.secrets import MASK

from .conversion import from_plain
from .layout import Row
from .sql_values import add_table

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_RACE_MESSAGE = re.compile(
    r"Race between a (?P<first>\w+) in .* and a (?P<second>\w+) in (?P<function>.*?)"
    r"(?: \((?P<file>.*):(?P<line>\d+)\))?"
)


class _XmlRecords(list[Record]):
    """Collects the records that `read_xml` reports."""

    def finding(self, finding: Finding, place: str | None) -> None:
        self.append(finding.record)

    def notice(self, notice: object, text: str, place: str | None) -> None:
        pass


def _records_in(raw: str) -> list[Record]:
    from cudasan_batch.workers.sanitizer.records import read_record
    from cudasan_batch.workers.sanitizer.xml_report import read_xml

    if not raw.startswith("<record"):
        return read_record(raw.split("\n"))
    records = _XmlRecords()
    document = f"<ComputeSanitizerOutput>{raw}</ComputeSanitizerOutput>"
    read_xml(io.BytesIO(document.encode()), records)
    return records


def _with_other_access(stored: Record) -> Record:
    """Complete a race. Its text may report several, of which its message names one."""
    sides = _RACE_MESSAGE.fullmatch(stored.message)
    if not sides:
        return stored
    for record in _records_in(stored.raw):
        if record.message == stored.message:
            return replace(record, severity=stored.severity, host_stack=stored.host_stack)
    # A long text was stored cut short. The message still has the innermost frame.
    line = int(sides["line"]) if sides["line"] else None
    return replace(
        stored,
        kind=Kind.RACE,
        subtype=f"{sides['first']} {sides['second']}",
        other_access=(Frame(sides["function"], sides["file"], line),),
    )


def _stored_record(row: Row) -> Record:
    from cudasan_batch.workers.sanitizer.messages import make_record

    device = tuple(from_plain(Frame, frame) for frame in row["device_stack"] or ())
    host = tuple(from_plain(Frame, frame) for frame in row["host_stack"] or ())
    record = make_record(Severity(row["severity"]), row["message"], device, host, row["raw"] or "")
    return _with_other_access(record)


@dataclass(frozen=True, kw_only=True)
class _ParsedRecord:
    """The columns that today's parser gives the findings with one key."""

    key: int
    fingerprint: str
    fingerprint_version: int
    function: str | None
    kernel: str | None
    file: str | None
    line: int | None
    nvidia_library: str | None
    subtype: str
    other_access: Sequence[Frame] | None
    api_call: ApiCall | None


def _is_masked(row: Row) -> bool:
    """Tell whether a stack had a secret masked after its fingerprint of version 2 was computed."""
    names = (
        frame[part] or ""
        for frame in [*(row["device_stack"] or ()), *(row["host_stack"] or ())]
        for part in ("function", "file", "module")
    )
    return row["fingerprint_version"] > 1 and any(MASK in name for name in names)


def _parsed_records(rows: Sequence[Row]) -> Iterator[_ParsedRecord]:
    from cudasan_batch.workers.sanitizer.demangle import demangled
    from cudasan_batch.workers.sanitizer.identity import FINGERPRINT_VERSION, identify
    from cudasan_batch.workers.sanitizer.ownership import nvidia_library

    findings = [identify(_stored_record(row)) for row in rows]
    for row, finding in zip(rows, map(demangled, findings), strict=True):
        yield _ParsedRecord(
            key=row["key"],
            fingerprint=row["fingerprint"] if _is_masked(row) else finding.fingerprint,
            fingerprint_version=FINGERPRINT_VERSION,
            function=finding.function,
            kernel=finding.kernel,
            file=finding.file,
            line=finding.line,
            nvidia_library=nvidia_library(finding.record),
            subtype=finding.record.subtype,
            other_access=finding.record.other_access or None,
            api_call=finding.record.api,
        )


@dataclass(frozen=True, kw_only=True)
class _ParsedAccess:
    """The columns that today's parser gives the findings with one key of their access."""

    key: int
    access: str | None
    access_bytes: int | None
    distance_bytes: int | None
    allocation_bytes: int | None
    miss: str | None
    block_index: Sequence[int] | None


def _parsed_access(key: int, raw: str) -> _ParsedAccess:
    records = _records_in(raw)
    access = records[0].access if records else Access()
    return _ParsedAccess(
        key=key,
        access=access.direction,
        access_bytes=access.size,
        distance_bytes=access.distance,
        allocation_bytes=access.buffer_size,
        miss=access.miss,
        block_index=access.block,
    )


#: Unless a finding of version 2 has a line on the device, its stacks may now tell it from others.
_STACKS_COUNT = "(old.fingerprint_version = 1 OR old.line IS NULL OR len(old.device_stack) = 0)"

#: Findings with the same key get the same derived columns. A fingerprint covers the subtype.
_RECORD_KEY = f"""(hash(
    old.fingerprint,
    CASE WHEN {_STACKS_COUNT} THEN hash(old.device_stack, old.host_stack) END,
    CASE WHEN old.kind = 'race' THEN hash(old.message, old.raw) END) >> 1)::BIGINT"""

_DISTINCT_RECORDS = f"""
SELECT struct_pack(
    key, fingerprint, fingerprint_version, severity, message, device_stack, host_stack, raw)
FROM (SELECT DISTINCT ON (key) {_RECORD_KEY} AS key, * FROM {{rows}} old)"""

#: What a record says before its stacks. Buffers have other addresses in each run, so these are
#: left out. The address of a null pointer is shorter than theirs, and stays.
_ACCESS_KEY = """(hash(regexp_replace(
    split_part(split_part(old.raw, 'Saved host backtrace', 1), '<where>', 1),
    'by thread \\S+|0x[0-9a-f]{9,12}\\b', '', 'g')) >> 1)::BIGINT"""

_DISTINCT_ACCESSES = """
SELECT {key} AS key, any_value(raw) FROM {rows} old WHERE raw <> '' GROUP BY key"""

_HAS_MOVED = f"{_STACKS_COUNT} AND new.fingerprint <> old.fingerprint"

_FINDINGS = f"""
SELECT old.* REPLACE (
    new.fingerprint AS fingerprint,
    if(old.fingerprint_version = 1, old.fingerprint, old.fingerprint_v1) AS fingerprint_v1,
    if(old.fingerprint_version = 2, nullif(old.fingerprint, new.fingerprint), NULL)
        AS fingerprint_v2,
    if({_HAS_MOVED}, new.function, old.function) AS function,
    if({_HAS_MOVED}, new.kernel, old.kernel) AS kernel,
    if({_HAS_MOVED}, new.file, old.file) AS file,
    if({_HAS_MOVED}, new.line, old.line) AS line,
    if({_HAS_MOVED}, new.nvidia_library, old.nvidia_library) AS nvidia_library,
    coalesce(fault.fingerprint, old.after_fault) AS after_fault,
    new.fingerprint_version AS fingerprint_version,
    new.subtype AS subtype,
    new.other_access AS other_access,
    new.api_call AS api_call,
    facts.access AS access,
    facts.access_bytes AS access_bytes,
    facts.distance_bytes AS distance_bytes,
    facts.allocation_bytes AS allocation_bytes,
    facts.miss AS miss,
    facts.block_index AS block_index,
    coalesce(old.invocation, parsed.invocation) AS invocation)
FROM {{rows}} old
LEFT JOIN old_runs.records new ON new.key = {_RECORD_KEY}
LEFT JOIN old_runs.accesses facts ON facts.key = {{access_key}}
LEFT JOIN (
    SELECT old.run_id, old.fingerprint AS former, min(new.fingerprint) AS fingerprint
    FROM {{rows}} old JOIN old_runs.records new ON new.key = {_RECORD_KEY}
    WHERE old.fingerprint IN (SELECT after_fault FROM {{rows}} WHERE after_fault IS NOT NULL)
    GROUP BY old.run_id, old.fingerprint) fault
    ON fault.run_id = old.run_id AND fault.former = old.after_fault
LEFT JOIN old_runs.commands_of_findings parsed ON parsed.command = old.command"""


def parse_findings(connection: "DuckDBPyConnection", rows: str) -> None:
    """Parse each distinct record of some old findings, into tables that `todays_findings` reads."""
    found = connection.execute(_DISTINCT_RECORDS.format(rows=rows)).fetchall()
    records = list(_parsed_records([row for (row,) in found]))
    add_table(connection, "old_runs.records", _ParsedRecord, records)

    found = connection.execute(_DISTINCT_ACCESSES.format(rows=rows, key=_ACCESS_KEY)).fetchall()
    accesses = [_parsed_access(key, raw) for key, raw in found]
    add_table(connection, "old_runs.accesses", _ParsedAccess, accesses)


def todays_findings(rows: str) -> str:
    """Return SQL for old findings in today's shape. Their records and commands must be parsed."""
    return f"({_FINDINGS.format(rows=rows, access_key=_ACCESS_KEY)})"
