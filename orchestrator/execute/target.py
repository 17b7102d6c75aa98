"""Where a sweep runs, checked as far as it can be before anything starts."""

import os
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.workers.model.errors import GpuError, SanitizerError
from cudasan_batch.workers.model.gpu import Gpu
from cudasan_batch.workers.node.gpus import visible_gpus
from cudasan_batch.workers.node.worker import Setup
from cudasan_batch.workers.sanitizer.flags import Sanitizer, describe, locate
from cudasan_batch.workers.suites.search import find

from .supply import Supplier
from .turns import in_use


@dataclass(frozen=True)
class Placement:
    setup: Setup
    #: A Ray cluster's. Without one, Ray is started here on `gpus`.
    address: str | None = None
    gpus: tuple[str, ...] = ()
    limit: int | None = None
    #: Why nothing can be checked here.
    obstacles: tuple[str, ...] = ()
    #: This machine's, unless the sweep runs elsewhere or from recordings.
    sanitizer: Sanitizer | None = None
    #: Whether this machine's workers run in the driver's process, without Ray.
    in_process: bool = False
    #: Sends a cluster's nodes the suites that they lack.
    supplier: Supplier | None = None


def choose_placement(
    request: Request,
    address: str | None,
    limit: int | None,
    replay: tuple[tuple[str, ...], Gpu] | None = None,
) -> Placement:
    timeout = 2 * request.settings.node_timeout
    setup = Setup(request.every_checks(), request.sanitizer, heartbeat_timeout=timeout)
    if address and address != "local":
        supplier = Supplier(request) if request.settings.ship else None
        return Placement(setup, address, limit=limit, supplier=supplier)
    setup = replace(setup, environment=dict(os.environ), replay=replay)
    find(request.sources(), os.environ)
    if replay:
        return Placement(setup, gpus=(replay[1].uuid,))
    obstacles, gpus = [], []
    try:
        gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
        gpus = sorted(gpus, key=lambda gpu: in_use(gpu.uuid))[:limit] if limit else gpus
    except GpuError as error:
        obstacles.append(str(error))
    path, sanitizer = None, None
    try:
        path = locate(request.sanitizer, os.environ)
        sanitizer = describe([path], os.environ)
        for checks in setup.checks:
            sanitizer.flags(checks)
    except SanitizerError as error:
        if request.sanitizer and not path:
            raise UsageError(str(error)) from None
        obstacles.append(str(error))
    uuids = tuple(gpu.uuid for gpu in gpus)
    setup = replace(setup, early_canaries=not any(gpu.exclusive for gpu in gpus))
    return Placement(
        replace(setup, sanitizer=path), gpus=uuids, obstacles=tuple(obstacles), sanitizer=sanitizer
    )
