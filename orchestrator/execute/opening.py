"""Starts the executor that a sweep calls for."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from cudasan_batch.workers.node.canary import CANARY_TIMEOUTS, canary_failure, run_canary
from cudasan_batch.workers.process.launcher import Processes

from .executor import Executor
from .local import InProcessExecutor
from .placement import Placement
from .ray_session import cluster_ray, local_ray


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


@contextmanager
def open_executor(placement: Placement, node_timeout: float) -> Iterator[Executor]:
    """Start the workers of a sweep. Raises ClusterError if Ray cannot be started or reached."""
    setup = placement.setup
    with ExitStack() as stack:
        if placement.in_process:
            yield stack.enter_context(closing(InProcessExecutor(setup, placement.gpus)))
            return
        if placement.address:
            stack.enter_context(cluster_ray(placement.address))
        else:
            passed = stack.enter_context(_early_canaries(placement))
            stack.enter_context(local_ray(placement.gpus))
            setup = replace(setup, canaries_passed=frozenset(passed))
        # This imports Ray, which must first see the variables that have just been set.
        from .ray_executor import RayExecutor

        yield stack.enter_context(closing(RayExecutor(setup, placement, node_timeout)))
