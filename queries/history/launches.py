"""Which kernels the tests of a run launched, by the names that findings give kernels."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from cudasan_batch.queries.store.layout import LAUNCH_TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.names import stable_name

#: For each test or suite with a record, the functions that it launched while it was checked.
_CHECKED = """
WITH chosen AS MATERIALIZED (FROM launch_lists WHERE {condition}),
launched AS (
    SELECT DISTINCT key, kernel_key
    FROM (SELECT {key} AS key, unnest(kernel_keys) AS kernel_key, unnest(counts) AS count
          FROM chosen WHERE checked)
    WHERE count > 0
)
SELECT key, list_distinct(list(function))
FROM (SELECT DISTINCT {key} AS key FROM chosen) LEFT JOIN launched USING (key)
LEFT JOIN (SELECT DISTINCT kernel_key, function FROM kernels) USING (kernel_key) GROUP BY ALL"""

#: For each function, the tests that launched it while one tool checked them.
_LAUNCHED_BY = """
SELECT function, list(DISTINCT test_key)
FROM (SELECT test_key, unnest(kernel_keys) AS kernel_key, unnest(counts) AS count
      FROM launch_lists WHERE checked AND tool = $tool AND test IS NOT NULL)
JOIN (SELECT DISTINCT kernel_key, function FROM kernels) USING (kernel_key)
WHERE count > 0 GROUP BY ALL"""


_TEST_WITHOUT_A_RECORD = """
SELECT 1 FROM results ANTI JOIN launch_lists USING (test_key)
WHERE tool = $tool AND suite = $suite AND conclusive LIMIT 1"""


def has_launches(store: Store, run: RunRow) -> bool:
    """Tell whether a run recorded any test's launches, as even one without coverage may have."""
    stored = store.catalog.runs.get(run.run_id)
    return stored is not None and ("launch_lists" in stored.files or "launch_lists" in stored.rows)


def may_lack_kernels(store: Store, run: RunRow) -> bool:
    """Tell whether `KernelChecks.was_checked` can be false of this run."""
    return has_launches(store, run) or _is_unpublished(store, run)


def _is_unpublished(store: Store, run: RunRow) -> bool:
    stored = store.catalog.runs.get(run.run_id)
    return stored is not None and not stored.files


def launched_kernels(store: Store, run_id: str, test_keys: Collection[int]) -> dict[int, set[str]]:
    """Return the checked kernels of each of these tests. A test with no record is left out."""
    wanted = """test_key IN (SELECT unnest(from_json($keys, '["BIGINT"]')))"""
    rows = store.only([run_id], LAUNCH_TABLES).rows(
        _CHECKED.format(key="test_key", condition=wanted), keys=str(list(test_keys))
    )
    return {key: set(functions) for key, functions in rows}


def _stable(names: Collection[str]) -> set[str]:
    return set(map(stable_name, names))


@dataclass(frozen=True)
class DefectKernel:
    """The kernel of one defect, and where it should be launched."""

    name: str
    #: Some reports of a race name only a function, which may not be the kernel.
    certain: bool
    tool: str
    suite: str
    #: None for a defect of no single test.
    test_key: int | None


@dataclass
class KernelChecks:
    """Tells whether a run checked a defect's kernel. A run is read when it is first asked about."""

    store: Store
    test_keys: Collection[int]
    _in_tests: dict[str, dict[int, set[str]]] = field(default_factory=dict)
    _in_suites: dict[tuple[str, str, str], set[str] | None] = field(default_factory=dict)
    _names: dict[tuple[str, bool], set[str]] = field(default_factory=dict)
    _launched_by: dict[tuple[str, str], dict[str, set[int]]] = field(default_factory=dict)

    def _checked_in_test(self, run_id: str, test_key: int) -> set[str] | None:
        if run_id not in self._in_tests:
            self._in_tests[run_id] = launched_kernels(self.store, run_id, self.test_keys)
        names = self._in_tests[run_id].get(test_key)
        return None if names is None else _stable(names)

    def _checked_in_suite(self, run_id: str, tool: str, suite: str) -> set[str] | None:
        key = run_id, tool, suite
        if key not in self._in_suites:
            sql = _CHECKED.format(key="suite", condition="tool = $tool AND suite = $suite")
            reader = self.store.only([run_id], ["results", *LAUNCH_TABLES])
            rows = reader.rows(sql, tool=tool, suite=suite)
            # The launches of a few tests do not tell that their suite left a kernel out.
            is_whole = rows and not reader.rows(_TEST_WITHOUT_A_RECORD, tool=tool, suite=suite)
            self._in_suites[key] = _stable(rows[0][1]) if is_whole else None
        return self._in_suites[key]

    def _checked(self, run: RunRow, kernel: DefectKernel) -> set[str] | None:
        """Return the kernels that were checked where this one should run, if that is recorded."""
        if not has_launches(self.store, run):
            return None
        if kernel.test_key is not None:
            return self._checked_in_test(run.run_id, kernel.test_key)
        return self._checked_in_suite(run.run_id, kernel.tool, kernel.suite)

    def tests_that_checked(self, kernel: DefectKernel, run: RunRow) -> set[int]:
        """Return the keys of the tests, in any suite, that are recorded to have launched it."""
        key = run.run_id, kernel.tool
        if key not in self._launched_by:
            tests = self._launched_by[key] = defaultdict(set)
            reader = self.store.only([run.run_id], LAUNCH_TABLES)
            for function, test_keys in reader.rows(_LAUNCHED_BY, tool=kernel.tool):
                tests[stable_name(function)].update(test_keys)
        return self._launched_by[key].get(stable_name(kernel.name), set())

    def _kernels(self, run_id: str, *, compiled_too: bool) -> set[str]:
        if (run_id, compiled_too) not in self._names:
            sql = "SELECT DISTINCT function FROM kernels WHERE $compiled OR library IS NULL"
            names = self.store.only([run_id], ["kernels"]).values(sql, compiled=compiled_too)
            self._names[run_id, compiled_too] = _stable(names)
        return self._names[run_id, compiled_too]

    def was_checked(
        self, kernel: DefectKernel, run: RunRow, shown_in: RunRow | None = None
    ) -> bool:
        """Tell whether `run` checked the kernel. `shown_in` is the run that last showed it."""
        if _is_unpublished(self.store, run):  # A live or killed run's launches cannot be read yet.
            return False
        checked = self._checked(run, kernel)
        if checked is None:
            return True
        if not checked:
            return False
        name = stable_name(kernel.name)
        if name in checked:
            return True
        # If launches are not recorded under the finding's name, any checked launch must do.
        return not self._is_recorded_name(name, kernel, run, shown_in)

    def _is_recorded_name(
        self, name: str, kernel: DefectKernel, run: RunRow, shown_in: RunRow | None
    ) -> bool:
        if shown_in and shown_in.coverage:
            launched_then = self._kernels(shown_in.run_id, compiled_too=False)
            if launched_then:
                return name in launched_then
        elif shown_in and (checked_then := self._checked(shown_in, kernel)):
            return name in checked_then
        return kernel.certain or name in self._kernels(run.run_id, compiled_too=True)
