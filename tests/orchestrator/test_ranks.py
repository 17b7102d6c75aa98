"""Tests that a launcher starts as several ranks, under a real MPI."""

import re
import sys

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.workers.process import ranks
from standins import projects
from standins.bench import CLEAN, OVERRUN
from standins.commands import command, command_on
from standins.in_process import sweep
from standins.mpi import MPI_IN_PYTHON, with_mpi
from standins.suites import CUDA_IN_PYTHON, catch2_suite, listed

TWO_RANKS = '[[suite]]\npath = "suite"\nlauncher = ["mpiexec", "-n", "2"]\nleak_check = false'
IN_STEP = [CLEAN, "barrier"]

#: A launcher that exits once its only rank has. Its fifth word is the directory of the pipes.
ONE_OF_TWO = """
export PMI_RANK=0 PMI_SIZE=2
[ "$5" = - ] && exec "$@"
"$@" &
until ls "$5" | grep -q status; do sleep 0.02; done
"""

RANKED_TESTS = """
RANK = int(os.environ["PMI_RANK"])
def test_first(): cuda(); ran(f"first {RANK}")
def test_overruns(): cuda("now memcheck.global_write" if RANK == 1 else ""); ran(f"overruns {RANK}")
"""


@pytest.fixture
def mpi(bench, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 0.5)
    return with_mpi(bench)


def ranks_of_findings(swept):
    return [(row.test, list(row.ranks)) for row in swept.findings]


def test_every_rank_of_pytest_runs_every_test(mpi, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 60)
    mpi.write("test_a.py", CUDA_IN_PYTHON + MPI_IN_PYTHON + RANKED_TESTS)
    words = ["mpiexec", "-n", "2", sys.executable, "-m", "pytest", "test_a.py"]
    swept = sweep(mpi, settings=f'[[suite]]\ncommand = {words}\nkind = "pytest"')
    assert swept.not_clean == {"test_a.py::test_overruns": ("passed", "findings")}
    assert ranks_of_findings(swept) == [("test_a.py::test_overruns", [1])]
    assert swept.batches[0] == ["test_a.py::test_first", "test_a.py::test_overruns"]
    ran = {line.split(" ", 1)[1] for line in (mpi.path / "ran").read_text().splitlines()}
    assert ran == {"first 0", "first 1", "overruns 0", "overruns 1"}
    assert swept.code == 1
    assert f"mpiexec' -n 2 {sys.executable} -m pytest" in swept.findings[0].command
    shown, _ = command(mpi.store, "show", swept.findings[0].fingerprint)
    assert re.search(r"ranks:? +1\n", shown)
    command_on(mpi, "verify", swept.findings[0].fingerprint, code=1)


def test_a_test_that_only_a_later_rank_collects_is_listed(mpi):
    tests = "import os\ndef test_a(): pass\nif os.environ['PMI_RANK'] == '1': test_b = test_a"
    mpi.write("test_a.py", tests)
    [names] = listed(mpi, f"mpiexec -n 2 {sys.executable} -m pytest test_a.py").values()
    assert names == ["test_a.py::test_a", "test_a.py::test_b"]


def test_ranks_of_pytest_that_a_script_hides_do_not_pass(mpi):
    mpi.write("test_a.py", CUDA_IN_PYTHON + "def test_it(): cuda()")
    mpi.script("run", f'exec mpiexec -n 2 {sys.executable} -m pytest -q test_a.py "$@"')
    swept = sweep(mpi, settings='[[suite]]\ncommand = ["./run"]\nkind = "pytest"')
    assert swept.code == 3
    assert "give the suite their launcher" in swept.log("test_a.py::test_it")


def test_one_defect_on_all_ranks_is_one_finding_and_records_do_not_mix(mpi, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 60)
    race = "@cuda now racecheck.race_read_write"
    own = [f"rank {rank} {race}:kernel{rank}" for rank in (1, 2)]
    mpi.gtest({"A.Fine": IN_STEP, "A.All": ["barrier", race], "A.Own": ["barrier", *own]})
    swept = sweep(mpi, "mpiexec -n 3 ./suite", tools=("racecheck",))
    found = {(row.test, row.function, tuple(row.ranks)) for row in swept.findings}
    assert found == {
        ("A.All", "zoo::race_read_write", (0, 1, 2)),
        ("A.Own", "kernel1", (1,)),
        ("A.Own", "kernel2", (2,)),
    }
    assert swept.batches[0] == ["A.Fine", "A.All", "A.Own"]
    assert {row.suite for row in swept.rows} == {"mpiexec -n 3 ./suite"}


def test_a_test_that_fails_on_one_rank_has_failed_and_is_not_flaky(mpi, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 60)
    mpi.gtest({"A.Fails": [CLEAN, "rank 1 fail"], "A.Some": [CLEAN, "rank 0 skip"]})
    swept = sweep(mpi, "mpiexec -n 2 ./suite", kind="gtest")
    assert swept.not_clean == {"A.Fails": ("failed", "clean")}
    failed = swept.results["A.Fails"]
    assert (failed.flaky, failed.reason[:7], swept.code) == (False, "rank 1:", 4)


