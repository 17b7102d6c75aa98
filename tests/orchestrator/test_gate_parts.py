"""A part proves only itself: shards, `merge`, `--changed` and `--budget`."""

import shutil

import pytest

from cudasan_batch.orchestrator.settings.suite_choice import Shard
from cudasan_batch.queries import connect
from standins.bench import CLEAN, RACE
from standins.commands import command, command_on
from standins.nights import night

RACING_SHARD = 1 if Shard(1, 2).holds("suite", "A.Races") else 2


def last_merge(store, columns, view):
    merge = "SELECT max(run_id) FROM runs WHERE source = 'merge'"
    sql = f"SELECT {columns} FROM {view} WHERE run_id = ({merge}) ORDER BY ALL"
    return connect(store).sql(sql).fetchall()


def shard(store, number, ending="clean", build="A", tool="memcheck", **run):
    """Store shard `number` of 2, which has one test."""
    place = {"shard": f"{number}/2", "filter": f"--shard {number}/2", "tools": [tool]}
    checked = {"git_commit": "c1", "listing": "tests", "content": build}
    return night(store, {f"{tool}{number}": ending}, **place, **checked, **run)


def merge(store, *sources, code):
    return "".join(command(store, "merge", *(sources or [store]), "--commit=c1", code=code))


def test_a_night_in_ci_is_made_of_its_own_jobs_and_of_all_that_they_found(bench, monkeypatch):
    def begin_night(name):
        bench.env["GITHUB_RUN_ID"] = name
        monkeypatch.setenv("GITHUB_RUN_ID", name)

    def submit(number, tool, code=0):
        flags = ["--shard", f"{number}/2", "--tool", tool, "--commit=c1"]
        command_on(bench, "submit", "suite", *flags, code=code)

    bench.gtest({"A.Races": RACE, "A.T": CLEAN})
    begin_night("1")
    submit(RACING_SHARD, "racecheck", code=1)
    submit(3 - RACING_SHARD, "racecheck")
    bench.gtest({"A.Races": CLEAN, "A.T": CLEAN})
    submit(RACING_SHARD, "racecheck")
    assert "still counts" in merge(bench.store, code=1)
    assert last_merge(bench.store, "test, kind", "findings") == [("A.Races", "race")]
    assert ("A.Races", "findings") in last_merge(bench.store, "test, verdict", "results")
    ((log,),) = last_merge(bench.store, "log", "findings")
    assert (bench.store / log).exists()

    begin_night("2")
    assert "no run of commit c1 from CI run 2" in merge(bench.store, code=2)
    submit(1, "racecheck")
    assert "shard 2 of 2 is missing" in merge(bench.store, code=3)
    submit(2, "racecheck")
    merge(bench.store, code=0)


@pytest.mark.parametrize(
    "variable", ["CUDASAN_CI_RUN", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID", "BUILD_TAG"]
)
def test_a_merge_in_ci_fails_if_none_of_its_shards_ran(tmp_path, monkeypatch, variable):
    shard(tmp_path, 1, ci_run="1")
    shard(tmp_path, 2)
    monkeypatch.setenv(variable, "2")
    assert "from CI run 2" in merge(tmp_path, code=2)


def test_the_jobs_of_one_ci_run_may_each_build_the_commit_and_be_retried(tmp_path):
    shard(tmp_path, 1, build="A", ci_run="1")
    shard(tmp_path, 2, "timeout", build="B", ci_run="1")
    merge(tmp_path, code=3)
    shard(tmp_path, 2, build="C", ci_run="1")
    assert "their own build" in merge(tmp_path, code=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"ci_run": "1"}, {"ci_run": "2"}, "is of another CI run"),
        ({}, {"build": "B"}, "checked another build"),
        ({"ci_run": "1", "git_dirty": True}, {"ci_run": "1", "build": "B"}, "another build"),
    ],
)
def test_a_shard_of_another_night_or_build_is_not_taken(tmp_path, old, new, message):
    shard(tmp_path / "two", 2, **old)
    shard(tmp_path / "one", 1, **new)
    assert message in merge(tmp_path, tmp_path / "one", tmp_path / "two", code=3)
    assert last_merge(tmp_path, "test", "results") == [("memcheck1",)]


@pytest.mark.parametrize(("ending", "code"), [("clean", 0), ("failed", 4)])
def test_outside_ci_a_merged_shard_does_not_stand_in_on_the_next_night(tmp_path, ending, code):
    shard(tmp_path, 1)
    shard(tmp_path, 2, ending)
    merge(tmp_path, code=code)
    assert "its result again" in merge(tmp_path, code=code)
    shard(tmp_path, 1)
    assert "shard 2 of 2 is missing" in merge(tmp_path, code=3)
    shard(tmp_path, 2)
    merge(tmp_path, code=0)


def test_outside_ci_a_failed_job_can_be_retried_alone_and_its_test_is_flaky(tmp_path):
    shard(tmp_path, 1)
    shard(tmp_path, 2, "failed")
    merge(tmp_path, code=4)
    shard(tmp_path, 2)
    merge(tmp_path, code=0)
    assert "its result again" in merge(tmp_path, code=0)
    assert last_merge(tmp_path, "flaky", "results") == [(False,), (True,)]


def test_a_later_job_under_another_tool_does_not_hide_a_red_shard(tmp_path):
    shard(tmp_path, 1, "race", tool="racecheck")
    shard(tmp_path, 2, tool="racecheck")
    night(tmp_path, {"t": "clean"}, git_commit="c1", listing="tests", content="A")
    merge(tmp_path, code=1)
    night(tmp_path, {"t": "clean"}, git_commit="c1", listing="tests", content="B")
    assert "(racecheck --shard 1/2) checked another build" in merge(tmp_path, code=3)


@pytest.mark.parametrize("ci_run", [None, "1"])
def test_a_retry_that_overwrites_its_store_does_not_hide_what_a_merge_saw(tmp_path, ci_run):
    sources = tmp_path / "one", tmp_path / "two"
    shard(sources[0], 1, "race", ci_run=ci_run)
    shard(sources[1], 2, ci_run=ci_run)
    merge(tmp_path, *sources, code=1)
    shutil.rmtree(sources[0])
    shard(sources[0], 1, ci_run=ci_run)
    merge(tmp_path, *sources, code=1)
    assert "its result again" in merge(tmp_path, *sources, code=1)


def test_a_finding_of_an_earlier_try_ends_with_a_new_build_or_a_suppression(tmp_path):
    for store, retry in (("rebuilt", {"build": "B"}), ("suppressed", {"ending": "-race"})):
        shard(tmp_path / store, 1, "race")
        shard(tmp_path / store, 1, **retry)
        shard(tmp_path / store, 2, build=retry.get("build", "A"))
        merge(tmp_path / store, code=0)
