"""Exit codes, night after night. One cluster serves them all, which saves starting Ray."""

import subprocess

import pytest

from standins.bench import CLEAN, OVERRUN, Bench
from standins.cluster import running_cluster

pytestmark = pytest.mark.xdist_group("gate")


@pytest.fixture(scope="module")
def cluster_env(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("gate"))
    with running_cluster(bench) as cluster:
        cluster.add_node([0])
        yield {**bench.env, "RAY_ADDRESS": cluster.address}


@pytest.fixture
def submit(bench, cluster_env):
    bench.env = cluster_env

    def submit(cases, *arguments, code):
        return bench.run("submit", bench.gtest(cases), *arguments, code=code)[0]

    return submit


def test_the_first_exit_code_that_applies(submit):
    cases = {"A.Fails": [CLEAN, "fail"], "A.Crashes": [CLEAN, "segv"], "A.Overruns": OVERRUN}
    submit(cases, code=1)
    submit(cases, "--fail-on", "never", code=3)
    submit(cases, "--filter", "*Fails", code=4)


def test_a_suite_that_exercises_nothing_is_not_green_unless_allowed(bench, submit):
    cases = {"A.Host": [], "A.Skips": "skip"}
    assert "skipped or made no CUDA call" in submit(cases, code=3)
    bench.write("cudasan.toml", "allow_unexercised = true")
    submit(cases, code=0)


def test_a_librarys_leak_is_a_warning(bench, submit):
    cases = {f"A.{n}": "@cuda handle library" for n in range(6)}
    submit(cases, code=0)
    assert bench.latest("test, severity, attribution", "findings") == [(None, "warning", "batch")]
    bench.write("cudasan.toml", "fail_on_batch_leaks = true")
    submit(cases, code=1)


def test_suppressions_pass_the_gate_and_idle_ones_are_named(bench, submit):
    rules = [
        "name = 'known'\nkind = 'invalid-*'",
        "kind = 'race'",
        "kind = 'leak'\nexpires = 2020-01-01",
    ]
    bench.write("cudasan.toml", "".join(f"[[suppress]]\nreason = 'r'\n{rule}\n" for rule in rules))
    summary = submit({"A.T": [OVERRUN, "fail"]}, code=0)
    assert bench.latest("suppressed_by", "findings") == [("known",)]
    assert "Unused suppression: kind=race" in summary
    assert "Expired suppression (on 2020-01-01): kind=leak" in summary
    submit({"A.T": [OVERRUN, "segv"]}, code=3)


def test_fail_on_new(bench, submit):
    def commit():
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(
            ["git", *identity, "commit", "-qm.", "--allow-empty"], cwd=bench.path, check=True
        )

    subprocess.run(["git", "init", "-q", bench.path], check=True)
    old, gate = {"A.T": OVERRUN}, ["--fail-on", "new"]
    commit()
    submit(old, *gate, code=1)
    submit(old, *gate, code=1)  # A retry of the same commit.
    submit(old | {"A.Crashes": "segv"}, "--baseline", "latest", code=3)
    commit()
    submit(old, *gate, code=0)
    commit()
    newest = max(bench.store.glob("runs/*/results.parquet"))
    newest.write_bytes(newest.read_bytes().replace(b"PAR1", b"PAR2", 1))
    submit(old, *gate, code=1)
