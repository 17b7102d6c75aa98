"""What makes a defect known, and what closes it."""

import shutil
from datetime import datetime

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.source_files import untracked_sources
from cudasan_batch.queries.history.ancestry import of_ancestors
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.note import Note, NoteKind
from standins.bench import CLEAN, OVERRUN
from standins.commands import command, command_on, rows
from standins.in_process import sweep
from standins.launches import ZOO, covered, launch
from standins.nights import begin, finding, finish, night, result
from standins.repository import Repository

GOOD = {"A.T": CLEAN}
BAD = {"A.T": "@cuda now memcheck.api_error"}
KIND = "api-error"
NEW, KNOWN = (1, {KIND: "new"}), (0, {KIND: "persisting"})


@pytest.fixture
def repo(bench):
    return Repository(bench)


def test_a_cancelled_run_makes_no_defect_known(repo):
    def waiting(event):
        return isinstance(event, events.Progress) and (repo.bench.path / "waiting").exists()

    repo.commit(BAD | {"A.Waits": "sh test -e waiting || { touch waiting; sleep 600; }"})
    cancelled = sweep(repo.bench, "suite", until=waiting, fail_on="new")
    assert (cancelled.code, [row.kind for row in cancelled.findings]) == (130, [KIND])
    repo.commit()
    assert repo.gate() == NEW
    repo.commit()
    assert repo.gate() == KNOWN


def test_a_branch_is_not_its_own_baseline_when_main_has_no_run_with_its_label(repo):
    repo.commit(GOOD)
    repo.switch("-b", "topic")
    repo.commit(BAD)
    assert repo.gate(label="check") == NEW
    repo.commit()
    assert repo.gate(label="check") == NEW


def test_a_commit_that_a_force_push_dropped_makes_no_defect_known(repo):
    good = repo.commit(GOOD)
    repo.commit(BAD)
    assert repo.gate() == NEW
    repo.git("reset", "-q", "--hard", good)
    repo.commit()
    repo.commit(BAD)
    assert repo.gate() == NEW
    shutil.rmtree(repo.bench.path / ".git")
    assert [row["status"] for row in rows(repo.bench.store, "diff")] == ["new"]


def test_a_tree_with_an_untracked_source_file_makes_no_defect_known(repo):
    repo.commit(BAD)
    repo.bench.write("src/experiment.cu", "")
    assert repo.gate() == NEW
    assert repo.bench.latest("untracked_sources", "runs") == [(["src/experiment.cu"],)]
    repo.git("add", "src")
    repo.commit()
    assert repo.gate() == NEW


def test_builds_reports_and_ignored_files_are_no_untracked_sources(repo):
    sources = ["kernels/new.cuh", "test_new.py"]
    others = ["build/a.cu", "out/CMakeCache.txt", "out/id.cu", "env/pyvenv.cfg", "env/lib/a.py"]
    for name in [*sources, *others, "report.html", ".cudasan/a.py", "ignored.cu"]:
        repo.bench.write(name, "")
    repo.bench.write(".gitignore", "ignored.cu\nCMakeCache.txt\n")
    assert untracked_sources(Git(str(repo.bench.path / "kernels"))) == sources


def commit(name, day, parents=None):
    """A run in a checkout of depth 1 or, without parents, one that git told nothing of."""
    time = datetime(2026, 1, day)
    ancestors = None if parents is None else [name, *parents]
    told = {"git_commit": name, "commit_time": time, "ancestors": ancestors}
    return RunRow(started_at=time, ancestors_since=time, **told)


@pytest.mark.parametrize(
    ("history", "run", "kept"),
    [
        ([commit("a", 1, ""), commit("b", 2, "a")], commit("c", 3, "b"), "ab"),
        ([commit("a", 1, ""), commit("b", 2, "a")], commit("c", 3, "a"), "a"),
        ([commit("b", 2, "a")], commit("c", 3, "a"), ""),
        ([commit("b", 2, "a")], commit("b", 2, "a"), "b"),
        ([commit("a", 1, ""), commit("b", 2, "a"), commit("c", 3, "a")], commit("d", 4, "c"), "ac"),
        ([commit("a", 1, ""), commit("b", 2, "a")], commit("z", 9, "y"), "ab"),
        ([commit("a", 1), commit("b", 2)], commit("c", 3), "ab"),
    ],
    ids=[
        "in line",
        "amended",
        "amended, with no run of the parent",
        "retried",
        "amended earlier",
        "commits without runs between",
        "no git",
    ],
)
def test_shallow_checkouts_tell_of_a_force_push_together(history, run, kept):
    assert "".join(each.git_commit for each in of_ancestors(history, run)) == kept


