"""Counts a run's results, and concludes its verdict from them."""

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

from .results import EXERCISED

_IDLE = frozenset({Verdict.SKIPPED, Verdict.NO_CUDA})


def _checking(row: ResultRow) -> Checking:
    # A failure, a fault and an unchecked test are each reported as what they are.
    is_reported = row.fails_run or row.faulted or not row.checked
    in_doubt = not is_reported and (not row.complete or bool(row.ended_early))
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
    """Tell whether a test's failure, crash or time-out is passed over."""
    return bool(row.own_failure) and (bool(row.known_failure) or row.test_key in failed_before)


def outgrown_rules(run: RunRow) -> dict[str, AcceptedLines]:
    """Return the suppressed defects that show on more lines than were accepted, by fingerprint."""
    counts = run.accepted_lines or ()
    return {each.fingerprint: each for each in counts if each.shown > each.accepted}


class Tally:
    """All that the verdict needs to know of a run's rows, which may be millions."""

    def __init__(self) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        #: How many findings each rule suppressed.
        self.suppressed: Counter[str] = Counter()
        #: The unsuppressed fingerprints of the leaks that come in every process.
        self.process_leaks: set[str] = set()
        #: Every other unsuppressed fingerprint.
        self.defects: set[str] = set()
        #: The rules that declared an error as expected.
        self.expected: set[str] = set()
        #: The source lines on which each rule suppressed each fingerprint.
        self.suppressed_lines: dict[tuple[str, str], set[int]] = defaultdict(set)
        #: The tests that failed, crashed or timed out by their own doing, and are no known failure.
        self.own_failures: list[ResultRow] = []
        # These three count the other results that can keep a run from passing.
        self.unchecked = 0
        self.failed = 0
        self.flaky = 0
        #: The names of the tests, by how they were checked.
        self.tests: dict[Checking, list[str]] = defaultdict(list)
        #: The verdicts that each tool gave in each suite.
        self._by_suite: dict[tuple[str, str], set[Verdict]] = defaultdict(set)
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
            self.tests[_checking(row)].append(row.test)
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
        return not EXERCISED.isdisjoint(self.verdicts)

    @property
    def suites(self) -> set[str]:
        return {suite for _, suite in self._by_suite}

    def idle_suites(
        self, exempt: Collection[str] = (), skipped: Collection[tuple[str, str]] = ()
    ) -> list[str]:
        """Return the suites that gave some tool nothing to check.

        `skipped` holds the pairs of a suite and a tool that were skipped on purpose.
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
    """Return the fingerprints that fail the run, unless history knows them."""
    rules = run.gate or GateRules()
    if rules.fail_on == "never":
        return set()
    return tally.defects | tally.process_leaks if rules.fail_on_batch_leaks else tally.defects


def _exit_code(run: RunRow, tally: Tally, failing: Collection[str]) -> Exit:
    if failing:
        return Exit.FINDINGS
    failed_before = set(run.failed_before or ())
    failures = [row for row in tally.own_failures if not is_excused(row, failed_before)]
    any_unchecked = tally.unchecked or not all(row.checked for row in failures)
    if any_unchecked or any(note.is_problem for note in run.remarks or ()):
        return Exit.UNCHECKED
    if tally.failed or failures or (run.fail_on_flaky and tally.flaky):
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
    """Return the run with its verdict. `failing` holds the fingerprints that fail it."""
    return replace(
        run,
        exit_code=Exit.INTERRUPTED if interrupted else _exit_code(run, tally, failing),
        failing=sorted(failing),
        suppressions=suppressions,
        whole_suites=[] if run.filter else tally.whole_suites(),
    )
