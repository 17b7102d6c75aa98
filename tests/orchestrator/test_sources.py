"""The source that reports quote is what the run checked, or comes with a notice."""

import os
import subprocess
from datetime import UTC, datetime

import pytest

from cudasan_batch.orchestrator.reports.sources import source_of
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.finding import Frame

BEFORE, START, DURING, END, AFTER = (datetime(2026, 3, 2, hour) for hour in range(5))


@pytest.fixture(scope="module")
def commit(tmp_path_factory):
    root = tmp_path_factory.mktemp("repo")
    (root / "a.cu").write_bytes(b"\xef\xbb\xbfcommitted\r\n")
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *arguments], check=True)
    return root, subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def quoted(root, name, written=BEFORE, **run):
    (root / name).write_text("on disk\n")
    os.utime(root / name, (written.replace(tzinfo=UTC).timestamp(),) * 2)
    run = RunRow(started_at=START, finished_at=END, root=str(root), **run)
    excerpt = source_of(Frame(file=f"{run.root}/{name}", line=1), run)
    return "".join(text for _, text in excerpt.lines), excerpt.notice or ""


@pytest.mark.parametrize(
    ("name", "dirty", "written", "text", "notice"),
    [
        ("a.cu", False, BEFORE, "committed", ""),
        ("a.cu", False, AFTER, "committed", ""),
        ("a.cu", True, BEFORE, "on disk", ""),
        ("a.cu", True, AFTER, "committed", "also had uncommitted changes"),
        ("generated.cu", False, BEFORE, "on disk", ""),
        ("generated.cu", False, DURING, "on disk", "written during the run"),
        ("generated.cu", False, AFTER, "", "changed since the run"),
        ("id_rsa", False, BEFORE, "", ""),
    ],
)
def test_which_version_is_quoted(commit, name, dirty, written, text, notice):
    root, id = commit
    lines, said = quoted(root, name, written, git_commit=id, git_dirty=dirty)
    assert (lines, notice in said, bool(said)) == (text, True, bool(notice))


def test_a_run_of_another_machine_is_quoted_from_the_current_checkout(commit, monkeypatch):
    root, id = commit
    monkeypatch.chdir(root)
    run = RunRow(started_at=START, root="/runner/work", git_commit=id, git_dirty=False)
    assert source_of(Frame(file="/runner/work/a.cu", line=1), run).lines == [(1, "committed")]


@pytest.mark.parametrize("id", ["0" * 40, "--help"])
def test_a_commit_that_is_not_here_leaves_an_edited_file_out(commit, id):
    lines, said = quoted(commit[0], "a.cu", AFTER, git_commit=id, git_dirty=False)
    assert (lines, "changed since the run" in said) == ("", True)
