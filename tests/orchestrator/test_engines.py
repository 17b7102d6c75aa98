"""Which engine runs a sweep's workers, and what each does when a process dies."""

import os
import pty
import shutil
import signal

import psutil
import pytest

from cudasan_batch.orchestrator.api import Resources
from cudasan_batch.orchestrator.execute.placement import Engine, Placement, with_engine
from cudasan_batch.workers.node.worker import Setup
from standins.bench import CLEAN, FIND_WORKER, KILL_WORKER, OVERRUN, wait_until
from standins.commands import command_on, rows
from standins.marks import slow

GPU = "GPU-00-standin"
both_engines = pytest.mark.parametrize("engine", ["local", slow("ray")])


@pytest.mark.parametrize(
    ("asked", "gpus", "address", "chosen"),
    [
        ("auto", 1, None, Engine.LOCAL),
        ("auto", 2, None, Engine.RAY_OR_LOCAL),
        ("auto", 0, "head:6379", Engine.RAY),
        ("ray", 1, None, Engine.RAY),
        ("local", 2, None, Engine.LOCAL),
    ],
)
def test_auto_is_ray_unless_there_is_just_one_gpu_here(asked, gpus, address, chosen):
    placement = Placement(Setup(checks=()), address, gpus=(GPU,) * gpus)
    assert with_engine(placement, Resources(engine=asked)).engine is chosen


def test_the_local_engine_takes_no_address(bench):
    bench.env |= {"CUDASAN_ENGINE": "local", "RAY_ADDRESS": "127.0.0.1:1"}
    errors = command_on(bench, "submit", bench.gtest({"A.T": CLEAN}), code=2)[1]
    assert "takes no address, but --address or RAY_ADDRESS gives 127.0.0.1:1" in errors
    assert not bench.store.exists()


RAY_THAT_TIMES_OUT = """
def init(**options):
    raise Exception("The current node timed out during startup")

def shutdown():
    pass
"""


def break_ray(bench, module):
    bench.write("broken/ray.py", module)
    bench.env["PYTHONPATH"] += f":{bench.path}/broken"


def test_if_ray_cannot_start_the_local_engine_uses_every_gpu_and_the_run_passes(bench):
    break_ray(bench, RAY_THAT_TIMES_OUT)
    bench.env["STANDIN_GPUS"] = "2"
    meet = "sh touch $CUDA_VISIBLE_DEVICES; until [ $(ls GPU-* | wc -l) = 2 ]; do sleep 0.02; done"
    suite = bench.gtest({"A.One": [CLEAN, meet], "A.Two": [CLEAN, meet]})
    errors = bench.run("submit", suite, "--isolate", "--procs-per-gpu", 1)[1]
    assert "with the local engine, because Ray did not start: The current node timed out" in errors
    assert bench.latest("gpu_uuid, verdict", "results") == [
        (GPU, "clean"),
        ("GPU-11-standin", "clean"),
    ]
    assert not bench.processes()


@pytest.mark.slow
def test_a_ray_that_was_asked_for_is_not_replaced_and_resume_takes_another_engine(bench):
    break_ray(bench, "raise ImportError('its library is missing')")
    output = bench.run("submit", bench.gtest({"A.T": CLEAN}), "--engine", "ray", code=3)[0]
    assert "Ray did not start: its library is missing" in output
    bench.env["CUDASAN_ENGINE"] = "ray"
    assert "going on with" not in bench.run("resume", "--engine", "local")[1]
    assert bench.results() == {"A.T": ("passed", "clean")}


@both_engines
def test_a_dead_workers_replacement_runs_the_canary_again(bench, engine):
    blind = f".state/{GPU}.blind"
    canary_has_begun = "until [ -s .state/canaries ]; do sleep 0.02; done"
    once = f"{canary_has_begun}; touch {blind}; {FIND_WORKER}; echo $p >killed; {KILL_WORKER}"
    suite = bench.gtest({"A.T": [CLEAN, f"sh [ -e {blind} ] || {{ {once}; }}"]})
    with bench.start("submit", suite, "--engine", engine) as driver:
        output, errors = driver.communicate(timeout=240)
    assert driver.returncode == 3, errors
    assert "lost its worker" in errors and "the canary failed" in output
    notes = bench.run("summary", "-v")[0]
    assert "Time: start-up" in notes and "In the processes" not in notes  # None of them ended.
    assert bench.results() == {"A.T": ("not-run", "unchecked")}
    killed = int((bench.path / "killed").read_text())
    first, *later = map(int, (bench.state / "canaries").read_text().split())
    # The driver runs the first canary while Ray starts, and the first worker does not repeat it.
    assert first == (driver.pid if engine == "ray" else killed)
    assert later and killed not in later


