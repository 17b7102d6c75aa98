"""A part proves only itself: shards, `merge`, `--changed` and `--budget`."""

import json
import shutil
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator.plan.pacing import Pacing
from cudasan_batch.orchestrator.runs.stopping import Stop
from cudasan_batch.orchestrator.settings.suite_choice import Shard
from cudasan_batch.queries import connect
from cudasan_batch.queries.store.writer import RunWriter
from standins.bench import CLEAN, OVERRUN, RACE
from standins.commands import command, command_on
from standins.launches import ZOO, covered, launch
from standins.nights import begin, finish, night, result
from standins.repository import Repository
from standins.suites import ctest_directory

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


KERNELS = "__global__ void scan(int* p) { *p = 1; }\n__global__ void sort(int* p) { *p = 2; }\n"
CASES = {"A.Scans": launch("scan"), "A.Sorts": launch("sort"), "B.Host": CLEAN}


class Project(Repository):
    """Its suite's script is no file of the repository, as if it were built from them."""

    def __init__(self, bench):
        super().__init__(bench)
        (bench.state / "2026.4").touch()
        self.change("kernels.cu", KERNELS)
        self.change("b_test.cc", "TEST(B, Host) { go(1); }")

    def change(self, name, text):
        self.git("add", self.bench.write(name, text))
        self.commit()

    def change_scan(self):
        self.change("kernels.cu", KERNELS.replace("= 1", "= 5"))

    def submit(self, *flags, code=0):
        return command_on(self.bench, "submit", *flags, code=code)[0]

    def chosen(self, *flags):
        output = self.submit(*flags, "--changed", "--dry-run", "--format=json")
        return {row["test"]: row["reason"] for row in json.loads(output)}


def test_changed_runs_a_test_whose_record_is_outdated_or_is_of_a_skip(bench):
    project = Project(bench)
    project.submit(bench.gtest(CASES | {"A.Skips": "skip"}), "--coverage")
    project.change("b_test.cc", "TEST(B, Host) { scan(); }")
    project.switch("-b", "topic")
    assert project.chosen("suite") == {"A.Skips": "with no record of launches"}
    project.change_scan()
    chosen = project.chosen("suite")
    assert set(chosen) == {"A.Scans", "A.Skips", "B.Host"}
    assert "b_test.cc has changed since its launches were recorded" in chosen["B.Host"]

    project.switch("main")
    project.change("host.cc", "int size() { return 1; }")
    project.switch("-b", "later")
    project.change_scan()
    assert "host.cc has changed since" in project.chosen("suite")["A.Sorts"]


def test_changed_measures_from_the_last_whole_run_of_its_own_tool(bench):
    project = Project(bench)
    project.submit(bench.gtest(CASES), "--coverage", "--tool=racecheck")
    project.change_scan()
    project.submit("suite", "--coverage")
    assert project.chosen("suite") == {}
    assert list(project.chosen("suite", "--tool=racecheck")) == ["A.Scans"]
    assert set(project.chosen("suite", "--tool=synccheck")) == set(CASES)


def test_a_later_record_of_another_tool_does_not_vouch_for_changed_device_code(bench):
    project = Project(bench)
    project.change("index.cuh", "__device__ int index() { return 1; }")
    project.submit(bench.gtest(CASES), "--tool=racecheck")
    project.change("index.cuh", "__device__ int index() { return 2; }")
    project.submit("suite", "--coverage")
    assert "record is of another tool" in project.chosen("suite", "--tool=racecheck")["B.Host"]


def test_changed_takes_no_record_from_a_run_without_coverage(bench):
    project = Project(bench)
    project.submit(bench.gtest(CASES | {"A.Scans": [launch("scan"), OVERRUN]}), code=1)
    project.submit(bench.gtest(CASES))
    assert "A.Scans" in {test for (test,) in bench.latest("test", "launch_lists")}
    project.switch("-b", "topic")
    assert set(project.chosen("suite").values()) == {"with no record of launches"}
    assert set(project.chosen("suite")) == set(CASES)


def test_changed_runs_the_tests_that_require_a_ctest_fixture_which_launches_the_kernel(bench):
    project = Project(bench)
    listfile = f"""
        cue(up "echo {launch("scan")}" FIXTURES_SETUP data)
        cue(more true FIXTURES_REQUIRED data FIXTURES_SETUP more)
        cue(use true FIXTURES_REQUIRED more)
        cue(other true)
    """
    project.submit(ctest_directory(bench, listfile), "--coverage")
    project.change_scan()
    assert set(project.chosen("build")) == {"up", "more", "use"}


SHARED_FIXTURE = f"""
import os, pytest

def cue(text): os.write(int(os.environ["STANDIN_FD"]), f"{{text}}\\n".encode())

@pytest.fixture(scope="module")
def scanned(): cue("{launch("scan")}")

def test_first(scanned): cue("{launch("sort")}")
def test_second(scanned): cue("@cuda")
"""


