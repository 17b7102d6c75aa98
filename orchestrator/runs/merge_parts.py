"""Which runs a merge joins. No run may stand in for a job that did not run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from cudasan_batch.orchestrator.errors import Exit, UsageError
from cudasan_batch.queries.history.branches import same_revision
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.note import Note, NoteKind

from .merge_jobs import has_other_files, is_retry, is_same_build, job_name, joined_digest


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """Tells whose runs are meant, where many jobs write to one store."""

    commit: str | None
    label: str | None
    #: The CI run that the merge itself belongs to.
    ci_run: str | None

    @property
    def in_words(self) -> str:
        of_commit = f" of commit {self.commit}" if self.commit else ""
        from_ci_run = f" from CI run {self.ci_run}" if self.ci_run else ""
        return of_commit + from_ci_run


@dataclass(frozen=True)
class JobRun:
    store: Store
    run: RunRow
    #: The job's earlier tries in the same store, newest first.
    tries: list[RunRow] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Parts:
    #: The last try of each job, oldest first.
    jobs: list[JobRun]
    #: The runs that those replace, newest first. What they found still counts.
    earlier_tries: list[JobRun]
    notes: list[Note]


def find_parts(sources: Sequence[Store], destination: Store, wanted: Wanted) -> Parts:
    """Choose the runs that a merge joins, and the earlier tries whose findings still count.

    Raises UsageError if there is no run to merge, or if the runs do not belong together.
    """
    found: dict[str, JobRun] = {}
    notes = []
    for source in sources:
        is_destination = source.path.resolve() == destination.path.resolve()
        runs = _last_sweep_in(source, wanted, is_destination=is_destination)
        found |= {job.run.run_id: job for job in _last_tries(source, runs)}
        if not runs:  # Its job may have died before it began its run.
            notes.append(Note(NoteKind.NOTHING_TO_MERGE, source.where(), detail=wanted.in_words))
    if not found:
        raise UsageError(notes[0].sentence)
    candidates = [found[id] for id in sorted(found)]
    _check_together(candidates, label_stated=bool(wanted.label))

    merges = [run for run in destination.runs if run.merged_from and run.status == "finished"]
    ended = [merge for merge in merges if _is_of_earlier_sweep(merge, candidates)]
    used = {id for merge in ended for id in merge.merged_from or ()}
    settled = {id for merge in ended if _passed(merge) for id in merge.merged_from or ()}

    jobs = []
    for job in candidates:
        objection = _objection_to(job.run, candidates, used)
        if not objection:
            jobs.append(job)
            continue
        is_settled = job.run.run_id in settled or _is_earlier_whole_pass(job.run, candidates)
        if not is_settled or _is_last_in_its_store(job, candidates):
            notes.append(Note(objection, job.run.run_id, detail=job_name(job.run)))

    tries = [*_tries_on_same_build(jobs), *_last_failed_merge(destination, merges, jobs, wanted)]
    unsettled = {each.run.run_id: each for each in tries if each.run.run_id not in settled}
    if any(has_other_files(one.run, other.run) for one, other in combinations(jobs, 2)):
        notes.append(Note(NoteKind.BUILT_SEPARATELY))
    if unsettled:
        notes.append(Note(NoteKind.EARLIER_TRIES, names=sorted(unsettled)))
    return Parts(
        jobs=[JobRun(job.store, job.store.run(job.run.run_id)) for job in jobs],
        earlier_tries=[unsettled[id] for id in sorted(unsettled, reverse=True)],
        notes=notes,
    )


# The runs of one store.


def _last_sweep_in(source: Store, wanted: Wanted, *, is_destination: bool) -> list[RunRow]:
    """Return a store's latest wanted run, and the other runs of its sweep, newest first."""
    # A label that no run has only names the merged run.
    label_selects = wanted.label is not None and any(
        run.label == wanted.label for run in source.runs
    )
    ids = {*source.catalog.runs, *source.damaged}
    for run in source.runs_and_damaged:
        is_earlier_merge = is_destination and run.source == "merge"
        has_other_commit = wanted.commit and not (run.git_commit or "").startswith(wanted.commit)
        has_other_label = label_selects and run.label != wanted.label
        has_other_ci_run = wanted.ci_run and run.ci_run != wanted.ci_run
        if is_earlier_merge or has_other_commit or has_other_label or has_other_ci_run:
            ids.discard(run.run_id)
    if not ids:
        return []
    latest = source.run(max(ids))
    others = [
        run
        for run in source.runs_and_damaged
        if run.run_id < latest.run_id and _is_same_sweep(run, latest)
    ]
    return [latest, *sorted(others, key=lambda run: run.run_id, reverse=True)]


def _is_same_sweep(one: RunRow, other: RunRow) -> bool:
    return (
        one.source == other.source
        and one.label == other.label
        and one.git_branch == other.git_branch
        and one.ci_run == other.ci_run
        and same_revision(one, other)
    )


def _last_tries(source: Store, newest_first: Sequence[RunRow]) -> list[JobRun]:
    jobs: list[JobRun] = []
    for run in newest_first:
        retry = next((job for job in jobs if is_retry(job.run, run)), None)
        if retry:
            retry.tries.append(run)
        else:
            jobs.append(JobRun(source, run))
    return jobs


