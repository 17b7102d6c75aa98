"""The tests that a rerun of one defect has to cover."""

from collections import defaultdict
from dataclasses import dataclass

from cudasan_batch.queries.history.checkpoints import states_after
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, RunRow

from .defects import Defect, history_of


@dataclass(frozen=True)
class SuiteFindings:
    """A defect in one suite under one tool."""

    #: The last run that showed it there.
    run: RunRow
    #: One for each test, or for no single test.
    findings: list[FindingRow]
    #: The fingerprints, of every version, that the suite had in the runs of those findings.
    alongside: set[str]


@dataclass(frozen=True)
class DefectTests:
    suites: list[SuiteFindings]
    #: The share of runs in which it showed, in the test where that is highest.
    rate: float


def _standing(store: Store, defect: Defect) -> tuple[list[tuple[str, int]], float]:
    """Each test in which it is not fixed, after the last run to show it there, and its rate."""
    last = store.run(defect.last_run)
    main = history_of(store, defect)
    branch = [r for r in store.runs if (r.label, r.git_branch) == (last.label, last.git_branch)]
    runs = main or branch
    known = states_after(store, [runs], bool(main))
    sql = "SELECT last, test_key, rate, standing FROM known WHERE name = $name"
    states = known.ask(sql, name=defect.fingerprint) or known.ask(sql, name=defect.fingerprint_v1)
    standing = [row for row in states if row[3]]
    rate = max((row[2] for row in standing or states), default=1.0)
    return [(runs[position].run_id, key) for position, key, *_ in standing], rate


def tests_of_defect(store: Store, defect: Defect) -> DefectTests:
    """The last run may have been a part, so earlier ones add the tests that it left out."""
    standing, rate = _standing(store, defect)
    reader = store.only({defect.last_run, *(run_id for run_id, _ in standing)}, ["findings"])
    findings = reader.records(
        FindingRow,
        """FROM findings
           WHERE fingerprint IN ($new, $old) AND (run_id = $last OR (run_id, test_key) IN (
               SELECT (unnest($runs::VARCHAR[]), unnest($keys::BIGINT[]))))
           QUALIFY row_number() OVER (PARTITION BY tool, suite, test
               ORDER BY attribution <> 'confirmed', run_id DESC, line) = 1
           ORDER BY run_id DESC, attribution <> 'confirmed', suite, test""",
        new=defect.fingerprint,
        old=defect.fingerprint_v1,
        last=defect.last_run,
        runs=[run_id for run_id, _ in standing],
        keys=[key for _, key in standing],
    )
    by_suite = defaultdict(list)
    for row in findings:
        by_suite[row.tool, row.suite].append(row)
    others = """SELECT DISTINCT fingerprint FROM findings WHERE tool = $tool AND suite = $suite"""
    suites = [
        SuiteFindings(store.run(rows[0].run_id), rows, {*reader.values(others, tool=t, suite=s)})
        for (t, s), rows in by_suite.items()
    ]
    return DefectTests(suites, rate)


def findings_of(store: Store, run_id: str) -> list[FindingRow]:
    return store.only([run_id], ["findings"]).records(FindingRow, "FROM findings")
