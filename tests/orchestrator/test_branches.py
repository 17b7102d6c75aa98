"""The gate and the defects' statuses, as branches come and go in a real repository."""

import shutil
from datetime import timedelta
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator.api import UsageError
from cudasan_batch.orchestrator.reports.top_notes import top_notes
from cudasan_batch.orchestrator.runs import sweep as sweep_module
from cudasan_batch.queries.history.branches import histories
from cudasan_batch.queries.read.retention import latest_runs, needed_by_gate
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.writer import utc_now
from standins.bench import CLEAN, OVERRUN
from standins.commands import command, rows
from standins.in_process import NVML, sweep
from standins.nights import night
from standins.repository import Repository

GOOD = {"A.T": CLEAN}
BAD = {"A.T": "@cuda now memcheck.api_error"}
KIND = "api-error"
PASSED, NEW, KNOWN = (0, {}), (1, {KIND: "new"}), (0, {KIND: "persisting"})
FIXED, NOT_CHECKED = (0, {KIND: "fixed"}), (0, {KIND: "not-checked"})


@pytest.fixture
def repo(bench):
    return Repository(bench)


def test_a_defect_stays_new_on_every_branch_until_it_is_merged(repo):
    repo.commit(GOOD)
    assert repo.gate() == PASSED
    repo.switch("-b", "one")
    repo.commit(BAD)
    assert repo.gate() == NEW
    repo.commit()
    assert repo.gate() == NEW
    repo.switch("-b", "two", "main")
    repo.commit(BAD)
    assert repo.gate() == NEW
    assert repo.gate(against="one") == KNOWN
    assert repo.defects() == {}
    repo.switch("main")
    repo.git("merge", "-q", "one")
    assert repo.gate() == NEW
    assert repo.defects() == {KIND: "open"}
    trend = rows(repo.bench.store, "query", "trend")
    assert [(row["git_branch"], row["defects"]) for row in trend] == [("main", 0), ("main", 1)]


def test_only_a_fix_that_is_committed_to_a_main_branch_closes_a_defect(repo):
    broken = repo.commit(BAD)
    repo.gate()
    repo.bench.gtest(GOOD)
    assert repo.gate() == FIXED
    assert "Tracked files differed" in repo.summary()
    repo.switch("-b", "fix")
    fix = repo.commit(GOOD)
    assert repo.gate() == FIXED
    repo.switch("-b", "other", "main")
    repo.commit()
    assert (repo.gate(), repo.defects()) == (KNOWN, {KIND: "open"})
    repo.switch("main")
    repo.git("merge", "-q", "fix")
    assert (repo.gate(), repo.defects()) == (FIXED, {KIND: "fixed"})
    ((fingerprint,),) = repo.bench.sql("SELECT fingerprint FROM defects")
    assert rows(repo.bench.store, "show", fingerprint)[0]["fixed_in"] == f"{broken}..{fix}"
    # It left main before the fix, and so has not brought the defect back.
    repo.switch("other")
    assert repo.gate() == KNOWN
    assert repo.gate(against="main") == (1, {KIND: "reopened"})


def test_a_defect_is_fixed_only_on_the_kind_of_gpu_that_showed_it(repo):
    def swept_on(gpu, cases):
        repo.commit(cases)
        with patch.object(NVML, "nvmlDeviceGetName", return_value=gpu):
            return repo.gate()

    swept_on("NVIDIA L4", BAD)
    assert swept_on("NVIDIA H100", GOOD) == NOT_CHECKED
    assert "on NVIDIA L4" in rows(repo.bench.store, "diff")[0]["reason"]
    assert swept_on("NVIDIA L4", BAD) == KNOWN
    assert swept_on("NVIDIA L4", GOOD) == FIXED


@pytest.mark.slow
def test_one_quiet_night_does_not_fix_an_intermittent_defect(repo):
    for cases in (BAD, BAD, GOOD, BAD, BAD):
        repo.commit(cases)
        repo.gate()
    nights = [repo.commit(GOOD) and repo.gate() for _ in range(3)]
    # It showed in 4 runs of 5, so three quiet ones have a chance of under 1%.
    assert nights == [NOT_CHECKED, NOT_CHECKED, FIXED]


