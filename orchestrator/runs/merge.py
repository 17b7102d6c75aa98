"""Joins the runs of several jobs into one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.judge.gate import Tally, concluded
from cudasan_batch.orchestrator.judge.results import most_severe
from cudasan_batch.orchestrator.plan.contents import digest_of
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.schema import FailOn
from cudasan_batch.queries.read.runs import RunRows
from cudasan_batch.queries.store.layout import FIRST_TABLES, TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import (
    ChosenCount,
    FindingRow,
    GateRules,
    ResultRow,
    RunRow,
)
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.note import Note, NoteKind

from .comparison import failing_fingerprints, gate_rules, with_missing_suites
from .merge_parts import JobRun, check_together, missing_shards, parts_in, unsharded_filter
from .provenance import against
from .submitted import submitted_together


def _weight(row: FindingRow) -> tuple[bool, bool]:
    return not row.suppressed_by, not row.is_process_leak


def copy_rows(parts: Sequence[RunRows], writer: RunWriter) -> Tally:
    tally, tries = Tally(), Counter(key for part in parts for key in part.test_keys())
    repeated: dict[int, list[ResultRow]] = defaultdict(list)
    findings: dict[object, FindingRow] = {}
    for part in parts:
        logs = {name: writer.add_log(data) for name, data in part.logs()}
        for rows in part.batches("results"):
            for row in rows:
                row.log = logs.get(row.log)
                if tries[row.test_key] > 1:
                    repeated[row.test_key].append(row)
            writer.add(once := [row for row in rows if tries[row.test_key] == 1], [])
            tally.add(once, [])
        for row in (row for rows in part.batches("findings") for row in rows):
            row.log = logs.get(row.log)
            findings[row.site] = max(findings.get(row.site, row), row, key=_weight)
    last = [most_severe(rows) for rows in repeated.values()], list(findings.values())
    writer.add(*last)
    tally.add(*last)
    for table in TABLES[len(FIRST_TABLES) :]:
        _copy_table(parts, table, writer, set(repeated))
    return tally


def _copy_table(
    parts: Sequence[RunRows], table: str, writer: RunWriter, repeated: set[int]
) -> None:
    """A test that several parts ran has the rows of the first."""
    owners: dict[int, RunRows] = {}

    def wanted(row: Any, part: RunRows) -> bool:
        key = getattr(row, "test_key", None)
        return key not in repeated or owners.setdefault(row.test_key, part) is part

    for part in parts:
        for rows in part.batches(table):
            writer.add_rows({table: [row for row in rows if wanted(row, part)]})


T = TypeVar("T")


def _union(lists: Iterable[Iterable[T] | None]) -> list[T]:
    return list(dict.fromkeys(each for items in lists for each in items or ()))


def _one_digest(digests: Iterable[str | None]) -> str | None:
    distinct = set(digests)
    return digest_of(map(str, distinct)) if len(distinct) > 1 else distinct.pop()


def _strictest(rules: Sequence[GateRules]) -> GateRules:
    return GateRules(
        fail_on=min((each.fail_on for each in rules), key=get_args(FailOn).index),
        fail_on_batch_leaks=any(each.fail_on_batch_leaks for each in rules),
        fail_on_missing_suites=any(each.fail_on_missing_suites for each in rules),
        removed_suites=_union(each.removed_suites for each in rules),
    )


def _remarks(runs: Sequence[RunRow]) -> Iterator[Note]:
    """Yield the parts' notes that still hold for the merged run."""
    for run in runs:
        if run.status != "finished":
            yield Note(NoteKind.UNFINISHED_PART, run.run_id)
        for note in run.remarks or ():
            if note.kind == NoteKind.MISSING_SUITES:
                continue  # The merged run is compared with the last full run anew.
            about_a_rule = note.kind in (NoteKind.UNUSED_OVERRIDE, NoteKind.UNUSED_EXPECTATION)
            if not about_a_rule or all(note in (each.remarks or ()) for each in runs):
                yield note


def merged_row(runs: Sequence[RunRow], usual: GateRules) -> RunRow:
    """`usual` stands for the rules of a part that an earlier release wrote."""
    # One part of a branch, or of a dirty tree, keeps the whole out of a main branch's history.
    first = min(runs, key=lambda run: (run.on_main is not False, not run.git_dirty))
    lacking = list(missing_shards(runs))
    filters = _union([run.filter if lacking else unsharded_filter(run)] for run in runs)
    tunings = {(t.suite, t.tool, t.gpu_name): t for run in runs for t in run.tuning or ()}
    left_out = [run.left_out for run in runs if run.left_out is not None]
    reasons: Counter[str] = Counter()
    for each in (each for run in runs for each in run.chosen or ()):
        reasons[each.reason] += each.results
    return replace(
        first.with_remarks([*lacking, *_remarks(runs)]),
        started_at=min(run.started_at for run in runs),
        finished_at=None,
        status="running",
        exit_code=None,
        source="merge",
        filter=" ".join(filter(None, filters)) or None,
        tools=_union(run.tools for run in runs),
        environment=_union(run.environment for run in runs),
        suppressions=list({s.name: s for run in runs for s in run.suppressions or ()}.values()),
        timing=None,
        tuning=list(tunings.values()),
        fail_on_flaky=any(run.fail_on_flaky for run in runs),
        content=_one_digest(run.content for run in runs),
        listing=_one_digest(run.listing for run in runs),
        gate=_strictest([run.gate or usual for run in runs]),
        missing_suites=None,
        submitted=submitted_together(first, runs),
        shard=None,
        coverage=any(run.coverage for run in runs),
        left_out=sum(left_out) if left_out else None,
        chosen=[ChosenCount(reason=r, results=n) for r, n in reasons.items()] if left_out else None,
        merged_from=None,
        unexercised=None,
    )


