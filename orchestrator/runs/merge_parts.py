"""Which runs are to be joined, and whether they belong together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.settings.suite_choice import Shard
from cudasan_batch.queries.history.branches import same_revision
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.note import Note, NoteKind


@dataclass(frozen=True)
class JobRun:
    store: Store
    run: RunRow


@dataclass(frozen=True)
class _Job:
    """What all shards of one sweep have in common."""

    shard_count: int | None
    tools: frozenset[str]
    filter: str | None
    listing: str | None


def unsharded_filter(run: RunRow) -> str | None:
    """Return what narrows a run, apart from its being a shard."""
    flag = Shard.parse(run.shard).flag if run.shard else ""
    words = (run.filter or "").replace(flag, "").split()
    return " ".join(words) or None


def _job_of(run: RunRow) -> _Job:
    return _Job(
        shard_count=Shard.parse(run.shard).count if run.shard else None,
        tools=frozenset(run.tools or ()),
        filter=unsharded_filter(run),
        listing=run.listing,
    )


def _is_same_sweep(one: RunRow, other: RunRow) -> bool:
    return (
        one.label == other.label
        and one.git_branch == other.git_branch
        and one.git_dirty == other.git_dirty
        and same_revision(one, other)
        and _job_of(one) == _job_of(other)
    )


def other_shards(runs: Sequence[RunRow], run: RunRow) -> list[RunRow]:
    """Return the latest try, among `runs`, of each other shard of this run's sweep."""
    if not run.shard:
        return []
    latest = {}
    for other in runs:
        if other.shard and other.shard != run.shard and _is_same_sweep(other, run):
            latest[other.shard] = other
    return list(latest.values())


def parts_in(
    source: Store, commit: str | None, label: str | None, *, is_destination: bool
) -> list[JobRun]:
    """Return a store's latest run and, if that is a shard, the other shards that the store holds.

    Where many jobs write to one store, `commit` and `label` tell whose runs are meant.
    """
    # A label that no run has only names the merged run.
    label_selects = label is not None and any(run.label == label for run in source.runs)
    candidates = {*source.catalog.runs, *source.damaged}
    for run in source.runs_and_damaged:
        is_earlier_merge = is_destination and run.source == "merge"
        has_other_commit = commit and not (run.git_commit or "").startswith(commit)
        has_other_label = label_selects and run.label != label
        if is_earlier_merge or has_other_commit or has_other_label:
            candidates.discard(run.run_id)
    if not candidates:
        return []
    latest = source.run(max(candidates))
    others = [source.run(shard.run_id) for shard in other_shards(source.runs, latest)]
    return [JobRun(source, run) for run in [latest, *others]]


def _runs_in(one: JobRun, other: JobRun) -> str:
    return f"the runs in {one.store.where()} and {other.store.where()}"


def check_together(parts: Sequence[JobRun], *, label_stated: bool) -> None:
    """Raise UsageError unless the parts are of one commit, and agree on the merged run's label."""
    first, *others = parts
    for other in others:
        if first.run.git_commit != other.run.git_commit:
            commits = f"{first.run.git_commit or 'none'} and {other.run.git_commit or 'none'}"
            raise UsageError(f"{_runs_in(first, other)} are of different commits: {commits}")
        if first.run.label != other.run.label and not label_stated:
            labels = f"{first.run.label!r} and {other.run.label!r}"
            raise UsageError(
                f"{_runs_in(first, other)} have the labels {labels}:"
                " --label says which the merged run has"
            )
    if not first.run.git_commit:
        _check_same_files(parts)


def _check_same_files(parts: Sequence[JobRun]) -> None:
    """Without a commit, parts that listed the same tests must have had the same files."""
    first_by_listing: dict[str, JobRun] = {}
    for part in parts:
        if not part.run.listing:
            continue
        first = first_by_listing.setdefault(part.run.listing, part)
        if not same_revision(part.run, first.run):
            raise UsageError(
                f"{_runs_in(first, part)} name no commit, and their suites' files differ:"
                " if they are of one commit, give `submit` --commit"
            )


def missing_shards(runs: Sequence[RunRow]) -> Iterator[Note]:
    """Yield a problem for each sweep that lacks shards.

    Shards that listed different tests do not add up, whatever their numbers.
    """
    shards_by_job: dict[_Job, dict[int, RunRow]] = defaultdict(dict)
    for run in runs:
        if run.shard:
            shards_by_job[_job_of(run)].setdefault(Shard.parse(run.shard).index, run)
    for job, shards in shards_by_job.items():
        count = job.shard_count or 0
        missing = [str(index) for index in range(1, count + 1) if index not in shards]
        if not missing:
            continue
        first = next(iter(shards.values()))
        kind = NoteKind.MISSING_SHARDS if len(missing) > 1 else NoteKind.MISSING_SHARD
        yield Note(kind, subject=", ".join(first.tools or ()), names=missing, number=count)
        if any(_differ_only_in_listing(job, other) for other in shards_by_job):
            yield Note(NoteKind.SHARDS_DIFFER, first.run_id)


def _differ_only_in_listing(one: _Job, other: _Job) -> bool:
    return one != other and one == replace(other, listing=one.listing)