@pytest.mark.parametrize(
    ("steps", "verdict"),
    [
        (["rank 1 segv"], ("crashed", "unchecked")),
        (["rank 1 abort"], ("crashed", "unchecked")),
        ([f"rank 1 {OVERRUN}", "rank 1 hang"], ("failed", "findings")),
    ],
)
def test_trouble_on_one_rank_leaves_no_other_waiting(mpi, steps, verdict):
    mpi.gtest({"A.Bad": [*IN_STEP, *steps, "barrier"], "A.After": IN_STEP})
    mpi.write(
        "cudasan.toml", f'{TWO_RANKS}\nsanitizer_args = ["--destroy-on-device-error=context"]'
    )
    swept = sweep(mpi)
    assert swept.not_clean == {"A.Bad": verdict}
    assert not swept.results["A.Bad"].complete
    assert not mpi.test_processes()


def test_a_test_is_not_blamed_for_an_abort_in_a_later_one(mpi):
    waits_once = "rank 0 sh [ -e began ] || { touch began; sleep 60; }"
    aborts = ["rank 1 sh until [ -e began ]; do sleep 0.01; done", "rank 1 abort"]
    mpi.gtest({"A.Slow": [CLEAN, waits_once], "A.Aborts": [CLEAN, *aborts, "barrier"]})
    swept = sweep(mpi, settings=TWO_RANKS)
    assert swept.not_clean == {"A.Aborts": ("crashed", "unchecked")}
    assert not swept.results["A.Slow"].flaky


def test_a_rank_that_never_starts_leaves_the_test_unchecked(bench):
    bench.gtest({"A.T": CLEAN})
    bench.script("one_of_two", ONE_OF_TWO)
    swept = sweep(bench, settings='[[suite]]\npath = "suite"\nlauncher = ["./one_of_two"]')
    assert (swept.verdicts, swept.code) == ({"A.T": ("not-run", "unchecked")}, 3)
    assert swept.results["A.T"].reason.startswith("1 of 2 ranks started")


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [
        ('"$@"; echo no second rank; exit 1', "its launcher failed: no second rank"),
        ('env -i "$@"', "0 of 1 ranks started: the launcher must pass its environment"),
    ],
)
def test_a_launcher_that_does_not_work_leaves_the_test_unchecked(bench, launcher, reason):
    bench.script("check", f"echo {CLEAN}")
    bench.script("launch", launcher)
    swept = sweep(bench, settings='[[suite]]\npath = "check"\nlauncher = ["./launch"]')
    assert swept.code == 3 and swept.results["check"].reason.startswith(reason)


def test_catch2_is_batched_on_every_rank(mpi, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 60)
    catch2_suite(mpi, 3)
    swept = sweep(mpi, "mpiexec -n 2 ./catch3", filter=("plain", "#starts*"))
    assert swept.batches == [["plain", "#starts with a hash"]]
    assert swept.code == 0
    assert swept.log("plain").count("ERROR SUMMARY: 0 errors") == 2


def test_the_ranks_of_a_ctest_entry_get_a_gpu_each(mpi):
    mpi.env["STANDIN_GPUS"] = "2"
    mpi.gtest({"A.One": [*IN_STEP, "sh echo $CUDA_VISIBLE_DEVICES >>seen"], "A.Two": IN_STEP})
    listfile = """
        add_test(NAME halo COMMAND mpiexec -n 2 "${CMAKE_SOURCE_DIR}/../suite")
        set_tests_properties(halo PROPERTIES PROCESSORS 2 LABELS mpi)
    """
    listfile = listfile.replace("mpiexec", f'"{mpi.state}/bin/mpiexec"')
    projects.configure(mpi, listfile)
    swept = sweep(mpi, settings=projects.example("ctest-mpi"))
    assert swept.batches == [["A.One", "A.Two"]]
    assert [each.work.suite for each in swept.of(events.BatchStarted)] == ["suite"]
    seen = (mpi.path / "build/seen").read_text().split()
    assert [sorted(each.split(",")) for each in seen] == [["GPU-00-standin", "GPU-11-standin"]] * 2
    assert swept.code == 0
    assert not any("wrapper" in note for note in swept.run.notes or ())


def test_the_repeat_command_and_verify_start_the_ranks_again(mpi, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 60)
    mpi.gtest({"A.T": [CLEAN, f"rank 1 {OVERRUN}"]})
    (finding,) = sweep(mpi, "mpiexec -n 2 ./suite").findings
    shown, _ = command(mpi.store, "show", finding.fingerprint)
    assert "mpiexec -n 2 ./suite --gtest_filter=A.T" in shown
    command_on(mpi, "verify", finding.fingerprint, code=1)


def test_a_plain_command_has_a_sanitizer_for_each_rank(mpi, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 60)
    mpi.script("halo", f"echo {CLEAN}; [ $PMI_RANK = 0 ] || echo {OVERRUN}")
    swept = sweep(mpi, "mpiexec -n 2 ./halo")
    assert ranks_of_findings(swept) == [("mpiexec -n 2 ./halo", [1])]