def test_without_a_commit_the_suites_tell_a_retry_from_a_change(repo):
    repo.commit(BAD)
    shutil.rmtree(repo.bench.path / ".git")
    assert [repo.gate(), repo.gate()] == [NEW, NEW]
    assert repo.bench.sql("SELECT DISTINCT git_commit FROM runs") == [(None,)]
    repo.bench.gtest(BAD | {"A.U": CLEAN})
    assert repo.gate() == KNOWN


@pytest.mark.parametrize("swept_before", [True, False])
def test_an_old_commit_is_measured_against_what_came_before_it(repo, swept_before):
    repo.commit(GOOD)
    repo.gate()
    old = repo.commit(BAD)
    if swept_before:
        repo.gate()
    for cases in (BAD, GOOD):
        repo.commit(cases)
        repo.gate()
    repo.switch(old)
    assert (repo.gate(), repo.defects()) == (NEW, {KIND: "fixed"})


def test_a_run_from_a_clock_that_was_ahead_does_not_stay_the_latest(repo):
    repo.commit(BAD)
    with patch.object(sweep_module, "utc_now", return_value=utc_now() + timedelta(days=1)):
        repo.gate()
    real = repo.commit(GOOD)
    assert repo.gate() == FIXED
    command(repo.bench.store, "prune", "--keep", 1, "--runs", "--yes")
    assert [run["git_commit"] for run in rows(repo.bench.store, "runs")] == [real]


def test_a_suite_that_was_not_built_is_named_in_every_report(repo):
    bench, glob = repo.bench, "[[suite]]\npath = '*_test'\n"
    bench.gtest(GOOD, "a_test")
    bench.gtest(GOOD, "b_test")
    repo.commit()
    lenient = "fail_on_missing_suites = false\n"
    sweep(bench, settings=lenient + glob)
    assert sweep(bench, "a_test").run.missing_suites is None
    (bench.path / "b_test").unlink()
    assert sweep(bench).code == 0
    files = {each: bench.path / each for each in ("html", "junit", "sarif", "markdown")}
    command(bench.store, "report", *(f"--{kind}={path}" for kind, path in files.items()))
    for report in (repo.summary(), *(path.read_text() for path in files.values())):
        assert "that the last full run had: b_test" in report.replace("\\_", "_")
    strict = "fail_on_missing_suites = true\n"
    assert sweep(bench, settings=strict + glob).code == 3
    repo.commit()
    assert sweep(bench).run.missing_suites == ["b_test"]
    removed = f"{strict}removed_suites = ['b_*']\n{glob}"
    assert sweep(bench, settings=removed).run.missing_suites == []
    (bench.path / "a_test").rename(bench.path / "c_test")
    shutil.copy(bench.path / "a_test.tests", bench.path / "c_test.tests")
    for _ in range(2):
        repo.commit()
        assert sweep(bench).code == 3
    assert sweep(bench, settings=f"{strict}removed_suites = ['a_*', 'b_*']\n{glob}").code == 0


@pytest.mark.parametrize(
    ("failed", "passed", "is_said"),
    [
        ({}, {}, False),
        ({"ci_run": "7"}, {"ci_run": "7"}, True),
        ({"ci_run": "6"}, {"ci_run": "7"}, False),
        ({"ci_run": "7"}, {}, False),
        ({"shard": "1/2"}, {"shard": "2/2"}, True),
        ({"shard": "1/2"}, {}, False),
    ],
)
def test_another_run_is_a_failed_job_only_in_one_ci_run_or_among_shards(
    tmp_path, failed, passed, is_said
):
    night(tmp_path, {"t": "a"}, content="one build", filter="--filter t", **failed)
    night(tmp_path, {"u": "clean"}, content="one build", **passed)
    store = Store(tmp_path, pytest.fail)
    notes = " ".join(top_notes(store, store.runs[-1]))
    assert ("1 other job of this commit did not pass" in notes) == is_said


def test_a_red_and_a_green_shard_in_one_store_do_not_pass(repo):
    bench = repo.bench
    repo.commit({f"A.T{n}": CLEAN if n else OVERRUN for n in range(6)})
    shards = [sweep(bench, "suite", shard=f"{n}/2", store=f"shard{n}") for n in (1, 2)]
    assert sorted(each.code for each in shards) == [0, 1]
    for n in (1, 2):
        shutil.copytree(bench.path / f"shard{n}", bench.store, dirs_exist_ok=True)
    green, red = (each.run for each in sorted(shards, key=lambda each: each.code))
    summary = command(bench.store, "summary", green.run_id)[0]
    assert f"did not pass: {red.run_id} (shard {red.shard})" in summary
    command(bench.store, "merge", bench.store, code=1)
    assert len(bench.results()) == 6


