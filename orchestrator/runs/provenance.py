"""The commit that a run checks, its branch, and the commit that it is measured against.

A flag comes first, then git, then the variables of a CI system.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.settings.request import Flags
from cudasan_batch.queries.history.branches import USUAL_MAIN_BRANCHES, Commit, is_main
from cudasan_batch.queries.store.records import RunRow


@dataclass(frozen=True, kw_only=True)
class CiJob:
    commit: str | None = None
    commit_time: datetime | None = None
    branch: str | None = None
    default_branch: str | None = None
    #: For a pull request: the branch that it is to go into, and the commit of it that it builds on.
    target: str | None = None
    base: str | None = None
    #: The pull request's own last commit, of which the job may have checked out a trial merge.
    head: str | None = None


def is_commit_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{7,64}", text))


def _utc(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "").astimezone(UTC).replace(tzinfo=None)
    except ValueError:
        return None


def _github(env: Mapping[str, str]) -> CiJob:
    try:
        event = json.loads(Path(env["GITHUB_EVENT_PATH"]).read_bytes())
    except (KeyError, OSError, ValueError):  # A container may have the variables alone.
        event = {}

    def field(path: str) -> str | None:
        value: Any = event
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, str) else None

    queued_for = (field("merge_group.base_ref") or "").removeprefix("refs/heads/")
    name = None if env.get("GITHUB_REF_TYPE") == "tag" else env.get("GITHUB_REF_NAME")
    return CiJob(
        commit=env.get("GITHUB_SHA"),
        commit_time=_utc(field("head_commit.timestamp")),
        branch=env.get("GITHUB_HEAD_REF") or name,
        default_branch=field("repository.default_branch"),
        target=env.get("GITHUB_BASE_REF") or queued_for or None,
        base=field("pull_request.base.sha") or field("merge_group.base_sha"),
        head=field("pull_request.head.sha"),
    )


def _gitlab(env: Mapping[str, str]) -> CiJob:
    merged_with = env.get("CI_MERGE_REQUEST_TARGET_BRANCH_SHA")
    return CiJob(
        commit=env.get("CI_COMMIT_SHA"),
        commit_time=_utc(env.get("CI_COMMIT_TIMESTAMP")),
        branch=None if "CI_COMMIT_TAG" in env else env.get("CI_COMMIT_REF_NAME"),
        default_branch=env.get("CI_DEFAULT_BRANCH"),
        target=env.get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
        or env.get("CI_EXTERNAL_PULL_REQUEST_TARGET_BRANCH_NAME"),
        base=merged_with or env.get("CI_MERGE_REQUEST_DIFF_BASE_SHA"),
    )


def _buildkite(env: Mapping[str, str]) -> CiJob:
    commit = env.get("BUILDKITE_COMMIT", "")  # A scheduled build has HEAD here.
    return CiJob(
        commit=commit if is_commit_id(commit) else None,
        branch=env.get("BUILDKITE_BRANCH"),
        default_branch=env.get("BUILDKITE_PIPELINE_DEFAULT_BRANCH"),
        target=env.get("BUILDKITE_PULL_REQUEST_BASE_BRANCH"),
    )


def _jenkins(env: Mapping[str, str]) -> CiJob:
    remote = re.sub(r"^(refs/remotes/)?origin/|^refs/heads/", "", env.get("GIT_BRANCH", ""))
    branch = env.get("CHANGE_BRANCH") or env.get("BRANCH_NAME") or remote or None
    return CiJob(
        commit=env.get("GIT_COMMIT"),
        branch=branch,
        default_branch=branch if env.get("BRANCH_IS_PRIMARY") == "true" else None,
        target=env.get("CHANGE_TARGET"),
    )


def ci_job(environment: Mapping[str, str]) -> CiJob:
    env = {name: value for name, value in environment.items() if value}
    jobs = (read(env) for read in (_github, _gitlab, _buildkite, _jenkins))
    return next((job for job in jobs if job.commit or job.branch), CiJob())


def repository_root(directory: str) -> str:
    return Git(directory).root() or directory


def _based_on(run: RunRow, branch: str | None, commit: Commit) -> RunRow:
    return replace(
        run,
        base_branch=branch,
        base_commit=commit.id,
        base_time=commit.time,
        base_depth=commit.depth,
    )


def _nearest_fork(git: Git, id: str, mains: dict[str, str]) -> tuple[str | None, Commit]:
    forks = {git.ask("merge-base", id, ref): name for ref, name in reversed(mains.items())}
    # Of those that no other follows, the latest.
    found = [fork for fork in forks if fork]
    latest = git.ask("rev-list", "--date-order", "-1", *found, "--") if found else None
    return (forks[latest], git.commit(latest) or Commit(latest)) if latest else (None, Commit())


def _fork(git: Git, run: RunRow, job: CiJob, mains: dict[str, str]) -> tuple[str | None, Commit]:
    """For a main branch, this is where it left another one."""
    id = git.resolve(run.git_commit) if run.git_commit else None
    target = job.target if job.target and is_main(job.target, run.main_branches or ()) else None
    if target:
        mains = {ref: name for ref, name in mains.items() if name == target}
    elif run.on_main:
        mains = {ref: name for ref, name in mains.items() if name != run.git_branch}
    parents = git.parents(id) if id and target else []
    if parents[1:] == [job.head]:
        return target, git.commit(parents[0]) or Commit(parents[0])
    branch, commit = _nearest_fork(git, id, mains) if id else (None, Commit())
    if target and job.base and not branch:
        commit = git.commit(job.base) or Commit(job.base)
    return branch or target, commit


def against(run: RunRow, git: Git, ref: str, stored: Callable[[], Sequence[RunRow]]) -> RunRow:
    """A shallow checkout lacks most branches and commits, so the store may know more than git."""
    branches = git.branches()
    name = branches.get(f"refs/remotes/{ref}", ref)
    commit = git.commit(ref) or git.commit(f"refs/remotes/origin/{ref}")
    run = replace(run, against=ref)
    if name in branches.values() or is_main(name, run.main_branches or ()):
        return _based_on(run, name, commit or Commit())
    if commit:
        return _based_on(run, None, commit)
    for each in reversed(stored()):
        if each.git_branch in (ref, ref.removeprefix("origin/")):
            return _based_on(run, each.git_branch, Commit())
        if is_commit_id(ref) and (each.git_commit or "").startswith(ref):
            return _based_on(run, None, Commit(each.git_commit, each.commit_time))
    git.require_trust()
    raise UsageError(f"--against {ref}: neither git nor the store knows such a branch or commit")


def with_provenance(run: RunRow, git: Git, flags: Flags, main_branches: Sequence[str]) -> RunRow:
    job, head = ci_job(os.environ), git.commit("HEAD")
    in_ci = job != CiJob()
    if not head and not is_commit_id(flags.commit or job.commit or ""):
        git.require_trust()
    if head and job.commit not in (None, head.id) and not job.target:
        job = CiJob(default_branch=job.default_branch)  # It has checked out something else.
    if flags.commit:
        commit = git.commit(flags.commit) or Commit(flags.commit)
    else:
        commit = head or Commit(job.commit, job.commit_time)
    default = job.default_branch or git.default_branch()
    globs = main_branches or ([default] if default else USUAL_MAIN_BRANCHES)
    mains = {ref: name for ref, name in git.branches().items() if is_main(name, globs)}
    branch = flags.branch or git.ask("branch", "--show-current") or job.branch
    if not branch and commit.time and (id := commit.id):
        branch = next((name for ref, name in mains.items() if git.was_tip_of(id, ref)), None)
    # A build that patches its tree vouches for it by stating the commit.
    dirty = git.is_dirty() if head and not flags.commit else None
    # A pull request from a fork is often of a branch named main.
    unmerged = dirty or (job.target and not flags.branch)
    told = branch or unmerged or (commit.time and (mains or in_ci))
    run = replace(
        run,
        git_commit=commit.id,
        git_branch=branch,
        git_dirty=dirty,
        commit_time=commit.time,
        commit_depth=commit.depth,
        on_main=bool(branch and is_main(branch, globs) and not unmerged) if told else None,
        main_branches=list(globs),
    )
    base_branch, base = _fork(git, run, job, mains)
    if flags.base:
        if not ((stated := git.commit(flags.base)) or is_commit_id(flags.base)):
            git.require_trust()
            raise UsageError(f"--base {flags.base}: git knows no such commit")
        base = stated or Commit(flags.base)
    return _based_on(run, base_branch, base)
