"""The runs of ec39dc2 and 6108659 read as if today's release had written them."""

import hashlib
import json
import shutil
from datetime import datetime

import pytest

from cudasan_batch.queries import connect
from cudasan_batch.queries.history.changes import defect_rows
from cudasan_batch.queries.read import bisections
from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store import old_runs
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow, ResultRow, RunRow
from cudasan_batch.queries.store.writer import RunWriter
from cudasan_batch.workers.model.note import NoteKind
from standins.bench import DATA
from standins.commands import command

SECOND = DATA / "release-6108659"
#: The runs, results and findings of each store, as the release that wrote it counts them.
STORES = {
    "store-format-1": (2, 28, 6),
    "upgrade-format-1": (1, 16, 6),
    "interrupted-format-1/stopped": (1, 4, 1),
    "interrupted-format-1/killed": (1, 2, 1),
    "release-6108659/finished": (2, 28, 8),
    "release-6108659/stopped": (1, 10, 2),
    "release-6108659/killed": (1, 2, 2),
    "release-6108659/on-first-release": (1, 16, 7),
}


def everything(path, table, row_type):
    store = Store(path, pytest.fail)
    return store.only(store.catalog.runs).records(row_type, f"FROM {table}")


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", STORES)
def test_an_old_store_opens_whole_and_is_not_changed(name):
    before = contents(DATA / name)
    counts = """SELECT (SELECT count(remarks) FROM runs),
                       (SELECT count(conclusive AND fails_run) FROM results),
                       (SELECT count(subtype) FROM findings WHERE fingerprint_version > 1)"""
    sandbox = open_views(Store(DATA / name, pytest.fail), sandbox=True)
    for connection in (connect(DATA / name), sandbox):
        assert connection.sql(counts).fetchall() == [STORES[name]]
        unparsed = "FROM findings WHERE command IS NOT NULL AND invocation IS NULL"
        assert connection.sql(unparsed).fetchall() == []
    assert contents(DATA / name) == before


def test_the_first_releases_findings_get_the_fingerprints_that_the_second_computed():
    sql = "SELECT test, fingerprint, fingerprint_v1, function, file, line FROM findings"
    first = set(connect(DATA / "upgrade-format-1").sql(sql).fetchall())
    (file,) = SECOND.glob("on-first-release/runs/*/findings.parquet")
    second = set(connect(SECOND).read_parquet(str(file)).query("findings", sql).fetchall())
    assert first < second
    assert [test for test, *_ in second - first] == ["A.Launches"]


def test_an_old_finding_has_all_of_its_record():
    found = {row.test: row for row in everything(SECOND / "finished", "findings", FindingRow)}
    race, call = found["A.Races"], found["A.CallsBadly"]
    assert (race.subtype, [frame.line for frame in race.other_access]) == ("write read", [56])
    assert (call.subtype, call.api_call.error) == ("cudaFree 1", "cudaErrorInvalidValue")
    assert found["A.Overruns"].subtype == "global write"
    invocation = found["check_pool.py::test_reads_badly"].invocation
    assert (invocation.needs_hook, invocation.test_file) == (True, "/project/check_pool.py")
    assert [(each.name, each.is_switch) for each in invocation.variables] == [
        ("CUDASAN_NO_CUPY_POOL", True)
    ]


def as_the_first_release_stored(row):
    """Return the row of a journal in which the columns that ec39dc2 lacked are missing."""
    lacking = ("subtype", "other_access", "api_call", "invocation", "fingerprint_v1")
    old = {name: value for name, value in row.items() if name not in lacking}
    name = hashlib.sha256(row["fingerprint"].encode()).hexdigest()[:16]
    return old | {"fingerprint": name, "fingerprint_version": 1}


def converted(table, stored):
    entries = old_runs.todays_entries([{table: stored}], provisional=False)
    return [row for entry in entries for row in entry.get(table, [])]


@pytest.mark.parametrize("suffix", ["log", "xml"])
def test_todays_record_and_fingerprint_follow_from_what_was_stored(tmp_path, suffix):
    logs = sorted((DATA / "recordings/2025.3").glob(f"*.{suffix}"))
    command(tmp_path, "import", *logs, code=1)
    today = connect(tmp_path).sql("FROM findings").to_arrow_table().to_pylist()
    assert {"race", "api-error", "leak", "barrier"} <= {row["kind"] for row in today}

    def identities(findings):
        names = ("test_key", "fingerprint", "line", "subtype", "other_access", "api_call")
        return sorted(repr([row[name] for name in names]) for row in findings)

    stored = [as_the_first_release_stored(row) for row in today]
    assert identities(converted("findings", stored)) == identities(today)


