"""Several real Ray nodes on one machine, and what goes wrong with them."""

import contextlib
import json
import signal
import time
from pathlib import Path

import psutil
import pytest

import cudasan_batch
from standins.bench import CLEAN, KILL_WORKER, Bench, wait_until
from standins.cluster import running_cluster
from standins.commands import command_on
from standins.in_process import sweep
from standins.marks import slow
from standins.mixed_suite import contents, mixed_suite

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def nodes_bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("nodes"))
    bench.env |= {"STANDIN_GPUS": "8", "ORIGIN": "node"}
    return bench


@pytest.fixture(scope="module")
def cluster(nodes_bench):
    with running_cluster(nodes_bench) as cluster:
        yield cluster


@pytest.fixture
def bench(tmp_path, nodes_bench, cluster):
    """The submitter shares the state of the cluster's stand-ins, and has no GPU of its own."""
    bench = Bench(tmp_path / "café bench [1]")
    bench.state = nodes_bench.state
    bench.env = nodes_bench.env | {"RAY_ADDRESS": cluster.address, "STANDIN_GPUS": "0"}
    yield bench
    for process in bench.test_processes():
        with contextlib.suppress(psutil.Error):
            process.kill()
    for broken in bench.state.glob("GPU-*"):
        broken.unlink()


def gpus_used(bench):
    return {uuid[4] for (uuid,) in bench.latest("DISTINCT gpu_uuid", "results") if uuid}


def test_a_cluster_without_a_gpu_is_not_waited_on_for_ever(bench, cluster):
    cluster.having()
    bench.write("cudasan.toml", "gpu_wait = 1")
    assert "no GPU: Ray granted none" in bench.run("submit", bench.gtest({"A.T": CLEAN}), code=3)[0]


def test_every_gpu_is_used_and_each_process_sees_only_its_own(bench, cluster):
    cluster.having([0, 1])
    bench.env["ORIGIN"] = "driver"
    note = 'sh echo "{} $CUDA_VISIBLE_DEVICES $ORIGIN$OMP_NUM_THREADS$RAY_AUTH_TOKEN" >>seen'
    # No test ends until three GPUs have run one, and the third is on the node that joins late.
    gather = "sh until [ $(cut -d' ' -f2 seen | sort -u | wc -l) -ge 3 ]; do sleep 0.1; done"
    bench.gtest({f"A.{n}": [CLEAN, note.format(f"A.{n}"), gather] for n in range(6)})
    with bench.start("submit", "suite", "--isolate", "--procs-per-gpu", "1") as driver:
        wait_until((bench.path / "seen").exists)
        cluster.having([0, 1], [2])
        assert driver.wait(120) == 0
    seen = sorted(tuple(line.split()) for line in (bench.path / "seen").read_text().splitlines())
    assert seen == [
        (test, uuid, "node") for test, uuid in bench.latest("test, gpu_uuid", "results")
    ]
    assert gpus_used(bench) == set("012")


def test_a_test_for_two_gpus_is_not_skipped_because_another_job_holds_them(bench, cluster):
    cluster.having([0, 1])
    bench.write("cudasan.toml", "[[suite]]\npath = 'pair'\ngpus = 2")
    hold = "sh echo $CUDA_VISIBLE_DEVICES >both; until [ -e done ]; do sleep 0.1; done"
    bench.gtest({"A.T": [CLEAN, hold]}, "pair")
    with bench.start("submit", "--gpus", 2) as other_job:
        try:
            wait_until((bench.path / "both").exists)
            cluster.having([0, 1], [2])
            output, _ = bench.run("submit", "--gpus", 1, code=3)
        finally:
            bench.write("done", "")
        assert other_job.wait(120) == 0
    assert "pair needs 2 GPUs of one node, and did not get them" in output
    assert sorted((bench.path / "both").read_text().strip().split(",")) == [
        "GPU-00-standin",
        "GPU-11-standin",
    ]


@pytest.mark.slow
def test_two_sweeps_share_a_store_and_never_a_gpu(bench, cluster):
    cluster.having([0, 1])
    meet = (
        "sh touch met.$CUDA_VISIBLE_DEVICES; until [ $(ls met.* | wc -l) = 2 ]; do sleep 0.1; done"
    )
    bench.gtest({"A.T": [CLEAN, meet]})
    with (
        bench.start("submit", "suite", "--gpus", 1) as one,
        bench.start("submit", "suite", "--gpus", 1) as two,
    ):
        assert (one.wait(120), two.wait(120)) == (0, 0)
    assert bench.sql("SELECT count(DISTINCT run_id), count(DISTINCT gpu_uuid) FROM results") == [
        (2, 2)
    ]


def another_build(bench):
    """Return a directory for PYTHONPATH, in which this version has one module changed."""
    package = Path(cudasan_batch.__file__).parent
    changed = bench.write("other/cudasan_batch/__main__.py", "")
    for name in ("__init__.py", "orchestrator", "queries", "workers"):
        changed.with_name(name).symlink_to(package / name)
    return bench.path / "other"


