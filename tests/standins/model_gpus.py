"""Drives the scheduler and the tracker with no process and no clock, to see them decide."""

from dataclasses import dataclass, field

from cudasan_batch.orchestrator.judge.attribution import SearchBudget
from cudasan_batch.orchestrator.judge.tracker import Tracker
from cudasan_batch.orchestrator.plan.timings import SuiteHistory
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.orchestrator.schedule.scheduler import Release, Scheduler, Start
from cudasan_batch.workers.model import test as model
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.gpu import Gpu, Memory, WorkerInfo
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.process.batch import BatchProgress, Ending, ProcessResult
from cudasan_batch.workers.sanitizer.checks import Checks

TICK, GIB = 0.1, 2**30


def launch_bound(processes):
    """The speed of all the processes on a GPU together."""
    return 1 if processes == 1 else 0.55


def host_bound(processes):
    return processes


@dataclass
class Suite:
    seconds: list
    speed: object = host_bound
    name: str = "suite"
    kind: str = "gtest"
    tool: str = "memcheck"
    startup: float = 0.7
    gpu_bytes: float = GIB
    #: The tests that run out of memory beside others, each with the most processes that it stands.
    stands: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    locks: tuple = ()

    def work(self):
        tests = {str(n): model.Test(str(n)) for n in range(len(self.seconds))}
        program = model.Program(self.kind, (self.name,), "/", listed=len(tests))
        checks = Checks(self.tool, options=(("leak-check", "no"),) * (self.kind == "pytest"))
        group = model.Group(self.name, program, (), constraints=model.Constraints(locks=self.locks))
        return Work(group, program, checks, tests, **self.options)


@dataclass
class Process:
    suite: Suite
    tests: list
    result: ProcessResult
    ready: float
    done: float = 0
    elapsed: float = 0
    released: list = None

    def step(self, now, busy):
        progress = BatchProgress(now >= self.ready, released=self.released)
        progress.held, self.released = Memory(self.suite.gpu_bytes * progress.began, 0), None
        speed, observed = self.suite.speed(busy or 1) / (busy or 1), self.result.tests
        left = TICK * progress.began
        while left and self.result.ending is Ending.NORMAL and len(observed) < len(self.tests):
            test = self.tests[len(observed)]
            if busy > self.suite.stands.get(int(test), busy):
                observed[test], self.result.ending = Observation(), Ending.OUT_OF_MEMORY
                break
            spent = min(left, (self.suite.seconds[int(test)] - self.done) / speed)
            self.done, self.elapsed, left = (
                self.done + spent * speed,
                self.elapsed + spent,
                left - spent,
            )
            if left:
                observed[test] = Observation(model.Outcome.PASSED, self.elapsed)
                progress.finished[test], self.done, self.elapsed = observed[test], 0, 0
        return progress


class Night:
    """One sweep of some suites. `last` is the night before."""

    def __init__(self, *suites, gpus=1, cores=16, fixed=None, last=None):
        self.scheduler, self._suites = Scheduler(fixed), {suite.name: suite for suite in suites}
        self.histories = {suite.name: SuiteHistory() for suite in suites}
        before = last.histories if last else {suite.name: SuiteHistory() for suite in suites}
        queues = [SuiteQueue(suite.work(), before[suite.name]) for suite in suites]
        self._trackers = {queue: Tracker(queue, SearchBudget()) for queue in queues}
        self.scheduler.add_queues(queues)
        self._gpus = {id: {} for id in range(gpus)}
        for id in self._gpus:
            worker = WorkerInfo(
                "host", cores * gpus, Gpu(f"GPU-{id}", "model", "", ""), "", "", gpus
            )
            self.scheduler.add_gpu(id, worker, "node", 0)
        #: Each order with its time, and the number of processes on the first GPU at each tick.
        self.seconds, self.orders, self.processes = 0, [], []
        #: The times at which a budget could have added less important tests.
        self.spare = []
        while self.scheduler.queues:
            self._tick()
        for ((name, _), *_), tuner in self.scheduler.tuners.items():
            self.histories[name].tunings = [tuner.row(), *before[name].tunings][:7]

    @property
    def batches(self):
        return [order.batch for _, order in self.orders if isinstance(order, Start)]

    def tuning(self, name="suite"):
        return self.histories[name].tunings[0]

    def _obey(self, order):
        processes = self._gpus[order.worker]
        if isinstance(order, Start):
            batch, suite = order.batch, self._suites[order.batch.program.argv[0]]
            tests, result = (
                [test.name for test in batch.tests],
                ProcessResult(batch.id, Ending.NORMAL),
            )
            processes[batch.id] = Process(suite, tests, result, self.seconds + suite.startup)
            for each in processes.values():
                each.result.crowded |= len(processes) > 1
        elif isinstance(order, Release):
            process = processes[order.batch_id]
            kept = max(len(process.result.tests) + 1, len(process.tests) - order.tests)
            process.tests, process.released = process.tests[:kept], process.tests[kept:]
        else:
            processes[order.batch_id].result.ending = Ending.PREEMPTED

    def _tick(self):
        for order in self.scheduler.assign(self.seconds):
            self.orders.append((self.seconds, order))
            self._obey(order)
        assert self.scheduler.running, "stuck"
        self.spare += [self.seconds] * self.scheduler.has_spare_room(self.seconds)
        self.seconds += TICK
        self.processes.append(len(self._gpus[0]))
        for id, processes in self._gpus.items():
            busy = sum(self.seconds >= each.ready for each in processes.values())
            update = WorkerUpdate(
                {n: each.step(self.seconds, busy) for n, each in processes.items()}
            )
            held = sum(each.held.gpu for each in update.progress.values())
            update.free = Memory(80 * GIB - held, 128 * GIB)
            for n, each in list(processes.items()):
                if each.result.ending is not Ending.NORMAL or len(each.result.tests) == len(
                    each.tests
                ):
                    update.results.append(processes.pop(n).result)
            for batch, result in self.scheduler.on_update(id, update, self.seconds, {}):
                self._decide(batch, result)

    def _decide(self, batch, result):
        tracker, work = self._trackers[batch.queue], batch.queue.work
        tracker.on_result(result)
        seconds = self.histories[work.suite].seconds
        for test, state in tracker.take_decided()[0].items():
            assert test not in seconds and not state.attempts[-1].unchecked_reason
            seconds[test] = state.attempts[-1].solo_seconds
        if not batch.queue.undecided:
            assert seconds.keys() == work.tests.keys()
            del self.scheduler.queues[work]