def test_changed_runs_the_tests_that_share_a_pytest_fixture_which_launches_the_kernel(bench):
    project = Project(bench)
    project.change("tests/test_a.py", SHARED_FIXTURE)
    project.submit("tests", "--coverage", "--procs-per-gpu=1")
    project.change("kernels.cu", KERNELS.replace("= 2", "= 5"))
    assert list(project.chosen("tests")) == ["tests/test_a.py::test_first"]
    project.change_scan()
    assert "the source of scan" in project.chosen("tests")["tests/test_a.py::test_second"]


def test_a_budget_does_not_pass_a_change_that_it_did_not_get_through(bench):
    project = Project(bench)
    slow = [launch("scan"), "sh test ! -e slow || (touch began && sleep 600)"]
    project.submit(bench.gtest(CASES | {"A.Slow": slow}), "--coverage")
    project.change_scan()
    flags = ["suite", "--changed", "--budget=10m", "--procs-per-gpu=1"]
    project.submit(*flags)
    bench.write("slow", "")
    with patch.object(Stop, "budget_left", lambda _: 0 if (bench.path / "began").exists() else 600):
        assert "of 2 tests that the change can affect" in project.submit(*flags, code=3)
    (bench.path / "slow").unlink()  # Either test may be the first.
    with only_the_first_test_fits():
        assert "did not get through 1 of 2 tests" in project.submit(*flags, code=3)


def only_the_first_test_fits():
    def first_only(pacing, *_):
        first = pacing._waiting[0]
        pacing._waiting.clear()
        return [first]

    return patch.object(Pacing, "_slice", first_only)


def test_a_budget_counts_its_kernels_out_of_those_of_the_suite(bench):
    project = Project(bench)
    bench.gtest({f"A.T{n}": launch(f"k{n}") for n in range(4)})
    flags = ["suite", "--coverage", "--budget=10m"]
    with only_the_first_test_fits():
        assert "checked 1 of at least 1 kernels" in project.submit(*flags)
        project.submit("suite", "--coverage")
        assert "checked 1 of 4 kernels" in project.submit(*flags)


def test_a_merged_run_has_the_narrowing_settings_of_every_part(tmp_path):
    shard(tmp_path, 1, pools_kept=[], silenced=[])
    shard(tmp_path, 2, pools_kept=["unit"], silenced=[{"call": "cudaFree"}])
    merge(tmp_path, code=0)
    assert last_merge(tmp_path, "pools_kept, silenced[1].call", "runs") == [(["unit"], "cudaFree")]


@pytest.mark.parametrize(("filter", "code"), [(None, 0), ("A.*", 3)])
def test_a_whole_sweep_that_passed_on_an_earlier_build_is_no_missing_part(tmp_path, filter, code):
    night(tmp_path, {"t": "clean"}, git_commit="c1", listing="tests", content="A", filter=filter)
    for number in (1, 2):
        shard(tmp_path, number, build="B", unsharded_filter="--changed")
    merge(tmp_path, code=code)


@pytest.mark.parametrize(("other", "code"), [({"own_failure": True}, 0), ({}, 3)])
def test_a_known_crash_in_one_job_excuses_no_loss_of_checking_in_another(tmp_path, other, code):
    for name, columns in (("one", {"own_failure": True}), ("two", other)):
        writer = begin(tmp_path / name, git_commit="c1")
        writer.add([result("t", "timeout", known_failure="old", **columns), result("u")], [])
        finish(writer)
    merge(tmp_path, tmp_path / "one", tmp_path / "two", code=code)


def test_an_old_time_out_in_one_job_excuses_no_new_failure_in_another(tmp_path):
    for name, commit, ending in (
        ("", "c0", "timeout"),
        ("one", "c1", "timeout"),
        ("two", "c1", "failed"),
    ):
        writer = begin(tmp_path / name, git_commit=commit)
        writer.add([result("t", ending, own_failure=True), result("u")], [])
        finish(writer)
    merge(tmp_path, tmp_path / "one", "--fail-on=new", code=0)
    merge(tmp_path, tmp_path / "one", tmp_path / "two", "--fail-on=new", code=3)


def test_a_merge_has_the_launches_of_a_part_that_was_killed(bench):
    repo = Repository(bench)
    repo.commit({"A.T": [launch(ZOO), OVERRUN]})
    covered(bench, "suite", coverage=False)
    commit = repo.commit({"A.T": launch("another")})
    with patch.object(RunWriter, "publish", side_effect=SystemExit), pytest.raises(SystemExit):
        covered(bench, "suite", coverage=False)
    command(bench.store, "merge", bench.store, f"--commit={commit}", code=3)
    assert last_merge(bench.store, "function", "launches") == [("another",)]
    assert repo.defects() == {"invalid-access": "open"}


def test_a_merge_does_not_take_the_tests_of_an_unfinished_part_for_lost_ones(tmp_path):
    night(tmp_path, {"memcheck1": "clean", "memcheck2": "clean"}, git_commit="c0")
    shard(tmp_path, 1)
    place = {"shard": "2/2", "filter": "--shard 2/2", "tools": ["memcheck"]}
    begin(tmp_path, **place, git_commit="c1", listing="tests", content="A").close()
    summary = merge(tmp_path, code=3)
    assert "has not finished" in summary
    assert "lost" not in summary
