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

from cudasan_batch.queries.store.connection import sql_file
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.sql_values import add_table

from .launches import DefectKernel, KernelChecks

#: Fewer than the most quiet runs that a defect needs, so that no such gap lies within a step.
_RUNS_AT_ONCE = 24

_NO_STATES = "no_states"

_CHECKSUM_BYTES = 4

#: The states for which it matters whether a quiet run with coverage launched the defect's kernel.
_UNPROVEN = """
SELECT fingerprint, test_key, gpu, quiet_bits, shown_bits, last,
       launch, names_kernel, tool, suite, if(of_one_test, test_key, NULL)
FROM step
WHERE launch IS NOT NULL AND quiet_bits & $covered <> 0
  AND (shown_bits > 0 OR quiet < quiet_needed(seen_rate(shown, missed, quiet_unchanged)))"""


@dataclass(frozen=True)
class _Unlaunched:
    """The quiet runs of one step that did not launch one defect's kernel."""

    fingerprint: str
    test_key: int
    gpu: str
    unlaunched_bits: int


@dataclass(frozen=True)
class _Position:
    """One run of a step. In SQL, a set of a step's runs is the sum of their bits."""

    run_id: str
    bit: int
    #: Runs that have the same one checked the same code.
    build: str | None
    whole_suites: Sequence[int]


def _position(index: int, run: RunRow) -> _Position:
    build = f"{run.git_commit} {run.content}" if run.git_commit and not run.git_dirty else None
    return _Position(run.run_id, 1 << index, build, run.whole_suites or ())


def history_sql(name: str) -> str:
    return sql_file(name, "history/sql")


def _after_observing(query: str) -> str:
    """Let a query read `step`, which sql/observe.sql describes."""
    return f"WITH step AS ({history_sql('observe')}) FROM ({query})"


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


class DefectStates:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reader = store.only([], [])
        self._reader.rows(history_sql("states"))
        self._table_numbers = itertools.count()
        self._table = _NO_STATES
        self._kept: list[str] = []
        #: The runs that have led to the present states.
        self.runs: list[RunRow] = []
        self.clear()

    def _use(self, table: str) -> None:
        """The view `states` shows the present table, so that one can be kept without a copy."""
        self._reader.rows(f"CREATE OR REPLACE VIEW states AS FROM {table}")
        if self._table not in (_NO_STATES, *self._kept):
            self._reader.rows(f"DROP TABLE {self._table}")
        self._table = table

    def _replace_states(self, query: str, **parameters: object) -> None:
        table = f"states_{next(self._table_numbers)}"
        self._reader.rows(f"CREATE TABLE {table} AS {query}", **parameters)
        self._use(table)

    def clear(self) -> None:
        self._use(_NO_STATES)
        self.runs = []

    def add(self, runs: Sequence[RunRow]) -> None:
        for start in range(0, len(runs), _RUNS_AT_ONCE):
            self._step(runs[start : start + _RUNS_AT_ONCE])

    def _step(self, runs: Sequence[RunRow]) -> None:
        reader = self._reader
        start = len(self.runs)
        self.runs += runs
        self._store.show(reader, (run.run_id for run in runs), ["results", "findings"])
        if self._table == _NO_STATES and not reader.rows("SELECT 1 FROM findings LIMIT 1"):
            return
        positions = [_position(index, run) for index, run in enumerate(runs)]
        add_table(reader.connection, "positions", _Position, positions)
        reader.rows("TRUNCATE unlaunched")
        if covered := {1 << index: run for index, run in enumerate(runs) if run.coverage}:
            unlaunched = self._unlaunched(covered, start)
            add_table(reader.connection, "unlaunched", _Unlaunched, unlaunched)
        unfiltered = sum(1 << index for index, run in enumerate(runs) if not run.filter)
        advance = _after_observing(history_sql("advance"))
        self._replace_states(advance, start=start, unfiltered=unfiltered)

    def _unlaunched(self, covered: dict[int, RunRow], start: int) -> list[_Unlaunched]:
        """With coverage, a quiet run is evidence only if it launched the defect's kernel.

        `covered` has the step's runs with coverage, by their bits.
        """
        rows = self._reader.rows(_after_observing(_UNPROVEN), covered=sum(covered))
        checks = KernelChecks(self._store, {row[-1] for row in rows} - {None})
        found = []
        for fingerprint, test_key, gpu, quiet_bits, shown_bits, last_before_step, *kernel in rows:
            unlaunched_bits = 0
            for bit, run in covered.items():
                shown_before = shown_bits & (bit - 1)
                last = start + shown_before.bit_length() - 1 if shown_before else last_before_step
                if not bit & quiet_bits or last is None:
                    continue
                if not checks.was_checked(DefectKernel(*kernel), run, shown_in=self.runs[last]):
                    unlaunched_bits |= bit
            found.append(_Unlaunched(fingerprint, test_key, gpu, unlaunched_bits))
        return found

    def dump(self) -> bytes:
        """Return the present states as Parquet, followed by its checksum."""
        sql = "COPY (FROM states) TO $path (FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false)"
        with tempfile.NamedTemporaryFile() as file:
            self._reader.rows(sql, path=file.name)
            data = Path(file.name).read_bytes()
        return data + _checksum(data)

    def restore(self, dumped: bytes, runs: Sequence[RunRow]) -> bool:
        """Take the states that were dumped after these runs. Returns False if they are damaged."""
        data = dumped[:-_CHECKSUM_BYTES]
        if not data or dumped != data + _checksum(data):
            return False
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(data)
            self._replace_states("FROM read_parquet($path)", path=file.name)
        self.runs = list(runs)
        return True

    def keep(self) -> None:
        """Make the present states the next history in `known`."""
        self._kept.append(self._table)

    def ask(self, query: str, **parameters: object) -> list[tuple[Any, ...]]:
        """Run a query that reads `known`, which sql/known.sql describes."""
        if set(self._kept) <= {_NO_STATES}:
            return []
        kept = (f"SELECT {n} AS history, * FROM {table}" for n, table in enumerate(self._kept))
        self._reader.rows(f"CREATE OR REPLACE VIEW kept AS {' UNION ALL '.join(kept)}")
        sql = f"WITH known AS ({history_sql('known')}) FROM ({query})"
        return self._reader.rows(sql, **parameters)
