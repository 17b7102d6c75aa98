"""A real Ray cluster of several nodes on this machine, on loopback and with a token."""

import contextlib
import json
import os
import socket
from unittest.mock import patch

import psutil

from cudasan_batch.orchestrator.execute.ray_session import private_variables

_SMALL = {"num_cpus": 0, "object_store_memory": 80 * 2**20, "no_monitor": True}
_SMALL |= {"include_dashboard": False, "include_log_monitor": False}
_COMMANDS = [
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
]
_FAKE_HEAD_ID = "f" * 51 + "0" * 5
_FAKE_SWITCHES = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_agent(process):
    with contextlib.suppress(psutil.Error):
        return "agent" in " ".join(process.cmdline()[:3]).lower()
    return False


class Cluster:
    def __init__(self, bench, variables, head):
        self._env = {**bench.env, **variables}
        self._frozen = []
        #: The nodes that `having` has made, by their GPUs.
        self._plain = {}
        bench.env.update({k: v for k, v in variables.items() if k != "HOME"})
        with patch.dict(os.environ, self._env, clear=True):
            import ray.cluster_utils
            from ray._private import ray_constants
            from ray._raylet import AuthenticationTokenLoader

            # Ray reads this at its first import, which may have been without our variables.
            ray_constants.ENABLE_RAY_CLUSTER = False
            AuthenticationTokenLoader.instance().reset_cache()
            self._cluster = ray.cluster_utils.Cluster(shutdown_at_exit=False)
            self.head = self._cluster.add_node(num_gpus=0, **_SMALL | head)
        self.address = self._cluster.address
        assert self.address.startswith("127.0.0.1:")

    def add_node(self, gpus, **env):
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
        with patch.dict(os.environ, {**self._env, **visible, **env}, clear=True):
            return self._cluster.add_node(num_gpus=len(gpus), **_SMALL)

    def having(self, *nodes):
        """Leave the cluster with one node for each list of GPUs, reusing those that it has."""
        self.thaw()
        wanted = [tuple(gpus) for gpus in nodes]
        kept = {gpus: self._plain.get(gpus) for gpus in wanted}
        alive = set(self._cluster.worker_nodes)
        for node in alive - set(kept.values()):
            # Ray would go on placing actors on a killed node for ten seconds.
            self._remove_node(node, gracefully=True)
        self._plain = {g: node if node in alive else self.add_node(g) for g, node in kept.items()}
        return list(self._plain.values())

    @staticmethod
    def raylet(node):
        return psutil.Process(node.all_processes["raylet"][0].process.pid)

    def actors(self, node):
        return [
            each for each in self.raylet(node).children() if "GpuActor" in " ".join(each.cmdline())
        ]

    def kill_node(self, node):
        self._remove_node(node, gracefully=False)

    def _remove_node(self, node, *, gracefully):
        agents = [each for each in self.raylet(node).children() if _is_agent(each)]
        self._cluster.remove_node(node, allow_graceful=gracefully)
        _kill(agents)  # They would outlive it by minutes.

    def freeze(self, node):
        """Stop a node's Ray processes. Its tests and their guard run on, as if Ray hung."""
        for process in [self.raylet(node), *self.raylet(node).children()]:
            with contextlib.suppress(psutil.Error):
                process.suspend()
                self._frozen.append(process)

    def thaw(self):
        while self._frozen:
            with contextlib.suppress(psutil.Error):
                self._frozen.pop().resume()

    def close(self):
        self.thaw()
        for node in [*self._cluster.worker_nodes, self.head]:
            self.kill_node(node)


@contextlib.contextmanager
def running_cluster(bench, **head):
    with (
        private_variables() as variables,
        contextlib.closing(Cluster(bench, variables, head)) as cluster,
    ):
        yield cluster


@contextlib.contextmanager
def autoscaling_cluster(bench, most):
    """Ray's autoscaler starts nodes of one GPU here. Yields a function that gives their ids.

    Ray's own AutoscalingCluster would end every Ray on this machine.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    node = {"CPU": 0, "GPU": 1, "object_store_memory": _SMALL["object_store_memory"]}
    config = {
        "cluster_name": "test",
        "provider": {
            # By its own name it needs a file of defaults that Ray's wheel lacks.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            **dict.fromkeys(_FAKE_SWITCHES, True),
        },
        **{f"{part}_commands": [] for part in _COMMANDS},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "max_workers": most,
        "upscaling_speed": 99,
        "idle_timeout_minutes": 0.05,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": node, "node_config": {}, "min_workers": 0, "max_workers": most},
        },
    }
    bench.env |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    bench.env |= {"RAY_enable_autoscaler_v2": "1"}
    ids = ["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"]
    with running_cluster(
        bench,
        no_monitor=False,
        gcs_server_port=port,
        autoscaling_config=str(bench.write("autoscaler.json", json.dumps(config))),
        env_vars=dict.fromkeys(ids, _FAKE_HEAD_ID),
    ) as cluster:
        bench.env["RAY_ADDRESS"] = cluster.address
        autoscaler = psutil.Process(cluster.head.all_processes["monitor"][0].process.pid)

        def nodes():
            with contextlib.suppress(psutil.NoSuchProcess):
                return {each.pid for each in autoscaler.children() if each.name() == "raylet"}
            return nodes() if autoscaler.is_running() else set()

        try:
            yield nodes
        finally:
            _kill([autoscaler, *autoscaler.children(recursive=True)])
