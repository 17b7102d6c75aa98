import dataclasses
import errno
import os
import subprocess
import sys

import duckdb
import pyarrow.parquet
import pytest

from cudasan_batch.queries import StoreError, connect
from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import AttemptRow, ResultRow
from cudasan_batch.queries.store.writer import RunWriter
from standins.bench import DATA
from standins.commands import command, rows
from standins.nights import begin, finish, night, result

VIEWS = ("runs", "results", "findings", "defects")


def counts(path):
    connection = connect(path)
    return [connection.sql(f"SELECT count(*) FROM {view}").fetchall()[0][0] for view in VIEWS]


def test_a_store_that_does_not_exist_is_empty_and_is_not_created(tmp_path):
    assert counts(tmp_path / "none") == [0, 0, 0, 0]
    assert not (tmp_path / "none").exists()


def test_the_files_are_plain_parquet_with_a_format_version(tmp_path):
    run = tmp_path / "runs" / night(tmp_path, {"t": "a"})
    assert sorted(path.name for path in run.glob("*.parquet")) == [
        "findings.parquet",
        "results.parquet",
        "runs.parquet",
    ]
    assert duckdb.sql(f"SELECT test, verdict FROM '{run}/results.parquet'").fetchall() == [
        ("t", "findings")
    ]
    assert pyarrow.parquet.read_schema(run / "runs.parquet").metadata[b"cudasan_format"] == b"1"


def test_a_query_whose_columns_are_not_its_records_fields_is_an_error(tmp_path):
    with pytest.raises(TypeError, match="flakey"):
        Reader(open_views(Store(tmp_path, print))).records(
            ResultRow, "SELECT * RENAME (flaky AS flakey) FROM results"
        )


def test_a_store_may_have_any_name(tmp_path):
    night(path := tmp_path / "it's [a]*" / "tool=x", {"t": "a"})
    assert connect(path).sql("SELECT tool FROM results").fetchall() == [("memcheck",)]


@pytest.mark.parametrize(("name", "untracked"), [(".cudasan", ""), ("results", "?? results/\n")])
def test_git_ignores_a_store_with_the_default_name(tmp_path, name, untracked):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    night(tmp_path / name, {"t": "a"})
    assert subprocess.check_output(["git", "status", "-s"], cwd=tmp_path, text=True) == untracked


def test_the_format_1_store_opens_whole():
    assert counts(DATA / "store-format-1") == [2, 28, 6, 6]
    statuses = connect(DATA / "store-format-1").sql("SELECT status FROM runs ORDER BY run_id")
    assert statuses.fetchall() == [("finished",), ("interrupted",)]


def test_a_newer_format_is_refused_for_reading_and_writing(tmp_path):
    (tmp_path / "format").write_text("2\n")
    for attempt in (lambda: connect(tmp_path), lambda: night(tmp_path, {})):
        with pytest.raises(StoreError, match="format 2, which is newer"):
            attempt()


@pytest.mark.parametrize(
    "name", ["runs.parquet", "results.parquet", "findings.parquet", "manifest.json"]
)
@pytest.mark.parametrize("damage", ["cut", "zeroed", "gone"])
def test_a_damaged_file_is_named_and_other_runs_answer(tmp_path, name, damage):
    good, bad = night(tmp_path, {"t": "a"}), night(tmp_path, {"t": "a"})
    file = tmp_path / "runs" / bad / name
    data = file.read_bytes()
    file.unlink()
    if damage != "gone":
        file.write_bytes(data[:50] if damage == "cut" else bytes(len(data) - 8) + data[-8:])
    store = Store(tmp_path, (warnings := []).append)
    assert [row.run_id for row in Reader(open_views(store)).records(ResultRow, "FROM results")] == [
        good
    ]
    assert len(warnings) == 1
    assert str(file) in warnings[0]
    with pytest.raises(StoreError, match="cannot be read"):
        store.run("latest")


def test_a_store_whose_runs_cannot_be_listed_is_not_empty(tmp_path):
    (tmp_path / "runs").touch()  # Permissions would not stop root.
    with pytest.raises(StoreError, match="cannot list the runs"):
        connect(tmp_path)


def test_another_users_private_run_is_named_and_other_runs_answer(tmp_path, monkeypatch):
    good, private = night(tmp_path, {"t": "a"}), night(tmp_path, {"t": "a"})
    (tmp_path / "runs" / private / "manifest.json").unlink()
    stat = os.stat

    def refusing(path, **options):
        if f"{private}/" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refusing)
    store = Store(tmp_path, (warnings := []).append)
    assert [run.run_id for run in store.runs] == [good]
    assert f"run {private} is left out" in warnings[0]


def test_a_live_run_is_told_from_a_dead_one_and_a_torn_entry_costs_only_itself(tmp_path):
    def state():
        return (
            connect(tmp_path)
            .sql("SELECT status, (SELECT list(test) FROM results) FROM runs")
            .fetchall()[0]
        )

    writer = begin(tmp_path)
    writer.add([result("one")], [])
    assert state() == ("running", ["one"])
    with pytest.raises(StoreError, match="still running"):
        RunWriter.reopen(writer.directory)
    writer.add([result("torn")], [])
    writer.close()
    os.truncate(journal := writer.directory / "journal", journal.stat().st_size - 3)
    assert state() == ("interrupted", ["one"])
    writer = RunWriter.reopen(writer.directory)
    writer.add([result("two")], [])
    finish(writer)
    assert state() == ("finished", ["one", "two"])