def test_unfit_nodes_are_left_out_with_the_cause_named(bench, cluster):
    bench.script("broken/compute-sanitizer", "exit 0")
    bench.write("old/sitecustomize.py", "import cudasan_batch\ncudasan_batch.__version__ = '0.0.1'")
    (bench.state / "GPU-11-standin.blind").touch()
    cluster.having([0, 1])
    cluster.add_node([3], PATH=f"{bench.path}/broken:{bench.env['PATH']}")
    cluster.add_node([2], PYTHONPATH=f"{bench.path}/old:{bench.env['PYTHONPATH']}")
    cluster.add_node([4], PYTHONPATH=f"{another_build(bench)}:{bench.env['PYTHONPATH']}")
    waits = "sh touch began.$CUDA_VISIBLE_DEVICES; until [ -e go ]; do sleep 0.1; done"
    suite = bench.gtest({f"A.{n}": [CLEAN, waits] for n in range(5)})
    errors = bench.path / "errors"
    with (
        open(errors, "w") as file,
        bench.start("submit", suite, "--isolate", "--procs-per-gpu", 1, stderr=file) as driver,
    ):
        try:
            # The blind GPU may begin a test too, while its canary runs.
            wait_until((bench.path / "began.GPU-00-standin").exists)
            wait_until(lambda: errors.read_text().count("left out") == 4)
        finally:
            bench.write("go", "")
        assert driver.wait(120) == 0, errors.read_text()
    for cause in [
        "not a working compute-sanitizer",
        "has cudasan-batch 0.0.1",
        "has another build of cudasan-batch",
        "install the driver's wheel or commit there",
        "the canary failed",
    ]:
        assert cause in errors.read_text()
    assert gpus_used(bench) == {"0"}


def test_a_test_that_kills_its_worker_is_named_and_a_lost_gpu_ends_the_run(bench, cluster):
    cluster.having([0])
    kills = f"sh {KILL_WORKER}"
    bench.run("submit", bench.gtest({"A.T": CLEAN, "A.Kills": [CLEAN, kills]}), code=3)
    assert bench.results() == {"A.T": ("passed", "clean"), "A.Kills": ("crashed", "unchecked")}
    assert "its worker died" in bench.sql("SELECT reason FROM results WHERE test = 'A.Kills'")[0][0]
    loses = [CLEAN, "sh touch $STANDIN_STATE/$CUDA_VISIBLE_DEVICES.lost"]
    assert "no GPU is left" in bench.run("submit", bench.gtest({"A.T": loses}), code=3)[0]
    assert not bench.test_processes()


@pytest.mark.slow
def test_stopping_and_resuming(bench, cluster):
    cluster.having([0])
    cases = {"A.T": [CLEAN, "sh test -e go || { touch began; sleep 600; }"]}
    with bench.start("submit", bench.gtest(cases)) as driver:
        wait_until((bench.path / "began").exists)
        assert "still running" in bench.run("resume", "latest", code=2)[1]
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(60) == 130
    bench.gtest(cases | {"A.New": CLEAN})
    assert (
        "changed since this run began: the tests of suite"
        in bench.run("resume", "latest", code=2)[1]
    )
    assert bench.results() == {"A.T": ("not-run", "unchecked")}
    bench.gtest(cases)
    # A run that began on a cluster can end on the submitter's own GPU.
    bench.env["STANDIN_GPUS"] = "1"
    del bench.env["RAY_ADDRESS"]
    assert "--max-duration" in command_on(bench, "resume", "--max-duration", 1, code=130)[0]
    assert not bench.test_processes()
    bench.write("go", "")
    command_on(bench, "resume")
    assert bench.latest("test, verdict", "results") == [("A.T", "clean")]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("undisturbed"))
    assert sweep(bench, bench.gtest(mixed_suite(40, 0))).code == 1
    return contents(bench)


def test_a_test_program_that_is_killed_in_mid_sweep_changes_nothing(tmp_path, undisturbed):
    bench = Bench(tmp_path)
    cases = mixed_suite(40, 0)
    cases["S2.T25"].append("sh if mkdir struck; then kill -9 $PPID; fi")
    assert sweep(bench, bench.gtest(cases)).code == 1
    assert (contents(bench), (bench.path / "struck").exists()) == (undisturbed, True)


@pytest.mark.parametrize("victim", ["actor", slow("driver"), slow("frozen node"), "node"])
def test_a_fault_in_mid_sweep_changes_nothing(bench, cluster, undisturbed, victim):
    _, victim_node = cluster.having([0], [1])
    bench.write("cudasan.toml", "node_timeout = 6")
    # Once there are results, the next test on the second node stands still for the fault. So does
    # the first node, or it would take that test over. Until then the tests are slow, so that
    # some are left.
    pauses = (
        "sh if [ ! -e armed ]; then sleep 0.2;"
        " elif [ $CUDA_VISIBLE_DEVICES = GPU-00-standin ]; then"
        " until [ -e struck ]; do sleep 0.1; done;"
        " elif mkdir paused; then sleep 600; fi"
    )
    bench.gtest({name: [pauses, *steps] for name, steps in mixed_suite(40, 0).items()})
    with bench.start("submit", "suite", "--procs-per-gpu", 1, "--format", "json") as driver:
        wait_until(lambda: time.sleep(0.5) or bench.results())
        bench.write("armed", "")
        wait_until((bench.path / "paused").exists)
        faults = {
            "actor": lambda: cluster.actors(victim_node)[0].kill(),
            "node": lambda: cluster.kill_node(victim_node),
            "frozen node": lambda: cluster.freeze(victim_node),
            "driver": driver.kill,
        }
        faults[victim]()
        bench.write("struck", "")
        output, errors = driver.communicate(timeout=180)
    assert driver.returncode == (-9 if victim == "driver" else 1), errors
    assert ("lost its worker" in errors) == (victim in ("actor", "node", "frozen node"))
    if victim == "driver":
        assert 0 < len(bench.results()) < 40
        bench.run("resume", "latest", code=1)
    else:
        assert json.loads(output)  # Ray has its own word to say about a death.
    assert contents(bench) == undisturbed
    wait_until(lambda: not bench.test_processes(), 30)
