"""Owns one GPU, and runs on it whatever the driver sends. It knows nothing of Ray."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cudasan_batch.workers.cgroups import usable_cores
from cudasan_batch.workers.model.errors import GpuError, NotFound
from cudasan_batch.workers.model.gpu import Gpu, Memory, WorkerInfo
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.node.shipping.model import ShippingError
from cudasan_batch.workers.node.shipping.site import Site
from cudasan_batch.workers.process.batch import Batch, BatchProgress, Ending, ProcessResult
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.process.monitor import OutputMonitor
from cudasan_batch.workers.process.runner import Restore, run_batch
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import describe, locate
from cudasan_batch.workers.sanitizer.releases import why_unsupported
from cudasan_batch.workers.suites.listing import Listing, list_suites
from cudasan_batch.workers.suites.model import Source

from .canary import CanaryCheck
from .gpus import ExclusiveGpu, check_health, visible_gpus
from .limits import Meter

_METER_SECONDS = 0.5


@dataclass(frozen=True)
class Setup:
    #: Every way in which the run will use the sanitizer.
    checks: tuple[Checks, ...]
    sanitizer: str | None = None
    #: The submitter's. On a cluster, tests get their node's.
    environment: Mapping[str, str] | None = None
    #: Seconds without a poll after which the worker's processes are killed.
    heartbeat_timeout: float = 120
    #: For the demo without a GPU: the command that replays recordings, and their GPU.
    replay: tuple[tuple[str, ...], Gpu] | None = None
    #: Each GPU's UUID and tool whose canary has just passed, with this sanitizer and environment.
    canaries_passed: frozenset[tuple[str, str]] = frozenset()
    #: Whether canaries start at once. Otherwise each waits for the first batch under its tool.
    early_canaries: bool = True


@dataclass
class WorkerUpdate:
    """What has happened since the last poll."""

    #: By batch id, for every batch that was running.
    progress: dict[int, BatchProgress] = field(default_factory=dict)
    results: list[ProcessResult] = field(default_factory=list)
    #: What `list_suites` has yielded, then None once it has ended or the error that ended it.
    listings: list[Listing | NotFound | None] = field(default_factory=list)
    free: Memory | None = None
    #: Why this GPU must get no more work. Its unreported batches do not count.
    unfit: str | None = None


def masked_listings(
    sources: Sequence[Source], processes: Processes, site: Site | None = None
) -> Iterator[Listing]:
    """A program that cannot be listed may have printed a secret in saying why."""
    lister = site.list_suites if site else list_suites
    for listing in lister(sources, processes.environment, processes.capture):
        groups = list(listing.groups)
        for index, group in enumerate(groups):
            if any(test.broken for test in group.tests):
                mask = Secrets(processes.environment, group.program.env).mask
                tests = (replace(t, broken=mask(t.broken)) if t.broken else t for t in group.tests)
                groups[index] = replace(group, tests=tuple(tests))
        yield replace(listing, groups=tuple(groups))


class Worker:
    def __init__(self, setup: Setup, gpu_id: str, environment: Mapping[str, str]) -> None:
        """Raises GpuError, SanitizerError or OptionError if this GPU cannot serve."""
        self._replaying = setup.replay is not None
        command, self._gpu = setup.replay or (
            (locate(setup.sanitizer, environment),),
            visible_gpus(gpu_id)[0],
        )
        self._sanitizer = describe(command, environment)
        for checks in setup.checks:
            self._sanitizer.flags(checks)
        if unsupported := why_unsupported(self._sanitizer.version, self._gpu):
            raise GpuError(unsupported)
        self._check_health()
        self._meter = Meter(None if self._replaying else self._gpu)
        self._free = self._meter.read([]).free
        self._metered = 0.0
        self._processes = Processes(environment, setup.heartbeat_timeout)
        self._monitors: dict[int, OutputMonitor] = {}
        self._site = Site(environment)
        self._outbox: queue.SimpleQueue[ProcessResult | Listing | NotFound | None]
        self._outbox = queue.SimpleQueue()
        self._unfit: str | None = None
        self._early_canaries = setup.early_canaries and not self._gpu.exclusive
        vacancy = ExclusiveGpu(self._gpu)
        self._canaries = {
            tool: CanaryCheck(tool, self._sanitizer, self._gpu.uuid, self._processes, vacancy)
            for tool in {checks.tool for checks in setup.checks}
        }
        for tool, canary in self._canaries.items():
            if (self._gpu.uuid, tool) in setup.canaries_passed:
                canary.passed_at = 0.0
            if self._early_canaries:
                self._in_background(canary.since, 0.0)

    def info(self) -> WorkerInfo:
        host, sanitizer = socket.gethostname(), self._sanitizer
        path = "compute-sanitizer" if self._replaying else sanitizer.command[0]
        return WorkerInfo(host, usable_cores(), self._gpu, path, sanitizer.version, free=self._free)

    def supply(self, step: str, *arguments: object) -> object:
        """One of the steps by which `Site` gets the suites. Returns a ShippingError if it fails."""
        try:
            return getattr(self._site, step)(*arguments)
        except (ShippingError, OSError) as error:
            return ShippingError(str(error))

    def list_suites(self, sources: Sequence[Source]) -> None:
        self._in_background(self._list, sources)

    def start(self, batch: Batch) -> None:
        secrets = Secrets(self._processes.environment, batch.program.env)
        self._monitors[batch.id] = monitor = OutputMonitor(batch, secrets)
        for each in (running := list(self._monitors.values())):
            each.result.crowded |= len(running) > 1
        self._in_background(self._run, batch, monitor)

    def release(self, batch_id: int, count: int) -> None:
        """Have a batch give up its last tests, if its framework can."""
        if monitor := self._monitors.get(batch_id):
            monitor.tokens.take_back(count)

    def preempt(self, batch_id: int) -> None:
        if monitor := self._monitors.get(batch_id):
            monitor.preempted = True

    def poll(self, wait: float) -> WorkerUpdate:
        """Returns when a batch or a listing ends, or after `wait` seconds."""
        self._processes.heartbeat()
        update = WorkerUpdate()
        with contextlib.suppress(queue.Empty):
            while True:
                item, wait = self._outbox.get(timeout=wait), 0
                if isinstance(item, ProcessResult):
                    update.results.append(item)
                else:
                    update.listings.append(item)
        monitors = dict(self._monitors)
        update.progress = {id: monitor.progress() for id, monitor in monitors.items()}
        for result in update.results:
            del self._monitors[result.batch_id]
        if update.results or time.monotonic() - self._metered > _METER_SECONDS:
            self._measure(update, monitors)
        update.unfit = self._unfit
        return update

    def close(self) -> None:
        self._processes.close()
        self._site.close()

    def _measure(self, update: WorkerUpdate, monitors: dict[int, OutputMonitor]) -> None:
        self._metered = time.monotonic()
        try:
            usage = self._meter.read(self._processes.groups)
        except GpuError as error:
            self._unfit = self._unfit or str(error)
            return
        update.free = usage.free
        for id, monitor in monitors.items():
            update.progress[id].held = usage.held.get(monitor.group)

    def _check_health(self) -> None:
        if not self._replaying:
            check_health(self._gpu)

    def _in_background(self, job: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                job(*arguments)
            except GpuError as error:
                self._unfit = self._unfit or str(error)
            except Exception as error:  # Otherwise the driver would wait for this job for ever.
                self._unfit = self._unfit or f"internal error: {error!r}"
                raise

        threading.Thread(target=guarded, daemon=True).start()

    def _list(self, sources: Sequence[Source]) -> None:
        try:
            for listing in masked_listings(sources, self._processes, self._site):
                self._outbox.put(listing)
            self._outbox.put(None)
        except NotFound as error:
            self._outbox.put(error)

    def _run(self, batch: Batch, monitor: OutputMonitor) -> None:
        def run(here: Batch, restore: Restore) -> ProcessResult:
            gpus = [self._gpu.uuid, *batch.more_gpus]
            return run_batch(here, monitor, self._sanitizer, gpus, self._processes, restore)

        if not self._early_canaries:
            self._canaries[batch.checks.tool].before()
            monitor.restart_clock()
        began, result = time.monotonic(), monitor.result
        if not (changed := self._site.changed_file(batch)):
            result = self._site.run(batch, run)
            changed = self._site.changed_file(batch)
        if changed:
            result.ending, result.changed_file = Ending.CHANGED, changed
        self._check_health()
        self._canaries[batch.checks.tool].after(result, began)
        if not self._unfit:
            self._outbox.put(result)
