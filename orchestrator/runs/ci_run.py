"""Reads from a CI system's variables which run this job is part of, and what it checks."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

#: The user's own variable comes first. Each of the others has one value in all jobs of a workflow
#: or a pipeline, and keeps it when a job is retried.
CI_RUN_VARIABLES = (
    "CUDASAN_CI_RUN",
    "GITHUB_RUN_ID",
    "CI_PIPELINE_ID",  # GitLab
    "BUILDKITE_BUILD_ID",
    "BUILD_TAG",  # Jenkins
)


def current_ci_run() -> str | None:
    """Return the name of the CI run, or None outside CI."""
    return next((os.environ[name] for name in CI_RUN_VARIABLES if os.environ.get(name)), None)


@dataclass(frozen=True, kw_only=True)
class CiJob:
    commit: str | None = None
    commit_time: datetime | None = None
    branch: str | None = None
    default_branch: str | None = None
    #: The branch that a pull request is to go into.
    target: str | None = None
    #: The commit of that branch on which the pull request builds.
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
    for read in (_github, _gitlab, _buildkite, _jenkins):
        job = read(env)
        if job.commit or job.branch:
            return job
    return CiJob()
