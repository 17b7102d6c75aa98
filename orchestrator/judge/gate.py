"""Counts what a run has stored, and puts the verdict on it into its row."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from cudasan_batch.queries.store.layout import key_of
from cudasan_batch.queries.store.records import (
    FindingRow,
    ResultRow,
    RunRow,
    SuppressionUse,
    Verdict,
)
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Outcome

from .results import exit_code

_EXERCISED = {Verdict.CLEAN, Verdict.FINDINGS}


class Tally:
    def __init__(self) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self.suppressed: Counter[str] = Counter()
        #: Fingerprints that are not suppressed: of a process's own leaks, and of everything else.
        self.process_leaks: set[str] = set()
        self.defects: set[str] = set()
        self.expected: set[str] = set()
        self.unchecked = self.failed = self.flaky = 0
        self._by_suite: dict[tuple[str, str], set[Verdict]] = defaultdict(set)
        self._incomplete: set[tuple[str, str]] = set()

    def add(self, results: Sequence[ResultRow], findings: Sequence[FindingRow]) -> None:
        for finding in findings:
            if finding.suppressed_by:
                self.suppressed[finding.suppressed_by] += 1
            else:
                found = self.process_leaks if finding.is_process_leak else self.defects
                found.add(finding.fingerprint)
        for row in results:
            failed = row.outcome == Outcome.FAILED
            self.verdicts[row.verdict] += 1
            self._by_suite[row.tool, row.suite].add(row.verdict)
            self.unchecked += not row.was_checked
            self.failed += failed and not row.had_fault
            self.flaky += bool(row.flaky)
            self.expected.update(row.expected or ())
            if failed or row.ended_early or not row.complete:
                self._incomplete.add((row.tool, row.suite))

    @property
    def exercised(self) -> bool:
        return not _EXERCISED.isdisjoint(self.verdicts)

    @property
    def suites(self) -> set[str]:
        return {suite for _, suite in self._by_suite}

    def idle_suites(
        self, exempt: Collection[str] = (), skipped: Collection[tuple[str, str]] = ()
    ) -> list[str]:
        idle = {Verdict.SKIPPED, Verdict.NO_CUDA}
        suites = {
            suite: None
            for (tool, suite), seen in self._by_suite.items()
            if seen <= idle and (suite, tool) not in skipped
        }
        return [suite for suite in suites if suite not in exempt]

    def unexercised(
        self, exempt: Collection[str], skipped: Collection[tuple[str, str]] = ()
    ) -> list[Note]:
        return [
            Note(NoteKind.UNEXERCISED_SUITE, suite) for suite in self.idle_suites(exempt, skipped)
        ]

    def whole_suites(self) -> list[int]:
        return [
            key_of(*key, None)
            for key, verdicts in self._by_suite.items()
            if key not in self._incomplete and verdicts & _EXERCISED
        ]


def concluded(
    run: RunRow,
    tally: Tally,
    suppressions: list[SuppressionUse],
    failing: Collection[str],
    interrupted: bool = False,
) -> RunRow:
    """`run` already has its `problems`."""
    code = exit_code(
        interrupted=interrupted,
        failing=failing,
        unchecked=bool(run.problems or tally.unchecked),
        tests_failed=bool(tally.failed or (run.fail_on_flaky and tally.flaky)),
    )
    return replace(
        run,
        exit_code=code,
        failing=sorted(failing),
        suppressions=suppressions,
        whole_suites=[] if run.filter else tally.whole_suites(),
    )
