"""How a run's tests compare with the same tests in the earlier runs that it is held to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudasan_batch.queries.history.branches import base_runs, same_revision
from cudasan_batch.queries.store import journal
from cudasan_batch.queries.store.connection import sql_file
from cudasan_batch.queries.store.conversion import as_stored
from cudasan_batch.queries.store.layout import LAUNCH_TABLES, run_directory
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import ResultRow, RunRow
from cudasan_batch.queries.store.sql_values import add_table
from cudasan_batch.workers.model.note import EXAMPLES_SHOWN, NoteKind

#: A run with one of these problems is no measure for the suites that the problem names.
_PROBLEMS_OF_SUITES = (
    NoteKind.MISSING_SUITES,
    NoteKind.MANY_SKIPPED,
    NoteKind.UNLISTED_SUITE,
    NoteKind.UNEXERCISED_SUITE,
)


class Checking(NamedTuple):
    """How a test was checked. A run of a million tests has only a few of these."""

    tool: str
    suite: str
    verdict: str
    flags: str | None
    pools_kept: bool
    skip_accepted: bool
    #: Whether a defect may be hidden in it, although nothing about it fails its run.
    in_doubt: bool
    #: Why it was skipped, or is in doubt.
    reason: str | None


#: The names of a run's tests, by how they were checked.
CheckedTests = Mapping[Checking, Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Reference:
    """One tool's results in an earlier run."""

    run_id: str
    tool: str
    #: Whether falling short of it can fail a run. Otherwise that is only said.
    binding: bool
    #: Whether the later run was meant to have all of its tests.
    same_tests: bool


@dataclass(frozen=True)
class Loss:
    """Tests that are checked less than they were, in one way and for one reason."""

    #: A `NoteKind`.
    kind: str
    reason: str | None
    tests: int
    examples: Sequence[str]


def _is_comparable(earlier: RunRow, run: RunRow) -> bool:
    kinds = ("import", "replay")
    same_kind = all((earlier.source == kind) == (run.source == kind) for kind in kinds)
    same_choice = earlier.filter in (None, run.filter) and earlier.left_out is None
    return earlier.status == "finished" and same_kind and same_choice


def _comparable_runs(store: Store, run: RunRow, *, retries: bool = True) -> list[RunRow]:
    if run.baseline:
        return [each for each in store.runs if each.run_id == run.baseline]
    runs = [each for each in base_runs(store, run, retries=retries) if _is_comparable(each, run)]
    # A run that was meant to have every suite has such a list, even if it is empty.
    full = [each for each in runs if each.missing_suites is not None or each.filter]
    return full or runs


def last_runs(store: Store, run: RunRow, *, retries: bool) -> dict[str, RunRow]:
    """Return, for each of a run's tools, the last comparable run that used it."""
    runs = _comparable_runs(store, run, retries=retries)
    tools = set(run.tools or ())
    return {tool: each for each in runs for tool in tools.intersection(each.tools or ())}


def failures_in(store: Store, runs: Mapping[str, RunRow]) -> list[ResultRow]:
    """Return the tests that failed by their own doing. `runs` has the run for each tool."""
    reader = store.only({each.run_id for each in runs.values()}, ["results"])
    # An earlier release did not tell whose doing a crash or a time-out was.
    rows = reader.records(
        ResultRow, "FROM results WHERE coalesce(own_failure, fails_run AND checked)"
    )
    return [row for row in rows if row.tool in runs and runs[row.tool].run_id == row.run_id]


def accepted_lines_in(store: Store, run_id: str) -> dict[str, int]:
    """Return on how many lines a run accepted each defect or, with no rule for it, showed it."""
    if not store.has_run(run_id) or store.lacks_some_records(run_id):
        return {}
    shown = store.only([run_id], ["findings"]).rows(
        """SELECT fingerprint, count(DISTINCT line) FROM findings
           WHERE line IS NOT NULL GROUP BY fingerprint"""
    )
    accepted = store.run(run_id).accepted_lines or ()
    return dict(shown) | {each.fingerprint: each.accepted for each in accepted}


def _troubled_suites(run: RunRow) -> set[str]:
    notes = (note for note in run.remarks or () if note.kind in _PROBLEMS_OF_SUITES)
    return {suite for note in notes for suite in (note.subject, *note.names) if suite}


