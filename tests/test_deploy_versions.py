"""What the image must agree on with the KubeRay job, and with the product."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement

DEPLOY = Path(__file__).parents[1] / "deploy"


def test_the_kuberay_job_has_the_images_ray_and_waits_for_no_worker():
    _, cron_job = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    job = cron_job["spec"]["jobTemplate"]
    cluster = job["rayClusterSpec"]
    assert f"ARG RAY={cluster['rayVersion']}\n" in (DEPLOY / "Dockerfile").read_text()
    (workers,) = cluster["workerGroupSpecs"]
    assert (workers["replicas"], workers["minReplicas"]) == (0, 0)
    assert cluster["enableInTreeAutoscaling"]
    (container,) = workers["template"]["spec"]["containers"]
    most = workers["maxReplicas"] * int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert re.search(rf"--gpus {most}\b", job["entrypoint"])


def test_the_image_finds_the_wheels_sanitizer_before_the_toolkits(bench):
    """The Dockerfile's last commands run here on a copy of the image's layout."""
    text = (DEPLOY / "Dockerfile").read_text()
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    (version,) = re.findall(r"ARG SANITIZER=(\S+)", text)
    extra = map(Requirement, project["optional-dependencies"]["sanitizer"])
    assert version in {each.name: each.specifier for each in extra}["nvidia-cuda-sanitizer-api"]
    assert "source[sanitizer]" in text

    bench.script("toolkit/compute-sanitizer", "echo --tool")
    wheel = "opt/cudasan-batch/venv/lib/python3.12/site-packages/nvidia/cu13/bin"
    bench.script(f"{wheel}/compute-sanitizer", "echo --tool --dump-kernel-launches")
    bench.script("opt/cudasan-batch/venv/bin/pip", "true")
    *_, link, check = re.findall(r"^RUN (.*)", text, re.MULTILINE)
    (path,) = re.findall(r"^ENV (PATH=\S+)", text, re.MULTILINE)

    def passes(command):
        script = f"{path}; {command}".replace("/opt/", '"$PWD"/opt/')
        env = {"PATH": f"{bench.path}/toolkit:{os.defpath}"}
        return not subprocess.run(["sh", "-c", script], cwd=bench.path, env=env).returncode

    assert [passes(check), passes(link), passes(check)] == [False, True, True]
