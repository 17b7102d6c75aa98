"""Runners that keep nothing, against a real S3 server."""

import contextlib
import gzip
import itertools
import os
import shutil

import pytest

from cudasan_batch.orchestrator.api import Resources, SweepRequest, resume_sweep, run_sweep
from cudasan_batch.orchestrator.events import BatchStarted
from cudasan_batch.orchestrator.issues import github as api
from cudasan_batch.queries import StoreError, connect
from cudasan_batch.queries.store.files import bucket_of, store_directory
from standins.actions import DEPLOY, Job, load
from standins.bench import CLEAN, DATA, OVERRUN
from standins.commands import command, rows
from standins.gh import GitHub
from standins.in_process import standing_in, sweep
from standins.marks import slow
from standins.nights import night
from standins.repository import Repository
from standins.s3 import BUCKET, s3_server

pytestmark = pytest.mark.xdist_group("s3")
KNOWN = {f"A.T{n}": CLEAN if n else OVERRUN for n in range(9)}
_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        assert not os.environ.get("CI"), "CI installs SeaweedFS"
        pytest.skip("needs SeaweedFS's weed")
    with s3_server(tmp_path_factory.mktemp("s3")) as relay:
        yield relay


class Fleet:
    def __init__(self, bench, relay):
        self.bench, self.relay = bench, relay
        self.url = f"s3://{BUCKET}/a café/{next(_NUMBERS)}"
        relay.cuts = lambda piece: False
        self.new_runner()

    def new_runner(self, user="writer"):
        cache = self.bench.path / f"runner{next(_NUMBERS)}"
        self.bench.env |= self.relay.env(user) | {"XDG_CACHE_HOME": str(cache)}
        return self

    def sweep(self, prefix="", **flags):
        return sweep(self.bench, "suite", store=self.url + prefix, **flags)

    def command(self, *arguments, **options):
        with standing_in(self.bench):
            return command(self.url, *arguments, **options)

    def rows(self, *arguments):
        with standing_in(self.bench):
            return rows(self.url, *arguments)

    def runs_elsewhere(self):
        """As a fresh runner sees them."""
        own = dict(self.bench.env)
        runs = self.new_runner().rows("runs")
        self.bench.env = own
        return runs


@pytest.fixture
def fleet(bench, server):
    return Fleet(bench, server)


def test_shards_are_merged_and_a_pull_request_is_gated_against_them(fleet):
    repo = Repository(fleet.bench)
    repo.commit(KNOWN)
    codes = [fleet.new_runner().sweep(f"/shards/{n}", shard=f"{n}/3").code for n in (1, 2, 3)]
    assert sorted(codes) == [0, 0, 1]
    shards = [f"{fleet.url}/shards/{n}" for n in (1, 2, 3)]
    for _ in range(2):
        fleet.new_runner().command("merge", *shards, code=1)
    (merged,) = fleet.runs_elsewhere()
    assert (merged["source"], merged["results"], merged["defects"]) == ("merge", 9, 1)

    repo.switch("-b", "topic")
    repo.commit()
    assert fleet.new_runner().sweep(fail_on="new").code == 0
    repo.commit(KNOWN | {"A.New": "@cuda now memcheck.api_error"})
    fetched = fleet.relay.fetched
    assert fleet.new_runner("reader").sweep(fail_on="new", upload=False).code == 1
    assert fleet.relay.fetched > fetched
    assert {row["status"] for row in fleet.rows("diff")} == {"new", "persisting"}
    assert len(fleet.runs_elsewhere()) == 2

    with standing_in(fleet.new_runner().bench):
        assert connect(fleet.url).sql("SELECT status FROM defects").fetchall() == [("open",)]
        ((log,),) = (
            connect(fleet.url).sql("SELECT log FROM findings ORDER BY run_id LIMIT 1").fetchall()
        )
        assert b"Invalid" in gzip.decompress(bucket_of(store_directory(fleet.url)).read(log))


