"""The tests that must run again to tell whether one defect is gone."""

from collections import defaultdict
from dataclasses import dataclass

from cudasan_batch.queries.history.checkpoints import states_after
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, RunRow

from .defect_history import history_of
from .defects import Defect

#: For each test, the finding that repeats best: one that the test showed alone, then the latest.
_BEST_FINDINGS = """
FROM findings
WHERE fingerprint = $fingerprint AND (
    run_id = $last_run
    OR (run_id, test_key) IN (SELECT (unnest($runs::VARCHAR[]), unnest($keys::BIGINT[])))
)
QUALIFY row_number() OVER (
    PARTITION BY tool, suite, test ORDER BY attribution <> 'confirmed', run_id DESC, line
) = 1
ORDER BY run_id DESC, attribution <> 'confirmed', suite, test"""

_FINGERPRINTS = "SELECT DISTINCT fingerprint FROM findings WHERE tool = $tool AND suite = $suite"


@dataclass(frozen=True)
class DefectInSuite:
    """What one suite showed of a defect under one tool."""

    #: The last run that showed it there.
    run: RunRow
    #: There is one for each test, or for no single test. The first is from `run`.
    findings: list[FindingRow]
    #: Every defect that the suite had in the runs of those findings.
    known_fingerprints: set[str]

    @property
    def first(self) -> FindingRow:
        return self.findings[0]


@dataclass(frozen=True)
class DefectTests:
    suites: list[DefectInSuite]
    #: The share of runs in which the defect showed, in the test where that share is highest.
    rate: float


@dataclass(frozen=True)
class _TestHistory:
    test_key: int
    #: The last run in which the test showed the defect.
    run_id: str
    rate: float
    is_open: bool


def _test_histories(store: Store, defect: Defect) -> list[_TestHistory]:
    """Follow the defect along its main branch, or else along the branch that last showed it."""
    last = store.run(defect.last_run)
    main = history_of(store, defect)
    branch = [r for r in store.runs if (r.label, r.git_branch) == (last.label, last.git_branch)]
    runs = main or branch
    states = states_after(store, [runs], bool(main)).ask(
        "SELECT test_key, last, rate, unfixed FROM known WHERE fingerprint = $fingerprint",
        fingerprint=defect.fingerprint,
    )
    return [
        _TestHistory(test_key, runs[position].run_id, rate, is_open)
        for test_key, position, rate, is_open in states
    ]


def tests_of_defect(store: Store, defect: Defect) -> DefectTests:
    """Return the tests that showed a defect in its last run, and earlier ones not yet cleared."""
    histories = _test_histories(store, defect)
    unfixed = [each for each in histories if each.is_open]
    run_ids = [each.run_id for each in unfixed]
    reader = store.only({defect.last_run, *run_ids}, ["findings"])
    findings = reader.records(
        FindingRow,
        _BEST_FINDINGS,
        fingerprint=defect.fingerprint,
        last_run=defect.last_run,
        runs=run_ids,
        keys=[each.test_key for each in unfixed],
    )
    by_suite = defaultdict(list)
    for row in findings:
        by_suite[row.tool, row.suite].append(row)
    suites = []
    for (tool, suite), rows in by_suite.items():
        known: list[str] = reader.values(_FINGERPRINTS, tool=tool, suite=suite)
        suites.append(DefectInSuite(store.run(rows[0].run_id), rows, set(known)))
    rate = max((each.rate for each in unfixed or histories), default=1.0)
    return DefectTests(suites, rate)


def findings_of(store: Store, run_id: str) -> list[FindingRow]:
    return store.only([run_id], ["findings"]).records(FindingRow, "FROM findings")
