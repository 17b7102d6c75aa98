"""Which runs are to be joined, and whether they belong together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


def unsharded_filter(run: RunRow) -> str | None:
    flag = Shard.parse(run.shard).flag if run.shard else ""
    return " ".join((run.filter or "").replace(flag, "").split()) or None


def _job(run: RunRow) -> tuple[object, ...]:
    """What all shards of one sweep have in common."""
    count = Shard.parse(run.shard).count if run.shard else None
    return count, tuple(sorted(run.tools or ())), unsharded_filter(run), run.listing


def other_shards(runs: Sequence[RunRow], run: RunRow) -> list[RunRow]:
    """Among these runs, the latest try of each other shard of its sweep."""
    others = {
        each.shard: each
        for each in (runs if run.shard else ())
        if each.shard not in (None, run.shard)
        and (each.label, each.git_branch, each.git_dirty)
        == (run.label, run.git_branch, run.git_dirty)
        and same_revision(each, run)
        and _job(each) == _job(run)
    }
    return list(others.values())


def parts_in(source: Store, is_target: bool, commit: str | None, label: str | None) -> list[JobRun]:
    """Its latest run and, if that is a shard, the other shards that it holds.

    Where many jobs write to one store, `commit` and `label` tell whose runs are meant.
    """
    labelled = label is not None and any(run.label == label for run in source.runs)
    passed_over = {
        run.run_id
        for run in source.runs_and_damaged
        if (is_target and run.source == "merge")
        or (commit and not (run.git_commit or "").startswith(commit))
        or (labelled and run.label != label)
    }
    if not (ids := sorted({*source.catalog.runs, *source.damaged} - passed_over)):
        return []
    latest = source.run(ids[-1])
    others = (source.run(each.run_id) for each in other_shards(source.runs, latest))
    return [JobRun(source, run) for run in (latest, *others)]


def check_together(parts: Sequence[JobRun], label_stated: bool) -> None:
    first = parts[0]
    for part in parts[1:]:
        one, other = first.run, part.run
        both = f"{first.store.where()} and {part.store.where()}"
        if one.git_commit != other.git_commit:
            commits = f"{one.git_commit or 'none'} and {other.git_commit or 'none'}"
            raise UsageError(f"the runs in {both} are of different commits: {commits}")
        if one.label != other.label and not label_stated:
            raise UsageError(
                f"the runs in {both} have the labels {one.label!r} and {other.label!r}:"
                " --label says which the merged run has"
            )
    alike: dict[str, JobRun] = {}
    for part in (each for each in parts if each.run.listing and not each.run.git_commit):
        if not same_revision(part.run, (seen := alike.setdefault(str(part.run.listing), part)).run):
            raise UsageError(
                f"the runs in {seen.store.where()} and {part.store.where()} name no commit, and"
                " their suites' files differ: if they are of one commit, give `submit` --commit"
            )


def missing_shards(runs: Sequence[RunRow]) -> Iterator[Note]:
    """Shards that listed different tests do not add up, whatever their numbers."""
    jobs: dict[tuple[object, ...], list[RunRow]] = defaultdict(list)
    for run in runs:
        if run.shard:
            jobs[_job(run)].append(run)
    for job, shards in jobs.items():
        count = Shard.parse(str(shards[0].shard)).count
        there = {Shard.parse(str(run.shard)).index for run in shards}
        if not (lacking := [str(index) for index in range(1, count + 1) if index not in there]):
            continue
        kind = NoteKind.MISSING_SHARDS if len(lacking) > 1 else NoteKind.MISSING_SHARD
        yield Note(kind, ", ".join(shards[0].tools or ()), lacking, count)
        if any(other != job and other[:-1] == job[:-1] for other in jobs):
            yield Note(NoteKind.SHARDS_DIFFER, shards[0].run_id)
