"""Follows every defect through the runs of a history, a step of several runs at a time.

sql/states.sql has the state and the rules by which a defect counts as fixed. It is not one view,
because the rule for intermittent defects depends on the order of the runs, and because a
checkpoint can save the state between two steps.
"""

import itertools
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cudasan_batch.queries.store.closures import Closure, closures_in
from cudasan_batch.queries.store.connection import sql_file
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.sql_values import add_table

from .evidence import FixEvidence, Question, Subject, can_replace_tests, settings_of
from .launches import may_lack_kernels

#: Fewer than the most quiet runs that a defect needs, so that no such gap lies within a step.
_RUNS_AT_ONCE = 24

_NO_STATES = "no_states"

_CHECKSUM_BYTES = 4

#: The unfixed states, with the runs whose full checks are in doubt and those that lack their tests.
#: A test was checked in the `same_way` if the step's runs and its last sighting all agree on that.
_TO_WEIGH = """
SELECT * FROM (
    SELECT coalesce(way_in_step = if(last IS NULL, way_in_step, way), false) AS same_way,
           if(same_way, quiet_bits & $may_lack_kernels, quiet_bits) AS doubtful_bits,
           if(of_one_test AND launch IS NOT NULL, $replacing & ~listed_bits, 0) AS lacking_bits,
           shown_bits, last,
           fingerprint, test_key, gpu, tool, suite, of_one_test, launch, names_kernel
    FROM step
    WHERE shown_bits > 0 OR quiet < quiet_needed(seen_rate(shown, missed, quiet_unchanged)))
WHERE doubtful_bits | lacking_bits <> 0"""


@dataclass
class _Weighed:
    """How the evidence about one state differs from the full checks of its test, in one step."""

    fingerprint: str
    test_key: int
    gpu: str
    #: The full checks that are no evidence, and why the last of them is none.
    rejected_bits: int = 0
    last_objection: str | None = None
    #: The runs in which other tests stood in for its own.
    replaced_bits: int = 0


@dataclass(frozen=True)
class _KeptRun:
    history: int
    position: int
    run_id: str


@dataclass(frozen=True)
class _Position:
    """One run of a step. In SQL, a set of a step's runs is the sum of their bits."""

    run_id: str
    bit: int
    #: Runs that have the same one checked the same code.
    build: str | None
    whole_suites: Sequence[int]
    settings: str


def _position(index: int, run: RunRow) -> _Position:
    build = f"{run.git_commit} {run.content}" if run.git_commit and not run.git_dirty else None
    return _Position(run.run_id, 1 << index, build, run.whole_suites or (), settings_of(run))


def history_sql(name: str) -> str:
    return sql_file(name, "history/sql")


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
        self._kept_runs: list[list[RunRow]] = []
        #: The runs that have led to the present states.
        self.runs: list[RunRow] = []
        self.clear()

    def _use(self, table: str) -> None:
        """Point the view `states` at this table, and drop the previous table unless it is kept."""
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
        reader.rows(f"CREATE OR REPLACE TABLE step AS {history_sql('observe')}")
        add_table(reader.connection, "weighed", _Weighed, self._weigh(runs, start))
        unfiltered = sum(1 << index for index, run in enumerate(runs) if not run.filter)
        self._replace_states(history_sql("advance"), start=start, unfiltered=unfiltered)

    def _questions(self, runs: Sequence[RunRow], start: int) -> Iterator[tuple[int, Question]]:
        """Yield a question for each run whose evidence about a state is in doubt, with its bit."""
        by_bit = {1 << index: run for index, run in enumerate(runs)}
        replacing = sum(bit for bit, run in by_bit.items() if can_replace_tests(self._store, run))
        may_lack = sum(bit for bit, run in by_bit.items() if may_lack_kernels(self._store, run))
        rows = self._reader.rows(_TO_WEIGH, replacing=replacing, may_lack_kernels=may_lack)
        for same_way, doubtful_bits, lacking_bits, shown_bits, last, *columns in rows:
            subject = Subject(*columns)
            for position, (bit, run) in enumerate(by_bit.items(), start):
                if bit & shown_bits:
                    last = position
                elif last is not None and bit & (doubtful_bits | lacking_bits):
                    question = Question(
                        subject=subject,
                        run=run,
                        shown_in=self.runs[last],
                        same_way=same_way and not bit & lacking_bits,
                        lacks_test=bool(bit & lacking_bits),
                    )
                    yield bit, question

    def _weigh(self, runs: Sequence[RunRow], start: int) -> list[_Weighed]:
        questions = list(self._questions(runs, start))
        evidence = FixEvidence(self._store, [question for _, question in questions])
        weighed: dict[Subject, _Weighed] = {}
        for bit, question in questions:
            subject = question.subject
            as_it_stands = _Weighed(subject.fingerprint, subject.test_key, subject.gpu)
            state = weighed.setdefault(subject, as_it_stands)
            if question.lacks_test:
                if evidence.is_cleared_by_other_tests(question):
                    state.replaced_bits |= bit
            elif objection := evidence.objection(question):
                state.rejected_bits |= bit
                state.last_objection = objection
        return [each for each in weighed.values() if each.rejected_bits or each.replaced_bits]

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
        self._kept_runs.append(list(self.runs))

    @cached_property
    def _closures(self) -> list[Closure]:
        return closures_in(self._store.files)

    def _add_closures(self) -> None:
        """Closures apply only when states are read, so that no checkpoint depends on them."""
        if not self._closures:
            return
        runs = [
            _KeptRun(history, position, run.run_id)
            for history, its_runs in enumerate(self._kept_runs)
            for position, run in enumerate(its_runs)
        ]
        add_table(self._reader.connection, "kept_runs", _KeptRun, runs)
        add_table(self._reader.connection, "closures", Closure, self._closures)

    def ask(self, query: str, **parameters: object) -> list[tuple[Any, ...]]:
        """Run a query that reads `known`, which sql/known.sql describes."""
        if set(self._kept) <= {_NO_STATES}:
            return []
        kept = (f"SELECT {n} AS history, * FROM {table}" for n, table in enumerate(self._kept))
        self._reader.rows(f"CREATE OR REPLACE VIEW kept AS {' UNION ALL '.join(kept)}")
        self._add_closures()
        sql = f"WITH known AS ({history_sql('known')}) FROM ({query})"
        return self._reader.rows(sql, **parameters)
