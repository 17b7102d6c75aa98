"""Two sweeps on one machine, each with a driver and workers of its own."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.api import SweepRequest, run_sweep
from cudasan_batch.orchestrator.execute import turns
from standins.bench import CLEAN, wait_until
from standins.in_process import Swept, standing_in, sweep

GPU = "GPU-00-standin"
OTHER = "GPU-11-standin"


def holding(bench, *uuids):
    """Hold these GPUs as another sweep does, until the block ends."""
    with standing_in(bench):
        return closing(turns.Turns(uuids, pytest.fail))


def run_beside(bench, suite, until=None):
    """Run a sweep without setting the environment, which two threads cannot both do."""
    place = {"cwd": str(bench.path), "suites": (str(suite),), "in_process": True}
    swept = Swept(bench, until)
    request = SweepRequest(**place, procs_per_gpu=2, isolate=True)
    return swept.read(run_sweep(request, swept, swept.stop))


@pytest.mark.parametrize(
    ("turn", "order"), [(0, "LLLL SSSS LLLL"), (300, "LLLL LLLL SSSS")], ids=["over", "not over"]
)
def test_a_sweep_that_asks_gets_the_gpu_once_the_others_turn_is_over(
    bench, monkeypatch, turn, order
):
    monkeypatch.setattr(turns, "TURN_SECONDS", turn)

    def suite(name, tests):
        log = f"sh printf {name} >>order"
        steps = [CLEAN, log, "sh until [ -e asked ]; do sleep 0.02; done", "sleep 100", log]
        return bench.gtest({f"A.T{n}": steps for n in range(tests)}, name)

    def on_asking(event):
        if isinstance(event, events.Incident):
            bench.write("said", event.message)
        # A sweep keeps its place in the queue only once it has tests to run.
        elif isinstance(event, events.Progress) and event.total:
            bench.write("asked", "")

    long = suite("L", 4)
    short = suite("S", 2)
    log = bench.write("order", "")
    with standing_in(bench), ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_beside, bench, long)
        wait_until(lambda: log.read_text() == "LL")
        assert (run_beside(bench, short, on_asking).code, first.result().code) == (0, 0)
    assert log.read_text() == order.replace(" ", "")
    assert f"{GPU} is in use by another sweep" in (bench.path / "said").read_text()


def test_a_sweep_that_waits_starts_no_process_and_can_be_stopped(bench):
    with holding(bench, GPU):
        suite = bench.gtest({"A.T": CLEAN})
        swept = sweep(bench, suite, settings="gpu_wait = 0.1", max_duration=1)
    assert (swept.code, swept.batches) == (130, [])
    assert not (bench.state / "canaries").exists()


@pytest.mark.parametrize(("limit", "notices"), [(1, 0), (None, 1)])
def test_a_sweep_uses_the_gpus_that_are_free(bench, limit, notices):
    bench.env["STANDIN_GPUS"] = "2"
    with holding(bench, GPU):
        suite = bench.gtest({"A.One": CLEAN, "A.Two": CLEAN})
        swept = sweep(bench, suite, isolate=True, gpus=limit)
    assert (swept.code, {row.gpu_uuid for row in swept.rows}) == (0, {OTHER})
    assert len(swept.of(events.Incident)) == notices
    assert len((bench.state / "canaries").read_text().split()) == 1


def test_a_test_for_two_gpus_waits_until_both_are_its_sweeps(bench):
    bench.env["STANDIN_GPUS"] = "2"
    bench.gtest({"A.T": [CLEAN, "sh test -e freed"]})
    with holding(bench, OTHER) as other:

        def free(event):
            if isinstance(event, events.Progress) and len(event.gpus) == 2:
                bench.write("freed", "")
                other.close()
            assert not isinstance(event, events.BatchStarted) or (bench.path / "freed").exists()

        assert sweep(bench, settings="[[suite]]\npath = 'suite'\ngpus = 2", until=free).code == 0


def test_without_flock_a_sweep_runs_and_says_what_it_cannot_promise(bench, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    without = SimpleNamespace(**{**vars(turns.fcntl), "flock": flock})
    monkeypatch.setattr(turns, "fcntl", without)
    swept = sweep(bench, bench.gtest({"A.T": CLEAN}), gpus=1)
    (warning,) = swept.of(events.Incident)
    assert swept.code == 0
    assert "Function not implemented" in warning.message
    assert "CUDASAN_LOCK_DIR" in warning.message
