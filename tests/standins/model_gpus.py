"""Drives the scheduler and the tracker with no process and no clock, to see them decide."""

from dataclasses import dataclass, field, replace

from cudasan_batch.orchestrator.judge.attribution import SearchBudget
from cudasan_batch.orchestrator.judge.tracker import Tracker
from cudasan_batch.orchestrator.plan.timings import SuiteHistory
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.orders import Extend, Release, Start
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.workers.model import test as model
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.gpu import Gpu, Memory, WorkerInfo
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.process.batch import BatchProgress, Ending, ProcessResult
from cudasan_batch.workers.sanitizer.checks import Checks

TICK = 0.1
GIB = 2**30


def model_worker(id, gpus=1, cores=16):
    """Return the worker of one of a host's GPUs. The host has `cores` for each GPU."""
    return WorkerInfo("host", cores * gpus, Gpu(f"GPU-{id}", "model", "", ""), "", "", gpus)


def launch_bound(processes):
    """Return the speed of all the processes on a GPU together."""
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
    #: What a process takes in addition for each second that it runs.
    leaked_bytes: float = 0
    #: The tests that run out of memory beside others, each with the most processes that it stands.
    stands: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    locks: tuple = ()
    #: How many tests in a row are cases of one function.
    cases: int = 1

    def work(self):
        # pytest's own name for a test tells its function.
        own_names = [f"a.py::test_{n // self.cases}[{n}]" for n in range(len(self.seconds))]
        tests = {
            str(n): model.Test(str(n), shared_name=own_name if self.kind == "pytest" else "")
            for n, own_name in enumerate(own_names)
        }
        program = model.Program(self.kind, (self.name,), "/", listed=len(tests))
        options = (("leak-check", "no"),) if self.kind == "pytest" else ()
        checks = Checks(self.tool, options=options)
        group = model.Group(self.name, program, (), constraints=model.Constraints(locks=self.locks))
        return Work(group, program, checks, tests, **self.options)


@dataclass
class Process:
    suite: Suite
    tests: list
    result: ProcessResult
    #: When it has started up.
    ready: float
    #: How much of the running test is done, in seconds of a GPU to itself and in real seconds.
    done: float = 0
    elapsed: float = 0
    released: list = None
    is_open_ended: bool = False
    has_asked: bool = False
    #: The part of its result that it has yet to report.
    part: ProcessResult = None

    @property
    def is_idle(self):
        return self.result.ending is not Ending.NORMAL or len(self.result.tests) == len(self.tests)

    @property
    def has_ended(self):
        return self.is_idle and not (self.is_open_ended and self.result.ending is Ending.NORMAL)

    def extend(self, tests):
        assert self.has_asked and self.is_idle
        self.has_asked = False
        self.is_open_ended = bool(tests)
        if tests:
            self.part = replace(self.result, continues=True)
            self.result = replace(self.result, tests={}, is_later_part=True)
            self.tests = tests

    def step(self, now, busy):
        """Run for one tick, on a GPU that has `busy` processes at work."""
        began = now >= self.ready
        progress = BatchProgress(began, released=self.released)
        held = self.suite.gpu_bytes + self.suite.leaked_bytes * (now - self.ready)
        progress.held = Memory(held if began else 0, 0)
        self.released = None
        sharing = max(busy, 1)
        speed = self.suite.speed(sharing) / sharing
        time_left = TICK if began else 0
        while time_left and not self.is_idle:
            test = self.tests[len(self.result.tests)]
            if busy > self.suite.stands.get(int(test), busy):
                self.result.tests[test] = Observation()
                self.result.ending = Ending.OUT_OF_MEMORY
                break
            spent = min(time_left, (self.suite.seconds[int(test)] - self.done) / speed)
            self.done += spent * speed
            self.elapsed += spent
            time_left -= spent
            if time_left:
                waits = self.suite.kind == "pytest"
                passed = Observation(model.Outcome.PASSED, self.elapsed, waited_for_gpu=waits)
                self.result.tests[test] = passed
                progress.finished[test] = passed
                self.done = 0
                self.elapsed = 0
        if self.is_idle and not (self.has_ended or self.has_asked):
            progress.wants_tests = self.has_asked = True
        return progress

    def release(self, count):
        """Give up the last tests, but never the one that is running."""
        kept = max(len(self.result.tests) + 1, len(self.tests) - count)
        self.released = self.tests[kept:]
        self.tests = self.tests[:kept]


