"""Which runs make up the history of a branch, and which a run is measured against."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase

from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.note import NoteKind

from .ancestry import of_ancestors

USUAL_MAIN_BRANCHES = ("main", "master")

_LACKS_A_PART = frozenset(
    {
        NoteKind.UNFINISHED_PART,
        NoteKind.MISSING_SHARD,
        NoteKind.MISSING_SHARDS,
        NoteKind.NOTHING_TO_MERGE,
        NoteKind.PART_OF_OTHER_CI_RUN,
        NoteKind.PART_OF_OTHER_BUILD,
        NoteKind.PART_USED_BEFORE,
    }
)

#: The runs of each main branch in the order of their commits, the branch with most runs first.
#: The branch is None in a project whose runs tell none.
MainHistories = dict[str | None, list[RunRow]]


@dataclass(frozen=True)
class Commit:
    """What is known of a commit. A shallow checkout does not tell its depth."""

    id: str | None = None
    time: datetime | None = None
    depth: int | None = None

    def follows(self, other: "Commit") -> bool:
        """Dates can be wrong and history can be rewritten, so neither may contradict the other."""
        if not (self.time and other.time):
            return False
        if self.depth and other.depth:
            return self.depth > other.depth and self.time >= other.time
        return self.time > other.time


def is_main(branch: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(branch, glob) for glob in globs)


def is_whole(run: RunRow) -> bool:
    """Tell whether a run finished, with all of its tests and no problem."""
    return run.status == "finished" and not (run.filter or run.problem_notes)


def is_finished(run: RunRow) -> bool:
    """Tell whether a run came to its verdict and, if it is a merge, so did all of its parts."""
    problems = {note.kind for note in run.problem_notes}
    # An old merge has only the sentences of its problems, any of which may be of a part.
    may_lack_a_part = run.source == "merge" and NoteKind.OLD_PROBLEM in problems
    return run.status == "finished" and not (may_lack_a_part or problems & _LACKS_A_PART)


def same_revision(one: RunRow, other: RunRow) -> bool:
    """Tell whether one run may be a retry of the other, by commit or else by content."""
    if one.git_commit and other.git_commit:
        return one.git_commit == other.git_commit
    return one.content is not None and one.content == other.content


def _commit(run: RunRow) -> Commit:
    return Commit(run.git_commit, run.commit_time, run.commit_depth)


def _in_commit_order(runs: Iterable[RunRow]) -> list[RunRow]:
    """Keep the order of arrival, but move a late run of an older commit to where it belongs."""
    ordered: list[RunRow] = []
    seen: set[str | None] = set()
    for run in runs:
        commit = _commit(run)
        position = len(ordered)
        if commit.id is not None and commit.id in seen:  # A retry follows its commit's other runs.
            while ordered[position - 1].git_commit != commit.id:
                position -= 1
        else:
            while position and _commit(ordered[position - 1]).follows(commit):
                position -= 1
        ordered.insert(position, run)
        seen.add(commit.id)
    return ordered


def _up_to(history: Sequence[RunRow], commit: Commit) -> list[RunRow]:
    """Return the runs of this commit and of those before it."""
    for index in reversed(range(len(history))):
        if commit.id and (history[index].git_commit or "").startswith(commit.id):
            return list(history[: index + 1])
    # A run that does not know its commit's time began after that time.
    return [
        run
        for run in history
        if not Commit(None, run.commit_time or run.started_at, run.commit_depth).follows(commit)
    ]


def without_merged_parts(runs: Sequence[RunRow]) -> list[RunRow]:
    """Leave out the runs that a merged run among them replaces."""
    parts = {id for run in runs for id in run.merged_from or ()}
    return [run for run in runs if run.run_id not in parts]


def _main_histories(runs: Sequence[RunRow]) -> MainHistories:
    """Group runs by main branch. Sweeps that tell no branch join the one with most runs."""
    stated = (run.main_branches for run in reversed(runs) if run.main_branches)
    globs = next(stated, USUAL_MAIN_BRANCHES)
    by_branch: MainHistories = defaultdict(list)
    for run in runs:
        unknown = run.on_main is None and not run.git_dirty
        if run.on_main or (unknown and (not run.git_branch or is_main(run.git_branch, globs))):
            by_branch[run.git_branch or None].append(run)
    nameless = by_branch.pop(None, [])
    ranked = sorted(by_branch, key=lambda branch: -len(by_branch[branch]))
    if not ranked:
        return {None: _in_commit_order(nameless)} if nameless else {}
    # Logs of which nothing is told may come from any branch.
    joining = [run for run in nameless if run.source != "import" or run.git_commit]
    by_branch[ranked[0]] = sorted(by_branch[ranked[0]] + joining, key=lambda run: run.run_id)
    return {branch: _in_commit_order(by_branch[branch]) for branch in ranked}


def _by_label(runs: Sequence[RunRow]) -> list[list[RunRow]]:
    by_label: dict[str | None, list[RunRow]] = defaultdict(list)
    for run in without_merged_parts(runs):
        by_label[run.label].append(run)
    return list(by_label.values())


def series(runs: Sequence[RunRow]) -> list[list[RunRow]]:
    """Return the runs of each label and main branch, or all runs of a label that has none."""
    return [
        each
        for with_label in _by_label(runs)
        for each in _main_histories(with_label).values() or [with_label]
    ]


def _is_import_of_no_branch(run: RunRow) -> bool:
    return run.source == "import" and not run.git_branch


def histories(runs: Sequence[RunRow]) -> list[list[RunRow]]:
    """Return the series of runs that decide whether a defect is open.

    Once a main branch has been swept under any label, other branches have no say. Imports that
    name no branch keep their history.
    """
    labels = [(with_label, _main_histories(with_label)) for with_label in _by_label(runs)]
    has_main_branch = any(branch is not None for _, mains in labels for branch in mains)
    found: list[list[RunRow]] = []
    for with_label, mains in labels:
        if mains:
            found += mains.values()
        elif not has_main_branch:
            found.append(with_label)
        else:
            found.append([run for run in with_label if _is_import_of_no_branch(run)])
    return [history for history in found if history]


def finished_main_histories(runs: Sequence[RunRow]) -> list[list[RunRow]]:
    """Return the finished runs of each label and main branch."""
    finished = [run for run in runs if is_finished(run)]
    return [each for alike in _by_label(finished) for each in _main_histories(alike).values()]


def history_up_to(store: Store, run: RunRow) -> list[RunRow]:
    """Return a run's history as it was then, ending with that run. It is empty if it was in none.

    Unlike `base_runs`, it includes the runs of commits that a force push has dropped.
    """
    earlier = [each for each in store.runs if each.run_id < run.run_id]
    for history in histories([*earlier, run]):
        ids = [each.run_id for each in history]
        if run.run_id in ids:
            return history[: ids.index(run.run_id) + 1]
    return []


def other_jobs(store: Store, run: RunRow) -> list[RunRow]:
    """Return the latest try of each unmerged job that checked other tests of this commit."""

    def job(each: RunRow) -> tuple[object, ...]:
        return tuple(each.tools or ()), each.filter, each.listing or each.planned

    jobs = {
        job(each): each
        for each in without_merged_parts(store.runs)
        if (each.label, each.git_branch) == (run.label, run.git_branch)
        and same_revision(each, run)
        and not (each.git_dirty or run.git_dirty)
    }
    return [each for key, each in jobs.items() if key != job(run)]


def has_main_history(store: Store, run: RunRow) -> bool:
    """Tell whether a main branch had a run with this one's label by then."""
    alike = [each for each in store.runs if each.label == run.label and each.run_id <= run.run_id]
    return bool(_main_histories(alike))


