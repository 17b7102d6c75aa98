"""Owns one GPU, and runs on it whatever the driver sends. It knows nothing of Ray."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cudasan_batch.workers.cgroups import usable_cores
from cudasan_batch.workers.frameworks.base import WantsTests
from cudasan_batch.workers.frameworks.launchers import is_srun
from cudasan_batch.workers.model.errors import GpuError, NotFound
from cudasan_batch.workers.model.gpu import Gpu, Memory, WorkerInfo
from cudasan_batch.workers.node.shipping.model import ShippingError
from cudasan_batch.workers.node.shipping.site import Site
from cudasan_batch.workers.process.batch import Batch, BatchProgress, Ending, ProcessResult
from cudasan_batch.workers.process.forks import ForkServers
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.process.monitor import OutputMonitor
from cudasan_batch.workers.process.runner import Restore, run_batch, start_server_ahead
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import describe, locate
from cudasan_batch.workers.sanitizer.releases import checks_forks, why_unsupported
from cudasan_batch.workers.suites.listing import Listing, list_suites
from cudasan_batch.workers.suites.model import Source

from .canary import CanaryCheck
from .gpus import ExclusiveGpu, check_health, visible_gpus
from .indices import GpuNames
from .limits import Meter
from .masking import BatchMask, masked_listing

_METER_SECONDS = 0.5


@dataclass(frozen=True)
class Setup:
    #: Every way in which the run will use the sanitizer.
    checks: tuple[Checks, ...]
    sanitizer: str | None = None
    #: The submitter's environment. It is None on a cluster, where tests get their node's.
    environment: Mapping[str, str] | None = None
    #: Seconds without a poll after which the worker's processes are killed.
    heartbeat_timeout: float = 120
    #: For the demo without a GPU: the command that replays recordings, and their GPU.
    replay: tuple[tuple[str, ...], Gpu] | None = None
    #: Each GPU's UUID and tool whose canary has just passed, with this sanitizer and environment.
    canaries_passed: frozenset[tuple[str, str]] = frozenset()
    #: Whether canaries start at once. Otherwise each waits for the first batch under its tool.
    early_canaries: bool = True
    #: What the first batches will probably be like. Their libraries load during the listing.
    likely_batches: tuple[Batch, ...] = ()


@dataclass
class WorkerUpdate:
    """What has happened since the last poll."""

    #: The progress of every batch that was running, by its id.
    progress: dict[int, BatchProgress] = field(default_factory=dict)
    results: list[ProcessResult] = field(default_factory=list)
    #: What `list_suites` has yielded, then None once it has ended or the error that ended it.
    listings: list[Listing | NotFound | None] = field(default_factory=list)
    free: Memory | None = None
    #: Whether it has fork servers, whose sanitizers have yet to give their summaries.
    has_fork_servers: bool = False
    #: What such sanitizers have said at their ends, which casts doubt on results that are final.
    late_losses: list[str] = field(default_factory=list)
    #: Why this GPU must get no more work. Its unreported batches do not count.
    unfit: str | None = None


def masked_listings(
    sources: Sequence[Source], processes: Processes, site: Site | None = None
) -> Iterator[Listing]:
    lister = site.list_suites if site else list_suites
    for listing in lister(sources, processes.environment, processes.capture):
        yield masked_listing(listing, processes.environment)


class Worker:
    def __init__(self, setup: Setup, gpu_id: str, environment: Mapping[str, str]) -> None:
        """Raises GpuError, SanitizerError or OptionError if this GPU cannot serve."""
        self._replaying = setup.replay is not None
        if setup.replay:
            command, self._gpu = setup.replay
        else:
            command = (locate(setup.sanitizer, environment),)
            self._gpu = visible_gpus(gpu_id)[0]
        self._sanitizer = describe(command, environment)
        for checks in setup.checks:
            self._sanitizer.require_support(checks)
        unsupported = why_unsupported(self._sanitizer.version, self._gpu)
        if unsupported:
            raise GpuError(unsupported)
        self._check_health()

        self._gpu_names = GpuNames(environment)
        (own_name,) = self._names_of([self._gpu.uuid])
        self._meter = Meter(None if self._replaying else self._gpu)
        self._free = self._meter.read([]).free
        self._metered = 0.0
        self._processes = Processes(environment, setup.heartbeat_timeout)
        self._forks = ForkServers(self._processes)
        self._monitors: dict[int, OutputMonitor] = {}
        self._masks: dict[int, BatchMask] = {}
        self._site = Site(environment)
        self._outbox: queue.SimpleQueue[ProcessResult | WantsTests | Listing | NotFound | None]
        self._outbox = queue.SimpleQueue()
        self._unfit: str | None = None

        if checks_forks(self._sanitizer.version):
            for likely in setup.likely_batches:
                start_server_ahead(likely, self._sanitizer, own_name, self._processes, self._forks)

        self._early_canaries = setup.early_canaries and not self._gpu.exclusive
        self._canaries = self._canary_checks(setup)
        if self._early_canaries:
            for canary in self._canaries.values():
                self._in_background(canary.require_pass)

    def _names_of(self, uuids: list[str]) -> list[str]:
        return uuids if self._replaying else self._gpu_names.of(uuids)

    def _canary_checks(self, setup: Setup) -> dict[str, CanaryCheck]:
        uuid = self._gpu.uuid
        exclusive = ExclusiveGpu(self._gpu)
        canaries = {}
        for tool in {checks.tool for checks in setup.checks}:
            has_passed = (uuid, tool) in setup.canaries_passed
            canaries[tool] = CanaryCheck(
                tool, self._sanitizer, uuid, self._processes, exclusive, has_passed=has_passed
            )
        return canaries

    def info(self) -> WorkerInfo:
        host = socket.gethostname()
        sanitizer = self._sanitizer
        path = "compute-sanitizer" if self._replaying else sanitizer.command[0]
        return WorkerInfo(host, usable_cores(), self._gpu, path, sanitizer.version, free=self._free)

    def supply(self, step: str, *arguments: object) -> object:
        """Run one of the steps by which `Site` gets the suites. A failure is returned."""
        try:
            return getattr(self._site, step)(*arguments)
        except (ShippingError, OSError) as error:
            return ShippingError(str(error))

    def list_suites(self, sources: Sequence[Source]) -> None:
        self._in_background(self._list, sources)

    def start(self, batch: Batch) -> None:
        mask = BatchMask(batch, self._processes.environment)
        monitor = OutputMonitor(mask.batch, mask.secrets, driver_has_log=self._gpu.driver_has_log)
        monitor.on_waiting = lambda: self._outbox.put(WantsTests())
        self._masks[batch.id] = mask
        self._monitors[batch.id] = monitor
        running = list(self._monitors.values())
        if len(running) > 1:
            for each in running:
                each.result.crowded = True
        self._in_background(self._run, mask, monitor)

    def extend(self, more: Batch) -> None:
        """Give more tests to the waiting process of the batch with that id. With none, it ends."""
        monitor = self._monitors.get(more.id)
        mask = self._masks.get(more.id)
        if monitor and mask:
            monitor.extend(self._site.located(mask.extend(more)).tests)

    def release(self, batch_id: int, count: int) -> None:
        """Have a batch give up its last tests, if its framework can."""
        if monitor := self._monitors.get(batch_id):
            monitor.tokens.take_back(count)

    def preempt(self, batch_id: int) -> None:
        if monitor := self._monitors.get(batch_id):
            monitor.preempted = True

    def end_fork_servers(self) -> None:
        self._forks.end_idle()

    def poll(self, wait: float) -> WorkerUpdate:
        """Return what is new after `wait` seconds, or sooner if the driver has to act on it."""
        self._processes.heartbeat()
        update = WorkerUpdate()
        with contextlib.suppress(queue.Empty):
            while True:
                item = self._outbox.get(timeout=wait)
                wait = 0
                if isinstance(item, ProcessResult):
                    update.results.append(item)
                elif not isinstance(item, WantsTests):  # That is in its batch's progress.
                    update.listings.append(item)
        monitors = dict(self._monitors)
        for id, monitor in monitors.items():
            update.progress[id] = self._masks[id].progress(monitor.progress())
        for result in update.results:
            if not result.continues:
                del self._monitors[result.batch_id]
                del self._masks[result.batch_id]
        if update.results or time.monotonic() - self._metered > _METER_SECONDS:
            self._measure(update, monitors)
        update.has_fork_servers, update.late_losses = self._forks.news()
        update.unfit = self._unfit
        return update

    def close(self) -> None:
        self._processes.close()
        self._forks.close()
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

    def _run(self, mask: BatchMask, monitor: OutputMonitor) -> None:
        batch = mask.batch

        def run(here: Batch, restore: Restore) -> Iterator[ProcessResult]:
            gpus = [self._gpu.uuid, *batch.more_gpus]
            if not is_srun(batch.program.launcher):  # Each of Slurm's steps may count differently.
                gpus = self._names_of(gpus)
            forks = self._forks if checks_forks(self._sanitizer.version) else None
            return run_batch(here, monitor, self._sanitizer, gpus, self._processes, restore, forks)

        canary = self._canaries[batch.checks.tool]
        monitor.parts.gpu_is_trusted = canary.has_passed
        if not self._early_canaries:
            canary.before()
            monitor.clock.restart()
        began = time.monotonic()
        changed = self._site.changed_file(batch)
        results = [monitor.result] if changed else self._site.run(batch, run, lambda: monitor.group)
        for result in results:
            changed = changed or self._site.changed_file(mask.batch)
            if changed:
                result.ending = Ending.CHANGED
                result.changed_file = changed
            self._check_health()
            if not result.continues:
                canary.after(result, began)
            if not self._unfit:
                self._outbox.put(mask.result(result))
            began = time.monotonic()
