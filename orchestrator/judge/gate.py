"""Counts a run's results and findings, and derives the run's exit code from the counts."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.queries.read.baseline import Checking
from cudasan_batch.queries.store.layout import key_of
from cudasan_batch.queries.store.records import (
    AcceptedLines,
    FindingRow,
    GateRules,
    ResultRow,
    RunRow,
    SuppressionUse,
    Verdict,
)

#: The verdicts of a test whose kernels the sanitizer saw.
EXERCISED = frozenset({Verdict.CLEAN, Verdict.FINDINGS})

#: The verdicts of a test that gave the sanitizer nothing to check.
_IDLE = frozenset({Verdict.SKIPPED, Verdict.NO_CUDA})


def _how_checked(row: ResultRow) -> Checking:
    """Describe how a test was checked, so that a run can be compared with its baseline."""
    may_hide_a_defect = not row.complete or bool(row.ended_early)
    is_reported_anyway = row.fails_run or row.faulted or not row.checked
    in_doubt = may_hide_a_defect and not is_reported_anyway
    return Checking(
        tool=row.tool,
        suite=row.suite,
        verdict=row.verdict,
        flags=row.sanitizer_args if row.verdict in EXERCISED else None,
        pools_kept=bool(row.pools_kept),
        skip_accepted=bool(row.skip_accepted),
        in_doubt=in_doubt,
        reason=row.reason if in_doubt or row.verdict == Verdict.SKIPPED else None,
    )


def is_unexpectedly_flaky(row: ResultRow) -> bool:
    return bool(row.flaky) and not row.known_failure


def is_excused(row: ResultRow, failed_before: Container[int]) -> bool:
    """Tell whether the run may pass although this test failed, crashed or timed out.

    It may if the settings give the test a `known_failure`, or if the test's key is in
    `failed_before`, which holds the tests that failed in the same way in the baseline.
    """
    if not row.own_failure:
        return False
    return bool(row.known_failure) or row.test_key in failed_before


def outgrown_rules(run: RunRow) -> dict[str, AcceptedLines]:
    """Return the suppressed defects that have outgrown their rules, by fingerprint.

    A rule accepts a defect on a certain number of source lines. A defect that appears on more lines
    than that is no longer treated as suppressed.
    """
    counts = run.accepted_lines or ()
    return {each.fingerprint: each for each in counts if each.shown > each.accepted}


class Tally:
    """Running totals of a run's rows, so that the verdict need not read millions of rows again."""

    def __init__(self) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        #: How many findings each rule suppressed.
        self.suppressed: Counter[str] = Counter()
        #: The fingerprints of unsuppressed leaks that occur once per process, whatever its tests.
        self.process_leaks: set[str] = set()
        #: Every other unsuppressed fingerprint.
        self.defects: set[str] = set()
        #: The names of the `[[expect]]` rules that matched an error.
        self.expected: set[str] = set()
        #: The source lines of the suppressed findings, by rule and fingerprint.
        self.suppressed_lines: dict[tuple[str, str], set[int]] = defaultdict(set)
        #: The results whose only trouble is the test's own failure, crash or time-out, except those
        #: with a `known_failure`. They are kept as rows, since the baseline may yet excuse them.
        self.own_failures: list[ResultRow] = []
        #: How many results are unchecked, and how many failed, among those that cannot be excused.
        self.unchecked = 0
        self.failed = 0
        #: How many results are flaky and have no `known_failure`.
        self.flaky = 0
        #: The names of the tests, by how they were checked.
        self.tests: dict[Checking, list[str]] = defaultdict(list)
        #: The verdicts that occurred, by tool and suite.
        self._by_suite: dict[tuple[str, str], set[Verdict]] = defaultdict(set)
        #: The pairs of a tool and a suite in which some test was incomplete or ended early.
        self._incomplete: set[tuple[str, str]] = set()

    def add(self, results: Sequence[ResultRow], findings: Sequence[FindingRow]) -> None:
        for finding in findings:
            if finding.suppressed_by:
                self.suppressed[finding.suppressed_by] += 1
                if finding.line is not None:
                    rule = finding.suppressed_by
                    self.suppressed_lines[rule, finding.fingerprint].add(finding.line)
            elif finding.is_process_leak:
                self.process_leaks.add(finding.fingerprint)
            else:
                self.defects.add(finding.fingerprint)
        for row in results:
            self.verdicts[row.verdict] += 1
            self.tests[_how_checked(row)].append(row.test)
            self._by_suite[row.tool, row.suite].add(row.verdict)
            if not row.own_failure:
                self.unchecked += not row.checked
                self.failed += bool(row.fails_run)
            elif not row.known_failure:
                self.own_failures.append(row)
            self.flaky += is_unexpectedly_flaky(row)
            self.expected.update(row.expected or ())
            if row.ended_early or not row.complete:
                self._incomplete.add((row.tool, row.suite))

    @property
    def exercised(self) -> bool:
        """Whether the sanitizer saw the kernels of at least one test."""
        return any(verdict in EXERCISED for verdict in self.verdicts)

    @property
    def suites(self) -> set[str]:
        return {suite for _, suite in self._by_suite}

    def idle_suites(
        self, exempt: Collection[str] = (), skipped: Collection[tuple[str, str]] = ()
    ) -> list[str]:
        """Return the suites in which, under some tool, every test skipped or made no CUDA call.

        The suites in `exempt` are left out. So are the pairs of a suite and a tool in `skipped`,
        which were skipped on purpose.
        """
        idle = (
            suite
            for (tool, suite), verdicts in self._by_suite.items()
            if verdicts <= _IDLE and (suite, tool) not in skipped and suite not in exempt
        )
        return list(dict.fromkeys(idle))

    def whole_suites(self) -> list[int]:
        """Return the keys of the suites that a tool checked in full."""
        return [
            key_of(tool, suite, None)
            for (tool, suite), verdicts in self._by_suite.items()
            if (tool, suite) not in self._incomplete and verdicts & EXERCISED
        ]


def gating_defects(run: RunRow, tally: Tally) -> set[str]:
    """Return the fingerprints that can fail the run.

    Under `--fail-on new`, the caller then removes those that the baseline has too.
    """
    rules = run.gate or GateRules()
    if rules.fail_on == "never":
        return set()
    if rules.fail_on_batch_leaks:
        return tally.defects | tally.process_leaks
    return tally.defects


def _exit_code(run: RunRow, tally: Tally, failing: Collection[str]) -> Exit:
    if failing:
        return Exit.FINDINGS
    failed_before = set(run.failed_before or ())
    unexcused = [row for row in tally.own_failures if not is_excused(row, failed_before)]
    any_unchecked = tally.unchecked or any(not row.checked for row in unexcused)
    if any_unchecked or run.problem_notes:
        return Exit.UNCHECKED
    if tally.failed or unexcused or (run.fail_on_flaky and tally.flaky):
        return Exit.TEST_FAILED
    return Exit.OK


def concluded(
    run: RunRow,
    tally: Tally,
    suppressions: list[SuppressionUse],
    failing: Collection[str],
    *,
    interrupted: bool = False,
) -> RunRow:
    """Return the run with its exit code. `failing` holds the fingerprints that fail the run.

    This is the last step of `conclude` in runs/conclusion.py, which first consults the history.
    """
    return replace(
        run,
        exit_code=Exit.INTERRUPTED if interrupted else _exit_code(run, tally, failing),
        failing=sorted(failing),
        suppressions=suppressions,
        whole_suites=[] if run.filter else tally.whole_suites(),
    )
