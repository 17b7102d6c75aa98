"""Which quiet runs are evidence that a defect has gone.

A run that checked a defect's test in full is none if it did not launch the kernel, or if its
checks were narrower. A run that no longer has the test is evidence if others checked the kernel.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, RunRow
from cudasan_batch.workers.model.attempt import Condition
from cudasan_batch.workers.model.names import matches

from .branches import is_whole
from .hiding import CheckedWith, what_hides
from .launches import DefectKernel, KernelChecks, has_launches

#: Each distinct way in which the wanted tests, and all tests of the wanted suites, were checked.
_CHECKED_WITH = """
SELECT DISTINCT run_id, tool, suite, wanted.key, coalesce(gpu_name, ''), conclusive,
       sanitizer_args, needs_pools, expected,
       coalesce(list_distinct(flatten([attempt.conditions FOR attempt IN tries])), [])
FROM results
LEFT JOIN (SELECT unnest(from_json($keys, '["BIGINT"]')) AS key) wanted ON key = test_key
WHERE key IS NOT NULL OR list_contains($suites::VARCHAR[], suite)"""

#: A test that one run skips, and another is not known to have skipped.
_NEWLY_SKIPPED = """
SELECT test FROM results WHERE tool = $tool AND suite = $suite AND verdict = 'skipped'
GROUP BY test HAVING bool_and(run_id = $run) ORDER BY test LIMIT 1"""

_FINDINGS = """
SELECT DISTINCT ON (fingerprint, test_key) * REPLACE (NULL AS raw) FROM findings
WHERE fingerprint IN (SELECT unnest(from_json($wanted, '["TEXT"]')))
ORDER BY fingerprint, test_key, line"""


@dataclass(frozen=True)
class Subject:
    """One defect in one test on one GPU model, as sql/states.sql describes it."""

    fingerprint: str
    test_key: int
    gpu: str
    tool: str
    suite: str
    of_one_test: bool
    launch: str | None
    names_kernel: bool

    @property
    def kernel(self) -> DefectKernel | None:
        if self.launch is None:
            return None
        test_key = self.test_key if self.of_one_test else None
        return DefectKernel(self.launch, self.names_kernel, self.tool, self.suite, test_key)


@dataclass(frozen=True)
class _Way:
    """The columns of a result that say how its test was checked.

    The digest in sql/observe.sql must cover all but `conditions`, which only excuse other flags.
    """

    flags: str | None
    needs_pools: bool | None
    expected: Sequence[str] | None
    conditions: Sequence[str] = ()

    def in_run(self, run: RunRow, suite: str) -> CheckedWith:
        pools_kept = None if run.pools_kept is None else suite in run.pools_kept
        return CheckedWith(
            flags=tuple(self.flags.split(" ")) if self.flags else None,
            pools_kept=self.needs_pools or pools_kept,
            excused_allocator=Condition.NO_ALLOCATION_ORDER in self.conditions,
            tried_with_pools=Condition.POOLS_KEPT in self.conditions,
            silenced=frozenset(run.silenced or ()),
            expected=frozenset(self.expected or ()),
        )


_UNKNOWN_WAY = _Way(flags=None, needs_pools=None, expected=None)


def settings_of(run: RunRow) -> str:
    """Return a text that has all that `_Way.in_run` takes from a run."""
    return repr((run.pools_kept, run.silenced))


@dataclass(frozen=True, kw_only=True)
class Question:
    """Whether `run` is evidence about a defect that `shown_in` was the last to show."""

    subject: Subject
    run: RunRow
    shown_in: RunRow
    #: Whether the two runs are known to have checked the test alike. Otherwise both are read.
    same_way: bool
    #: Whether the run has no result of the defect's test.
    lacks_test: bool


@dataclass(frozen=True)
class _Result:
    gpu: str
    conclusive: bool
    checks: CheckedWith


def can_replace_tests(store: Store, run: RunRow) -> bool:
    """Tell whether a test that this run lacks is gone, and the run knows what the others launch."""
    has_every_test = is_whole(run) and not run.left_out and run.source != "import"
    return has_every_test and has_launches(store, run)


class FixEvidence:
    """Answers some questions. It reads the results that they need all at once."""

    def __init__(self, store: Store, questions: Sequence[Question]) -> None:
        self._store = store
        self._questions = questions
        self._kernels = KernelChecks(store, {each.subject.test_key for each in questions})
        self._findings: dict[str, dict[tuple[str, int], FindingRow]] = {}
        self._suites_by_run: dict[str, set[tuple[str, str]]] = {}

    def _other_tests(self, question: Question) -> set[int]:
        kernel = question.subject.kernel
        if not (question.lacks_test and kernel):
            return set()
        return self._kernels.tests_that_checked(kernel, question.run)

    @cached_property
    def _results(self) -> dict[tuple[object, ...], set[_Result]]:
        """The results by a run's id and a test's key, and by a run's id, a tool and a suite."""
        questions = [each for each in self._questions if not each.same_way]
        runs = {run.run_id: run for each in questions for run in (each.run, each.shown_in)}
        subjects = [each.subject for each in questions]
        keys = {each.test_key for each in subjects}.union(*map(self._other_tests, questions))
        suites = {each.suite for each in subjects if not each.of_one_test}
        rows = self._store.only(runs, ["results"]).rows(
            _CHECKED_WITH, keys=json.dumps(list(keys)), suites=list(suites)
        )
        results: dict[tuple[object, ...], set[_Result]] = defaultdict(set)
        for run_id, tool, suite, key, gpu, conclusive, *columns in rows:
            way = _Way(*columns)
            result = _Result(gpu, bool(conclusive), way.in_run(runs[run_id], suite))
            results[run_id, key].add(result)
            if conclusive or way.flags:  # A skipped test tells nothing of its suite's checks.
                results[run_id, tool, suite].add(result)
        return results

    def _checks(self, subject: Subject, run: RunRow) -> set[CheckedWith]:
        place = (subject.test_key,) if subject.of_one_test else (subject.tool, subject.suite)
        return {result.checks for result in self._results[run.run_id, *place]}

    def _checks_that_showed_it(self, question: Question) -> set[CheckedWith]:
        run = question.shown_in
        checks = self._checks(question.subject, run)
        # A run that was killed may have stored a finding, and no result.
        return checks or {_UNKNOWN_WAY.in_run(run, question.subject.suite)}

    def _finding(self, question: Question) -> FindingRow | None:
        run_id = question.shown_in.run_id
        if run_id not in self._findings:
            wanted = json.dumps(list({each.subject.fingerprint for each in self._questions}))
            reader = self._store.only([run_id], ["findings"])
            rows = reader.records(FindingRow, _FINDINGS, wanted=wanted)
            self._findings[run_id] = {(row.fingerprint, row.test_key): row for row in rows}
        return self._findings[run_id].get((question.subject.fingerprint, question.subject.test_key))

    def _what_hides(self, question: Question, now: CheckedWith) -> list[str]:
        """Return the ways in which these checks could hide a defect that earlier checks showed.

        The tests of a suite may differ in their checks. Matching those of one test is enough.
        """
        earlier = self._checks_that_showed_it(question)
        if now in earlier:
            return []
        finding = self._finding(question)
        if not finding:
            return ["other checks than a run that cannot be read"]
        return min(
            (what_hides(finding, now, then) for then in earlier), key=lambda ways: (len(ways), ways)
        )

    def _skipped_suspect(self, question: Question) -> str | None:
        """Return a test that may have caused a defect of no single test, and that now skips."""
        subject = question.subject
        run_id = question.run.run_id
        reader = self._store.only([run_id, question.shown_in.run_id], ["results", "findings"])
        skipped = reader.values(_NEWLY_SKIPPED, tool=subject.tool, suite=subject.suite, run=run_id)
        if not skipped:
            return None
        # If the run has found the defect's test, history follows the defect there.
        sql = "SELECT 1 FROM findings WHERE run_id = $run AND fingerprint = $fingerprint LIMIT 1"
        is_placed = reader.rows(sql, run=run_id, fingerprint=subject.fingerprint)
        return None if is_placed else str(skipped[0])

    def objection(self, question: Question) -> str | None:
        """Say why a full check of the defect's test is no evidence. It fits after "it ran, but"."""
        kernel = question.subject.kernel
        if kernel and not self._kernels.was_checked(kernel, question.run, question.shown_in):
            return f"{kernel.name} was not launched and checked"
        suspect = None if question.subject.of_one_test else self._skipped_suspect(question)
        if suspect:
            return f"{suspect} was skipped, and may be its cause"
        if question.same_way:
            return None
        checks = self._checks(question.subject, question.run)
        ways = sorted({way for now in checks for way in self._what_hides(question, now)})
        return f"with {' and '.join(ways)}" if ways else None

    def _results_of_other_tests(self, question: Question) -> Iterator[_Result]:
        for key in self._other_tests(question):
            yield from self._results[question.run.run_id, key]

    def is_cleared_by_other_tests(self, question: Question) -> bool:
        """Tell whether the defect's test is gone, and another checked its kernel as widely."""
        subject = question.subject
        removed = question.run.gate.removed_suites if question.run.gate else ()
        suite_is_removed = any(matches(subject.suite, glob) for glob in removed)
        if not (suite_is_removed or (subject.tool, subject.suite) in self._suites(question.run)):
            return False  # The suite may only have been left out, or not built.
        return any(
            result.conclusive
            and subject.gpu in ("", result.gpu)
            and not self._what_hides(question, result.checks)
            for result in self._results_of_other_tests(question)
        )

    def _suites(self, run: RunRow) -> set[tuple[str, str]]:
        if run.run_id not in self._suites_by_run:
            reader = self._store.only([run.run_id], ["results"])
            pairs = reader.rows("SELECT DISTINCT tool, suite FROM results")
            self._suites_by_run[run.run_id] = {(tool, suite) for tool, suite in pairs}
        return self._suites_by_run[run.run_id]