def changes(store):
    return [(row["status"], row["reason"]) for row in rows(store, "diff")]


def statuses(store):
    return [row["status"] for row in rows(store, "sql", "SELECT status FROM defects")]


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        (NoteKind.MISSING_SHARD, "new"),
        (NoteKind.UNFINISHED_PART, "new"),
        (NoteKind.PART_OF_OTHER_BUILD, "new"),
        (NoteKind.MERGED, "persisting"),
    ],
)
def test_a_merge_that_lacks_a_part_makes_no_defect_known(tmp_path, kind, status):
    writer = begin(tmp_path, source="merge")
    writer.add([result("t", "a")], [finding("t", "a")])
    finish(writer, remarks=[Note(kind, subject="x", names=["2"], number=2)])
    night(tmp_path, {"t": "a"})
    assert changes(tmp_path) == [(status, None)]


LOG_OF_AN_OVERRUN = """\
========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 4 bytes
=========     at fill(int*)+0x10 in /repo/fill.cu:3
=========     by thread (0,0,0) in block (0,0,0)
=========
========= ERROR SUMMARY: 1 error
"""


def test_an_import_on_a_feature_branch_fixes_no_defect_of_main(repo):
    bench = repo.bench
    repo.commit(GOOD)
    bench.write("cudasan.toml", "fail_on = 'never'")
    log = bench.write("job.log", LOG_OF_AN_OVERRUN)
    command_on(bench, "import", log, "--branch", "main", "--commit", "HEAD")
    repo.switch("-b", "topic")
    repo.commit()
    log.write_text("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n")
    command_on(bench, "import", log)
    assert statuses(bench.store) == ["open"]


def test_a_leak_is_fixed_only_by_a_run_that_checks_for_leaks(repo):
    repo.commit({"A.T": "@cuda leak lost"})
    sweep(repo.bench, "suite")
    repo.commit(GOOD)
    sweep(repo.bench, "suite", settings="leak_check = false")
    reason = "a test that showed it ran, but with no leak checks"
    assert changes(repo.bench.store) == [("not-checked", reason)]
    assert statuses(repo.bench.store) == ["open"]
    sweep(repo.bench, "suite", settings="")
    assert statuses(repo.bench.store) == ["fixed"]


def test_neither_a_silencing_rule_nor_kept_pools_fix_a_defect(repo):
    repo.commit(BAD | {"A.U": OVERRUN})
    sweep(repo.bench, "suite")
    repo.commit(BAD | {"A.U": CLEAN})
    sweep(repo.bench, "suite", settings="keep_pools = true\nsilence = [{call = 'cu*'}]")
    assert sorted(changes(repo.bench.store)) == [
        ("not-checked", "a test that showed it ran, but with a rule that silences it"),
        ("not-checked", "a test that showed it ran, but with its pools kept"),
    ]


def test_a_test_that_stops_launching_the_kernel_fixes_nothing_without_coverage(repo):
    for steps in ([launch(ZOO), OVERRUN], [launch("another")]):
        repo.commit({"A.T": steps})
        swept = covered(repo.bench, "suite", coverage=False)
    assert not swept.run.coverage
    reason = "a test that showed it ran, but zoo::write_past_end was not launched and checked"
    assert changes(repo.bench.store) == [("not-checked", reason)]
    assert "but 1 earlier defect was not shown to be fixed" in repo.summary().splitlines()[0]


def test_a_force_push_to_a_test_that_stops_launching_the_kernel_fixes_nothing(repo):
    start = repo.commit()
    for steps in ([launch(ZOO), OVERRUN], [launch("another")]):
        repo.git("reset", "-q", "--hard", start)
        repo.commit({"A.T": steps})
        covered(repo.bench, "suite", coverage=False)
    assert repo.defects() == {"invalid-access": "open"}


def test_the_defect_of_a_renamed_test_is_fixed_without_coverage(repo):
    for cases in ({"A.Old": [launch(ZOO), OVERRUN]}, {"A.New": launch(ZOO)}):
        repo.commit(cases)
        covered(repo.bench, "suite", coverage=False)
    assert statuses(repo.bench.store) == ["fixed"]


def test_a_suite_records_its_launches_only_on_the_first_night_that_it_lacks_a_test(repo):
    recorded = []
    for cases in ({"A.Old": [launch(ZOO), OVERRUN]}, *[{"A.New": launch("another")}] * 2):
        repo.commit(cases)
        swept = covered(repo.bench, "suite", coverage=False)
        recorded.append("--dump-kernel-launches" in swept.first_log)
    assert (recorded, statuses(repo.bench.store)) == ([False, True, False], ["open"])


