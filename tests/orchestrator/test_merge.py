"""`--shard`, and `merge`."""

import gzip
import itertools
import shutil
from unittest.mock import patch

import junitparser
import pytest

from cudasan_batch.queries import connect
from cudasan_batch.queries.store.writer import RunWriter
from standins.bench import CLEAN, DATA, OVERRUN, RACE, Bench
from standins.commands import command, rows
from standins.in_process import resume, sweep
from standins.marks import slow
from standins.nights import begin, night
from standins.repository import Repository

CASES = {f"A.T{n}": CLEAN for n in range(12)} | {"A.Overruns": OVERRUN, "A.Races": RACE}
SETTINGS = "[[suppress]]\nname = 'idle'\nreason = 'r'\nkind = 'leak'"


def shards(bench, count, *suites, **flags):
    numbers = range(1, count + 1)
    return [sweep(bench, *suites, shard=f"{n}/{count}", store=f"s{n}", **flags) for n in numbers]


def table(store, sql):
    return connect(store).sql(sql).fetchall()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Sweep one commit: whole, in three shards, and under another tool."""
    bench = Bench(tmp_path_factory.mktemp("job"))
    Repository(bench).commit(CASES)
    sweep(bench, "suite", store="whole", settings=SETTINGS)
    sweep(bench, "suite", store="racecheck", tools=["racecheck"])
    shards(bench, 3, "suite")
    return bench.path


def test_merged_shards_equal_one_sweep_and_a_second_merge_adds_nothing(job, tmp_path):
    store = tmp_path / "store"
    sources = [job / name for name in ("s1", "s2", "s3", "s1")]
    for _ in range(2):
        command(store, "merge", *sources, "--junit", tmp_path / "junit.xml", code=1)
    for sql in (
        "SELECT test, outcome, verdict, complete, test_key FROM results ORDER BY ALL",
        "SELECT test, fingerprint, line, attribution FROM findings ORDER BY ALL",
        "SELECT filter, planned, failing, suppressions, content, listing, on_main FROM runs",
        "SELECT fingerprint, status FROM defects",
    ):
        assert table(store, sql) == table(job / "whole", sql)
    assert sum(len(table(source, "FROM results")) for source in sources[:3]) == len(CASES)
    assert junitparser.JUnitXml.fromfile(str(tmp_path / "junit.xml")).failures == 1
    ((log,),) = table(store, "SELECT log FROM findings")
    assert b"Invalid" in gzip.decompress((store / log).read_bytes())


def test_a_missing_shard_exits_3_until_it_is_merged_too(job, tmp_path):
    def merge(*names, code):
        return command(tmp_path, "merge", *(job / n for n in names), "--fail-on=never", code=code)

    summary = merge("s1", "s3", "nothing", code=3)[0]
    assert "shard 2 of 3 is missing" in summary
    assert "nothing has no run" in summary
    merge("s1", "s2", "s3", code=0)
    merge("s1", "s2", "s3", code=0)
    assert table(tmp_path, "SELECT count(*) FROM runs") == [(2,)]
    assert table(tmp_path, "SELECT planned FROM main_runs") == [(len(CASES),)]


def test_jobs_split_by_tool_are_joined(job, tmp_path):
    command(tmp_path, "merge", *(job / n for n in ("s1", "s2", "s3", "racecheck")), code=1)
    assert {row["tool"] for row in rows(tmp_path, "summary")} == {"memcheck", "racecheck"}
    assert table(tmp_path, "SELECT planned, filter FROM runs") == [(2 * len(CASES), None)]


def test_the_merge_is_gated_against_its_own_stores_history(bench):
    repo = Repository(bench)
    sources = [bench.path / "s1", bench.path / "s2"]
    repo.commit({"A.T": OVERRUN})
    sweep(bench, "suite")
    repo.switch("-b", "topic")
    repo.commit()
    # One of them has no test, and the other no history.
    assert sorted(each.code for each in shards(bench, 2, "suite", fail_on="new")) == [0, 1]
    command(bench.store, "merge", *sources)
    command(bench.store, "merge", *sources, "--fail-on=any", code=1)


def test_only_all_shards_together_tell_whether_a_suite_used_the_gpu(bench):
    sources = [bench.path / "s1", bench.path / "s2"]
    for first, code in ((CLEAN, 0), ([], 3)):
        bench.gtest({f"A.T{n}": [] if n else first for n in range(6)})
        assert [each.code for each in shards(bench, 2, "suite", commit=f"c{code}")] == [0, 0]
        command(bench.store, "merge", *sources, code=code)


def test_shards_that_listed_different_tests_do_not_add_up(bench):
    for n, name in ((1, "A.Old"), (2, "A.New")):
        bench.gtest({name: CLEAN, "A.T": CLEAN})
        sweep(bench, "suite", shard=f"{n}/2", store=f"s{n}", commit="c1")
    summary = command(bench.store, "merge", bench.path / "s1", bench.path / "s2", code=3)[0]
    assert "listed other tests" in summary


def test_a_stopped_part_is_not_green_until_it_has_been_resumed(bench):
    bench.gtest({"A.T": CLEAN})
    assert sweep(bench, "suite", until=lambda event: True).code == 130
    assert "has not finished" in command(bench.path / "all", "merge", bench.store, code=3)[0]
    resume(bench)
    command(bench.path / "all", "merge", bench.store)


def test_a_fixture_runs_in_every_shard_that_needs_it_and_has_one_result(bench):
    bench.script("step", 'test -e ready || exit 1\necho @cuda >&"$STANDIN_FD"')
    entries = ["add_test(up touch ready)", "set_tests_properties(up PROPERTIES FIXTURES_SETUP f)"]
    for n in range(6):
        entries += [
            f"add_test(t{n} ./step {n})",
            f"set_tests_properties(t{n} PROPERTIES FIXTURES_REQUIRED f)",
        ]
    bench.write("CTestTestfile.cmake", "\n".join(entries))
    for n in (1, 2):
        (bench.path / "ready").unlink(missing_ok=True)
        flags = {"kind": "ctest", "settings": "allow_unexercised = true"}
        assert "up" in sweep(bench, ".", shard=f"{n}/2", store=f"s{n}", **flags).results
    command(bench.store, "merge", bench.path / "s1", bench.path / "s2")
    assert len(bench.latest("test", "results")) == 7


@pytest.mark.parametrize(
    ("one", "other", "code", "row"),
    [
        ("clean", "timeout", 3, ("unchecked", False)),
        ("failed", "clean", 4, ("clean", True)),
        ("timeout", "a", 1, ("findings", False)),
        ("a", "a", 1, ("findings", True)),
    ],
)
def test_a_test_in_two_parts_has_the_graver_result(tmp_path, one, other, code, row):
    night(tmp_path / "one", {"t": one})
    night(tmp_path / "other", {"t": other})
    command(tmp_path, "merge", tmp_path / "one", tmp_path / "other", code=code)
    assert table(tmp_path, "SELECT verdict, checked FROM results") == [row]
    assert len(table(tmp_path, "FROM findings")) == (code == 1)


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ({"git_commit": "c1"}, {"git_commit": "c2"}, "different commits: c1 and c2"),
        ({"git_commit": "c1"}, {}, "different commits: c1 and none"),
        ({"content": "1", "listing": "l"}, {"content": "2", "listing": "l"}, "files differ"),
        ({"label": "L4"}, {"label": "H100"}, "--label"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(tmp_path, one, other, message):
    night(tmp_path / "one", {"t": "clean"}, **one)
    night(tmp_path / "other", {"u": "clean"}, **other)
    sources = tmp_path / "one", tmp_path / "other"
    assert message in command(tmp_path / "all", "merge", *sources, code=2)[1]
    assert not (tmp_path / "all").exists()


def test_commit_and_label_pick_one_sweeps_shards_from_a_store_that_many_jobs_share(tmp_path):
    for commit, label, n in itertools.product(("c1", "c2"), ("L4", "H100"), (1, 2)):
        shard = {"shard": f"{n}/2", "filter": f"--shard {n}/2"}
        night(tmp_path, {f"{commit}{label}{n}": "clean"}, git_commit=commit, label=label, **shard)
    command(tmp_path, "merge", tmp_path, "--commit=c1", "--label=L4")
    merged = "SELECT test FROM results JOIN runs USING (run_id) WHERE source = 'merge' ORDER BY 1"
    assert table(tmp_path, merged) == [("c1L41",), ("c1L42",)]
    assert "no run of commit c3" in command(tmp_path, "merge", tmp_path, "--commit=c3", code=2)[1]


def test_a_damaged_part_is_refused_and_an_older_run_is_not_taken_for_it(tmp_path):
    night(tmp_path / "one", {"t": "clean"})
    run = night(tmp_path / "one", {"t": "a"})
    (tmp_path / "one" / "runs" / run / "findings.parquet").write_bytes(b"PAR1")
    assert "is damaged" in command(tmp_path, "merge", tmp_path / "one", code=2)[1]


def test_a_merge_that_fails_or_is_killed_leaves_no_rows_to_be_doubled(job, tmp_path):
    with patch.object(RunWriter, "add", side_effect=RuntimeError):
        command(tmp_path, "merge", job / "whole", code=3)
    assert rows(tmp_path, "runs") == []
    begin(tmp_path, source="merge").close()
    command(tmp_path, "merge", job / "whole", code=1)
    assert [run["status"] for run in rows(tmp_path, "runs")] == ["finished"]


@pytest.mark.parametrize("old", ["store-format-1", slow("interrupted-format-1/stopped")])
def test_a_store_of_the_first_release_is_merged_whole(tmp_path, old):
    source = shutil.copytree(DATA / old, tmp_path / "old")
    for dead in list(source.glob("runs/*/journal")):
        if not dead.with_name("manifest.json").exists():
            shutil.rmtree(dead.parent)
    ((commit, label),) = table(source, "SELECT git_commit, label FROM runs")
    night(tmp_path / "new", {"other": "b"}, git_commit=commit, label=label)
    command(tmp_path / "all", "merge", source, tmp_path / "new", code=1)
    for view in ("results", "findings"):
        sql = f"SELECT * EXCLUDE (run_id, log) FROM {view} WHERE test IS DISTINCT FROM 'other'"
        sql += " ORDER BY tool, suite, test"
        assert table(tmp_path / "all", sql) == table(source, sql) != []
