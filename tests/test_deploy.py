import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from cudasan_batch.orchestrator.cli.app import app
from cudasan_batch.orchestrator.cluster.session import private_variables
from standins.bench import CLEAN, wait_until

DEPLOY = Path(__file__).parents[1] / "deploy"


@pytest.mark.parametrize(
    "name", ["kuberay.yaml", "github-nightly.yml", "slurm.sbatch", "cudasan-nightly.service"]
)
def test_a_nightly_job_is_a_valid_command_with_authentication_on(name):
    text = (DEPLOY / name).read_text()
    if name.endswith("ml"):  # Joins its folded lines.
        text = yaml.dump_all(yaml.safe_load_all(text), width=1000)
    assert re.search(r"(?i)mode[=:] ?token", text)
    arguments = shlex.split(re.search(r"cudasan-batch submit (.*)", text)[1])
    assert (
        get_command(app).commands["submit"].make_context("submit", arguments).params["max_duration"]
    )


def test_a_cluster_of_plain_hosts_sweeps_and_refuses_a_wrong_token(bench):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with private_variables() as variables, contextlib.ExitStack() as stack:
        token = bench.write("token", variables.pop("RAY_AUTH_TOKEN"))
        bench.env |= {**variables, "RAY_PORT": str(port), "RAY_AUTH_TOKEN_PATH": str(token)}
        for role, gpus in [("head", 0), ("worker", 1)]:
            options = [
                f"--num-gpus={gpus}",
                "--num-cpus=0",
                "--min-worker-port=0",
                "--max-worker-port=0",
                "--object-store-memory=100000000",
            ]
            log = stack.enter_context(open(bench.path / role, "w+"))
            command = [DEPLOY / "ray-node.sh", role, "127.0.0.1", *options]
            env = {**bench.env, "PYTHONUNBUFFERED": "1"}
            node = stack.enter_context(
                subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
            )
            stack.callback(os.killpg, node.pid, signal.SIGKILL)
            wait_until(lambda log=log: "Ray runtime started" in Path(log.name).read_text())
        submit = ["submit", bench.gtest({"A.T": CLEAN}), "--address", f"127.0.0.1:{port}"]
        bench.run(*submit)
        bench.env["RAY_AUTH_TOKEN_PATH"] = str(bench.write("wrong", "0" * 64))
        assert re.search(r"(?is)cannot join.*token", bench.run(*submit, code=3)[0])
