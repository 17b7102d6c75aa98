"""The commands that read and tend a store."""

import ast
import csv
import gzip
import io
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pyarrow.parquet
import pytest

from cudasan_batch.orchestrator.cli.app import run_command
from cudasan_batch.queries.store.connection import VIEWS
from standins.bench import DATA
from standins.commands import command, rows
from standins.nights import night


@pytest.fixture
def bench(bench, monkeypatch):
    """Its commands run in this process."""

    def run(*arguments, code=0, input=""):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(input.encode())))
        )
        return command(".cudasan", *arguments, code=code)

    monkeypatch.chdir(bench.path)
    monkeypatch.setattr(bench, "run", run)
    return bench


RECORDINGS = DATA / "recordings" / "2025.3"
NOT_UTF_8 = os.fsdecode("café".encode("latin-1"))


def test_sql_works_on_an_empty_store_and_explains_mistakes(bench):
    bench.store.mkdir()
    assert bench.json("sql", "SELECT count(*) AS n FROM results") == [{"n": 0}]
    assert bench.run("sql", "FROM runs")[1] == ""
    errors = bench.run("sql", "FROM nonsense", code=2)[1]
    assert "nonsense does not exist" in errors
    assert ", ".join(VIEWS) in errors
    assert "has no runs" in bench.run("summary", code=2)[1]


def test_sql_cannot_change_the_store(bench):
    file = bench.store / "runs" / night(bench.store, {"t": "a"}) / "results.parquet"
    before = file.read_bytes()
    for statement in (
        f"COPY (SELECT 1) TO '{file}'",
        f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{file}'",
        "SET enable_external_access = true",
    ):
        bench.run("sql", statement, code=2)
    bench.run("sql", "SELECT 1", "--output", file, code=2)
    assert file.read_bytes() == before


def test_sql_takes_files_standard_input_and_parameters_and_writes_files(bench):
    night(bench.store, {"it's": "a", "other": "clean"})
    statement, parameter = (
        "SELECT test, verdict FROM results WHERE test = $name;",
        ["-p", "name=it's"],
    )
    expected = [{"test": "it's", "verdict": "findings"}]
    assert bench.json("sql", "-", *parameter, input=statement) == expected
    bench.write("q.sql", f"\ufeff-- café\r\n{statement}\r\n")
    bench.run("sql", "--file", "q.sql", *parameter, "--output", "rows.parquet")
    assert pyarrow.parquet.read_table(bench.path / "rows.parquet").to_pylist() == expected
    bench.run("sql", "q.sql", *parameter, "-o", "rows.csv")
    assert (bench.path / "rows.csv").read_text() == "test,verdict\nit's,findings\n"


@pytest.mark.parametrize(
    ("columns", "row"),
    [
        ("1 AS a, 2 AS a, 3 AS a_1", {"a": 1, "a_2": 2, "a_1": 3}),
        ("1 AS a, INTERVAL 90 SECONDS AS a", {"a": 1, "a_1": "00:01:30"}),
    ],
)
def test_sql_gives_every_column_in_a_form_that_can_be_read(tmp_path, columns, row):
    assert rows(tmp_path, "sql", f"SELECT {columns}") == [row]


def test_sql_explains_a_value_that_it_cannot_print(tmp_path):
    _, errors = command(tmp_path, "sql", "SELECT 'infinity'::TIMESTAMP", code=2)
    assert "cast it to VARCHAR" in errors


