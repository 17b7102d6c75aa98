"""What NVML says of a real GPU, in whichever mode it is. No test changes a GPU's settings."""

import re
import subprocess

import pytest

from cudasan_batch.workers.node.gpus import check_health, visible_gpus

pytestmark = pytest.mark.gpu


def nvidia_smi(*arguments):
    return subprocess.check_output(["nvidia-smi", *arguments], text=True)


def test_gpus_and_slices_are_as_nvidia_smi_lists_them():
    gpus = {gpu.uuid: gpu for gpu in visible_gpus(None)}
    expected = set(re.findall(r"UUID: (MIG-[^)]+)", nvidia_smi("-L")))
    fields = "--query-gpu=uuid,compute_cap,compute_mode,mig.mode.current"
    for line in nvidia_smi(fields, "--format=csv,noheader").splitlines():
        uuid, capability, mode, mig = line.split(", ")
        if mig != "Enabled":
            expected.add(uuid)
            assert gpus[uuid].capability == tuple(map(int, capability.split(".")))
            assert gpus[uuid].exclusive == (mode == "Exclusive_Process")
    assert gpus.keys() == expected
    for gpu in gpus.values():
        check_health(gpu)


def test_two_sweeps_at_once_on_one_gpu_find_the_same_defects(real):
    real.env["CUDA_VISIBLE_DEVICES"] = visible_gpus(None)[0].uuid
    with (
        real.start("demo", "--store", real.store) as one,
        real.start("demo", "--store", real.store) as two,
    ):
        said = one.communicate(timeout=300)[1] + two.communicate(timeout=300)[1]
    assert said.count("in use by another sweep") == 1
    assert real.sql("SELECT count(*) FROM findings GROUP BY run_id") == [(5,), (5,)]
