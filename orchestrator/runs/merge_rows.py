"""The rows of a merged run, made from the rows of its parts."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar, get_args

from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.judge.results import most_severe
from cudasan_batch.orchestrator.settings.schema import FailOn
from cudasan_batch.queries.read.runs import RunRows
from cudasan_batch.queries.store.layout import FIRST_TABLES, TABLES
from cudasan_batch.queries.store.records import (
    ChosenCount,
    FindingRow,
    GateRules,
    ResultRow,
    RunRow,
    Verdict,
)
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Outcome

from .merge_jobs import joined_digest, missing_shards
from .submitted import submitted_together

T = TypeVar("T")

#: A rule is unused in the merged run only if it was unused in every part.
_UNUSED_RULES = (NoteKind.UNUSED_OVERRIDE, NoteKind.UNUSED_EXPECTATION)


def _severity(row: FindingRow) -> tuple[bool, bool]:
    return not row.suppressed_by, not row.is_process_leak


@dataclass
class _EarlierEvidence:
    """What went wrong in the earlier tries of the merged jobs. A quiet retry does not undo it."""

    findings: dict[object, FindingRow] = field(default_factory=dict)
    #: The results that had findings, by their tests' keys.
    with_findings: dict[int, ResultRow] = field(default_factory=dict)
    #: The keys of the tests that failed or crashed, with no device fault to explain that.
    failed: set[int] = field(default_factory=set)

    def add(self, run: RunRows, writer: RunWriter) -> None:
        """Take the evidence of a run that is older than those taken so far, and store its logs."""
        rows: list[ResultRow | FindingRow] = []
        for result in chain.from_iterable(run.batches("results")):
            if result.outcome in (Outcome.FAILED, Outcome.CRASHED) and not result.faulted:
                self.failed.add(result.test_key)
            if result.verdict == Verdict.FINDINGS and result.test_key not in self.with_findings:
                self.with_findings[result.test_key] = result
                rows.append(result)
        for finding in chain.from_iterable(run.batches("findings")):
            if finding.site not in self.findings:
                self.findings[finding.site] = finding
                rows.append(finding)
        needed = {row.log for row in rows}
        logs = run.logs() if needed else ()
        new_log_paths = {path: writer.add_log(data) for path, data in logs if path in needed}
        for row in rows:
            row.log = new_log_paths.get(row.log or "")

    def apply_to(self, result: ResultRow) -> None:
        if result.test_key in self.with_findings:
            result.verdict = Verdict.FINDINGS
        if result.test_key in self.failed and result.outcome == Outcome.PASSED:
            result.flaky = True


def copy_rows(
    parts: Sequence[RunRows], earlier_tries: Iterable[RunRows], writer: RunWriter
) -> Tally:
    """Store the parts' rows and logs. Of the rows that several have, the most severe is kept.

    `earlier_tries` are newest first.
    """
    earlier = _EarlierEvidence()
    for run in earlier_tries:
        earlier.add(run, writer)
    parts_by_test = Counter(key for part in parts for key in part.test_keys())
    tally = Tally()
    repeated: dict[int, list[ResultRow]] = defaultdict(list)
    findings: dict[object, FindingRow] = {}
    for part in parts:
        new_log_paths = {path: writer.add_log(data) for path, data in part.logs()}
        for batch in part.batches("results"):
            unique = []
            for result in batch:
                result.log = new_log_paths.get(result.log)
                earlier.apply_to(result)
                if parts_by_test[result.test_key] > 1:
                    repeated[result.test_key].append(result)
                else:
                    unique.append(result)
            writer.add(unique, [])
            tally.add(unique, [])
        for finding in chain.from_iterable(part.batches("findings")):
            finding.log = new_log_paths.get(finding.log)
            kept = findings.get(finding.site)
            if kept is None or _severity(finding) > _severity(kept):
                findings[finding.site] = finding

    kept_results = [most_severe(rows) for rows in repeated.values()]
    kept_results += [row for key, row in earlier.with_findings.items() if key not in parts_by_test]
    # Where the last try has the same finding, its rules say whether that is suppressed.
    kept_findings = list((earlier.findings | findings).values())
    writer.add(kept_results, kept_findings)
    tally.add(kept_results, kept_findings)
    for table in TABLES:
        if table not in FIRST_TABLES:
            _copy_table(parts, table, writer, repeated.keys())
    return tally


def _copy_table(
    parts: Sequence[RunRows], table: str, writer: RunWriter, repeated: Collection[int]
) -> None:
    """Copy one table. A test that several parts ran gets the rows of the first that has any."""
    first_part_with: dict[int, RunRows] = {}
    for part in parts:
        for batch in part.batches(table):
            wanted = []
            for row in batch:
                is_repeated = hasattr(row, "test_key") and row.test_key in repeated
                if not is_repeated or first_part_with.setdefault(row.test_key, part) is part:
                    wanted.append(row)
            writer.add_rows({table: wanted})


def _union(lists: Iterable[Iterable[T] | None]) -> list[T]:
    return list(dict.fromkeys(each for items in lists for each in items or ()))


def _union_if_known(lists: Sequence[Iterable[T] | None]) -> list[T] | None:
    """Join the lists, or return None if no run recorded one, as an old run did not."""
    return None if all(each is None for each in lists) else _union(lists)


def _strictest(rules: Sequence[GateRules]) -> GateRules:
    strictest_first = get_args(FailOn)
    return GateRules(
        fail_on=min((each.fail_on for each in rules), key=strictest_first.index),
        fail_on_batch_leaks=any(each.fail_on_batch_leaks for each in rules),
        fail_on_missing_suites=any(each.fail_on_missing_suites for each in rules),
        removed_suites=_union(each.removed_suites for each in rules),
    )


def _notes_that_still_hold(runs: Sequence[RunRow]) -> Iterator[Note]:
    for run in runs:
        if run.status != "finished":
            yield Note(NoteKind.UNFINISHED_PART, run.run_id)
        for note in run.remarks or ():
            if note.kind == NoteKind.MISSING_SUITES:
                continue  # The merged run is compared with the last full run anew.
            if note.kind not in _UNUSED_RULES or all(note in (each.remarks or ()) for each in runs):
                yield note


def _joined_filter(filters: Iterable[str | None]) -> str | None:
    return " ".join(each for each in dict.fromkeys(filters) if each) or None


def _joined_reasons(runs: Sequence[RunRow]) -> list[ChosenCount]:
    results_by_reason: Counter[str] = Counter()
    for run in runs:
        for each in run.chosen or ():
            results_by_reason[each.reason] += each.results
    return [
        ChosenCount(reason=reason, results=results) for reason, results in results_by_reason.items()
    ]


def _least_trusted(runs: Sequence[RunRow]) -> RunRow:
    """Return the part whose branch and commit the merged run gets.

    One part of a branch, or of a dirty tree, keeps the whole out of a main branch's history.
    """
    off_main = [run for run in runs if run.on_main is False] or runs
    dirty = [run for run in off_main if run.git_dirty] or off_main
    return dirty[0]


def merged_row(runs: Sequence[RunRow], usual_rules: GateRules) -> RunRow:
    """Return the merged run's first row. A part that stored no rules gets `usual_rules`."""
    template = _least_trusted(runs)
    shard_problems = list(missing_shards(runs))
    suppressions = {rule.name: rule for run in runs for rule in run.suppressions or ()}
    tunings = {(row.suite, row.tool, row.gpu_name): row for run in runs for row in run.tuning or ()}
    left_out = [run.left_out for run in runs if run.left_out is not None]
    unsharded_filter = _joined_filter(run.unsharded_filter for run in runs)
    return replace(
        template.with_remarks([*shard_problems, *_notes_that_still_hold(runs)]),
        started_at=min(run.started_at for run in runs),
        finished_at=None,
        status="running",
        exit_code=None,
        source="merge",
        filter=_joined_filter(run.filter for run in runs) if shard_problems else unsharded_filter,
        unsharded_filter=unsharded_filter,
        tools=_union(run.tools for run in runs),
        environment=_union(run.environment for run in runs),
        suppressions=list(suppressions.values()),
        pools_kept=_union_if_known([run.pools_kept for run in runs]),
        silenced=_union_if_known([run.silenced for run in runs]),
        accepted_lines=_union_if_known([run.accepted_lines for run in runs]),
        failed_before=_union_if_known([run.failed_before for run in runs]),
        timing=None,
        tuning=list(tunings.values()),
        fail_on_flaky=any(run.fail_on_flaky for run in runs),
        content=joined_digest(run.content for run in runs),
        listing=joined_digest(run.listing for run in runs),
        gate=_strictest([run.gate or usual_rules for run in runs]),
        missing_suites=None,
        submitted=submitted_together(template, runs),
        shard=None,
        coverage=any(run.coverage for run in runs),
        left_out=sum(left_out) if left_out else None,
        chosen=_joined_reasons(runs) if left_out else None,
        merged_from=None,
        unexercised=None,
    )