def test_a_test_that_always_kills_its_local_worker_is_named(bench):
    suite = bench.gtest({"A.Overruns": OVERRUN, "A.Kills": [CLEAN, f"sh {KILL_WORKER}"]})
    errors = bench.run("submit", suite, code=1)[1]
    assert "lost its worker: its process died: Killed" in errors
    assert bench.results() == {
        "A.Overruns": ("passed", "findings"),
        "A.Kills": ("crashed", "unchecked"),
    }
    assert "its worker died" in bench.sql("SELECT reason FROM results WHERE test = 'A.Kills'")[0][0]
    wait_until(lambda: not bench.processes(), 30)


FREEZE_WORKER = f"{FIND_WORKER}; kill -STOP $p; touch frozen; sleep 600"


def test_a_frozen_local_worker_is_replaced(bench):
    bench.write("cudasan.toml", "node_timeout = 2")
    suite = bench.gtest({"A.T": [CLEAN, f"sh [ -e frozen ] || {{ {FREEZE_WORKER}; }}"]})
    assert "lost its worker: no answer for 2 s" in bench.run("submit", suite)[1]
    assert bench.results() == {"A.T": ("passed", "clean")}
    wait_until(lambda: not bench.processes(), 30)


def test_a_local_worker_that_cannot_start_ends_the_run_with_its_cause(bench):
    exits = "import os, sys\nif '-P' in sys.orig_argv: os.write(2, b'no room\\n'); os._exit(1)"
    bench.write("broken/sitecustomize.py", exits)
    bench.env["PYTHONPATH"] = f"{bench.path}/broken:{bench.env['PYTHONPATH']}"
    output = bench.run("submit", bench.gtest({"A.T": CLEAN}), code=3)[0]
    assert "no GPU is left" in output and "lost its worker: no room" in output


@pytest.mark.parametrize(
    ("engine", "step"),
    [
        ("local", "touch began"),
        ("local", f"{FIND_WORKER}; kill -STOP $p; touch began"),
        ("ray", "touch began"),
    ],
    ids=["local", "local and frozen", "ray"],
)
def test_a_killed_driver_takes_its_workers_and_its_tests_with_it(bench, engine, step):
    suite = bench.gtest({"A.T": [CLEAN, f"sh {step}", "hang"]})
    with bench.start("submit", suite, "--engine", engine, start_new_session=True) as driver:
        wait_until((bench.path / "began").exists)
        homes = {each.info["environ"].get("RAY_TMPDIR") for each in bench.processes()} - {None}
        psutil.Process(driver.pid).kill()
    # Ray's agents end only after they have tried for a minute to reach the dead head.
    agents = {"ray::DashboardAgent", "ray::RuntimeEnvAgent"}
    wait_until(lambda: all(agents & set(each.info["cmdline"]) for each in bench.processes()))
    assert len(homes) == (engine == "ray")
    for home in homes:
        shutil.rmtree(home, ignore_errors=True)  # Another test's driver may have done so.
    assert rows(bench.store, "runs")[0]["status"] == "interrupted"


@both_engines
def test_ctrl_c_on_a_terminal_leaves_a_run_to_resume_and_no_process(bench, engine):
    bench.gtest({"A.T": CLEAN}, "quick")
    bench.gtest(
        {"B.T": [CLEAN, "sh test -e go || { touch began; setsid sleep 600 & sleep 600; }"]}, "slow"
    )
    screen, terminal = pty.openpty()
    bench.env |= {"TERM": "xterm", "COLUMNS": "150", "CUDASAN_ENGINE": engine}
    with bench.start("submit", "quick", "slow", stderr=terminal, start_new_session=True) as driver:
        shown = ""
        while not ("1 of 2 done" in shown and (bench.path / "began").exists() and bench.results()):
            assert driver.poll() is None
            shown += os.read(screen, 65536).decode(errors="replace")
        assert "1 running: memcheck slow" in shown
        assert rows(bench.store, "runs")[0]["status"] == "running"
        sockets = [each for process in bench.processes() for each in process.net_connections()]
        addresses = {
            address.ip for each in sockets for address in (each.laddr, each.raddr) if address
        }
        assert bool(sockets) == (engine == "ray")
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == 130
    assert not bench.test_processes()
    assert "lost its worker" not in str(bench.latest("notes", "runs"))
    assert bench.results() == {"A.T": ("passed", "clean"), "B.T": ("not-run", "unchecked")}
    bench.write("go", "")
    command_on(bench, "resume", "latest")
    assert bench.latest("test, verdict", "results") == [("A.T", "clean"), ("B.T", "clean")]
