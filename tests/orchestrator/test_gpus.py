"""Exclusive-process mode, MIG and unsupported GPUs, through NVML's stand-in."""

import json
import subprocess
import sys

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.workers.model.errors import GpuError
from cudasan_batch.workers.model.gpu import Gpu
from cudasan_batch.workers.node import gpus
from cudasan_batch.workers.node.gpus import visible_gpus
from cudasan_batch.workers.sanitizer.releases import why_unsupported
from standins.bench import CLEAN, OVERRUN
from standins.commands import command_on
from standins.in_process import standing_in, sweep

GPU = "GPU-00-standin"


def doctor(bench, code=0):
    output, _ = command_on(bench, "doctor", "--format", "json", code=code)
    return {row["check"]: row["detail"] for row in json.loads(output)}


@pytest.fixture
def exclusive(bench):
    """The stand-in sanitizer lists in this file each process that was given error 46."""
    (bench.state / f"{GPU}.exclusive").touch()
    return bench.state / f"{GPU}.refused"


@pytest.fixture
def other_user(bench, exclusive):
    """A process that is no sweep's, and has the GPU until soon after the file `leave` exists."""
    hold = (
        "import os, sys, time\n"
        "os.lockf(os.open(sys.argv[1], os.O_RDWR), os.F_LOCK, 0)\n"
        "print(flush=True)\n"
        "while not os.path.exists('leave'): time.sleep(0.01)\n"
        "time.sleep(0.3)"
    )
    command = [sys.executable, "-S", "-c", hold, bench.state / f"{GPU}.exclusive"]
    with subprocess.Popen(command, cwd=bench.path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_an_exclusive_gpu_runs_one_process_at_a_time_canaries_included(bench, exclusive):
    cases = {"A.Faults": OVERRUN, "A.Skips": [CLEAN, "skip"], "A.One": CLEAN, "A.Two": CLEAN}
    tools = ["memcheck", "racecheck"]
    swept = sweep(bench, bench.gtest(cases), tools=tools, isolate=True, procs_per_gpu=4)
    assert not exclusive.exists()
    assert (swept.code, swept.attributed) == (1, {("A.Faults", "invalid-access", "confirmed")})
    assert {tuple(tuning.procs) for tuning in swept.run.tuning} == {(1,)}


def test_no_test_starts_on_an_exclusive_gpu_while_suites_are_listed(bench, exclusive):
    bench.gtest({"A.T": CLEAN}, "quick")
    slow = bench.gtest({"A.T": CLEAN}, "slow")
    waits = "until [ -e admitted ]; do sleep 0.02; done; touch listed"
    bench.script("wrapper", f'case "$*" in *list*) {waits};; esac; "{slow}" "$@"')

    def too_early(event):
        if isinstance(event, events.Progress):  # The first suite has had its chance to start.
            bench.write("admitted", "")
        return isinstance(event, events.BatchStarted) and not (bench.path / "listed").exists()

    settings = "[[suite]]\npath = 'quick'\n[[suite]]\npath = 'wrapper'\nkind = 'gtest'"
    swept = sweep(bench, settings=settings, until=too_early)
    assert (swept.code, len(swept.batches)) == (0, 2)


def test_a_sweep_waits_for_another_users_process_to_leave(bench, exclusive, other_user):
    def leave(event):
        if isinstance(event, events.BatchStarted):
            bench.write("leave", "")

    assert sweep(bench, bench.gtest({"A.T": CLEAN}), until=leave).code == 0
    assert not exclusive.exists()


def test_a_gpu_that_another_user_keeps_is_left_out_and_gives_no_finding(
    bench, other_user, monkeypatch
):
    monkeypatch.setattr(gpus, "WAIT_SECONDS", 0.1)
    cause = f"exclusive-process mode and process {other_user.pid} has it"
    swept = sweep(bench, bench.gtest({"A.T": CLEAN}))
    assert (swept.code, swept.findings) == (3, [])
    assert cause in swept.run.problems[0]
    assert cause in doctor(bench, code=3)[f"memcheck on {GPU[:12]}"]


def test_an_mps_server_is_no_obstacle(bench, exclusive, monkeypatch):
    monkeypatch.setattr(gpus, "WAIT_SECONDS", 0.1)
    (bench.state / f"{GPU}.mps").touch()
    assert sweep(bench, bench.gtest({"A.One": CLEAN, "A.Two": CLEAN}), isolate=True).code == 0
    assert len((bench.state / "canaries").read_text().split()) == 1


def test_doctor_runs_one_canary_at_a_time_on_an_exclusive_gpu(bench, exclusive):
    checks = doctor(bench)
    assert "exclusive-process mode" in checks[GPU]
    assert list(checks.values()).count("found its canary") == 4


def test_a_prohibited_gpu_is_left_out(bench):
    (bench.state / f"{GPU}.prohibited").touch()
    assert "`prohibited`" in sweep(bench, bench.gtest({"A.T": CLEAN})).run.problems[0]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, "MIG-00 MIG-03 GPU-11"),
        ("1,0", "GPU-11 MIG-00 MIG-03"),
        ("GPU-00", "MIG-00 MIG-03"),
        ("MIG-03-standin,1", "MIG-03 GPU-11"),
        ("MIG-03-standin,0", "MIG-03 MIG-00"),
        ("2,1", "GPU-11"),
    ],
)
def test_a_gpu_in_mig_mode_stands_for_its_slices(bench, selection, expected):
    bench.env["STANDIN_GPUS"] = "3"
    (bench.state / f"{GPU}.mig").write_text("0 3")
    (bench.state / "GPU-22-standin.mig").touch()
    with standing_in(bench):
        assert " ".join(gpu.uuid[:6] for gpu in visible_gpus(selection)) == expected
        with pytest.raises(GpuError, match="MIG mode is on, and there is no slice"):
            visible_gpus("2")


