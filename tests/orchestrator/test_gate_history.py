"""What makes a defect known, and what closes it."""

import shutil

import pytest

from cudasan_batch.orchestrator import events
from standins.bench import CLEAN
from standins.commands import rows
from standins.in_process import sweep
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