@dataclass(frozen=True, kw_only=True)
class MergeRequest:
    sources: Sequence[Path]
    store: Path
    settings: SettingsFile
    commit: str | None = None
    label: str | None = None
    fail_on: str | None = None
    against: str | None = None


def _parts(request: MergeRequest, warn: Callable[[str], None]) -> tuple[list[JobRun], list[Note]]:
    """With a problem for each source that has no run: its job may have died before it began."""
    parts: dict[str, JobRun] = {}
    problems, of = [], f" of commit {request.commit}" if request.commit else ""
    for source in (Store(path, warn) for path in dict.fromkeys(request.sources)):
        is_target = source.path.resolve() == request.store.resolve()
        found = parts_in(source, is_target, request.commit, request.label)
        parts |= {part.run.run_id: part for part in found}
        problems += [] if found else [Note(NoteKind.NOTHING_TO_MERGE, source.where(), detail=of)]
    if not parts:
        raise UsageError(problems[0].sentence)
    return [parts[id] for id in sorted(parts)], problems


def _first_row(request: MergeRequest, runs: Sequence[RunRow], target: Store) -> RunRow:
    settings = request.settings.parse()
    run = merged_row(runs, gate_rules(settings, settings.fail_on))
    if request.against:
        git = Git(request.settings.root)
        run = replace(against(run, git, request.against, lambda: target.runs), baseline=None)
    if fail_on := request.fail_on or ("new" if request.against else None):
        run = replace(run, gate=replace(run.gate or GateRules(), fail_on=fail_on))
    merged = {id for each in target.runs for id in each.merged_from or ()}
    parts = [f"{r.run_id} (merged before)" if r.run_id in merged else r.run_id for r in runs]
    run = run.with_remarks([*(run.remarks or ()), Note(NoteKind.MERGED, names=parts)])
    return replace(run, label=request.label or run.label)


def _replaced(runs: Sequence[RunRow], target: Store) -> tuple[list[str], RunRow | None]:
    """The parts and any earlier merge of some of them. Also the last merge of all of them."""
    ids, same = {id for run in runs for id in (run.run_id, *(run.merged_from or ()))}, None
    for earlier in target.runs:
        if earlier.status == "finished" and earlier.merged_from and ids >= {*earlier.merged_from}:
            same = earlier if ids == {*earlier.merged_from} else None
            ids.add(earlier.run_id)
    return sorted(ids), same


def _unexercised(runs: Sequence[RunRow], tally: Tally) -> list[Note]:
    doubted = {suite for run in runs for suite in run.unexercised or ()}
    listed = tally.suites or any(run.left_out for run in runs)
    return (
        tally.unexercised(tally.suites - doubted) if listed else [Note(NoteKind.NO_PART_HAS_TESTS)]
    )


def _outcome(run: RunRow) -> tuple[object, ...]:
    return run.label, run.gate, run.against, run.base_commit, run.problems, run.failing


def merge(request: MergeRequest, warn: Callable[[str], None]) -> RunRow:
    """If the store has this merge already, that run is returned and none is added."""
    parts, problems = _parts(request, warn)
    check_together(parts, bool(request.label))
    runs, rows = [part.run for part in parts], [RunRows(p.store, p.run.run_id) for p in parts]
    open_target = partial(Store, request.store, warn, refresh=False)
    for run in (target := open_target()).runs:
        if (run.source, run.status) == ("merge", "interrupted"):  # It was killed.
            RunWriter.reopen(target.catalog.runs[run.run_id].directory).discard()
    run, (replaced, same) = _first_row(request, runs, target), _replaced(runs, target)
    with closing(RunWriter.create(request.store, run)) as writer:
        try:
            tally = copy_rows(rows, writer)
            writer.update(replace(writer.run, merged_from=replaced, planned=tally.verdicts.total()))
            remarks = [*problems, *(run.remarks or ()), *_unexercised(runs, tally)]
            run = replace(writer.run.with_remarks(remarks), status="finished")
            if not (run.filter or run.problems):
                run = with_missing_suites(run, tally, target)
            failing = failing_fingerprints(run, tally, open_target)
            uses = [replace(s, uses=tally.suppressed[s.name]) for s in run.suppressions or ()]
            run = concluded(run, tally, uses, failing)
        except BaseException:
            writer.discard()
            raise
        if same and _outcome(same) == _outcome(run):
            writer.discard()
            return same
        writer.publish(run)
    return run
