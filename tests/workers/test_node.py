import os
import pickle
import signal
import sys
from contextlib import closing, suppress
from dataclasses import fields

import psutil
import pytest

from cudasan_batch.workers.model import test as model
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.errors import GpuError, OptionError
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.node import gpus
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import describe, locate, parse_options
from standins.bench import CLEAN, DATA, wait_until
from standins.in_process import NVML, sweep

OLD_HELP = "Version 2023.1.1\n" + "".join(
    f"  --{name} arg\n"
    for name in ("tool", "prefix", "padding", "kernel-regex", "track-unused-memory")
)
GPU = "GPU-00-standin"


def release(bench, help):
    bench.write("help", help)
    return describe([str(bench.script("sanitizer", f"cat '{bench.path}/help'"))], os.environ)


def test_flags_follow_the_release(bench):
    options = parse_options(["--track-unused-memory=yes", "--padding", "32", "--kernel-name kns=a"])
    new = release(bench, (DATA / "help-2026.4.txt").read_text())
    assert new.version == "2026.4.0"
    assert new.flags(Checks("initcheck", options=options))[1:] == [
        "--track-unused-memory",
        "--padding=32",
        "--kernel-name=kns=a",
    ]
    old = release(bench, OLD_HELP)
    assert old.flags(Checks("memcheck", options=options))[1:] == [
        "--padding=32",
        "--track-unused-memory=yes",
        "--kernel-regex=kns=a",
    ]
    assert old.stream_flags(Checks("memcheck"), "P") == ["--prefix=P"]
    with pytest.raises(OptionError, match="did you mean --padding"):
        new.flags(Checks("memcheck", options=(("pading", "1"),)))


@pytest.mark.parametrize("argument", ["--log-file=x", "--print-limit 5", "-q", "stray"])
def test_options_that_would_blind_the_sweep_are_refused(argument):
    with pytest.raises(OptionError):
        parse_options([argument])


def test_the_sanitizer_is_sought_as_stated_then_on_path_then_in_the_toolkit(bench):
    stated, on_path, toolkit = (bench.script(f"{d}/bin/compute-sanitizer", "") for d in "abc")
    env = {"PATH": str(on_path.parent), "CUDA_HOME": str(bench.path / "c")}
    found = [locate(str(stated), env), locate(None, env), locate(None, {**env, "PATH": "/nowhere"})]
    assert found == [str(stated), str(on_path), str(toolkit)]


@pytest.mark.parametrize(
    ("selection", "indices"),
    [
        (None, "012"),
        ("2,0", "20"),
        ("GPU-11", "1"),
        ("1,7,0", "1"),
        ("", ""),
        ("-1", ""),
        ("GPU-", ""),
    ],
)
def test_cuda_visible_devices_is_respected(bench, monkeypatch, selection, indices):
    monkeypatch.setattr(gpus, "pynvml", NVML)
    monkeypatch.setenv("STANDIN_GPUS", "3")
    monkeypatch.setenv("STANDIN_STATE", str(bench.state))
    if indices:
        assert "".join(gpu.uuid[4] for gpu in gpus.visible_gpus(selection)) == indices
    else:
        with pytest.raises(GpuError, match="CUDA_VISIBLE_DEVICES"):
            gpus.visible_gpus(selection)


@pytest.mark.parametrize(
    ("state", "cause"),
    [("lost", "GPU is lost"), ("ecc", "uncorrected"), ("blind", "canary failed")],
)
def test_a_gpu_that_goes_bad_is_retired_before_its_results_count(bench, state, cause):
    breaks = f"sh sleep 0.5; touch .state/{GPU}.{state}"
    swept = sweep(bench, bench.gtest({"A.T": [CLEAN, breaks, "fail"]}))
    assert cause in swept.run.problems[0]
    assert (swept.code, swept.verdicts) == (3, {"A.T": ("not-run", "unchecked")})


def test_the_guard_kills_what_a_silent_owner_started(bench):
    escapes = ["sh", "-c", "setsid sleep 600 & exec env -u CUDASAN_OWNER sleep 600"]
    with (
        closing(Processes(bench.env, heartbeat_timeout=1)) as processes,
        processes.start(Program("command", tuple(escapes), "/")) as process,
    ):
        assert wait_until(process.exit_status, 60) == -signal.SIGKILL
        wait_until(lambda: not bench.test_processes())


def test_a_test_does_not_inherit_blocked_signals(bench):
    check = "import signal; print(signal.pthread_sigmask(signal.SIG_BLOCK, []))"
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with closing(Processes(bench.env)) as processes:
            assert (
                processes.capture(Program("command", (sys.executable, "-c", check), "/"))[1]
                == "set()\n"
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@pytest.mark.parametrize("kind", [model.Test, Observation])
def test_every_field_travels_between_driver_and_worker(kind):
    sent = kind(*(field.name for field in fields(kind)))
    assert pickle.loads(pickle.dumps(sent)) == sent


def test_a_process_that_leaves_its_session_and_its_environment_does_not_outlive_the_sweep(bench):
    quiet = "stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL"
    start = f"subprocess.Popen(['/bin/sleep', '600'], env={{}}, start_new_session=True, {quiet})"
    bench.write("escape.py", f"import subprocess\nprint({start}.pid, file=open('pid', 'w'))")
    sweep(bench, "python escape.py")
    pid = int((bench.path / "pid").read_text())

    def gone():
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    try:
        wait_until(gone, 10)
    finally:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def test_a_canary_counts_only_for_its_own_gpu(bench):
    bench.env["STANDIN_GPUS"] = "2"
    (bench.state / f"{GPU}.blind").touch()
    swept = sweep(
        bench, bench.gtest({f"A.{n}": [CLEAN, "sleep 100"] for n in range(6)}), isolate=True
    )
    assert {row.gpu_uuid for row in swept.rows} == {"GPU-11-standin"}
    assert "the canary failed" in swept.run.notes[0]