def _is_last_in_its_store(job: JobRun, oldest_first: Sequence[JobRun]) -> bool:
    in_its_store = [each for each in oldest_first if each.store is job.store]
    return job is in_its_store[-1]


# Runs that are left over from an earlier sweep.


def _passed(run: RunRow) -> bool:
    return run.exit_code == Exit.OK


def _ran_after(job: JobRun, merge: RunRow) -> bool:
    return job.run.run_id > max(merge.merged_from or ())


def _is_of_earlier_sweep(merge: RunRow, jobs: Sequence[JobRun]) -> bool:
    """Tell whether a new sweep has begun since a merge, where no CI run tells sweeps apart.

    A retry repeats only what failed. So a job that repeats what had passed begins a new sweep.
    """
    for job in jobs:
        if job.run.ci_run or not _ran_after(job, merge):
            continue
        if _passed(merge) and set(job.run.tools or ()) & set(merge.tools or ()):
            return True
        merged_tries = [run for run in job.tries if run.run_id in (merge.merged_from or ())]
        if merged_tries and _passed(merged_tries[0]):
            return True
    return False


def _is_earlier_whole_pass(run: RunRow, jobs: Sequence[JobRun]) -> bool:
    """Tell whether a run was a sweep of its own, whose tools later jobs have all used again."""
    later = [job.run for job in jobs if job.run.run_id > run.run_id]
    later_tools = {tool for each in later for tool in each.tools or ()}
    return _passed(run) and not run.filter and later_tools.issuperset(run.tools or ())


def _objection_to(run: RunRow, oldest_first: Sequence[JobRun], used: set[str]) -> NoteKind | None:
    """Return why a run cannot be joined with the newer ones, if it cannot."""
    newer = [job.run for job in oldest_first if job.run.run_id > run.run_id]
    if not newer:
        return None
    if run.ci_run != newer[-1].ci_run:
        return NoteKind.PART_OF_OTHER_CI_RUN
    if any(has_other_files(run, other) and not is_same_build(run, other) for other in newer):
        return NoteKind.PART_OF_OTHER_BUILD
    if run.run_id in used:
        return NoteKind.PART_USED_BEFORE
    return None


# Earlier tries.


def _tries_on_same_build(jobs: Sequence[JobRun]) -> Iterator[JobRun]:
    for job in jobs:
        for run in job.tries:
            if is_same_build(run, job.run):
                yield JobRun(job.store, run)


def _last_failed_merge(
    destination: Store, merges: Sequence[RunRow], jobs: Sequence[JobRun], wanted: Wanted
) -> list[JobRun]:
    """Return the last merge of these jobs that failed for a defect, if one has been retried since.

    A retry may have overwritten its job's store, and then only that merge has the first try.
    """
    newest = jobs[-1]
    tools = {tool for job in jobs for tool in job.run.tools or ()}
    listings = {job.run.listing for job in jobs}
    content = joined_digest(job.run.content for job in jobs)
    whole = replace(newest.run, content=content, label=wanted.label or newest.run.label)
    for merge in reversed(merges):
        is_of_these_jobs = (
            (merge.label, merge.ci_run) == (whole.label, whole.ci_run)
            and merge.listing in {*listings, joined_digest(listings)}
            and tools.issuperset(merge.tools or ())
            and same_revision(merge, whole)
            and is_same_build(merge, whole)
        )
        if merge.failing and is_of_these_jobs and _ran_after(newest, merge):
            return [JobRun(destination, merge)]
    return []


# Runs that cannot be joined at all.


def _runs_in(one: JobRun, other: JobRun) -> str:
    return f"the runs in {one.store.where()} and {other.store.where()}"


def _check_together(parts: Sequence[JobRun], *, label_stated: bool) -> None:
    """Raise UsageError unless the parts are of one commit, and agree on the merged run's label."""
    first, *others = parts
    for other in others:
        if first.run.git_commit != other.run.git_commit:
            commits = f"{first.run.git_commit or 'none'} and {other.run.git_commit or 'none'}"
            raise UsageError(f"{_runs_in(first, other)} are of different commits: {commits}")
        if first.run.vary != other.run.vary:
            raise UsageError(f"{_runs_in(first, other)} differ in --vary, and cannot be one run")
        if first.run.label != other.run.label and not label_stated:
            labels = f"{first.run.label!r} and {other.run.label!r}"
            raise UsageError(
                f"{_runs_in(first, other)} have the labels {labels}:"
                " --label says which the merged run has"
            )
    if not first.run.git_commit:
        _check_same_files(parts)


def _check_same_files(parts: Sequence[JobRun]) -> None:
    """Raise UsageError if parts that name no commit listed the same tests from other files."""
    for one, other in combinations(parts, 2):
        if has_other_files(one.run, other.run):
            raise UsageError(
                f"{_runs_in(one, other)} name no commit, and their suites' files differ:"
                " if they are of one commit, give `submit` --commit"
            )