def test_a_race_whose_text_was_cut_short_keeps_its_fingerprint():
    sql = "FROM findings WHERE kind = 'race'"
    (race,) = connect(SECOND / "finished").sql(sql).to_arrow_table().to_pylist()
    (cut,) = converted("findings", [as_the_first_release_stored(race) | {"raw": race["raw"][:50]}])
    assert (cut["fingerprint"], cut["other_access"][0]["line"]) == (race["fingerprint"], 56)


FAULT = "a device fault ended the checks: Invalid __global__ write"


@pytest.mark.parametrize(
    ("outcome", "verdict", "complete", "reason", "derived"),
    [
        ("passed", "clean", True, None, {"checked", "conclusive"}),
        ("passed", "findings", False, FAULT, {"checked", "faulted"}),
        ("failed", "findings", False, FAULT, {"checked", "faulted", "ended_early"}),
        # A finding that is no fault, such as a race, does not explain a failure.
        ("failed", "findings", True, None, {"checked", "ended_early", "fails_run"}),
        ("skipped", "skipped", True, "no reason", {"checked"}),
        ("timeout", "unchecked", False, "it timed out", set()),
    ],
)
def test_the_conclusions_about_a_result_of_the_first_release(
    outcome, verdict, complete, reason, derived
):
    stored = {"run_id": "r", "test_key": 1, "outcome": outcome, "verdict": verdict}
    (row,) = converted("results", [stored | {"complete": complete, "reason": reason}])
    columns = ("checked", "faulted", "flaky", "ended_early", "conclusive", "fails_run")
    assert {name: row[name] for name in columns} == {name: name in derived for name in columns}


def with_exit_code(tmp_path, source, code):
    """Copy a store, and give its first run another exit code."""
    store = shutil.copytree(DATA / source, tmp_path / "store")
    path = min(store.glob("runs/*/manifest.json"))
    manifest = json.loads(path.read_text())
    manifest["run"]["exit_code"] = code
    path.write_text(json.dumps(manifest))
    return store, path.parent.name


@pytest.mark.parametrize(("code", "failing"), [(0, []), (1, ["A.Fails", "A.Fails"])])
def test_an_old_run_that_passed_has_no_test_that_fails_it(tmp_path, code, failing):
    store, run_id = with_exit_code(tmp_path, "release-6108659/finished", code)
    results = everything(store, "results", ResultRow)
    assert [row.test for row in results if row.run_id == run_id and row.fails_run] == failing


@pytest.mark.parametrize(("code", "fails"), [(0, False), (1, True), (3, False), (130, True)])
def test_the_first_releases_exit_code_tells_which_defects_failed_its_gate(tmp_path, code, fails):
    store, run_id = with_exit_code(tmp_path, "upgrade-format-1", code)
    findings = everything(store, "findings", FindingRow)
    defects = {row.fingerprint for row in findings if row.test and not row.suppressed_by}
    assert len(defects) == 4
    assert Store(store, pytest.fail).run(run_id).failing == (sorted(defects) if fails else [])


def test_old_notes_keep_their_sentences_and_get_the_kinds_that_code_acts_on():
    run = Store(SECOND / "finished", pytest.fail).run("latest")
    unreadable = "The kernels in a.so, b.so and others are known only once launched: no cuobjdump."
    stored = {"started_at": "2026-01-01", "problems": ["no GPU"], "notes": [unreadable, "Hello."]}
    other = from_plain(RunRow, old_runs.todays_run(stored))
    for each in (run, other):
        assert [note.sentence for note in each.remarks] == [*each.problems, *each.notes]
    assert [note.kind for note in [*run.remarks, *other.remarks]] == [
        NoteKind.MISSING_SUITES,
        NoteKind.UNUSED_OVERRIDE,
        NoteKind.UNUSED_EXPECTATION,
        NoteKind.OLD_PROBLEM,
        NoteKind.UNREADABLE_KERNELS,
        NoteKind.OLD_NOTE,
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "cd '/a b' && cs --tool=memcheck ./t --x",
            {"directory": "/a b", "arguments": ["./t", "--x"]},
        ),
        (
            "cd /a && env -u MODE cs --tool=memcheck ctest -V",
            {"unset": ["MODE"], "sanitizer": "cs"},
        ),
        ("cd /a && cs --a ./t  # CTest also provides 'A B'", {"left_to_ctest": ["A", "B"]}),
        ("cd /a/b && cs --a python -m pytest '../t.py::f[a::b]'", {"test_file": "/a/t.py"}),
        ("cd /a && cs --a ./t 'Case of A::B'", {"test_file": None, "needs_hook": False}),
    ],
)
def test_a_stored_command_becomes_an_invocation(text, expected):
    invocation = old_runs.invocation_of(text)
    assert {name: getattr(invocation, name) for name in expected} == expected


def test_our_hook_is_taken_out_of_a_stated_python_path():
    text = "cd /a && env PYTHONPATH=/x/workers/frameworks/plugin:/own cs --a python t.py"
    invocation = old_runs.invocation_of(text)
    (path,) = invocation.variables
    assert (invocation.needs_hook, path.value, path.is_switch) == (True, "/own", False)