def test_sql_that_is_not_utf_8_is_refused_on_standard_input_too(tmp_path, monkeypatch):
    latin_1 = io.BytesIO("SELECT 'café'".encode("latin-1"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(latin_1))
    assert "not UTF-8" in command(tmp_path, "sql", "-", code=2)[1]


def test_users_add_their_own_queries(bench):
    bench.store.mkdir()
    bench.write(
        "cudasan-queries/mine.sql", "-- Doubles it.\n-- $n = 2\nSELECT 2 * $n::INTEGER AS twice"
    )
    (bench.path / "cudasan-queries/._mine.sql").write_bytes(b"\0\5\x16\7\xff")
    assert {"name": "mine", "description": "Doubles it.", "parameters": ["n=2"]} in bench.json(
        "query"
    )
    assert bench.json("query", "mine", "-p", "n=21") == [{"twice": 42}]
    assert "it takes n" in bench.run("query", "mine", "-p", "m=1", code=2)[1]
    assert "did you mean trend" in bench.run("query", "trends", code=2)[1]


def test_hostile_names_stay_text_in_every_format(bench):
    night(bench.store, {"=1+1|<b>\x1b[2J\n[red]'\"": "a"})
    output = {
        f: bench.run("sql", "SELECT test FROM results", "--format", f)[0]
        for f in ("csv", "markdown", "table")
    }
    assert list(csv.reader(io.StringIO(output["csv"])))[1] == ["'=1+1|<b>\\x1b[2J\n[red]'\""]
    assert output["markdown"].splitlines()[2] == r"""| =1+1\|\<b\>\\x1b\[2J \[red\]'" |"""
    assert output["table"].splitlines()[2] == r"""=1+1|<b>\x1b[2J [red]'""" + '"'
    assert "=1+1|<b>\\x1b[2J\n[red]'\"" in bench.run("summary")[0]
    assert bench.json("summary")[0]["tests"] == ["=1+1|<b>\x1b[2J\n[red]'\""]


def test_bytes_that_are_not_utf_8_break_no_later_command(bench):
    night(bench.store, {"t": "a"}, git_branch=NOT_UTF_8)
    assert len(bench.json("query", "trend", "-p", f"branch={NOT_UTF_8}")) == 1
    bench.run("close", "a", "--reason", NOT_UTF_8)
    bench.run("sql", "SELECT closed_reason FROM defects", "-o", f"{NOT_UTF_8}.parquet")
    with open(f"{NOT_UTF_8}.parquet", "rb") as file:
        assert pyarrow.parquet.read_table(file).to_pylist() == [{"closed_reason": "caf?"}]


def test_a_store_whose_path_is_not_utf_8_is_refused_before_it_is_made(tmp_path):
    _, errors = command(tmp_path / NOT_UTF_8, "import", RECORDINGS / "memcheck.clean.log", code=2)
    assert "that path is not UTF-8" in errors
    assert list(tmp_path.iterdir()) == []


def test_show_and_diff(bench):
    source = bench.write("a.cu", "one\ntwo\nout[i] = 1;\n")
    log = (RECORDINGS / "memcheck.global_write.log").read_text().replace("zoo.cu:13", f"{source}:3")
    for commit, text in [
        ("c1", (RECORDINGS / "memcheck.clean.log").read_text()),
        ("c2", log),
        ("c3", log),
    ]:
        bench.run("import", "-", "--commit", commit, input=text, code=1 if text == log else 0)
    third, second, first = (row["run_id"] for row in bench.json("runs"))
    (row,) = bench.json("diff")
    assert (row["status"], row["first_run"]) == ("persisting", second)
    assert [each["status"] for each in bench.json("diff", first[:-2], third)] == ["new"]
    text = bench.run("show", row["fingerprint"][:6])[0]
    for part in [
        ">     3 out[i] = 1;",
        "main at zoo.cu:90",
        "introduced in c1..c2",
        "by thread (0,0,0)",
        "commit c3",
    ]:
        assert part in text
    bench.write("cudasan.toml", suppression := text[text.index("[[suppress]]") :])
    assert tomllib.loads(suppression)["suppress"][0]["fingerprint"] == row["fingerprint"]
    assert bench.json("import", "-", input=log)[0]["suppressed_by"]
    assert "matches 4 runs" in bench.run("summary", "2", code=2)[1]


def test_import_takes_directories_gzip_and_xml_as_one_run(bench):
    bench.write("logs/notes.txt", "no log")
    bench.write(
        "logs/rés umé.log",
        "\ufeff" + (RECORDINGS / "initcheck.gtest.log").read_text().replace("\n", "\r\n"),
    )
    (bench.path / "logs/race.xml.gz").write_bytes(
        gzip.compress((RECORDINGS / "racecheck.gtest.xml").read_bytes())
    )
    assert "skipped logs/notes.txt" in bench.run("import", "logs", "--label", "old", code=1)[1]
    assert bench.latest("label, source, status", "runs") == [("old", "import", "finished")]
    assert bench.latest("tool, suite, test, line, attribution", "findings") == [
        ("initcheck", "rés umé", "Buffers.Uninitialized", 6, "stream"),
        ("racecheck", "race", "race", 9, "stream"),
    ]
    assert bench.results()["Buffers.Race"] == ("unknown", "clean")


def test_an_import_with_one_bad_file_stores_nothing(bench):
    for bad, cause in [
        (bench.write("notes", "hello"), "no sanitizer output"),
        ("absent", "No such file"),
    ]:
        assert cause in bench.run("import", RECORDINGS / "memcheck.leak.log", bad, code=2)[1]
    assert not bench.store.exists()


def test_prune_shows_before_it_removes(bench):
    old = night(bench.store, {"t": "a"}, started_at="2020-01-01T00:00:00")
    night(bench.store, {"t": "a"})
    log = bench.write(f".cudasan/runs/{old}/logs/a.log.gz", "12345")
    assert bench.json("prune", "--older-than", 30) == [
        {"run_id": old, "removes": "logs", "bytes": 5}
    ]
    assert log.exists()
    bench.run("prune", "--older-than", 30, "--yes")
    assert (log.exists(), len(bench.json("runs"))) == (False, 2)
    bench.run("prune", "--keep", 1, "--runs", "--yes")
    assert old not in [row["run_id"] for row in bench.json("runs")]
    bench.run("prune", "--runs", "--yes", code=2)


@pytest.mark.parametrize("flags", [[], ["--runs"]])
def test_prune_leaves_a_directory_that_is_no_run(bench, flags):
    own = bench.write(".cudasan/runs/2020-01-01_training/logs/loss.txt", "0.1")
    bench.run("prune", "--keep", 0, "--yes", *flags)
    assert own.exists()


def test_commands_that_need_no_ray_do_not_import_it(bench):
    bench.script("check", "")
    commands = [
        ["import", str(RECORDINGS / "memcheck.clean.log")],
        ["runs"],
        ["summary"],
        ["diff"],
        ["query", "trend"],
        ["sql", "FROM runs"],
        ["report", "--html", "a"],
        ["doctor"],
        ["submit", "--dry-run", "./check"],
    ]
    program = (
        "import sys; from cudasan_batch.orchestrator.cli.app import app\n"
        f"for each in {commands}: assert not app(each, standalone_mode=False)\n"
        "assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=bench.path, env=bench.env, check=True)


def test_help_imports_no_slow_library():
    program = (
        "import sys; from cudasan_batch.orchestrator.cli.app import run_command\n"
        "assert run_command(['--help']) == 0\n"
        "slow = {'duckdb', 'jinja2', 'pathspec', 'pyarrow', 'ray', 'rich'} & set(sys.modules)\n"
        "assert not slow, slow"
    )
    subprocess.run([sys.executable, "-c", program], stdout=subprocess.DEVNULL, check=True)


def test_help_cuts_no_description_of_a_command_short(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_command(["--help"]) == 0
    commands = capsys.readouterr().out.partition("Commands:")[2]
    assert "bisect" in commands
    assert "..." not in commands


@pytest.mark.parametrize(
    ("arguments", "is_told"),
    [("submit tests -k name", True), ("submit --tools all", False), ("runs -k name", False)],
)
def test_an_option_of_the_tests_is_pointed_to_its_place(bench, arguments, is_told):
    errors = bench.run(*arguments.split(), code=2)[1]
    assert "No such option" in errors
    assert ("after --" in errors) == is_told


def test_the_orchestrator_holds_no_sql():
    sql = re.compile(r"\b(SELECT|FROM|WHERE|JOIN)\s")
    files = sorted((Path(__file__).parents[2] / "orchestrator").rglob("*.py"))
    assert files
    assert [
        (path.name, node.lineno)
        for path in files
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and sql.search(str(node.value))
    ] == []


RELEASED_KEYS = {
    "runs": "run_id label started_at finished_at status source git_commit git_branch planned"
    " results unchecked defects exit_code",
    "summary": "fingerprint status tool kind severity function kernel file line message tests"
    " occurrences attribution suppressed_by command",
    "diff": "fingerprint status tool kind severity function file line tests suppressed first_run",
    "show a": "fingerprint tool kind severity message function kernel file line suppressed_by"
    " device_stack host_stack raw log command root tests runs first_seen first_run first_commit"
    " last_seen last_run last_commit introduced_in gpus driver_versions sanitizer_versions"
    " suppression",
    "sql 'FROM defects'": "fingerprint status tool kind severity function kernel file line tests"
    " first_seen last_seen first_run last_run fixed_run fixed_at fixed_in seen_rate fingerprint_v1",
}


@pytest.mark.parametrize("name", RELEASED_KEYS)
def test_released_keys_keep_their_order(tmp_path, name):
    night(tmp_path, {"t": "a"})
    keys = RELEASED_KEYS[name].split()
    assert list(rows(tmp_path, *shlex.split(name))[0])[: len(keys)] == keys
    assert command(tmp_path, *shlex.split(name), "--format", "csv")[0].startswith(",".join(keys))