def test_ray_hands_out_each_slice_as_a_gpu_and_an_exclusive_one_is_never_shared(bench):
    (bench.state / f"{GPU}.mig").write_text("0 3")
    for place in (0, 3):
        (bench.state / f"MIG-0{place}-standin.exclusive").touch()
    meet = "sh touch $CUDA_VISIBLE_DEVICES; until [ $(ls MIG-* | wc -l) = 2 ]; do sleep 0.02; done"
    suite = bench.gtest({"A.One": [CLEAN, meet], "A.Two": [CLEAN, meet]})
    bench.run("submit", suite, "--isolate", "--tool", "all", "--procs-per-gpu", 4)
    assert not list(bench.state.glob("*.refused"))
    assert bench.latest("DISTINCT gpu_uuid, gpu_name", "results") == [
        (f"MIG-0{place}-standin", "NVIDIA H100 80GB HBM3 MIG 1g.10gb") for place in (0, 3)
    ]


def test_two_slices_are_not_two_gpus_to_one_process(bench):
    (bench.state / f"{GPU}.mig").write_text("0 3")
    bench.gtest({"A.T": CLEAN})
    swept = sweep(bench, settings="[[suite]]\npath = 'suite'\ngpus = 2")
    assert (swept.code, swept.batches) == (3, [])
    assert "needs 2 GPUs" in swept.run.problems[0]


@pytest.mark.parametrize(
    ("version", "capability", "advice"),
    [
        ("2025.3.1", (7, 0), "CUDA 12"),
        ("2026.4.0", (6, 1), "CUDA 12"),
        ("2025.2.1", (7, 0), None),
        ("2025.3", (7, 5), None),
        ("2022.2.1", (9, 0), "2022.3 or later"),
        ("2022.2.1", (8, 6), None),
        ("2022.2.1", (10, 0), "2024.4 or later"),
        ("2024.4.0", (10, 0), None),
        ("unknown", (7, 0), None),
        ("2026.4.0", None, None),
    ],
)
def test_each_release_supports_the_gpus_of_its_notes(version, capability, advice):
    said = why_unsupported(version, Gpu(GPU, "model", "", "", capability))
    assert advice in said if advice else said is None


def test_an_unsupported_gpu_is_named_by_doctor_and_left_out_of_a_sweep(bench):
    bench.env["STANDIN_GPUS"] = "2"
    (bench.state / f"{GPU}.capability").write_text("7.0")
    refusal = "2025.3.1 does not support the NVIDIA H100 80GB HBM3 (compute capability 7.0)"
    checks = doctor(bench, code=3)
    assert refusal in checks[GPU]
    assert "7.5 (Turing) and later" in checks["compute-sanitizer"]
    swept = sweep(bench, bench.gtest({"A.T": CLEAN}))
    assert (swept.code, swept.rows[0].gpu_uuid) == (0, "GPU-11-standin")
    assert refusal in swept.run.notes[0]