@pytest.mark.parametrize("text", ["", "run it", "cd /a && cs --tool=memcheck", "cd '/a && cs t"])
def test_other_text_is_no_invocation(text):
    assert old_runs.invocation_of(text) is None


def test_an_old_provisional_result_has_tries_that_count_against_its_test(tmp_path):
    store = shutil.copytree(SECOND / "stopped", tmp_path / "store")
    writer = RunWriter.reopen(*store.glob("runs/*"))
    *_, (results, _) = writer.rows()
    writer.close()
    tries = {row.test: row.tries for row in results}
    (crash,) = tries["A.Flaky"]
    assert (crash.outcome, bool(crash.missing), tries["A.Last"]) == ("crashed", True, [])
    assert writer.run.remarks[0].kind == NoteKind.OLD_PROBLEM


def test_a_bisection_that_is_named_by_an_old_fingerprint_is_found(tmp_path):
    path = shutil.copytree(DATA / "upgrade-format-1", tmp_path / "store")
    overrun = "SELECT fingerprint, fingerprint_v1 FROM defects WHERE kind = 'invalid-access'"
    ((today, then),) = connect(path).sql(overrun).fetchall()
    answer = bisections.Bisection(
        fingerprint=then,
        finished_at=datetime(2026, 1, 1),
        good="a",
        bad="b",
        suspects=[bisections.Suspect(commit="b", subject="Break it", author="someone")],
        remark=None,
        steps=[],
    )
    store = Store(path, pytest.fail)
    bisections.save(store, answer, "the log")
    assert today != then
    assert today in bisections.bisected(store)
    assert bisections.load(store, today) == answer


def test_a_checkpoint_of_old_runs_is_not_used_once_they_read_differently(tmp_path, monkeypatch):
    (run,) = DATA.glob("upgrade-format-1/runs/*")
    for number in range(4):
        copy = shutil.copytree(run, tmp_path / "runs" / f"{run.name[:-1]}{number}")
        manifest = copy / "manifest.json"
        manifest.write_text(manifest.read_text().replace(run.name, copy.name))
    for version, checkpoints in [(1, 1), (1, 1), (2, 2)]:
        monkeypatch.setattr(old_runs, "_RULES_VERSION", version)
        defect_rows(Store(tmp_path, pytest.fail))
        assert len(list(tmp_path.glob("cache/*"))) == checkpoints


def as_the_second_release_stored(row, fingerprint, **columns):
    lacking = ("subtype", "other_access", "api_call", "invocation", "fingerprint_v2")
    old = {name: value for name, value in row.items() if name not in lacking}
    return old | {"fingerprint": fingerprint, "fingerprint_version": 2} | columns


@pytest.mark.parametrize(
    ("log", "former"),
    [
        ("binding-merge", ["shared", "shared"]),
        ("rust-trait", ["shared", "shared"]),
        ("fusion-number", ["one"]),
        ("optix-hash", ["one"]),
        ("guardrail-number", ["one"]),
    ],
)
def test_a_changed_fingerprint_of_version_2_follows_from_what_was_stored(tmp_path, log, former):
    command(tmp_path, "import", DATA / f"wild-logs/more/{log}.log", code=1)
    today = connect(tmp_path).sql("FROM findings").to_arrow_table().to_pylist()
    stored = [
        as_the_second_release_stored(row, name, test_key=key, after_fault="one")
        for key, (row, name) in enumerate(zip(today, former, strict=True))
    ]
    rows = sorted(converted("findings", stored), key=lambda row: row["test_key"])
    assert [row["fingerprint"] for row in rows] == [row["fingerprint"] for row in today]
    assert [row["fingerprint_v2"] for row in rows] == former
    if former == ["one"]:
        assert rows[0]["after_fault"] == today[0]["fingerprint"]


def test_other_fingerprints_of_version_2_stay():
    sql = "SELECT DISTINCT fingerprint FROM findings"
    files = [str(each) for each in SECOND.glob("finished/runs/*/findings.parquet")]
    stored = connect(SECOND).read_parquet(files).query("findings", sql).fetchall()
    unchanged = connect(SECOND / "finished").sql(f"{sql} WHERE fingerprint_v2 IS NULL").fetchall()
    assert sorted(unchanged) == sorted(stored)


def test_a_fingerprint_of_version_2_stays_if_a_secret_in_its_stack_was_masked():
    sql = "FROM findings WHERE test = 'A.Overruns' LIMIT 1"
    (row,) = connect(SECOND / "finished").sql(sql).to_arrow_table().to_pylist()
    stack = [frame | {"function": "zoo::***"} for frame in row["device_stack"]]
    stored = as_the_second_release_stored(row, row["fingerprint"], device_stack=stack)
    assert converted("findings", [stored])[0]["fingerprint"] == row["fingerprint"]