def _binding_runs(runs: Sequence[RunRow]) -> list[RunRow]:
    """Return the last run, and for each suite that it had trouble with, the last that had none."""
    *earlier, last = runs
    binding = [last]
    troubled = _troubled_suites(last)
    for each in reversed(earlier):
        if not troubled:
            break
        still_troubled = troubled & _troubled_suites(each)
        if still_troubled != troubled:
            binding.append(each)
        troubled = still_troubled
    return binding


def _last_pass(runs: Sequence[RunRow], run: RunRow) -> RunRow:
    """Return the last run that passed at another revision, or else the first run.

    What has been lost since then has not yet been said in a pass, or only in this commit's.
    """
    passes = [each for each in runs if each.exit_code == 0 and not same_revision(each, run)]
    return passes[-1] if passes else runs[0]


def _utf8(value: object) -> object:
    return as_stored(value) if isinstance(value, str) else value


def _add_columns(reader: Reader, name: str, **columns: tuple[str, Iterable[object]]) -> None:
    """Give the reader a table. Each column is the name of an Arrow type, and its values."""
    import pyarrow as pa  # It is slow to load, and a first run never needs it here.

    arrays = {
        column: pa.array(list(values), pa.type_for_alias(kind))
        for column, (kind, values) in columns.items()
    }
    reader.connection.register(name, pa.table(arrays))


class Baseline:
    """The earlier runs that one run is held to. There are seldom more than two for each tool."""

    def __init__(self, store: Store, run: RunRow) -> None:
        self._store = store
        self._run = run
        #: For each of the run's tools, the last comparable run that used it.
        self.last_runs: dict[str, RunRow] = {}
        self._references: dict[tuple[str, str], Reference] = {}
        runs = _comparable_runs(store, run)
        for tool in run.tools or ():
            with_tool = [each for each in runs if tool in (each.tools or ())]
            if with_tool:
                self.last_runs[tool] = with_tool[-1]
                self._refer_to(_last_pass(with_tool, run), tool, binding=False)
                for each in _binding_runs(with_tool):
                    self._refer_to(each, tool, binding=True)
        if runs and not self._references:
            self._refer_to(runs[-1], None, binding=False)

    def _refer_to(self, earlier: RunRow, tool: str | None, *, binding: bool) -> None:
        """Refer to an earlier run under one tool, and under all that the run itself lacks."""
        run = self._run
        # Which tests fall to a shard can change from night to night.
        same_tests = not run.filter or (run.filter == earlier.filter and not run.shard)
        for each in earlier.tools or ():
            if each == tool or each not in (run.tools or ()):
                self._references[earlier.run_id, each] = Reference(
                    run_id=earlier.run_id, tool=each, binding=binding, same_tests=same_tests
                )

    @property
    def exists(self) -> bool:
        return bool(self._references)

    @property
    def runs(self) -> list[RunRow]:
        ids = {run_id for run_id, _ in self._references}
        return [each for each in self._store.runs if each.run_id in ids]

    def _open(self, tables: Sequence[str]) -> Reader:
        reader = self._store.only({run_id for run_id, _ in self._references}, tables)
        add_table(reader.connection, "referred", Reference, list(self._references.values()))
        return reader

    def compared_with(self, tests: CheckedTests) -> "ComparedTests":
        return ComparedTests(self._open(["results"]), tests)

    def kernels_no_longer_launched(self, suites: Collection[str]) -> list[str]:
        """Return the kernels that the baseline launched, and the run is known not to have."""
        run = self._run
        stored = self._store.catalog.runs
        referred = (stored[run_id] for run_id, _ in self._references if run_id in stored)
        if not any("launch_lists" in each.files for each in referred):
            return []
        recorded, launched = self._own_launches()
        if not recorded:
            return []
        reader = self._open(LAUNCH_TABLES)
        _add_columns(reader, "recorded", test_key=("int64", recorded))
        _add_columns(
            reader,
            "launched",
            tool=("string", (tool for tool, _ in launched)),
            kernel_key=("int64", (key for _, key in launched)),
        )
        return reader.values(
            sql_file("lost_kernels", "read/sql"),
            records_all=bool(run.coverage and not run.filter),
            tools=list(run.tools or ()),
            suites=[_utf8(suite) for suite in suites],
        )

    def _own_launches(self) -> tuple[set[int], set[tuple[str, int]]]:
        """Return the tests whose launches are all known, and each tool's launched kernels."""
        recorded: set[int] = set()
        launched: set[tuple[str, int]] = set()
        directory = run_directory(self._store.path, self._run.run_id)
        for entry in journal.read_run(directory, launches=True):
            for row in entry.get("launch_lists", ()):
                if row["complete"] and row["test"] is not None:
                    recorded.add(row["test_key"])
                counts = zip(row["kernel_keys"], row["counts"], strict=True)
                launched.update((row["tool"], key) for key, count in counts if count)
        return recorded, launched


