"""How many GPUs a sweep asks a cluster for, and when it gives them back."""

import time

import pytest

from cudasan_batch.orchestrator.schedule.demand import Demand, RecentDemand
from standins.bench import CLEAN, wait_until
from standins.cluster import autoscaling_cluster


@pytest.mark.slow
def test_a_sweep_grows_from_no_gpu_to_its_limit_and_lets_the_nodes_go(bench):
    # Each worker has an owner number of its own, and no test ends until two have run one.
    gather = "sh touch by.$CUDASAN_OWNER; until [ $(ls by.* | wc -l) -ge 2 ]; do sleep 0.1; done"
    last = "sh until [ -e go ]; do sleep 0.1; done"
    bench.gtest({f"A.{n}": [CLEAN, gather] for n in range(5)} | {"A.Last": [CLEAN, last]})
    ever = set()

    with autoscaling_cluster(bench, most=5) as nodes:

        def has(count):
            time.sleep(0.2)
            now = nodes()
            ever.update(now)
            return len(now) == count

        assert has(0)
        with bench.start("submit", "suite", "--isolate", "--procs-per-gpu", 1, "--gpus", 2) as one:
            try:
                wait_until(lambda: has(2))
                wait_until(lambda: has(1), 180)
                assert (one.poll(), len(ever)) == (None, 2)
                # Beside a job that holds a GPU, a short sweep with no limit is worth one node.
                short = bench.gtest({f"B.{n}": CLEAN for n in range(20)}, "short")
                with bench.start("submit", short) as two:
                    wait_until(lambda: has(None) or two.poll() is not None, 180)
                    assert two.returncode == 0, two.stderr.read()
            finally:
                bench.write("go", "")
            assert one.wait(120) == 0, one.stderr.read()
        wait_until(lambda: has(0))
    assert len(ever) == 3
    assert bench.sql("SELECT DISTINCT verdict, count(*) OVER () FROM results") == [("clean", 26)]


@pytest.mark.parametrize(
    ("demand", "limit", "at_hand", "unfit", "asked"),
    [
        (Demand(), 8, 0, 0, 1),  # One node is needed to list the tests.
        (Demand(), None, 6, 0, 6),
        (Demand(), 4, 6, 0, 4),
        (Demand(), 8, 0, 1, 0),  # The next node would have the same fault.
        (Demand(500, 1, open_ended=False), 8, 1, 0, 8),
        (Demand(3, 1, open_ended=False), 8, 1, 0, 3),
        (Demand(500, 1, open_ended=False), None, 6, 0, 6),
        (Demand(500, 20, open_ended=False), None, 6, 0, 20),
        (Demand(2, 1, open_ended=False), None, 6, 0, 2),
        (Demand(2, 2, open_ended=True), None, 6, 0, 6),  # Two GPUs must be on one node.
    ],
)
def test_what_is_asked_for(demand, limit, at_hand, unfit, asked):
    assert demand.to_ask_for(limit, at_hand, unfit) == asked


def test_a_short_lull_gives_no_gpu_back():
    recent = RecentDemand()
    busy = Demand(usable=9, worthwhile=2, open_ended=False)
    quiet = Demand(usable=1, worthwhile=1, open_ended=False)
    readings = [(busy, 0), (quiet, 4), (quiet, 6)]
    assert [recent.after(*each) for each in readings] == [busy, busy, quiet]
