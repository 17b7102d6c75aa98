"""The commit that a run checks, its branch, and the commit that it is measured against.

A flag comes first, then git, then the variables of a CI system.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.orchestrator.source_files import untracked_sources
from cudasan_batch.queries.history.ancestry import ANCESTOR_DIGITS
from cudasan_batch.queries.history.branches import USUAL_MAIN_BRANCHES, Commit, is_main
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.wording import file_name_as_text

from .ci_run import CiJob, ci_job, is_commit_id

#: How many of its commit's ancestors a run lists. Earlier runs list the ones before those.
_ANCESTORS_LISTED = 200
_UNTRACKED_SOURCES_LISTED = 10


def repository_root(directory: str) -> str:
    return Git(directory).root() or directory


def _with_base(run: RunRow, branch: str | None, commit: Commit) -> RunRow:
    return replace(
        run,
        base_branch=branch,
        base_commit=commit.id,
        base_time=commit.time,
        base_depth=commit.depth,
    )


def _described(git: Git, id: str) -> Commit:
    """Return a commit with its time and depth if git has it, and otherwise with its id alone."""
    return git.commit(id) or Commit(id)


def _nearest_fork(git: Git, id: str, branches: Mapping[str, str]) -> tuple[str | None, Commit]:
    """Return the branch that a commit left last, and the commit at which it left."""
    branch_at: dict[str, str] = {}
    for ref, name in branches.items():
        if fork := git.ask("merge-base", id, ref):
            branch_at.setdefault(fork, name)
    # In this order a commit comes before its ancestors, whatever their dates.
    latest = git.ask("rev-list", "--date-order", "-1", *branch_at, "--") if branch_at else None
    if not latest:
        return None, Commit()
    return branch_at[latest], _described(git, latest)


def _base_of_pull_request(git: Git, id: str | None, job: CiJob, mains: Mapping[str, str]) -> Commit:
    fork = Commit()
    if id:
        parents = git.parents(id)
        is_trial_merge = parents[1:] == [job.head]
        if is_trial_merge:
            return _described(git, parents[0])
        targets = {ref: name for ref, name in mains.items() if name == job.target}
        _, fork = _nearest_fork(git, id, targets)
    if job.base and not fork.id:
        return _described(git, job.base)
    return fork


def _base(git: Git, run: RunRow, job: CiJob, mains: Mapping[str, str]) -> tuple[str | None, Commit]:
    """Return the main branch that a run's commit left, and where it left.

    The base of a run on a main branch is where that branch left another main branch.
    """
    id = git.resolve(run.git_commit) if run.git_commit else None
    if job.target and is_main(job.target, run.main_branches or ()):
        return job.target, _base_of_pull_request(git, id, job, mains)
    if not id:
        return None, Commit()
    if run.on_main:
        mains = {ref: name for ref, name in mains.items() if name != run.git_branch}
    return _nearest_fork(git, id, mains)


def _stated_base(git: Git, revision: str) -> Commit:
    if commit := git.commit(revision):
        return commit
    if is_commit_id(revision):
        return Commit(revision)
    git.require_trust()
    raise UsageError(f"--base {revision}: git knows no such commit")


def against(run: RunRow, git: Git, ref: str, stored: Callable[[], Sequence[RunRow]]) -> RunRow:
    """Return the run with the base that `--against` names.

    A shallow checkout lacks most branches and commits, so the store may know more than git.
    """
    id = git.resolve_here_or_at_origin(ref)
    commit = git.commit(id) if id else None
    run = replace(run, against=ref)
    if name := git.branch_named(ref, run.main_branches or ()):
        return _with_base(run, name, commit or Commit())
    if commit:
        return _with_base(run, None, commit)
    for earlier in reversed(stored()):
        if earlier.git_branch in (ref, ref.removeprefix("origin/")):
            return _with_base(run, earlier.git_branch, Commit())
        if is_commit_id(ref) and (earlier.git_commit or "").startswith(ref):
            return _with_base(run, None, Commit(earlier.git_commit, earlier.commit_time))
    git.require_trust()
    raise UsageError(f"--against {ref}: neither git nor the store knows such a branch or commit")


def _checked_commit(git: Git, head: Commit | None, flags: SweepRequest, job: CiJob) -> Commit:
    """Return the commit that the run checks: the stated one, git's, or the CI job's.

    Raises GitError if git refuses to read the checkout, and nothing else gives the commit.
    """
    if not head and not is_commit_id(flags.commit or job.commit or ""):
        git.require_trust()
    if flags.commit:
        return _described(git, flags.commit)
    return head or Commit(job.commit, job.commit_time)


def _main_branch_through(git: Git, commit: Commit, mains: Mapping[str, str]) -> str | None:
    """Return a main branch whose tip was once this commit."""
    if not (commit.id and commit.time):
        return None
    return next((name for ref, name in mains.items() if git.was_tip_of(commit.id, ref)), None)


def _with_ancestors(run: RunRow, git: Git) -> RunRow:
    id = git.resolve(run.git_commit) if run.git_commit else None
    if not id:
        return run
    ids, since = git.ancestry(id, _ANCESTORS_LISTED)
    return replace(run, ancestors=[each[:ANCESTOR_DIGITS] for each in ids], ancestors_since=since)


def _with_state_of_tree(run: RunRow, git: Git) -> RunRow:
    untracked = untracked_sources(git)[:_UNTRACKED_SOURCES_LISTED]
    names = [file_name_as_text(name) for name in untracked]
    return replace(run, git_dirty=bool(names) or git.is_dirty(), untracked_sources=names)


def with_provenance(
    run: RunRow, git: Git, flags: SweepRequest, main_branches: Sequence[str]
) -> RunRow:
    """Return the run with its commit, its branch and its base."""
    head = git.commit("HEAD")
    job = ci_job(os.environ)
    in_ci = job != CiJob()
    if head and job.commit not in (None, head.id) and not job.target:
        job = CiJob(default_branch=job.default_branch)  # The job has checked out something else.
    commit = _checked_commit(git, head, flags, job)

    default_branch = job.default_branch or git.default_branch()
    globs = main_branches or ([default_branch] if default_branch else USUAL_MAIN_BRANCHES)
    mains = {ref: name for ref, name in git.branches().items() if is_main(name, globs)}
    checked_out = git.ask("branch", "--show-current") or job.branch
    if head and commit.time and commit.id != head.id and not job.target:
        checked_out = None  # `--commit` names another commit, which need not be of that branch.
    branch = flags.branch or checked_out or _main_branch_through(git, commit, mains)

    # With `--commit`, the user says that the tree is that commit, even if the build patched it.
    if head and not flags.commit:
        run = _with_state_of_tree(run, git)
    # A pull request from a fork is often of a branch named main.
    is_pull_request = job.target and not flags.branch
    on_main: bool | None
    if run.git_dirty or is_pull_request:
        on_main = False
    elif branch:
        on_main = is_main(branch, globs)
    elif commit.time and (mains or in_ci):
        on_main = False  # Git or the CI system would have named a main branch.
    else:
        on_main = None

    run = replace(
        run,
        git_commit=commit.id,
        git_branch=branch,
        commit_time=commit.time,
        commit_depth=commit.depth,
        on_main=on_main,
        main_branches=list(globs),
    )
    run = _with_ancestors(run, git)
    base_branch, base = _base(git, run, job, mains)
    return _with_base(run, base_branch, _stated_base(git, flags.base) if flags.base else base)