class ComparedTests:
    """A run's tests beside the baseline's results. Only totals and examples leave DuckDB."""

    def __init__(self, reader: Reader, tests: CheckedTests) -> None:
        self._reader = reader
        columns = {
            name: ("bool" if kind is bool else "string", [_utf8(getattr(c, name)) for c in tests])
            for name, kind in Checking.__annotations__.items()
        }
        _add_columns(reader, "checkings", id=("int32", range(len(tests))), **columns)
        _add_columns(
            reader,
            "tests",
            id=("int32", (id for id, names in enumerate(tests.values()) for _ in names)),
            test=("string", (n.encode(errors="replace") for ns in tests.values() for n in ns)),
        )
        reader.connection.execute(sql_file("losses", "read/sql"))

    def earlier_suites(self) -> list[tuple[str, str, bool]]:
        """Return each tool and suite of the baseline, and whether a binding run had the two."""
        return self._reader.rows(
            "SELECT tool, suite, bool_or(binding) FROM earlier GROUP BY ALL ORDER BY ALL"
        )

    def losses(self, most: int) -> list[Loss]:
        """Of each kind of loss, all but the `most` commonest reasons count as one."""
        return self._reader.records(
            Loss,
            """WITH reasons AS (
                   SELECT kind, reason, row_number()
                              OVER (PARTITION BY kind ORDER BY count(*) DESC, reason) AS rank
                   FROM losses WHERE kind IS NOT NULL GROUP BY kind, reason
               ), tests AS (
                   SELECT kind, suite, test, min(rank) AS rank,
                          arg_min(if(rank > $most, 'other reasons', reason), rank) AS reason
                   FROM losses JOIN reasons USING (kind, reason) GROUP BY ALL
               )
               SELECT kind, reason, count(*) AS tests, min(test, $examples) AS examples
               FROM tests GROUP BY kind, reason
               ORDER BY kind <> 'newly-skipped', kind, min(rank)""",
            most=most,
            examples=EXAMPLES_SHOWN,
        )

    def suites_without_cuda(self) -> list[str]:
        """Return the suites that called CUDA, and now run the same tests without any call."""
        return self._reader.values(
            """WITH idle AS (
                   SELECT tool, suite FROM checkings GROUP BY ALL
                   HAVING bool_and(verdict IN ('no-cuda', 'skipped'))
               ), now AS (
                   FROM tests JOIN checkings USING (id) SEMI JOIN idle USING (tool, suite)
               )
               SELECT DISTINCT suite
               FROM earlier SEMI JOIN idle USING (tool, suite)
               LEFT JOIN now USING (tool, suite, test)
               GROUP BY run_id, tool, suite
               HAVING count(now.verdict) = count(*)
                  AND bool_or(now.verdict = 'no-cuda' AND earlier.verdict IN ('clean', 'findings'))
               ORDER BY suite"""
        )

    def unaccepted_skips(self) -> list[tuple[str, int, int]]:
        """Return for each suite and tool how many tests began to skip, and how many ran."""
        return self._reader.rows(
            """WITH skips AS (
                   SELECT tool, suite, count(DISTINCT test) AS skipped FROM losses
                   WHERE kind = 'newly-skipped' AND binding AND NOT skip_accepted GROUP BY ALL
               )
               SELECT suite, skipped, count(DISTINCT test_key)
               FROM earlier JOIN skips USING (tool, suite)
               WHERE binding AND verdict <> 'skipped'
               GROUP BY tool, suite, skipped ORDER BY ALL"""
        )

    def changed_flags(self) -> list[tuple[str, str, str]]:
        """Return each tool with flags that some test has now, and other flags that it had."""
        return self._reader.rows(
            """SELECT DISTINCT tool, flags, earlier_flags FROM losses
               WHERE flags <> earlier_flags ORDER BY ALL"""
        )
