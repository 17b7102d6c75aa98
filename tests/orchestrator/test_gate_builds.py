"""A verdict is of one build, and a store keeps what the gate needs, where the gate looks for it."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.cli.app import run_command
from cudasan_batch.orchestrator.runs.builds import LoadedBuild
from cudasan_batch.queries import connect
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.files import Bucket, Directory
from cudasan_batch.queries.store.location import default_store
from cudasan_batch.workers.suites.files import LoadedFile, Project, file_state
from cudasan_batch.workers.suites.own_code import is_own_code, jit_caches
from standins.bench import CLEAN, OVERRUN
from standins.commands import command, command_on, rows
from standins.in_process import standing_in, sweep
from standins.launches import launch
from standins.mixed_suite import library
from standins.nights import night
from standins.one_node import OneNode
from standins.repository import Repository

ONE_BY_ONE = ["--isolate", "--procs-per-gpu", 1, "--gpus", 1]
#: Python without our hook stands for a C++ program that calls dlopen.
LOADS_PLUGIN = (
    f"sh {sys.executable} -I -S -c"
    " \"import ctypes, time; ctypes.CDLL('./plugin.so'); time.sleep(0.7)\""
)


def python_step(code):
    return f'sh PYTHONDONTWRITEBYTECODE=1 {sys.executable} -c "{code}"'


def unchecked(bench):
    return dict(bench.latest("test, reason", "(FROM results WHERE verdict = 'unchecked')"))


def test_a_plugin_that_is_rebuilt_during_a_sweep_is_noticed(bench):
    library(bench.path / "plugin.so")
    library(bench.path / "later.so", answer=41)
    rebuilds = "sh mv later.so plugin.so"
    bench.gtest({"A.Before": [CLEAN, LOADS_PLUGIN], "A.After": [CLEAN, rebuilds, LOADS_PLUGIN]})
    command_on(bench, "submit", "suite", *ONE_BY_ONE, code=3)
    assert unchecked(bench) == {"A.After": f"{bench.path}/plugin.so changed during the sweep"}


def test_a_module_may_not_change_but_a_generated_one_may(bench):
    bench.write("kernels.py", "BLOCK = 1\n")

    def generates(value):
        return [CLEAN, f"sh echo x={value} >made.py", python_step("import kernels, made")]

    edits = [CLEAN, python_step("import kernels"), "sh echo BLOCK=2 >kernels.py"]
    bench.gtest({"A.One": generates(1), "A.Two": generates(22), "A.Edits": edits})
    command_on(bench, "submit", "suite", *ONE_BY_ONE, code=3)
    assert unchecked(bench) == {"A.Edits": f"{bench.path}/kernels.py changed during the sweep"}


def test_a_run_is_not_resumed_with_another_extension_or_conftest(bench):
    library(bench.path / "extension.so")
    conftest = "import ctypes\nctypes.CDLL('./extension.so')\n"
    bench.write("conftest.py", conftest)
    test = f"import os\ndef test_a(): os.write(int(os.environ['STANDIN_FD']), b'{CLEAN}\\n')\n"
    bench.write("test_a.py", test)
    bench.script("waits", f"echo {CLEAN}; [ -e go ] || sleep 600")

    def first_is_decided(event):
        return isinstance(event, events.TestsDecided) and "test_a" in event.work.suite

    assert sweep(bench, "test_a.py", "./waits", until=first_is_decided, procs_per_gpu=2).code == 130
    bench.write("go", "")
    library(bench.path / "extension.so", answer=41)
    bench.write("conftest.py", f"{conftest}BLOCK = 2\n")
    errors = command_on(bench, "resume", code=2)[1]
    assert f"began: {bench.path}/conftest.py, {bench.path}/extension.so" in errors
    library(bench.path / "extension.so")
    bench.write("conftest.py", conftest)
    command_on(bench, "resume")


def test_a_node_that_runs_copies_names_the_submitters_module(bench):
    node = OneNode(bench)
    module = node.project.write("kernels.py", "BLOCK = 1\n")
    imports = [CLEAN, python_step("import kernels")]
    node.project.gtest({"A.One": imports, "A.Edits": [*imports, "sh echo BLOCK=2 >kernels.py"]})
    swept = node.sweep("[[suite]]\npath = 'suite'\ndata = ['*.tests', '*.py']", isolate=True)
    assert (swept.code, swept.verdicts["A.One"]) == (3, ("passed", "clean"))
    assert f"{module} has other content there" in swept.run.problems[0]


def as_loaded(path):
    state = file_state(str(path))
    return LoadedFile(str(path), state.signature, state)


def test_a_rebuild_is_noticed_by_a_process_that_loads_only_new_files(bench):
    first, second = bench.write("first.so", "old"), bench.path / "second.so"
    build = LoadedBuild({})
    assert build.add([as_loaded(first)]) is None
    time.sleep(0.02)  # A file's times come from a coarse clock.
    second.write_text("generated")
    assert build.add([as_loaded(second)]) is None
    first.write_text("rebuilt")
    assert build.add([as_loaded(second)]) == str(first)


def test_a_rebuild_is_noticed_during_the_first_process_that_loads_a_file(bench):
    path = bench.write("extension.so", "old")
    build = LoadedBuild({})
    signature = file_state(str(path)).signature
    path.write_text("rebuilt")
    assert build.add([LoadedFile(str(path), signature, file_state(str(path)))]) == str(path)
    assert build.add([as_loaded(path)]) == str(path)


@pytest.mark.parametrize(
    ("name", "is_own"),
    [
        ("project/build/plugin.so", True),
        ("elsewhere/plugin.so", False),
        ("project/build/torch_extensions/jit.so", False),
        ("project/jit/kernel.so", False),
        ("project/env/site-packages/ours/_C.so", True),
        ("project/env/site-packages/theirs/_C.so", False),
        ("project/env/site-packages/torch/_C.so", False),
    ],
)
def test_which_files_are_of_the_projects_build(bench, name, is_own):
    root = bench.path / "project"
    for package, origin in {"ours": root, "theirs": bench.path / "elsewhere"}.items():
        about = f"project/env/site-packages/{package}-1.dist-info"
        bench.write(f"{about}/direct_url.json", json.dumps({"url": origin.as_uri()}))
        bench.write(f"{about}/RECORD", f"{package}/_C.so,sha256=x,1\n")
    caches = jit_caches(str(root), {"TRITON_CACHE_DIR": "jit"})
    assert is_own_code(str(bench.path / name), Project.at(str(root)), caches) is is_own


def test_a_defect_stays_open_until_its_test_launches_the_kernel_cleanly(bench):
    (bench.state / "2026.4").touch()
    other = {"A.Other": launch("other")}
    repo = Repository(bench)
    repo.commit({"A.Faulty": [launch("faulty"), f"{OVERRUN}:faulty"], **other})
    command_on(bench, "submit", "suite", code=1)
    assert bench.latest("test", "launch_lists") == []
    repo.commit({"A.Faulty": launch("other"), **other})
    command_on(bench, "submit", "suite")
    assert bench.latest("test", "launch_lists") == [("A.Faulty",)]
    (change,) = rows(bench.store, "diff")
    assert change["status"] == "not-checked"
    assert "faulty was not launched" in change["reason"]
    assert bench.sql("SELECT status FROM defects") == [("open",)]

    repo.commit({"A.Faulty": launch("faulty"), **other})
    command_on(bench, "submit", "suite")
    assert [change["status"] for change in rows(bench.store, "diff")] == ["fixed"]
    assert bench.sql("SELECT status FROM defects") == [("fixed",)]


def test_prune_keeps_runs_of_each_history_and_what_the_gate_compares_with(tmp_path):
    def run(tests, branch="main", **row):
        return night(tmp_path, tests, git_branch=branch, on_main=branch == "main", **row)

    run({"t": "clean", "rare": "clean"})
    last_sighting = run({"t": "clean", "rare": "a"})
    run({"t": "clean", "rare": "skipped"})
    last_full = run({"t": "clean", "rare": "skipped"})
    other_label = run({"t": "clean"}, label="weekly")
    run({"t": "clean"}, filter="t")
    latest = [run({"t": "clean"}, filter="t") for _ in range(2)]
    requests = [run({"t": "clean"}, branch=f"change-{number}") for number in range(3)]
    before = rows(tmp_path, "sql", "SELECT fingerprint, status FROM defects")
    command(tmp_path, "prune", "--runs", "--keep", 2, "--yes")
    left = {row["run_id"] for row in rows(tmp_path, "runs")}
    assert left == {last_sighting, last_full, other_label, *latest, *requests[1:]}
    assert rows(tmp_path, "sql", "SELECT fingerprint, status FROM defects") == before


@contextlib.contextmanager
def bucket_in(directory):
    """Within this context, every bucket is this directory."""
    files = Directory(directory)
    methods = {name: getattr(files, name) for name in ("read", "write", "names", "remove")}
    with patch.multiple(Bucket, check_exists=lambda _: None, **methods):
        yield


def test_a_bare_upload_repeats_failed_uploads_and_sends_no_other_run(bench):
    url, bucket = "s3://results/nightly", bench.path / "bucket"
    bench.env["XDG_CACHE_HOME"] = str(bench.path / "cache")
    bench.store = url
    bench.script("check", f"echo {CLEAN}")

    def uploaded():
        return {path.parent.name for path in bucket.glob("runs/*/manifest.json")}

    with bucket_in(bucket):
        assert "does not exist" in command_on(bench, "runs", code=2)[1]
        Directory(bucket).write("format", b"1\n")
        command_on(bench, "submit", "./check", "--no-upload")
        with patch.object(Bucket, "write", side_effect=WriteError("the service is down")):
            command_on(bench, "submit", "./check", code=3)
        with standing_in(bench):
            failed, private = (row["run_id"] for row in rows(url, "runs"))
        assert f"Run {private} is left out" in command_on(bench, "upload")[1]
        assert uploaded() == {failed}
        command_on(bench, "upload", private)
        assert uploaded() == {failed, private}


def test_a_subdirectory_uses_the_store_beside_the_settings(bench, capsys):
    below = bench.script("below/check", f"echo {CLEAN}").parent
    first = sweep(bench, "./check", settings="", cwd=str(below)).run
    with contextlib.chdir(below), standing_in(bench):
        assert run_command(["runs"]) == 0
        assert first.run_id in capsys.readouterr().out
        assert connect().sql("SELECT run_id FROM runs").fetchall() == [(first.run_id,)]
        assert os.listdir() == ["check"]
        assert run_command(["runs", "--store", ".cudasan"]) == 2

        own = night(Path(".cudasan"), {"t": "clean"})
        assert run_command(["runs"]) == 0
        output, errors = capsys.readouterr()
        assert own in output and f"not the project's {bench.store}" in errors


@pytest.mark.parametrize(
    ("files", "directory"),
    [
        ({"pyproject.toml": "[tool.cudasan]"}, "."),
        ({"pyproject.toml": "[tool.other]"}, "a/b"),
        ({"cudasan.toml": "", "a/cudasan.toml": ""}, "a"),
        ({"cudasan.toml": "", "a/.git": ""}, "a/b"),
        ({".git": "", ".cudasan/format": "1"}, "."),
        ({".cudasan/format": "1"}, "a/b"),
    ],
)
def test_where_the_default_store_is(bench, files, directory):
    for name, text in files.items():
        bench.write(name, text)
    assert default_store(bench.path / "a/b") == bench.path / directory / ".cudasan"


@pytest.mark.parametrize("words", [["runs"], ["sql", "FROM runs"], ["query", "trend"]])
def test_a_store_that_does_not_exist_is_an_error_and_is_not_created(tmp_path, words):
    output, errors = command(tmp_path / "mistyped", *words, code=2)
    assert (output, list(tmp_path.iterdir())) == ("", [])
    assert f"the store {tmp_path}/mistyped does not exist" in errors