class Night:
    """One sweep of some suites. `last` is the night before."""

    def __init__(self, *suites, gpus=1, cores=16, fixed=None, last=None):
        self.scheduler = Scheduler(fixed)
        self.seconds = 0
        #: Each order with its time.
        self.orders = []
        #: The number of processes on the first GPU at each tick.
        self.processes = []
        #: The times at which a budget could have added less important tests.
        self.spare = []
        self.histories = {suite.name: SuiteHistory() for suite in suites}
        self._suites = {suite.name: suite for suite in suites}

        before = last.histories if last else {suite.name: SuiteHistory() for suite in suites}
        queues = [SuiteQueue(suite.work(), before[suite.name]) for suite in suites]
        self._trackers = {queue: Tracker(queue, SearchBudget()) for queue in queues}
        self.scheduler.add_queues(queues)
        self._processes_by_gpu = {id: {} for id in range(gpus)}
        for id in range(gpus):
            self.scheduler.add_gpu(id, model_worker(id, gpus, cores), "node", 0)

        while self.scheduler.queues:
            self._tick()
        for row in self.scheduler.tunings():
            self.histories[row.suite].tunings = [row, *before[row.suite].tunings][:7]

    @property
    def batches(self):
        return [order.batch for _, order in self.orders if isinstance(order, Start)]

    def tuning(self, name="suite"):
        return self.histories[name].tunings[0]

    def _obey(self, order):
        processes = self._processes_by_gpu[order.worker]
        if isinstance(order, Start):
            batch = order.batch
            suite = self._suites[batch.program.argv[0]]
            tests = [test.name for test in batch.tests]
            result = ProcessResult(batch.id, Ending.NORMAL)
            processes[batch.id] = Process(suite, tests, result, self.seconds + suite.startup)
            processes[batch.id].is_open_ended = batch.is_open_ended
            for each in processes.values():
                each.result.crowded |= len(processes) > 1
        elif isinstance(order, Extend):
            processes[order.batch.id].extend([test.name for test in order.batch.tests])
        elif isinstance(order, Release):
            processes[order.batch_id].release(order.tests)
        else:
            processes[order.batch_id].result.ending = Ending.PREEMPTED

    def _tick(self):
        for order in self.scheduler.assign(self.seconds):
            self.orders.append((self.seconds, order))
            self._obey(order)
        assert self.scheduler.running, "stuck"
        if self.scheduler.has_spare_room(self.seconds):
            self.spare.append(self.seconds)
        self.seconds += TICK
        self.processes.append(len(self._processes_by_gpu[0]))
        for id, processes in self._processes_by_gpu.items():
            update = self._step(processes)
            for batch, result in self.scheduler.on_update(id, update, self.seconds, {}):
                self._decide(batch, result)

    def _step(self, processes):
        """Run one GPU's processes for a tick, and return what its worker would report."""
        busy = sum(self.seconds >= each.ready for each in processes.values())
        update = WorkerUpdate({id: each.step(self.seconds, busy) for id, each in processes.items()})
        held = sum(each.held.gpu for each in update.progress.values())
        update.free = Memory(80 * GIB - held, 128 * GIB)
        for id in list(processes):
            if processes[id].part:
                update.results.append(processes[id].part)
                processes[id].part = None
            if processes[id].has_ended:
                update.results.append(processes.pop(id).result)
        return update

    def _decide(self, batch, result):
        work = batch.queue.work
        tracker = self._trackers[batch.queue]
        tracker.on_result(result)
        seconds = self.histories[work.suite].seconds
        decided, _ = tracker.take_decided()
        for test, facts in decided.items():
            assert test not in seconds and not facts.attempts[-1].unchecked_reason
            seconds[test] = facts.attempts[-1].solo_seconds
        if not batch.queue.undecided:
            assert seconds.keys() == work.tests.keys()
            self.scheduler.remove_queue(work)
