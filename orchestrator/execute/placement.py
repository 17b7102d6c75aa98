"""Where a sweep runs, checked as far as it can be before anything starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import get_args

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.settings.request import EngineName, Resources
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.workers.model.errors import GpuError, SanitizerError
from cudasan_batch.workers.model.gpu import Gpu
from cudasan_batch.workers.node.gpus import visible_gpus
from cudasan_batch.workers.node.indices import GpuNames
from cudasan_batch.workers.node.worker import Setup
from cudasan_batch.workers.sanitizer.flags import Sanitizer, describe, locate
from cudasan_batch.workers.suites.search import find

from .sending import SuiteSender
from .turns import in_use


class Engine(Enum):
    """What runs the workers."""

    RAY = auto()
    #: A private Ray, or the local engine if that cannot start.
    RAY_OR_LOCAL = auto()
    LOCAL = auto()


@dataclass(frozen=True)
class Placement:
    setup: Setup
    #: The address of a Ray cluster. Without one, the sweep runs on this machine.
    address: str | None = None
    #: The UUIDs of this machine's GPUs that the sweep uses.
    gpus: tuple[str, ...] = ()
    #: The largest number of a cluster's GPUs to use.
    limit: int | None = None
    #: The reasons why nothing can be checked on this machine.
    obstacles: tuple[str, ...] = ()
    #: This machine's sanitizer, unless the sweep runs elsewhere or from recordings.
    sanitizer: Sanitizer | None = None
    engine: Engine = Engine.RAY_OR_LOCAL
    #: Whether this machine's workers run in the driver's process, whatever `engine` says.
    in_process: bool = False
    #: Sends a cluster's nodes the suites that they lack.
    sender: SuiteSender | None = None
    #: Whether `--gpus` may have left out some of this machine's GPUs.
    is_limited: bool = False

    def listing_environment(self) -> Mapping[str, str]:
        """A suite may list a test for each GPU that it sees, so it must see only the sweep's."""
        environment = self.setup.environment or {}
        if not (self.is_limited and self.gpus):
            return environment
        names = GpuNames(environment).of(self.gpus)
        return {**environment, "CUDA_VISIBLE_DEVICES": ",".join(names)}


def choose_placement(
    request: ResolvedSettings,
    address: str | None,
    limit: int | None,
    replay: tuple[tuple[str, ...], Gpu] | None = None,
) -> Placement:
    """`replay` is a command that stands in for the sanitizer, and the GPU that it recorded."""
    heartbeat_timeout = 2 * request.settings.node_timeout
    setup = Setup(request.every_checks(), request.sanitizer, heartbeat_timeout=heartbeat_timeout)
    if address and address != "local":
        sender = SuiteSender(request) if request.settings.ship else None
        return Placement(setup, address, limit=limit, sender=sender)
    setup = replace(setup, environment=dict(os.environ), replay=replay)
    find(request.sources(), os.environ)  # A missing suite is reported before anything starts.
    if replay:
        _, recorded_gpu = replay
        return Placement(setup, gpus=(recorded_gpu.uuid,))
    return _on_this_machine(setup, request.sanitizer, limit)


def with_engine(placement: Placement, resources: Resources) -> Placement:
    """Choose what runs the workers. Raises UsageError if what was asked for cannot run them."""
    if resources.engine not in get_args(EngineName):
        raise UsageError(f"engine must be one of {', '.join(get_args(EngineName))}")
    if resources.in_process and resources.engine == "ray":
        raise UsageError("in_process runs without Ray, so its engine cannot be ray")
    if resources.in_process and placement.address:
        raise UsageError("in_process runs on this machine, so it takes no address")
    if resources.engine == "local" and placement.address:
        raise UsageError(
            "the local engine runs on this machine, so it takes no address,"
            f" but --address or RAY_ADDRESS gives {placement.address}"
        )
    if resources.engine == "ray" or placement.address:
        engine = Engine.RAY
    elif resources.engine == "local" or len(placement.gpus) == 1:
        engine = Engine.LOCAL
    else:
        engine = Engine.RAY_OR_LOCAL
    return replace(placement, engine=engine, in_process=resources.in_process)


def _local_gpus(limit: int | None) -> list[Gpu]:
    gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not limit:
        return gpus
    free_first = sorted(gpus, key=lambda gpu: in_use(gpu.uuid))
    return free_first[:limit]


def _on_this_machine(setup: Setup, stated_sanitizer: str | None, limit: int | None) -> Placement:
    obstacles = []
    gpus = []
    try:
        gpus = _local_gpus(limit)
    except GpuError as error:
        obstacles.append(str(error))
    path = None
    sanitizer = None
    try:
        path = locate(stated_sanitizer, os.environ)
        sanitizer = describe([path], os.environ)
        for checks in setup.checks:
            sanitizer.require_support(checks)
    except SanitizerError as error:
        if stated_sanitizer and not path:
            raise UsageError(str(error)) from None
        obstacles.append(str(error))
    # An exclusive GPU admits one process at a time, and early canaries run side by side.
    early_canaries = not any(gpu.exclusive for gpu in gpus)
    return Placement(
        replace(setup, sanitizer=path, early_canaries=early_canaries),
        gpus=tuple(gpu.uuid for gpu in gpus),
        obstacles=tuple(obstacles),
        sanitizer=sanitizer,
        is_limited=bool(limit),
    )
