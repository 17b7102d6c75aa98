"""`bisect`, on a real repository with a real build."""

import json
import signal

import pytest

from cudasan_batch.queries.read import bisections
from cudasan_batch.queries.store.reader import Store
from standins.bench import wait_until
from standins.built_project import BROKEN, OVERRUNS, SOUND, BuiltProject
from standins.commands import command_on

BUILD = "--build", "make"


def bisect(bench, fingerprint, code, *arguments):
    output = command_on(bench, "bisect", fingerprint, *arguments, "--format", "json", code=code)[0]
    return json.loads(output)[0]


def suspects(answer):
    return [each["commit"] for each in answer["suspects"]]


def state(bench):
    """Every file outside the store and the stand-ins' own, with all of .git."""
    files = (path for path in bench.path.rglob("*") if path.is_file())
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in files
        if not path.is_relative_to(bench.store) and not path.is_relative_to(bench.state)
    }


def test_it_finds_the_planted_commit_among_16_and_leaves_the_tree_untouched(bench):
    project = BuiltProject(bench)
    good = project.commit(SOUND)
    assert not project.sweep()
    sources = [SOUND] * 7 + [BROKEN] + [SOUND] * 3 + [OVERRUNS] * 5
    commits = [project.commit(last, f"Change {n}") for n, last in enumerate(sources, 1)]
    fingerprint = project.sweep()
    project.write(BROKEN)
    bench.write("notes.txt", "not committed")
    bench.script(".git/hooks/post-checkout", f"touch '{bench.path}/hooked'")
    bench.env["GIT_DIR"] = str(bench.path / ".git")  # As under a hook.
    before = state(bench)

    answer = bisect(bench, fingerprint, 0, *BUILD)

    assert (answer["good"], answer["bad"], suspects(answer)) == (good, commits[-1], [commits[11]])
    skipped = [step for step in answer["steps"] if step["mark"] == "skipped"]
    assert [step["commit"] for step in skipped] == [commits[7]]
    assert len(answer["steps"]) <= 8
    assert state(bench) == before
    assert "no such thing" in (bench.store / "bisections" / f"{fingerprint}.log").read_text()
    command_on(bench, "report", "--markdown", "summary.md")
    for text in (
        command_on(bench, "show", fingerprint)[0],
        command_on(bench, "show", fingerprint, "--format", "markdown")[0],
        command_on(bench, "summary")[0],
        (bench.path / "summary.md").read_text(),
    ):
        assert f"{commits[11][:12]} Change 12 (Test)" in text


@pytest.mark.slow
def test_it_says_what_it_could_not_settle(bench):
    project = BuiltProject(bench)
    without_test = project.commit(OVERRUNS, tests=["other"])
    with_test, sound, broken, bad = map(project.commit, [OVERRUNS, SOUND, BROKEN, OVERRUNS])
    fingerprint = project.sweep()

    assert suspects(bisect(bench, fingerprint, 3, *BUILD, "--good", sound)) == [broken, bad]

    answer = bisect(bench, fingerprint, 0, *BUILD, "--good", without_test, "--bad", with_test)
    assert (suspects(answer), "may be older" in answer["remark"]) == ([with_test], True)

    project.commit(OVERRUNS)
    answer = bisect(bench, fingerprint, 3, *BUILD, "--good", bad, "--bad", "HEAD")
    assert (suspects(answer), f"shows at {bad[:12]} too" in answer["remark"]) == ([], True)

    slow = "--build", "sleep 600", "--build-timeout", "0.01", "--good", sound
    assert "the build timed out" in bisect(bench, fingerprint, 3, *slow)["remark"]
    assert bisections.load(Store(bench.store, print), fingerprint).suspects[0].commit == with_test
    for arguments, message in [
        (BUILD, "name a commit without it with --good"),
        ((*BUILD, "--good", "nowhere"), "has no commit nowhere"),
        ((*BUILD, "--good", bad), "no commit lies after"),
        (("--build", " "), "--build is empty"),
    ]:
        assert message in command_on(bench, "bisect", fingerprint, *arguments, code=2)[1]


def test_a_defect_that_came_back_is_sought_since_its_fix(bench):
    project, commits = BuiltProject(bench), []
    for last in OVERRUNS, SOUND, OVERRUNS:
        commits.append(project.commit(last))
        fingerprint = project.sweep()
    assert f"came back in {commits[1]}..{commits[2]}" in command_on(bench, "show", fingerprint)[0]
    assert suspects(bisect(bench, fingerprint, 0, *BUILD, "--repeat", 1)) == [commits[2]]


def test_a_stop_ends_the_build_and_removes_the_worktree(bench):
    project = BuiltProject(bench)
    good = project.commit(SOUND)
    project.commit(OVERRUNS)
    build = 'touch "$STANDIN_STATE/building"; sleep 600'
    with bench.start("bisect", project.sweep(), "--good", good, "--build", build) as process:
        wait_until((bench.state / "building").exists)
        process.send_signal(signal.SIGTERM)
        errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)
    wait_until(lambda: not bench.processes())
    assert len(project.git("worktree", "list").splitlines()) == 1