def _main_until_fork(run: RunRow, mains: MainHistories) -> list[RunRow]:
    history = mains.get(run.base_branch) or next(iter(mains.values()), [])
    if run.base_time:
        return _up_to(history, Commit(run.base_commit, run.base_time, run.base_depth))
    # The branch left no later than its own commit was made.
    return _up_to(history, Commit(run.base_commit, run.commit_time, run.commit_depth))


def _against(run: RunRow, earlier: Sequence[RunRow], mains: MainHistories) -> list[RunRow]:
    """Return the runs up to the branch or the commit that `--against` named."""
    commit = Commit(run.base_commit, run.base_time, run.base_depth)
    clean = [each for each in earlier if not each.git_dirty]
    branches = [run.base_branch] if run.base_branch else []
    branches += [
        each.git_branch or ""
        for each in reversed(clean)
        if commit.id and (each.git_commit or "").startswith(commit.id)
    ]
    if main := next(filter(mains.__contains__, branches), None):
        return _up_to(mains[main], commit)
    for branch in branches:
        on_branch = (each for each in clean if (each.git_branch or "") == branch)
        if own := _up_to(_in_commit_order(on_branch), commit):
            return list({r.run_id: r for r in [*_main_until_fork(own[-1], mains), *own]}.values())
    return _up_to(next(iter(mains.values()), []), commit)


def _comparable(earlier: Iterable[RunRow], run: RunRow) -> bool:
    """Tell whether one of the earlier runs is whole, and used all of this run's tools."""
    return any(is_whole(each) and set(run.tools or ()) <= set(each.tools or ()) for each in earlier)


def _predecessors(run: RunRow, earlier: list[RunRow], *, retries: bool) -> list[RunRow]:
    def without_retries(runs: Iterable[RunRow]) -> list[RunRow]:
        return [each for each in runs if retries or not same_revision(each, run)]

    mains = _main_histories([*earlier, run])
    own = next((each for each in mains.values() if any(r is run for r in each)), None)
    if run.against:
        base = [each for each in _against(run, earlier, mains) if each is not run]
        base = of_ancestors(base, base[-1]) if base else []
        return without_retries(base) if own else base
    if own:
        base = own[: next(index for index, each in enumerate(own) if each is run)]
        forked = run.base_branch in mains and mains[run.base_branch] is not own
        if forked and not _comparable(without_retries(base), run):
            base = [*_main_until_fork(run, mains), *base]
        return without_retries(of_ancestors(base, run))
    if mains or not retries:
        return of_ancestors(_main_until_fork(run, mains), run)
    on_branch = [each for each in earlier if each.git_branch == run.git_branch]
    return on_branch if _comparable(on_branch, run) else earlier


def base_runs(store: Store, run: RunRow, retries: bool = False) -> list[RunRow]:
    """Return the runs that a run is measured against, oldest first.

    These are the finished runs of a main branch at the commits that it builds on, so what they
    showed is known. `retries` asks instead what has been checked before, which excuses nothing.
    It adds unfinished runs, those of its own commit and, with no main branch, those of any other.
    """
    # A run whose manifest is damaged may be of any history, so nothing before it counts.
    unread = store.damaged.keys() - store.catalog.rows.keys()
    since = max((id for id in unread if id < run.run_id), default="")
    earlier = [
        each
        for each in store.runs_and_damaged
        if since < each.run_id < run.run_id
        and each.label == run.label
        and (retries or is_finished(each))
    ]
    base = _predecessors(run, without_merged_parts([*earlier, run])[:-1], retries=retries)
    # A damaged run may be the one in which a defect was fixed, so nothing before it counts.
    damaged = (index + 1 for index, each in enumerate(base) if each.run_id in store.damaged)
    return base[max(damaged, default=0) :]
