"""Starts the executor that a sweep calls for."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from cudasan_batch.workers.node.canary import CANARY_TIMEOUTS, canary_failure, run_canary
from cudasan_batch.workers.process.launcher import Processes

from .executor import Executor
from .local import InProcessExecutor
from .ray_session import cluster_ray, local_ray
from .target import Placement


@contextmanager
def canaries_here(target: Placement) -> Iterator[list[tuple[str, str]]]:
    """Yields a list that gains a GPU's UUID and a tool as each canary passes.

    A failure is not reported: the GPU's worker runs every canary that is not on the list.
    """
    passed: list[tuple[str, str]] = []
    if not (target.setup.early_canaries and (sanitizer := target.sanitizer)):
        yield passed
        return
    wanted = {(gpu, checks.tool) for gpu in target.gpus for checks in target.setup.checks}
    with (
        ThreadPoolExecutor(len(wanted) or 1) as pool,
        closing(Processes(target.setup.environment or {})) as processes,
    ):

        def attempt(gpu: str, tool: str) -> None:
            result = run_canary(tool, sanitizer, gpu, processes, CANARY_TIMEOUTS[0])
            if not canary_failure(tool, result):
                passed.append((gpu, tool))

        for gpu, tool in wanted:
            pool.submit(attempt, gpu, tool)
        yield passed


@contextmanager
def open_executor(target: Placement, node_timeout: float) -> Iterator[Executor]:
    """Raises ClusterError."""
    setup = target.setup
    with ExitStack() as stack:
        if target.in_process:
            yield stack.enter_context(closing(InProcessExecutor(setup, target.gpus)))
            return
        if target.address:
            stack.enter_context(cluster_ray(target.address))
        else:
            passed = stack.enter_context(canaries_here(target))
            stack.enter_context(local_ray(target.gpus))
            setup = replace(setup, canaries_passed=frozenset(passed))
        from .ray_executor import RayExecutor

        executor = RayExecutor(setup, target, node_timeout)
        yield stack.enter_context(closing(executor))