@pytest.mark.parametrize("file", [slow(b"/logs/"), slow(b"results.parquet"), b"manifest.json"])
def test_an_upload_that_is_killed_shows_nothing_and_can_be_repeated(fleet, file):
    fleet.bench.gtest(KNOWN)
    run = fleet.sweep(upload=False).run

    def kill(piece):
        request = piece.partition(b"\r\n")[0]
        if cut := request.startswith((b"PUT", b"POST")) and file in request:
            process.kill()
        return cut

    fleet.relay.cuts = kill
    with fleet.bench.start("upload", run.run_id, "--store", fleet.url) as process:
        assert process.wait() == -9
    fleet.relay.cuts = lambda piece: False
    assert fleet.runs_elsewhere() == []
    assert "This run is on this machine alone" in fleet.command("summary")[0]
    assert "Uploaded 1 run" in fleet.command("upload")[1]
    assert "Uploaded 0 runs" in fleet.command("upload")[1]
    assert [(r["run_id"], r["results"]) for r in fleet.runs_elsewhere()] == [(run.run_id, 9)]


def test_a_server_that_is_away_for_a_while_is_waited_for(fleet):
    fleet.bench.gtest({"A.T": CLEAN})
    before = fleet.relay.refused

    def go_away(event):
        fleet.relay.cuts = lambda piece: fleet.relay.refused < before + 4

    assert fleet.sweep(until=go_away).code == 0
    assert fleet.relay.refused >= before + 4
    assert len(fleet.runs_elsewhere()) == 1


@pytest.mark.parametrize("needs_history", [False, True])
def test_a_server_that_stays_away_fails_the_job_and_loses_nothing(fleet, needs_history):
    repo = Repository(fleet.bench)
    repo.commit({"A.T": OVERRUN})
    if needs_history:
        fleet.sweep()
    repo.commit()
    fleet.new_runner().bench.env["AWS_MAX_ATTEMPTS"] = "1"

    told = []

    def go_away(event):
        told.append(event)
        if isinstance(event, BatchStarted):
            fleet.relay.cuts = lambda piece: True

    fail_on, place = "new" if needs_history else "never", {"cwd": str(fleet.bench.path)}
    request = SweepRequest(
        suites=("suite",), store=fleet.url, fail_on=fail_on, in_process=True, **place
    )
    with standing_in(fleet.bench):
        assert run_sweep(request, go_away).exit_code == 3
    assert "`cudasan-batch upload --store 's3://" in told[-1].message
    assert "cannot list s3://" in fleet.command("runs", code=3)[1]
    fleet.relay.cuts = lambda piece: False
    with standing_in(fleet.bench):
        assert resume_sweep(fleet.url, resources=Resources(in_process=True)).exit_code == 0
    latest = fleet.runs_elsewhere()[0]
    assert (latest["status"], latest["results"], latest["defects"]) == ("finished", 1, 1)


@pytest.mark.slow
def test_many_jobs_write_at_once_and_a_store_of_the_first_release_moves_in(fleet, tmp_path):
    stores = [tmp_path / str(n) for n in range(2)]
    ids = {night(store, {"t": "a"}) for store in stores for _ in range(3)}
    old = shutil.copytree(DATA / "store-format-1", tmp_path / "old")
    of_other_label = {path.parent.name for path in old.glob("runs/*/manifest.json")}
    ids |= of_other_label
    jobs = [
        fleet.new_runner().bench.start("upload", store, "--store", fleet.url)
        for store in (*stores, old, stores[0])
    ]
    said = [job.communicate()[1] for job in jobs]
    assert not any(job.returncode for job in jobs), said
    assert {run["run_id"] for run in fleet.runs_elsewhere()} == ids

    fleet.rows("runs")
    fetched = fleet.relay.fetched
    fleet.rows("runs")
    assert fleet.relay.fetched - fetched < 10_000, "finished runs are not fetched again"
    cached = dict(fleet.bench.env)
    fleet.new_runner().command("prune", "--keep", 2, "--runs", "--yes")
    fleet.bench.env = cached
    assert {run["run_id"] for run in fleet.rows("runs")} == {*sorted(ids)[-2:], *of_other_label}


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"AWS_SECRET_ACCESS_KEY": "wrong"}, "SIGNATURE"), ({"AWS_ACCESS_KEY_ID": "x"}, "ACCESS_KEY")],
)
def test_bad_credentials_are_found_out_before_the_sweep(fleet, change, cause):
    fleet.bench.gtest({"A.T": "sh touch ran"})
    fleet.bench.env |= change
    with pytest.raises(StoreError, match=cause):
        fleet.sweep()
    assert not (fleet.bench.path / "ran").exists()


