"""The Ray actor around a `Worker`.

Nodes import this module, so it imports nothing else of the orchestrator.
"""

import os
import pickle
import socket
from typing import Any

import ray


def node_environment() -> dict[str, str]:
    """Return the environment that `ray start` was given.

    A worker's own environment has Ray's additions, such as OMP_NUM_THREADS=1.
    """
    import psutil

    raylet = psutil.Process(int(os.environ.get("RAY_RAYLET_PID") or os.getppid()))
    return {name: value for name, value in raylet.environ().items() if not name.startswith("RAY_")}


def actor_class() -> Any:
    # The class is defined in a function so that it travels by value. A node that lacks this
    # product, or has another release of it, can then say so instead of failing to start the actor.
    # Only bytes pass in and out, so Ray Client's server on the head needs no product either.
    class GpuActor:
        def join(self, version: str, digest: str, pickled_setup: bytes) -> bytes:
            """Answer with the node's id, the worker's name, and a WorkerInfo or a refusal."""
            node = ray.get_runtime_context().get_node_id()
            gpu = str(ray.get_gpu_ids()[0])
            name = f"{socket.gethostname()} GPU {gpu}"
            answer = self._difference(version, digest) or self._start_worker(gpu, pickled_setup)
            return pickle.dumps((node, name, answer))

        def _difference(self, version: str, digest: str) -> str | None:
            """Say how this node's installation differs from the driver's, if it does."""
            remedy = "install the driver's wheel or commit there, and restart its Ray"
            try:
                import cudasan_batch
            except ImportError:
                return f"cudasan-batch is not installed for its Ray: {remedy}"
            if cudasan_batch.__version__ != version:
                return f"it has cudasan-batch {cudasan_batch.__version__}, not {version}: {remedy}"
            from cudasan_batch.workers.node.installation import source_digest

            if source_digest() != digest:
                return (
                    f"it has another build of cudasan-batch {version}"
                    f" (source {source_digest()}, not {digest}): {remedy}"
                )
            return None

        def _start_worker(self, gpu: str, pickled_setup: bytes) -> Any:
            """Return the new worker's WorkerInfo, or a sentence on why there is no worker."""
            from cudasan_batch.orchestrator.execute.ray_actor import node_environment
            from cudasan_batch.workers.model.errors import GpuError, OptionError, SanitizerError
            from cudasan_batch.workers.node.worker import Worker

            setup = pickle.loads(pickled_setup)
            try:
                self.worker = Worker(setup, gpu, setup.environment or node_environment())
            except (GpuError, OptionError, SanitizerError) as error:
                return str(error)
            return self.worker.info()

        def call(self, method: str, arguments: bytes) -> bytes:
            return pickle.dumps(getattr(self.worker, method)(*pickle.loads(arguments)))

    # Orders must not wait for a poll to return.
    return ray.remote(GpuActor).options(num_gpus=1, num_cpus=0, max_concurrency=4)
