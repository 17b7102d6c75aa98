"""What the scheduler tells the workers to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudasan_batch.workers.process.batch import Batch
from cudasan_batch.workers.suites.files import files_of

from .gpus import RunningBatch


@dataclass(frozen=True)
class Start:
    worker: int
    batch: Batch


@dataclass(frozen=True)
class Extend:
    """The waiting process of the batch with this id is to run these tests too, or end if none."""

    worker: int
    batch: Batch


@dataclass(frozen=True)
class Release:
    """The batch is to give up its last `tests`, and run on."""

    worker: int
    batch_id: int
    tests: int


@dataclass(frozen=True)
class Preempt:
    worker: int
    batch_id: int


@dataclass(frozen=True)
class EndForkServers:
    worker: int


Order = Start | Extend | Release | Preempt | EndForkServers


def batch_of(running: RunningBatch, names: Sequence[str]) -> Batch:
    """Return what a worker needs to run these tests in that batch's process."""
    work = running.queue.work
    request = running.request
    if request.preceding:
        order = running.queue.order
        tests = tuple(map(order.test, order.sorted([*request.preceding, *names])))
    else:
        tests = tuple(work.tests[name] for name in names)
    paths = files_of(work.program, tests) & work.files.keys()
    return Batch(
        id=running.id,
        program=work.program,
        tests=tests,
        checks=work.checks.under(request.conditions),
        more_gpus=tuple(gpu.worker.gpu.uuid for gpu in running.visible_gpus[1:]),
        files={path: work.files[path] for path in paths},
        preceding=frozenset(
            position for position, test in enumerate(tests) if test.name in request.preceding
        ),
        is_open_ended=request.is_open_ended,
    )