def test_a_leak_of_a_run_that_stored_no_result_is_not_fixed_without_leak_checks(tmp_path):
    writer = begin(tmp_path)
    writer.add([], [finding("t", "a", kind="leak", kernel=None, device_stack=[])])
    finish(writer)
    writer = begin(tmp_path)
    writer.add([result("t", sanitizer_args="--tool=memcheck --leak-check=no")], [])
    finish(writer)
    assert statuses(tmp_path) == ["open"]


@pytest.mark.parametrize(
    ("nights", "status"),
    [
        ([{"t": "clean"}, {"t": "skipped"}], "open"),
        ([{}, {"t": "skipped"}], "open"),
        ([{"t": "skipped"}, {"t": "skipped"}], "fixed"),
        ([{}, {"t": "skipped", "u": "a"}, {"t": "skipped"}], "fixed"),
    ],
)
def test_a_defect_of_no_single_test_is_not_fixed_while_a_suspect_skips(tmp_path, nights, status):
    first, *later = nights
    for tests in [first | {None: "a"}, *later]:
        night(tmp_path, {"u": "clean"} | tests)
    assert statuses(tmp_path) == [status]


def test_a_run_that_has_yet_to_publish_its_launches_fixes_no_defect_of_a_kernel(tmp_path):
    night(tmp_path, {"t": "a"})
    writer = begin(tmp_path)
    writer.add([result("t", gpu_name="H100")], [])
    assert statuses(tmp_path) == ["open"]
    finish(writer)
    assert statuses(tmp_path) == ["fixed"]


def test_the_defect_of_a_deleted_test_is_fixed_once_another_checks_its_kernel(repo):
    def status_after(cases, **flags):
        repo.commit(cases)
        covered(repo.bench, "suite", **flags)
        return statuses(repo.bench.store)

    status_after({"A.Old": [launch(ZOO), OVERRUN]})
    assert status_after({"A.New": launch("another")}) == ["open"]
    assert status_after({"A.New": launch(ZOO)}, sanitizer_args=["--padding=0"]) == ["open"]
    assert status_after({"A.New": launch(ZOO)}) == ["fixed"]


def test_a_closed_defect_shows_its_reason_and_fails_the_gate_when_it_is_seen_again(repo):
    store = repo.bench.store
    repo.commit(BAD)
    (found,) = sweep(repo.bench, "suite").findings
    repo.commit({"A.Other": CLEAN})
    repo.gate()
    command(store, "close", found.fingerprint[:8], "--reason", "It's gone")
    assert changes(store) == [("closed", "It's gone")]
    assert repo.bench.sql("SELECT status, closed_reason FROM defects") == [("closed", "It's gone")]
    assert "It's gone" in command(store, "show", found.fingerprint)[0]
    repo.commit(BAD)
    assert (repo.gate(), statuses(store)) == ((1, {KIND: "reopened"}), ["open"])


def test_checkpoints_neither_hide_nor_undo_a_closure(tmp_path):
    for tests in [{"t": "a"}, *[{"u": "clean"}] * 4]:
        night(tmp_path, tests)
    assert changes(tmp_path)[0][0] == "not-checked" and list((tmp_path / "cache").iterdir())
    command(tmp_path, "close", "a", "--reason", "first")
    night(tmp_path, {"u": "clean"})
    assert changes(tmp_path) == [("closed", "first")]
    for _ in range(3):
        night(tmp_path, {"u": "clean"})
    assert (changes(tmp_path), statuses(tmp_path)) == ([], ["closed"])
    night(tmp_path, {"t": "a"})
    command(tmp_path, "close", "a", "--reason", "second")
    assert (changes(tmp_path), statuses(tmp_path)) == ([("reopened", None)], ["closed"])


@pytest.mark.parametrize(
    ("fingerprint", "reason", "message"),
    [
        ("nothing", "why", "no fingerprint starts with 'nothing' in the store /"),
        ("", "why", "the fingerprint is empty"),
        ("a", " ", "--reason is empty"),
        ("b", "why", "is fixed already"),
    ],
)
def test_close_refuses_bad_input(tmp_path, fingerprint, reason, message):
    night(tmp_path, {"t": "a b"})
    night(tmp_path, {"t": "a"})
    assert message in command(tmp_path, "close", fingerprint, "--reason", reason, code=2)[1]
    assert not (tmp_path / "closures").exists()
