"""Follows every defect through the runs of a history, a step of several runs at a time.

sql/states.sql has the state and the rules by which a defect counts as fixed.
"""

import itertools
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cudasan_batch.queries.store.connection import add_table, sql_file
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .launches import DefectKernel, KernelChecks

#: Fewer than the most quiet runs that a defect needs, so that no such gap lies within a step.
_RUNS_AT_ONCE = 24

_NONE = "no_states"

_UNPROVEN = """
SELECT fingerprint, test_key, gpu, quiet_bits, shown_bits, last,
       launch, names_kernel, tool, suite, if(of_one_test, test_key, NULL)
FROM step
WHERE launch IS NOT NULL AND quiet_bits & $covered <> 0
  AND (shown_bits > 0 OR quiet < quiet_needed(seen_rate(shown, missed, quiet_unchanged)))"""


@dataclass(frozen=True)
class _Unlaunched:
    fingerprint: str
    test_key: int
    gpu: str
    unlaunched_bits: int


@dataclass(frozen=True)
class _Position:
    run_id: str
    bit: int
    #: Runs that have the same one checked the same code.
    build: str | None
    whole_suites: Sequence[int]


def _position(index: int, run: RunRow) -> _Position:
    build = f"{run.git_commit} {run.content}" if run.git_commit and not run.git_dirty else None
    return _Position(run.run_id, 1 << index, build, run.whole_suites or ())


def _with(name: str, file: str, query: str) -> str:
    return f"WITH {name} AS ({sql_file(file, 'history/sql')}) FROM ({query})"


class DefectStates:
    def __init__(self, store: Store) -> None:
        self._store, self._reader = store, store.only([], [])
        self._reader.rows(sql_file("states", "history/sql"))
        self._numbers, self._table, self._kept = itertools.count(), _NONE, list[str]()
        #: Those behind the present states.
        self.runs: list[RunRow] = []
        self.clear()

    def _use(self, table: str) -> None:
        """The view `states` shows the present table, so that one can be kept without a copy."""
        self._reader.rows(f"CREATE OR REPLACE VIEW states AS FROM {table}")
        if self._table not in (_NONE, *self._kept):
            self._reader.rows(f"DROP TABLE {self._table}")
        self._table = table

    def _become(self, query: str, **parameters: object) -> None:
        table = f"states_{next(self._numbers)}"
        self._reader.rows(f"CREATE TABLE {table} AS {query}", **parameters)
        self._use(table)

    def clear(self) -> None:
        self._use(_NONE)
        self.runs = []

    def add(self, runs: Sequence[RunRow]) -> None:
        for start in range(0, len(runs), _RUNS_AT_ONCE):
            self._step(runs[start : start + _RUNS_AT_ONCE])

    def _step(self, runs: Sequence[RunRow]) -> None:
        reader, start = self._reader, len(self.runs)
        self.runs += runs
        self._store.show(reader, (run.run_id for run in runs), ["results", "findings"])
        if self._table == _NONE and not reader.rows("SELECT 1 FROM findings LIMIT 1"):
            return
        positions = [_position(index, run) for index, run in enumerate(runs)]
        add_table(reader.connection, "positions", _Position, positions)
        if reader.values(sql_file("heirs", "history/sql")) != [0]:  # It gives the number of rows.
            self._become(sql_file("inherit", "history/sql"))
        reader.rows("TRUNCATE unlaunched")
        if covered := {1 << index: run for index, run in enumerate(runs) if run.coverage}:
            add_table(
                reader.connection, "unlaunched", _Unlaunched, self._unlaunched(covered, start)
            )
        unfiltered = sum(1 << index for index, run in enumerate(runs) if not run.filter)
        advance = _with("step", "observe", sql_file("advance", "history/sql"))
        self._become(advance, start=start, unfiltered=unfiltered)

    def _unlaunched(self, covered: dict[int, RunRow], start: int) -> list[_Unlaunched]:
        """With coverage, a quiet run is evidence only if it launched the defect's kernel."""
        rows = self._reader.rows(_with("step", "observe", _UNPROVEN), covered=sum(covered))
        checks, found = KernelChecks(self._store, {row[-1] for row in rows} - {None}), []
        for fingerprint, test_key, gpu, quiet_bits, shown_bits, last, *kernel in rows:
            bits = 0
            for bit in (bit for bit in covered if bit & quiet_bits):
                before = shown_bits & (bit - 1)
                then = start + before.bit_length() - 1 if before else last
                if then is None:  # It had not yet shown.
                    continue
                if not checks.was_checked(DefectKernel(*kernel), covered[bit], self.runs[then]):
                    bits |= bit
            found.append(_Unlaunched(fingerprint, test_key, gpu, bits))
        return found

    def dump(self) -> bytes:
        with tempfile.NamedTemporaryFile() as file:
            sql = (
                "COPY (FROM states) TO $path (FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false)"
            )
            self._reader.rows(sql, path=file.name)
            data = Path(file.name).read_bytes()
        return data + zlib.crc32(data).to_bytes(4)

    def restore(self, dumped: bytes, runs: Sequence[RunRow]) -> bool:
        """Returns whether it is whole."""
        data = dumped[:-4]
        if not data or zlib.crc32(data).to_bytes(4) != dumped[-4:]:
            return False
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(data)
            self._become("FROM read_parquet($path)", path=file.name)
        self.runs = list(runs)
        return True

    def keep(self) -> None:
        """The present states become the next history in `known`."""
        self._kept.append(self._table)

    def ask(self, query: str, **parameters: object) -> list[tuple[Any, ...]]:
        """The query reads `known`, which sql/known.sql describes."""
        if set(self._kept) <= {_NONE}:
            return []
        kept = (f"SELECT {n} AS history, * FROM {table}" for n, table in enumerate(self._kept))
        self._reader.rows(f"CREATE OR REPLACE VIEW kept AS {' UNION ALL '.join(kept)}")
        return self._reader.rows(_with("known", "known", query), **parameters)
