"""The workflows and the action in deploy/, and the recipes in docs/ci.md, as they are written."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from fnmatch import fnmatchcase

import pytest
import yaml

from cudasan_batch.orchestrator.issues import github as api
from standins.actions import ACTION, DEPLOY, Job, load
from standins.bench import CLEAN, OVERRUN
from standins.gh import GitHub
from standins.manual import page
from standins.repository import Repository

NIGHTLY, SHARDED, PULL_REQUEST = (
    (DEPLOY / f"github-{name}.yml").read_text()
    for name in ("nightly", "sharded-night", "pull-request")
)
MANUAL = page("docs/ci.md")
(TEN_LINES,) = MANUAL.blocks("yaml")


def variables(bench):
    roles = {"vars.CUDASAN_READ_ROLE": "reader", "vars.AWS_REGION": "eu-west-1"}
    return {"vars.CUDASAN_STORE": str(bench.store), **roles}


def test_a_red_night_opens_an_issue_and_the_check_fails_only_for_what_is_added(bench, monkeypatch):
    monkeypatch.setattr(api, "PAUSE_SECONDS", 0)
    repo = Repository(bench)
    bench.write("zoo.cu", "// The recordings name this file.\n" * 50)
    repo.git("add", "zoo.cu")
    bench.gtest({"A.Known": OVERRUN}, "build")
    repo.commit()
    nightly = load(NIGHTLY.replace("/var/lib/cudasan/store", ".cudasan").replace("--tool all", ""))
    with contextlib.closing(GitHub(bench)) as github:
        night = Job(bench, {}).run(nightly, "sweep")
    assert (night.codes, github.states) == ([1, 0], ["open"]), night.log
    assert night.sarif_warnings == []
    assert (night.artifacts["compute-sanitizer"] / "report.html").exists()

    repo.switch("-b", "topic")
    repo.commit()
    with_label = "arguments: build --label nightly"
    workflow = load(PULL_REQUEST.replace("arguments: build", with_label))
    check = Job(bench, variables(bench)).run(workflow, "check")
    assert not check.failed, "neither a known defect nor a refused SARIF file fails the job"
    assert (check.codes, check.sarif_warnings, check.roles) == ([0], [], [("reader", "5400")])

    bench.gtest(
        {"A.Known": OVERRUN, "A.New": "@cuda now memcheck.api_error", "A.B": CLEAN}, "build"
    )
    repo.commit()
    workflow = load(TEN_LINES.replace("arguments: build", with_label))
    check = Job(bench, variables(bench)).run(workflow, "check")
    assert check.failed and check.codes == [1]
    assert "| new | api-error |" in check.summary
    assert (check.artifacts["compute-sanitizer"] / "report.json").exists()


def run_action(bench, **inputs):
    """Its command is noted, and not run."""
    workflow = load(TEN_LINES)
    workflow["jobs"]["check"]["steps"][-1]["with"] = {"store": "history", **inputs}
    job = Job(bench, {})
    job.call = lambda arguments, env: 0
    return job.run(workflow, "check")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", []),
        ("build/* --filter 'A b'\n--tool all", ["build/*", "--filter", "A b", "--tool", "all"]),
        ('$(touch ran); "`touch ran`" $HOME', ["$(touch", "ran);", "`touch ran`", "$HOME"]),
    ],
)
def test_the_actions_arguments_are_split_into_words_and_stay_text(bench, arguments, words):
    bench.write("build/a_test", "")
    job = run_action(bench, arguments=arguments)
    (command,) = job.commands
    assert command[command.index("--markdown") + 2 :] == words
    assert not (bench.path / "ran").exists()
    assert job.roles == []


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"store": ""}, "the input store is empty"),
        ({"arguments": "a 'b"}, "unmatched single quote"),
    ],
)
def test_the_action_refuses_bad_inputs(bench, inputs, cause):
    job = run_action(bench, **inputs)
    assert job.failed and job.commands == []
    assert cause in job.log


def test_the_action_deepens_a_shallow_checkout_of_a_pull_request(bench, tmp_path):
    repo, origin = Repository(bench), tmp_path / "origin"
    repo.git("init", "-q", "-b", "main", origin)
    for _ in range(3):
        repo.git("commit", "-qm.", "--allow-empty", cwd=origin)
    repo.git("update-ref", "refs/pull/1/merge", "HEAD", cwd=origin)
    repo.git("reset", "-q", "HEAD~", cwd=origin)
    repo.git("config", "uploadpack.allowFilter", "true", cwd=origin)
    repo.git("remote", "add", "origin", origin.as_uri())
    repo.git("fetch", "-q", "--depth=1", "origin", "refs/pull/1/merge")
    repo.switch("FETCH_HEAD")
    assert not run_action(bench).failed
    assert repo.git("rev-list", "--count", "HEAD") == "3"
    assert repo.git("merge-base", "HEAD", "origin/main") == repo.git("rev-parse", "HEAD~")


def action_as_workflow():
    """actionlint reads only workflows. One that others call has inputs, as an action does."""
    action = yaml.safe_load(ACTION.read_text())
    assert action["runs"]["using"] == "composite"
    steps = action["runs"]["steps"]
    # An action's steps must name their shell, and can use neither `vars` nor `secrets`.
    assert all("shell" in step for step in steps if "run" in step)
    assert not re.search(r"\b(vars|secrets)\.", json.dumps(action))
    inputs = {name: each | {"type": "string"} for name, each in action["inputs"].items()}
    job = {"runs-on": "ubuntu-latest", "steps": steps}
    return yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"check": job}})


def test_actionlint_accepts_the_action_and_the_manuals_ten_lines(tmp_path):
    assert len(TEN_LINES.splitlines()) == 10
    if not shutil.which("actionlint"):
        assert not os.environ.get("CI"), "CI installs actionlint"
        pytest.skip("needs actionlint")
    (tmp_path / "action-steps.yml").write_text(action_as_workflow())
    (tmp_path / "manual.yml").write_text(TEN_LINES)
    command = ["actionlint", *tmp_path.glob("*.yml")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("text", [NIGHTLY, SHARDED, PULL_REQUEST, TEN_LINES], ids=range(4))
def test_no_build_starts_unboundedly_many_compilers(text):
    assert not re.search(r"(--parallel|-j)\s*$", text, re.MULTILINE)


def trusts(policy, subject):
    (statement,) = json.loads(policy)["Statement"]
    ((operator, claims),) = statement["Condition"].items()
    matches = {"StringEquals": str.__eq__, "StringLike": fnmatchcase}[operator]
    assert claims["token.actions.githubusercontent.com:aud"] == "sts.amazonaws.com"
    allowed = claims["token.actions.githubusercontent.com:sub"]
    patterns = [allowed] if isinstance(allowed, str) else allowed
    return any(matches(subject, pattern) for pattern in patterns)


@pytest.mark.parametrize(
    ("subject", "may_write", "may_read"),
    [
        ("repo:ORG/REPO:ref:refs/heads/main", True, False),
        ("repo:ORG/REPO:pull_request", False, True),
        ("repo:ORG/REPO:ref:refs/heads/gh-readonly-queue/main/pr-1-0123abcd", False, True),
        ("repo:ORG/REPO:ref:refs/heads/main-2", False, False),
        ("repo:ORG/REPO:ref:refs/tags/main", False, False),
        ("repo:ORG/REPO-2:pull_request", False, False),
    ],
)
def test_only_the_main_branch_may_assume_the_role_that_writes(subject, may_write, may_read):
    writing, reading = MANUAL.blocks("json")
    assert (trusts(writing, subject), trusts(reading, subject)) == (may_write, may_read)


def test_each_session_outlasts_its_job_and_fits_the_length_that_the_manual_gives():
    text = (DEPLOY.parent / "docs/ci.md").read_text()
    hours = dict(re.findall(r"`CUDASAN_(\w+)_ROLE` \|.*\| (\d+) hours", text))
    for job in load(SHARDED)["jobs"].values():
        (role,) = (step["with"] for step in job["steps"] if "aws-actions" in step.get("uses", ""))
        seconds = int(role.get("role-duration-seconds", 3600))
        assert 60 * int(job["timeout-minutes"]) <= seconds <= 3600 * int(hours["WRITE"])
    seconds = int(load(ACTION.read_text())["inputs"]["session-seconds"]["default"])
    minutes = int(load(PULL_REQUEST)["jobs"]["check"]["timeout-minutes"])
    assert 60 * minutes <= seconds <= 3600 * int(hours["READ"])
