"""One GitHub issue for each defect, against a stand-in for `gh`."""

import contextlib
import json
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest

from cudasan_batch.orchestrator.issues import github as api
from cudasan_batch.orchestrator.issues.marks import Mark
from cudasan_batch.orchestrator.issues.rules import action_for
from standins.commands import command, command_on
from standins.gh import TOKEN, GitHub, mentions_and_references
from standins.nights import begin, finding, finish, night, result

MAIN = {"git_branch": "main", "on_main": True}
DAY = {day: datetime(2026, 1, day) for day in (1, 2, 3)}


@pytest.fixture
def github(bench, monkeypatch):
    monkeypatch.setattr(api, "PAUSE_SECONDS", 0)
    bench.env |= {"GH_TOKEN": TOKEN, "CLICOLOR_FORCE": "1"}
    with contextlib.closing(GitHub(bench)) as stand_in:
        yield stand_in


def issues(bench, *flags, code=0):
    """Returns the action for each fingerprint, and the messages."""
    output, errors = command_on(bench, "issues", "--format", "json", *flags, code=code)
    return {row["fingerprint"]: row["action"] for row in json.loads(output)}, errors


def after(bench, tests, **run):
    night(bench.store, tests, **MAIN | run)
    return issues(bench)[0]


def store_findings(bench, *findings):
    writer = begin(bench.store, root=str(bench.path), **MAIN)
    writer.add([result(test, "a") for test in {each.test for each in findings} if test], findings)
    finish(writer, exit_code=1)


@pytest.mark.parametrize(
    ("status", "closed_on", "we_closed_for", "dismissed", "action"),
    [
        ("open", None, None, False, None),
        ("fixed", None, None, False, "close"),
        ("closed", None, None, False, "close"),
        ("suppressed", None, None, False, "close"),
        # A person reopened what we had closed.
        ("fixed", None, "fixed-2", False, None),
        ("suppressed", None, "suppressed", False, None),
        ("fixed", None, "fixed-1", False, "close"),
        # A person closed it, before or after the last run that showed the defect began.
        ("open", 1, None, False, "reopen"),
        ("open", 3, None, False, None),
        ("open", 1, None, True, None),
        ("fixed", 1, None, False, None),
        # We closed it while a run that shows the defect was going on.
        ("open", 3, "fixed-1", False, "reopen"),
        ("open", 1, "fixed-1", True, None),
    ],
)
def test_what_becomes_of_an_issue(status, closed_on, we_closed_for, dismissed, action):
    defect = SimpleNamespace(status=status, last_run="2", last_seen=DAY[2])
    body = f"A person's words.\r\n{Mark('abc', we_closed_for)}"
    issue = api.Issue(number=1, body=body, closed_at=DAY.get(closed_on), is_dismissed=dismissed)
    assert action_for(defect, issue) == action


def test_an_issue_is_opened_once_closed_with_the_fix_and_reopened_on_a_return(bench, github):
    assert after(bench, {"t": "abc"}, git_commit="1" * 40) == {"abc": "open"}
    assert github[1]["title"] == "kernel_abc: Invalid __global__ write of size 4 bytes (abc)"
    assert github[1]["labels"] == [{"name": "cudasan"}]
    for fact in ("src/a.cu:1", "t (unit)", f"commit {'1' * 12}, branch main", "show abc"):
        assert fact in github[1]["body"]
    assert issues(bench)[0] == {}

    github[1]["body"] += "A person's notes."
    assert after(bench, {"t": "timeout"}, git_commit="2" * 40) == {}
    assert after(bench, {"t": "clean"}, git_commit="3" * 40) == {"abc": "close"}
    assert github.states == ["closed"]

    assert after(bench, {"t": "abc@7"}, git_commit="4" * 40) == {"abc": "reopen"}
    assert github.states == ["open"]
    assert github[1]["body"].endswith("A person's notes.")
    closing, reopening = github[1]["said"]
    assert f"fixed by the commits {'1' * 40}..{'3' * 40}" in closing
    assert "seen again" in reopening and "src/a.cu:7" in reopening


def test_an_issue_that_a_person_closed_or_reopened(bench, github):
    after(bench, {"t": "done", "u": "dismissed", "v": "wanted"})
    number = {each["title"].split()[-1].strip("()"): each["number"] for each in github.issues}
    github.edit(number["done"], state="closed", state_reason="completed", locked=True)
    github.edit(number["dismissed"], state="closed", state_reason="not_planned")
    assert issues(bench)[0] == {}, "no run has checked the person's fix yet"
    tonight = {"t": "done", "u": "dismissed", "v": "clean"}
    assert after(bench, tonight) == {"done": "reopen", "wanted": "close"}
    github.edit(number["wanted"], state="open", state_reason="reopened")
    assert after(bench, tonight) == {}


def test_suppressing_or_closing_a_defect_closes_its_issue_with_the_reason(bench, github):
    after(bench, {"t": "accepted", "u": "gone"})
    command(bench.store, "close", "gone", "--reason", "Ask @someone about #1")
    assert after(bench, {"t": "-accepted"}) == {"accepted": "close", "gone": "close"}
    comments = "".join(each["said"][0] for each in github.issues)
    assert "`[[suppress]]`" in comments and "reason: Ask @someone about #1" in comments
    assert mentions_and_references(comments) == []
    assert after(bench, {"t": "accepted"}) == {"accepted": "reopen"}


def test_a_defect_has_one_issue_until_every_label_and_main_branch_is_free_of_it(bench, github):
    places = [{"label": "debug"}, {"label": "release"}, {"label": "debug", "git_branch": "v1"}]
    for place in places:
        night(bench.store, {"t": "abc"}, **MAIN | place)
    assert issues(bench)[0] == {"abc": "open"}
    changes = [after(bench, {"t": "clean"}, **place) for place in places]
    assert changes == [{}, {}, {"abc": "close"}]


