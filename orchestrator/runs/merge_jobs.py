"""What a run set out to check, and which runs are tries or shards of the same job."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.plan.contents import digest_of
from cudasan_batch.orchestrator.settings.suite_choice import Shard
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.note import Note, NoteKind


@dataclass(frozen=True)
class _Job:
    """What all shards of one sweep have in common."""

    shard_count: int | None
    tools: frozenset[str]
    filter: str | None
    listing: str | None


def _job_of(run: RunRow) -> _Job:
    return _Job(
        shard_count=Shard.parse(run.shard).count if run.shard else None,
        tools=frozenset(run.tools or ()),
        filter=run.unsharded_filter,
        listing=run.listing,
    )


def job_name(run: RunRow) -> str:
    """Return such words as "racecheck --shard 2/4"."""
    return " ".join([*(run.tools or ()), run.filter or ""]).strip()


def is_retry(later: RunRow, earlier: RunRow) -> bool:
    """Tell whether a run does the work of an earlier one again."""
    new = _job_of(later)
    old = _job_of(earlier)
    is_other_shard = new.shard_count == old.shard_count and later.shard != earlier.shard
    # A job that died early has no listing.
    has_same_tests = old.listing in (None, new.listing) and new.filter in (None, old.filter)
    return new.tools >= old.tools and has_same_tests and not is_other_shard


def is_same_build(one: RunRow, other: RunRow) -> bool:
    """Tell whether two runs of one commit checked the same code.

    Compilers seldom write the same bytes twice. So the builds that one CI run made of a commit's
    own files count as one.
    """
    if one.content and one.content == other.content:
        return True
    in_one_ci_run = one.ci_run is not None and one.ci_run == other.ci_run
    return in_one_ci_run and all(run.git_commit and not run.git_dirty for run in (one, other))


def has_other_files(one: RunRow, other: RunRow) -> bool:
    """Tell whether two runs listed the same tests from files that differ."""
    return one.listing is not None and one.listing == other.listing and one.content != other.content


def joined_digest(digests: Iterable[str | None]) -> str | None:
    """Return the digest that a merged run has, given those of its parts."""
    distinct = set(digests)
    return digest_of(map(str, distinct)) if len(distinct) > 1 else distinct.pop()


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
