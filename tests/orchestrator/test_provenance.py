"""Commit, branch and base, from checkouts as CI systems make them."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.runs.provenance import against, with_provenance
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.writer import utc_now
from standins.bench import Bench
from standins.repository import Repository


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """`topic` left `trunk` at `fork`. `trial` is a merge of the two, as for a pull request."""
    repo = Repository(Bench(tmp_path_factory.mktemp("origin")), "trunk")
    repo.bench.write("file", "text")
    repo.git("add", "file")
    ids = {"root": repo.commit(), "fork": repo.commit(), "trunk": repo.commit()}
    repo.switch("-b", "topic", ids["fork"])
    ids["topic"] = repo.commit()
    repo.switch("-b", "trial", "trunk")
    repo.git("merge", "-q", "--no-ff", "-m.", "topic")
    ids["trial"] = repo.git("rev-parse", "HEAD")
    repo.switch("trunk")
    return SimpleNamespace(repo=repo, ids=ids, names={id: name for name, id in ids.items()})


def checkout(origin, path, how, name):
    git, url = origin.repo.git, origin.repo.bench.path.as_uri()
    if how == "shallow":
        git("init", "-q", path)
        git("fetch", "-q", "--depth=1", url, name, cwd=path)
        git("checkout", "-q", "--detach", "FETCH_HEAD", cwd=path)
    elif how != "no git":
        git("clone", "-q", url, path)
        git("checkout", "-q", origin.ids[name] if how == "detached" else name, cwd=path)


def provenance(origin, path, env=None, **flags):
    env = {name: value.format(**origin.ids) for name, value in (env or {}).items()}
    if event := env.pop("event", None):
        path.with_name("event.json").write_text(json.dumps(EVENTS[event](origin.ids)))
        env["GITHUB_EVENT_PATH"] = str(path.with_name("event.json"))
    flags = SweepRequest(**{name: value.format(**origin.ids) for name, value in flags.items()})
    with patch.dict(os.environ, {**origin.repo.bench.env, **env}, clear=True):
        return with_provenance(RunRow(started_at=utc_now()), Git(str(path)), flags, ())


def brief(origin, run):
    commit, base = (origin.names.get(id) for id in (run.git_commit, run.base_commit))
    return commit, run.git_branch, run.on_main, base


REPOSITORY = {"repository": {"default_branch": "trunk"}}
EVENTS = {
    "push": lambda ids: REPOSITORY,
    "pull": lambda ids: (
        REPOSITORY | {"pull_request": {"base": {"sha": ids["fork"]}, "head": {"sha": ids["topic"]}}}
    ),
}
PUSH = {"event": "push", "GITHUB_SHA": "{trunk}", "GITHUB_REF_NAME": "trunk"}
PULL = {
    "event": "pull",
    "GITHUB_SHA": "{trial}",
    "GITHUB_REF_NAME": "7/merge",
    "GITHUB_HEAD_REF": "topic",
    "GITHUB_BASE_REF": "trunk",
}
GITLAB = {"CI_COMMIT_SHA": "{trunk}", "CI_COMMIT_REF_NAME": "trunk", "CI_DEFAULT_BRANCH": "trunk"}
MERGE_REQUEST = GITLAB | {
    "CI_COMMIT_SHA": "{topic}",
    "CI_COMMIT_REF_NAME": "topic",
    "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "trunk",
    "CI_MERGE_REQUEST_TARGET_BRANCH_SHA": "",
    "CI_MERGE_REQUEST_DIFF_BASE_SHA": "{fork}",
}
BUILDKITE = {
    "BUILDKITE_COMMIT": "HEAD",
    "BUILDKITE_BRANCH": "trunk",
    "BUILDKITE_PIPELINE_DEFAULT_BRANCH": "trunk",
    "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "",
}
JENKINS = {"GIT_COMMIT": "{trunk}", "GIT_BRANCH": "origin/trunk", "BRANCH_IS_PRIMARY": "true"}
CHANGE = {"BRANCH_NAME": "PR-7", "CHANGE_BRANCH": "topic", "CHANGE_TARGET": "trunk"}
MAIN, TOPIC = ("trunk", "trunk", True, None), ("topic", "topic", False, "fork")
CASES = {
    "the default branch": ("branch", "trunk", {}, MAIN),
    "another branch": ("branch", "topic", {}, TOPIC),
    "detached at an old commit of it": ("detached", "root", {}, ("root", "trunk", True, None)),
    "detached elsewhere": ("detached", "topic", {}, ("topic", None, False, "fork")),
    "nothing tells": ("no git", None, {}, (None, None, None, None)),
    "a GitHub push": ("shallow", "trunk", PUSH, MAIN),
    "a GitHub push in a container": ("no git", None, PUSH, MAIN),
    "a GitHub pull request": ("shallow", "trial", PULL, ("trial", "topic", False, "trunk")),
    "its own commit": ("shallow", "topic", PULL, TOPIC),
    "from a fork's default branch": (
        *("shallow", "trial", PULL | {"GITHUB_HEAD_REF": "trunk"}),
        ("trial", "trunk", False, "trunk"),
    ),
    "a job of the default branch checks out another": (
        *("shallow", "topic", PUSH),
        ("topic", None, False, None),
    ),
    "a GitHub tag": (
        *("shallow", "topic", PUSH | {"GITHUB_SHA": "{topic}", "GITHUB_REF_TYPE": "tag"}),
        ("topic", None, False, None),
    ),
    "a GitLab push": ("shallow", "trunk", GITLAB, MAIN),
    "a GitLab merge request": ("no git", None, MERGE_REQUEST, TOPIC),
    "a scheduled Buildkite build": ("shallow", "trunk", BUILDKITE, MAIN),
    "a Jenkins build": ("no git", None, JENKINS, MAIN),
    "a Jenkins change": ("detached", "topic", CHANGE, TOPIC),
}


@pytest.mark.parametrize("case", CASES)
def test_commit_branch_and_base(origin, tmp_path, case):
    how, name, env, expected = CASES[case]
    checkout(origin, tmp_path / "checkout", how, name)
    assert brief(origin, provenance(origin, tmp_path / "checkout", env)) == expected


def test_flags_come_first(origin, tmp_path):
    checkout(origin, tmp_path, "branch", "trunk")
    run = provenance(origin, tmp_path, commit="{topic}", branch="x", base="{root}")
    assert brief(origin, run) == ("topic", "x", False, "root")


def test_only_tracked_files_make_a_tree_dirty_and_a_stated_commit_vouches_for_it(origin, tmp_path):
    checkout(origin, tmp_path, "branch", "trunk")
    (tmp_path / "untracked").touch()
    assert provenance(origin, tmp_path).git_dirty is False
    (tmp_path / "file").write_text("patched")
    dirty = provenance(origin, tmp_path)
    assert (dirty.git_dirty, brief(origin, dirty)) == (True, ("trunk", "trunk", False, "trunk"))
    assert brief(origin, provenance(origin, tmp_path, commit="HEAD")) == MAIN


@pytest.mark.parametrize(
    ("how", "ref", "branch", "commit"),
    [
        ("branch", "origin/trunk", "trunk", "trunk"),
        ("branch", "trial", "trial", "trial"),
        ("branch", "HEAD~2", None, "root"),
        ("shallow", "trunk", "trunk", None),
        ("shallow", "origin/old", "old", None),
        ("shallow", "{root:.8}", None, "root"),
    ],
)
def test_against_asks_git_and_then_the_store(origin, tmp_path, how, ref, branch, commit):
    checkout(origin, tmp_path / "checkout", how, "topic")
    run = provenance(origin, tmp_path / "checkout", PULL)
    stored = [replace(run, git_branch="old", git_commit=origin.ids["root"])]
    run = against(run, Git(str(tmp_path / "checkout")), ref.format(**origin.ids), lambda: stored)
    assert (run.base_branch, origin.names.get(run.base_commit)) == (branch, commit)


@pytest.mark.parametrize(
    ("variable", "path"),
    [
        ("GIT_DIR", ".git"),
        ("GIT_COMMON_DIR", ".git"),
        ("GIT_WORK_TREE", "."),
        ("GIT_INDEX_FILE", ".git/index"),
        ("GIT_OBJECT_DIRECTORY", ".git/objects"),
    ],
)
def test_the_variables_of_a_git_hook_do_not_lead_to_another_repository(
    origin, tmp_path, variable, path
):
    checkout(origin, tmp_path / "checkout", "branch", "topic")
    origin.repo.git("init", "-q", tmp_path / "other")
    run = provenance(origin, tmp_path / "checkout", {variable: str(tmp_path / "other" / path)})
    assert (brief(origin, run), run.git_dirty) == (TOPIC, False)


#: With this variable, git acts as if another user owned every repository.
OTHER_OWNER = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"}


@pytest.mark.parametrize(
    "flags", [{}, {"commit": "HEAD"}, {"commit": "{trunk}", "base": "origin/topic"}], ids=str
)
def test_a_checkout_that_git_refuses_is_an_error_with_the_remedy(origin, tmp_path, flags):
    checkout(origin, tmp_path, "branch", "trunk")
    with pytest.raises(UsageError, match=r"git config --global --add safe\.directory"):
        provenance(origin, tmp_path, OTHER_OWNER, **flags)


def test_flags_or_ci_variables_give_the_commit_of_a_checkout_that_git_refuses(origin, tmp_path):
    checkout(origin, tmp_path, "branch", "trunk")
    assert brief(origin, provenance(origin, tmp_path, OTHER_OWNER | GITLAB)) == MAIN
    run = provenance(origin, tmp_path, OTHER_OWNER, commit="{topic}", branch="topic")
    assert brief(origin, run) == ("topic", "topic", False, None)


def test_the_remedy_for_a_refused_checkout_works(origin, tmp_path):
    path = tmp_path / "checkout"
    checkout(origin, path, "branch", "trunk")
    settings = tmp_path / "gitconfig"
    origin.repo.git("config", "--file", settings, "--add", "safe.directory", path)
    trusting = OTHER_OWNER | {"GIT_CONFIG_GLOBAL": str(settings)}
    assert brief(origin, provenance(origin, path, trusting)) == MAIN


def test_a_file_is_read_as_it_was_committed(origin, tmp_path):
    checkout(origin, tmp_path, "branch", "trunk")
    (tmp_path / "file").write_text("changed")
    git = Git(str(tmp_path))
    assert git.file_at(origin.ids["root"], "file") == b"text"
    assert git.file_at(origin.ids["root"], "missing") is None
    assert git.file_at(origin.ids["root"], "null\0byte") is None
    assert git.file_at("0" * 40, "file") is None


def test_reading_a_file_does_not_make_a_partial_clone_fetch_it(origin, tmp_path, monkeypatch):
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    origin.repo.git("config", "uploadpack.allowFilter", "true")
    url = origin.repo.bench.path.as_uri()
    origin.repo.git("clone", "-q", "--filter=blob:none", "--no-checkout", url, tmp_path)
    git = Git(str(tmp_path))
    assert git.file_at("HEAD", "file") is None
    assert git.ask("cat-file", "blob", "HEAD:file") == "text"
