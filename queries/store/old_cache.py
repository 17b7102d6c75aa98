"""Keeps the converted findings of old runs, so that their records are parsed only once.

A copy is `cache/converted/RUN/DIGEST-CHECKSUM/findings.parquet`. The digest covers the run's files
and the rules of conversion, so a copy is never out of date. One that is missing, damaged or cannot
be written costs time and nothing else. A store on S3 has its copies in its local directory.
"""

import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import duckdb

from .catalog import StoredRun
from .layout import COLUMNS, CONVERTED, checksum
from .old_findings import parse_findings, todays_findings
from .old_runs import parse_commands
from .sql_values import sql_literal

_FILE = "findings.parquet"

#: A smaller file has a few dozen findings, and converting those costs less than writing them.
_SMALLEST_BYTES = 16_000

#: Returns SQL that reads the findings of some runs, from the directories that they name.
_Scan = Callable[[Sequence[StoredRun]], str]


def _copies_of(run: StoredRun) -> Path:
    store = run.directory.parents[1]
    return store / CONVERTED / run.directory.name


def _digest(run: StoredRun) -> str:
    return hashlib.sha256(repr([run.version, COLUMNS]).encode()).hexdigest()[:16]


def _name(run: StoredRun, file: Path) -> str:
    return f"{_digest(run)}-{checksum(file):08x}"


def _find_copy(run: StoredRun) -> Path | None:
    """Return the directory of an undamaged copy of a run's findings."""
    with contextlib.suppress(OSError):
        for file in _copies_of(run).glob(f"{_digest(run)}-*/{_FILE}"):
            if file.parent.name == _name(run, file):
                return file.parent
            shutil.rmtree(file.parent)  # Its replacement may need the same name.
    return None


def _write_copy(connection: duckdb.DuckDBPyConnection, run: StoredRun, findings: str) -> None:
    aside = _copies_of(run) / f".{secrets.token_hex(8)}"
    try:
        with contextlib.suppress(OSError, duckdb.IOException):
            aside.mkdir(parents=True)
            target = sql_literal(str(aside / _FILE))
            connection.execute(f"COPY {findings} TO {target} (COMPRESSION zstd)")
            aside.rename(aside.with_name(_name(run, aside / _FILE)))
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def findings_of(
    connection: duckdb.DuckDBPyConnection, runs: Sequence[StoredRun], scan: _Scan
) -> Iterator[str]:
    """Yield SQL that together reads the findings of these old runs, in today's shape."""
    for run in runs:
        run.converted = run.converted or _find_copy(run)

    if without_copy := [run for run in runs if not run.converted]:
        # Runs share most of their records and commands, so all are parsed together.
        parse_commands(connection, "findings", scan(without_copy))
        parse_findings(connection, scan(without_copy))
    for run in without_copy:
        size, _ = run.files["findings"]
        if size >= _SMALLEST_BYTES:
            _write_copy(connection, run, todays_findings(scan([run])))
            run.converted = _find_copy(run)

    if others := [run for run in runs if not run.converted]:
        yield todays_findings(scan(others))
    copies = [
        replace(run, directory=run.converted, has_todays_columns=True)
        for run in runs
        if run.converted
    ]
    if copies:
        yield scan(copies)