def test_other_branches_and_unfinished_runs_open_and_close_nothing(bench, github):
    topic = {"git_branch": "topic", "on_main": False}
    night(bench.store, {"t": "unmerged"}, label="only on a branch", **topic)
    changes, told = issues(bench)
    assert changes == {} and "no finished run of a main branch" in told
    assert github.labels == []

    night(bench.store, {"t": "abc"}, **MAIN)
    night(bench.store, {"t": "clean", "u": "unmerged"}, **topic)
    stopped = begin(bench.store, **MAIN)
    stopped.add([result("t"), result("u", "a")], [finding("u", "provisional")])
    stopped.publish(replace(stopped.run, status="interrupted"))
    changes, told = issues(bench)
    assert changes == {"abc": "open"}
    assert f"run {stopped.run.run_id} is unfinished" in told


def test_a_first_night_of_hundreds_is_spread_out_and_holds_up_no_later_defect(bench, github):
    backlog = {f"t{n}": f"old{n}" for n in range(300)}
    night(bench.store, backlog, **MAIN)
    planned, told = issues(bench, "--dry-run")
    assert len(planned) == 20 and "--limit 20 leaves 280 issues" in told
    assert github.requests == [("GET", "issues")]

    github.labels.append("CudaSan")
    for n in range(298):
        github.add("From earlier nights", str(Mark(f"old{n}")), ["cudasan"])
    night(bench.store, backlog | {"u": "tonight"}, **MAIN)
    assert issues(bench, "--limit", 1)[0] == {"tonight": "open"}
    assert issues(bench)[0] == {"old298": "open", "old299": "open"}


def test_a_failed_call_is_made_up_for_and_doubles_no_issue(bench, github):
    night(bench.store, {"t": "one", "u": "two"}, **MAIN)
    for lost in [("GET", "issues"), ("POST", "labels"), ("POST", "issues")]:
        github.loses_answer = lambda *request, lost=lost: request == lost
        assert "HTTP 502" in issues(bench, code=3)[1]
    assert len(github.issues) == 1
    github.loses_answer = lambda *request: False
    after(bench, {"t": "one", "u": "two"})
    assert sorted(each["title"][-4:-1] for each in github.issues) == ["one", "two"]


def test_other_issues_and_pull_requests_with_the_label_are_left_alone(bench, github):
    label = "area: gpu/memory"
    github.labels.append(label)
    github.add("Written by a person", None, [label])
    github.add("Of another store", str(Mark("elsewhere")), [label])
    github.add("A pull request", str(Mark("abc")), [label], pull_request={})
    github.add("An outsider cannot set the label", str(Mark("abc")), [])
    night(bench.store, {"t": "abc"}, **MAIN)
    assert issues(bench, "--issue-label", label)[0] == {"abc": "open"}
    assert issues(bench, "--issue-label", label)[0] == {}
    assert github.states == ["open"] * 5


def test_owners_are_mentioned_and_what_has_an_issue_or_fails_no_run_gets_none(bench, github):
    bench.write("CODEOWNERS", "*.cu @user @org/team user@example.com\n")
    rules = '[[triage]]\nfunction = "kernel_tracked"\nissue = "https://example.com/1"\n'
    bench.write("cudasan.toml", rules)
    owned = finding("t", "owned", file=str(bench.path / "a.cu"))
    of_every_process = finding(None, "leak", kind="leak", severity="warning")
    store_findings(bench, owned, finding("u", "tracked"), of_every_process)
    assert issues(bench)[0] == {"owned": "open"}
    assert mentions_and_references(github[1]["body"]) == ["@user", "@org/team"]
    assert "user@example.com" in github[1]["body"]


def test_users_text_stays_text_within_githubs_limits_and_secrets_stay_masked(bench, github):
    odd = f"@someone #1\u2028\n```\n@again <b> $(touch ran) {Mark('other')} \x1b[31m"
    source = bench.write("a.cu", f'out[i] = key("{TOKEN}");  // @author\n')
    long = finding("t" * 100_000, "long", function="@#" * 50_000, message="`" * 100_000)
    store_findings(bench, finding(odd, "odd", function="@kernel", file=str(source)), long)
    assert issues(bench)[0] == {"odd": "open", "long": "open"}
    assert issues(bench)[0] == {}
    texts = [each[part] for each in github.issues for part in ("title", "body")]
    assert [found for text in texts for found in mentions_and_references(text)] == []
    everything = "".join(texts)
    assert "@again <b> $(touch ran)" in everything and "\x1b" not in everything
    assert 'key("%secret_GH_TOKEN%")' in everything and TOKEN not in everything


def test_a_token_that_cannot_set_the_label_stops_after_one_issue(bench, github):
    night(bench.store, {"t": "one", "u": "two"}, **MAIN)
    github.may_set_labels = False
    assert "did not get the label cudasan" in issues(bench, code=3)[1]
    assert len(github.issues) == 1


def test_a_bad_token_or_label_and_a_missing_gh_are_named(bench, github):
    night(bench.store, {"t": "abc"}, **MAIN)
    bench.env["GH_TOKEN"] = "ghs_anotherToken"
    assert "Bad credentials %secret_GH_TOKEN% (HTTP 401)" in issues(bench, code=3)[1]
    assert "--issue-label takes" in command_on(bench, "issues", "--issue-label", "a,b", code=2)[1]
    bench.env["PATH"] = str(bench.path)
    assert "needs GitHub's CLI, gh" in command_on(bench, "issues", code=2)[1]
