"""A store gains columns, nested fields and tables, and the runs from before them still open."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import cudasan_batch
from cudasan_batch.queries import connect
from cudasan_batch.queries.read.saved_queries import saved_queries
from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store.layout import TABLES
from cudasan_batch.queries.store.reader import Store
from standins.bench import DATA
from standins.commands import command, rows
from standins.marks import slow
from standins.nights import begin, finish, night, result

OLD = DATA / "store-format-1"


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(OLD, tmp_path / "store")


def both_connections(store):
    return connect(store), open_views(Store(store, pytest.fail), sandbox=True)


@pytest.fixture(scope="module")
def old_connections():
    return both_connections(OLD)


def test_old_runs_show_derived_values(old_connections):
    for connection in old_connections:
        found = connection.sql(
            "SELECT verdict, outcome, reason, checked, ended_early, faulted, flaky FROM results"
        ).fetchall()
        for verdict, outcome, reason, *derived in found:
            fault = (reason or "").startswith("a device fault ended")
            assert derived == [verdict != "unchecked", outcome == "failed", fault, False]
        assert {row[5] for row in found} == {True, False}


def test_the_first_columns_keep_their_order_and_types(old_connections):
    for connection in old_connections:
        for table in ("runs", "results", "findings"):
            (file,) = OLD.glob(f"runs/*/{table}.parquet")
            then, now = duckdb.read_parquet(str(file)), connection.table(table)
            assert now.columns[: len(then.columns)] == then.columns
            for old, new in zip(then.types, now.types, strict=False):
                assert str(new).startswith(str(old).removesuffix(")[]"))


@pytest.mark.parametrize(("year", "published"), [(2020, True), slow(2090, False)])
def test_old_and_new_runs_mix_in_either_order(tmp_path, year, published):
    store = tmp_path / "store"
    tuning = {"suite": "s", "tool": "t", "gpu_name": "g", "procs": [2], "speedup": []}
    writer = begin(store, f"{year}-01-01", failing=["f"], tuning=[{**tuning, "memory_limit": 3}])
    writer.add([result("new", "a", flaky=True, checked=False)], [])
    finish(writer) if published else writer.close()
    shutil.copytree(OLD, store, dirs_exist_ok=True)  # Afterwards, or the new id would sort last.
    for connection in both_connections(store):
        for saved in saved_queries([]).values():
            connection.execute(saved.sql, saved.defaults).fetchall()
        assert connection.sql("SELECT test, checked FROM results WHERE flaky").fetchall() == [
            ("new", False)
        ]
        assert connection.sql("SELECT count(checked) FROM results").fetchall() == [(29,)]
        new = "SELECT failing, tuning[1].memory_limit FROM runs WHERE tuning[1].suite = 's'"
        assert connection.sql(new).fetchall() == [(["f"], 3)]
    runs = rows(store, "runs")
    assert len(runs) == 3
    assert runs[0 if year == 2090 else -1]["run_id"] == writer.run.run_id
    reports = [f"--{kind}={tmp_path / kind}" for kind in ("html", "junit", "sarif", "markdown")]
    for run in runs:
        assert run["run_id"] in command(store, "summary", run["run_id"])[0]
        command(store, "diff", "history", run["run_id"])
        command(store, "report", run["run_id"], *reports)
    (defect,) = rows(store, "sql", "FROM defects LIMIT 1")
    assert defect["kind"] in command(store, "show", defect["fingerprint"])[0]


NEW_TABLE = """
@dataclass
class ProbeRow:
    run_id: str
    at: datetime

ROW_TYPES["probes"] = ProbeRow
"""
LATER_RELEASE = """
import dataclasses, json, pathlib, sys
from cudasan_batch.queries import connect
from cudasan_batch.queries.store import records as r
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store.writer import RunWriter, utc_now

store = pathlib.Path(sys.argv[1])
for year, published in [(2020, True), (2090, True), (2091, False)]:
    writer = RunWriter.create(store, r.RunRow(started_at=utc_now().replace(year, 1, 1)))
    place = dict(tool="memcheck", suite="s", test="t")
    result = r.ResultRow(**place, outcome="passed", verdict="findings", complete=True, watts=7)
    finding = r.FindingRow(
        **place, fingerprint="f", fingerprint_version=1, kind="race", severity="error", message="m",
        attribution="stream", device_stack=[r.Frame(offset=5)],
    )
    writer.add([result], [finding])
    writer.add_rows({"probes": [r.ProbeRow("", utc_now())]})
    if published:
        writer.publish(dataclasses.replace(writer.run, status="finished"))
sql = '''SELECT count(*), sum(watts), (SELECT sum(device_stack[1].offset) FROM findings),
                (SELECT count("at") FROM probes) FROM results'''
opened = Store(store, sys.exit)
connections = connect(store), open_views(opened, sandbox=True)
print(json.dumps([each.sql(sql).fetchall()[0] for each in connections]))
"""


def test_a_release_that_adds_a_column_a_field_and_a_table_shares_a_store_with_this_one(
    store, tmp_path
):
    package = shutil.copytree(Path(cudasan_batch.__file__).parent, tmp_path / "later/cudasan_batch")
    for file, before, added in [
        ("queries/store/records.py", "faulted: bool", "watts"),
        ("workers/model/finding.py", "module: str", "offset"),
    ]:
        source = (package / file).read_text()
        source = source.replace(f"    {before}", f"    {added}: int | None = None\n    {before}")
        (package / file).write_text(source)
    with open(package / "queries/store/records.py", "a") as records:
        records.write(NEW_TABLE)
    night(store, {"t": "a"})
    output = subprocess.check_output(
        [sys.executable, "-c", LATER_RELEASE, store],
        env={**os.environ, "PYTHONPATH": str(package.parent)},
        cwd=tmp_path,
    )
    assert json.loads(output) == [[32, 21, 15, 3]] * 2
    assert (store / "format").read_text() == "1\n"
    output, errors = command(store, "sql", "SELECT count(*) FROM results")
    assert output.split()[-1] == "32"
    for name in ("results.watts", "findings.device_stack.offset", "probes.at"):
        assert name in errors


@pytest.mark.parametrize("table", TABLES[:3])
def test_a_manifest_that_lacks_one_of_the_first_tables_is_damage(tmp_path, table):
    path = tmp_path / "runs" / (run := night(tmp_path, {"t": "a"})) / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["files"][f"{table}.parquet"]
    path.write_text(json.dumps(manifest))
    assert list(Store(tmp_path, print).damaged) == [run]
