"""Starts the executor that a sweep calls for."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from cudasan_batch.workers.node.canary import CANARY_TIMEOUTS, canary_failure, run_canary
from cudasan_batch.workers.node.worker import Setup
from cudasan_batch.workers.process.launcher import Processes

from .executor import Executor
from .local import LocalExecutor
from .local_hosts import ProcessHost, ThreadHost
from .placement import Engine, Placement
from .ray_session import ClusterError, cluster_ray, local_ray


@contextmanager
def _early_canaries(placement: Placement) -> Iterator[list[tuple[str, str]]]:
    """Run canaries while Ray starts. The list gains a GPU's UUID and a tool as each one passes.

    A failure is not reported: the GPU's worker runs every canary that is not on the list.
    """
    setup = placement.setup
    sanitizer = placement.sanitizer
    passed: list[tuple[str, str]] = []
    if not (setup.early_canaries and sanitizer):
        yield passed
        return
    canaries = {(gpu, checks.tool) for gpu in placement.gpus for checks in setup.checks}
    with (
        ThreadPoolExecutor(len(canaries) or 1) as pool,
        closing(Processes(setup.environment or {})) as processes,
    ):

        def run(gpu: str, tool: str) -> None:
            result = run_canary(tool, sanitizer, gpu, processes, CANARY_TIMEOUTS[0])
            if not canary_failure(tool, result):
                passed.append((gpu, tool))

        for gpu, tool in canaries:
            pool.submit(run, gpu, tool)
        yield passed


def _ray_executor(setup: Setup, placement: Placement, node_timeout: float) -> Executor:
    # This imports Ray, which must first see the variables that joining or starting it has set.
    from .ray_executor import RayExecutor

    return RayExecutor(setup, placement, node_timeout)


def _start(
    placement: Placement, node_timeout: float, say: Callable[[str], None], stack: ExitStack
) -> Executor:
    """Return a new executor. What must last as long as the executor is put on `stack`."""
    setup = placement.setup
    if placement.in_process:
        return LocalExecutor(setup, placement.gpus, ThreadHost, node_timeout=math.inf)
    if placement.address:
        stack.enter_context(cluster_ray(placement.address))
        return _ray_executor(setup, placement, node_timeout)
    if placement.engine is Engine.LOCAL:
        return LocalExecutor(setup, placement.gpus, ProcessHost, node_timeout)
    try:
        passed = stack.enter_context(_early_canaries(placement))
        stack.enter_context(local_ray(placement.gpus))
    except ClusterError as error:
        if placement.engine is Engine.RAY:
            raise
        stack.close()  # The workers run their own canaries.
        say(f"note: going on with the local engine, because {error}")
        return LocalExecutor(setup, placement.gpus, ProcessHost, node_timeout)
    return _ray_executor(replace(setup, canaries_passed=frozenset(passed)), placement, node_timeout)


@contextmanager
def open_executor(
    placement: Placement, node_timeout: float, say: Callable[[str], None]
) -> Iterator[Executor]:
    """Start the workers of a sweep. Raises ClusterError if it needs a Ray that cannot be had."""
    with ExitStack() as stack, closing(_start(placement, node_timeout, say, stack)) as executor:
        yield executor