def test_each_main_branch_has_a_history_that_starts_where_it_left_another(repo):
    repo.bench.write("cudasan.toml", "main_branches = ['main', 'release/*']")
    repo.commit(BAD)
    repo.gate()
    repo.git("branch", "release/1")
    repo.commit(GOOD)
    repo.gate()
    repo.switch("release/1")
    repo.commit()
    assert (repo.gate(), repo.defects()) == (KNOWN, {KIND: "open"})
    repo.switch("-b", "backport")
    repo.commit()
    assert repo.gate() == KNOWN
    assert repo.bench.latest("base_branch", "runs") == [("release/1",)]


def test_without_a_run_of_a_main_branch_every_defect_is_new_and_that_is_said(bench):
    repo = Repository(bench, "trunk")
    repo.commit(BAD)
    assert repo.gate() == NEW
    assert "every defect counts as new" in repo.summary()
    repo.commit()
    assert (repo.gate(), repo.defects()) == (NEW, {KIND: "open"})
    assert "every defect counts as new" in repo.summary()


def test_a_branch_that_lacks_the_nightly_label_is_told_so_and_holds_no_defect_open(repo):
    repo.commit(BAD)
    assert repo.gate(label="nightly") == NEW
    assert "no run of an earlier commit with the label nightly," in repo.summary()
    repo.switch("-b", "one")
    assert repo.gate() == NEW
    assert "give their --label: nightly." in repo.summary()
    repo.switch("main")
    repo.commit(GOOD)
    assert (repo.gate(label="nightly"), repo.defects()) == (FIXED, {KIND: "fixed"})


ON_MAIN = {"git_branch": "main", "on_main": True}
ON_BRANCH = {"git_branch": "develop", "on_main": False}
UNCOMMITTED = {"git_branch": "main", "on_main": False, "git_dirty": True}
IMPORTED = {"source": "import"}


@pytest.mark.parametrize(
    ("nightly", "other", "has_history"),
    [
        (ON_MAIN, ON_BRANCH, False),
        (ON_MAIN, UNCOMMITTED, False),
        (ON_MAIN, IMPORTED | ON_BRANCH, False),
        ({"git_branch": "master"}, ON_BRANCH, False),
        (ON_MAIN, ON_MAIN, True),
        (ON_MAIN, {}, True),
        (ON_MAIN, IMPORTED, True),
        (ON_MAIN, IMPORTED | {"on_main": False}, True),
        (ON_BRANCH, ON_BRANCH, True),
        ({}, ON_BRANCH, True),
        (IMPORTED, ON_BRANCH, True),
    ],
)
def test_a_branch_has_a_history_only_in_a_store_without_a_main_branch(nightly, other, has_history):
    first = RunRow(run_id="1", label="nightly", started_at=utc_now(), **nightly)
    second = RunRow(run_id="2", started_at=utc_now(), **other)
    assert histories([first, second]) == ([[first], [second]] if has_history else [[first]])


def test_prune_spares_the_last_full_run_of_a_label_that_only_a_branch_has(tmp_path):
    night(tmp_path, {"t": "clean"}, label="nightly", **ON_MAIN)
    full = night(tmp_path, {"t": "clean", "u": "clean"}, **ON_BRANCH)
    night(tmp_path, {"t": "clean"}, filter="--filter t", **ON_BRANCH)
    store = Store(tmp_path, pytest.fail)
    assert full in needed_by_gate(store, latest_runs(store, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"against": "mian"}, "neither git nor the store knows"),
        ({"against": "--all"}, "neither git nor the store knows"),
        ({"against": "main", "baseline": "latest"}, "give one of them"),
        ({"base": "nowhere"}, "git knows no such commit"),
        *(({"shard": text}, "is not I/N") for text in ("0/2", "3/2", "2", "1/99999", "")),
    ],
)
def test_a_bad_flag_is_refused_before_a_run_is_made(repo, flags, message):
    repo.commit(GOOD)
    with pytest.raises(UsageError, match=message):
        sweep(repo.bench, "suite", **flags)
    assert not repo.bench.store.exists()