def test_a_bucket_that_does_not_exist_is_not_an_empty_history(fleet):
    fleet.url = "s3://no-such-bucket/history"
    assert "no bucket no-such-bucket" in fleet.command("runs", code=2)[1]


@pytest.mark.parametrize("url", ["s3://", "s3://a b/c", "s3://a/../b", "gs://a/b"])
def test_a_bad_address_is_refused(url):
    assert "s3://BUCKET/PREFIX" in command(url, "runs", code=2)[1]


def test_resume_does_not_upload_a_run_that_began_with_no_upload(fleet):
    fleet.bench.gtest({"A.Waits": [CLEAN, "sh test -e go || sleep 600"]})
    stopped = fleet.sweep(upload=False, until=lambda event: isinstance(event, BatchStarted))
    assert stopped.run.status == "interrupted"
    fleet.bench.write("go", "")
    for _ in range(2):
        with standing_in(fleet.bench):
            assert resume_sweep(fleet.url, resources=Resources(in_process=True)).exit_code == 0
    assert "it has no runs" in fleet.new_runner().command("runs", code=2)[1]


def test_a_defect_that_one_runner_closes_is_closed_for_the_others(fleet):
    fleet.bench.gtest({"A.T": OVERRUN})
    (found,) = fleet.sweep().findings
    fleet.new_runner().command("close", found.fingerprint, "--reason", "Its kernel is gone")
    closed = fleet.new_runner().rows("sql", "SELECT status, closed_reason FROM defects")
    assert closed == [{"status": "closed", "closed_reason": "Its kernel is gone"}]


def test_the_sharded_workflow_saves_a_run_whose_upload_failed_and_merges_it(fleet, monkeypatch):
    monkeypatch.setattr(api, "PAUSE_SECONDS", 0)
    bench = fleet.bench
    bench.gtest(KNOWN, "build")
    bench.env["AWS_MAX_ATTEMPTS"] = "1"
    text = (DEPLOY / "github-sharded-night.yml").read_text()
    workflow, artifacts = load(text.replace("--tool all", "")), {}
    context = {
        "github.sha": Repository(bench).commit(),
        "strategy.job-total": "1",
        "matrix.shard": "1",
        "vars.CUDASAN_STORE": fleet.url,
        "vars.CUDASAN_WRITE_ROLE": "writer",
        "vars.AWS_REGION": "us-east-1",
    }
    fleet.relay.cuts = lambda piece: piece.startswith(b"PUT") and b"/runs/" in piece
    shard = Job(bench, context, artifacts).run(workflow, "shard")
    assert shard.codes == [1, 3] and "Saved 1 run" in shard.log

    fleet.relay.cuts = lambda piece: False
    with contextlib.closing(GitHub(bench)) as github:
        merge = Job(bench, context, artifacts).run(workflow, "merge")
    assert (merge.codes, github.states) == ([0, 1, 0], ["open"]), merge.log
    assert merge.sarif_warnings == []
    runs = {(run["source"], run["results"]) for run in fleet.runs_elsewhere()}
    assert runs == {("sweep", 9), ("merge", 9)}