def test_a_disk_that_fills_while_publishing_loses_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "full")

    writer = begin(tmp_path)
    writer.add([result("one")], [])
    monkeypatch.setattr(pyarrow.parquet.ParquetWriter, "write_table", full)
    with pytest.raises(WriteError, match="No space left on device"):
        finish(writer)
    assert counts(tmp_path)[:2] == [1, 1]
    assert sorted(path.name for path in writer.directory.iterdir()) == ["journal", "logs"]


#: Publishes the run in copies of a store, and is killed one step later in each. It forks, since
#: the imports take much longer than the work.
DIES_AT_EACH_STEP = """
import dataclasses, itertools, os, pathlib, shutil, signal, sys
import duckdb, pyarrow.parquet
from cudasan_batch.queries.store.writer import RunWriter
original, run_id = sys.argv[1:]
def publish(store, fatal_step):
    writer, steps = RunWriter.reopen(store / "runs" / run_id), itertools.count()
    def dying(call):
        def step(*arguments, **options):
            if next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)
        return step
    os.fsync, os.replace, os.unlink = map(dying, (os.fsync, os.replace, os.unlink))
    writer.publish(dataclasses.replace(writer.run, status="finished", exit_code=1))
for step in itertools.count():
    store = shutil.copytree(original, pathlib.Path(str(step)).absolute())
    if os.fork() == 0:
        publish(store, step)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status != -signal.SIGKILL:
        sys.exit(status)
"""


def status_and_rows(path, run_id):
    store = Store(path, pytest.fail)
    assert store.has_run(run_id)
    reader = store.only([run_id], ["results", "findings"])
    tables = [reader.rows(f"FROM {view} ORDER BY ALL") for view in ("results", "findings")]
    return store.catalog.rows[run_id]["status"], tables


def test_a_writer_killed_at_any_step_of_publishing_leaves_every_row_exactly_once(tmp_path):
    original = DATA / "store-format-1"
    dead = max(path.name for path in original.glob("runs/*"))
    _, rows = status_and_rows(original, dead)
    assert all(rows)
    program = [sys.executable, "-c", DIES_AT_EACH_STEP, original, dead]
    subprocess.run(program, cwd=tmp_path, check=True)
    stores = list(tmp_path.iterdir())
    assert len(stores) > 12
    for store in stores:
        status, left = status_and_rows(store, dead)
        assert left == rows
        if status != "finished":
            writer = RunWriter.reopen(store / "runs" / dead)
            writer.withdraw()
            finish(writer)
            assert status_and_rows(store, dead) == ("finished", rows)


def test_readers_see_only_their_own_runs_and_leave_no_database_behind(tmp_path):
    runs = [night(tmp_path, {name: "clean"}) for name in ("one", "two")]
    store = Store(tmp_path, print)
    first, second = (store.only([run]) for run in runs)
    assert [each.values("SELECT test FROM results") for each in (first, second)] == [
        ["one"],
        ["two"],
    ]
    (name,), databases = first.values("SELECT current_database()"), "SHOW DATABASES"
    assert name in second.values(databases)
    del first
    assert name not in second.values(databases)


def test_without_flock_a_store_is_read_and_a_new_run_is_refused(tmp_path, monkeypatch):
    night(tmp_path, {"t": "a"})
    begin(tmp_path).close()

    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    assert [run["status"] for run in rows(tmp_path, "runs")] == ["running", "finished"]
    command(tmp_path, "prune", "--keep", 0, "--runs", "--yes")
    assert [run["status"] for run in rows(tmp_path, "runs")] == ["running"]
    log = DATA / "recordings" / "2025.3" / "memcheck.clean.log"
    assert "has no working flock" in command(tmp_path, "import", log, code=2)[1]
    assert len(list((tmp_path / "runs").iterdir())) == 1


@pytest.mark.parametrize("sandbox", [False, True])
def test_attempts_has_a_row_for_each_try(tmp_path, sandbox):
    tries = [
        AttemptRow(outcome="crashed", message="a signal"),
        AttemptRow(outcome="passed", alone=True, conditions=["pools-kept"]),
    ]
    writer = begin(tmp_path)
    tried = [result("twice", tries=tries), result("once", "timeout"), result("faults", "a!")]
    writer.add([*tried, result("never", outcome="not-run"), result("none", tries=[])], [])
    finish(writer)
    attempts = open_views(Store(tmp_path, pytest.fail), sandbox=sandbox).table("attempts")
    assert attempts.columns[6:] == [field.name for field in dataclasses.fields(AttemptRow)]
    columns = "test, number, outcome, message, unchecked_reason, fault, alone, conditions"
    assert attempts.select(columns).order("test, number").fetchall() == [
        ("faults", 1, "passed", None, None, "a!", False, []),
        ("once", 1, "timeout", None, "timeout", None, False, []),
        ("twice", 1, "crashed", "a signal", None, None, False, []),
        ("twice", 2, "passed", None, None, None, True, ["pools-kept"]),
    ]
