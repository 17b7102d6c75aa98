"""What earlier runs say of each test, and the estimate that is made from it."""

import subprocess
import sys

import pytest

from cudasan_batch.orchestrator.plan.candidates import Candidates
from cudasan_batch.orchestrator.plan.timings import SuiteHistory, estimate_suite, load_history
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import TuningRow
from standins.nights import begin, finish, result
from standins.work import work_of

KEY = ("unit", "memcheck")


def store_results(store, *results, **run):
    writer = begin(store, **run)
    writer.add_rows({"results": list(results)})
    finish(writer)


def test_a_whole_sweep_and_a_budget_know_the_same_of_each_test(tmp_path):
    store_results(
        tmp_path,
        result("faster", solo_s=9),
        result("fixed", "f!", solo_s=1),
        result("not run since", "f", solo_s=2),
        result("lost", solo_s=3),
    )
    store_results(
        tmp_path,
        result("faster", solo_s=4, duration_s=8),
        result("fixed", solo_s=1),
        result("not run since", outcome="not-run", verdict="unchecked"),
        result("lost", outcome="crashed", verdict="unchecked"),
        result("never timed alone", duration_s=5),
        result("faults", "f!", solo_s=6),
        filter="some tests",
    )
    expected = SuiteHistory(
        seconds={
            "faster": 4,
            "fixed": 1,
            "not run since": 2,
            "lost": 3,
            "never timed alone": 5,
            "faults": 6,
        },
        had_findings={"not run since", "faults"},
        ended_process={"lost", "faults"},
    )
    store = Store(tmp_path, pytest.fail)
    assert load_history(store, [KEY]) == {KEY: expected}
    work = work_of(expected.seconds)
    candidates = Candidates([work], store, store.runs)
    assert candidates.history(work, candidates.numbers[work]) == expected


LOADS_HISTORY = """
import sys
from pathlib import Path
from cudasan_batch.orchestrator.plan.timings import load_history
from cudasan_batch.queries.store.reader import Store
(history,) = load_history(Store(Path(sys.argv[1]), print), [("unit", "memcheck")]).values()
print(history.seconds, "pyarrow" in sys.modules)
"""


def test_a_whole_sweep_reads_its_history_without_arrow(tmp_path):
    store_results(tmp_path, result("a", solo_s=2))
    printed = subprocess.check_output([sys.executable, "-c", LOADS_HISTORY, tmp_path], text=True)
    assert printed == "{'a': 2.0} False\n"


def tuning(procs, speedup=(), gpu_name="H100", **columns):
    return TuningRow(
        suite="unit",
        tool="memcheck",
        gpu_name=gpu_name,
        procs=procs,
        speedup=list(speedup),
        **columns,
    )


@pytest.mark.parametrize(
    ("tunings", "gpu_share"),
    [
        ([], 1),
        ([tuning([8])], 1 / 8),
        ([tuning([8, 1], [2, 1])], 1 / 2),
        ([tuning([1, 8], [1, 0.5])], 1),
        ([tuning([8]), tuning([8, 1], [2, 1])], 1 / 2),
        ([tuning([8]), tuning([8, 1], [2, 1], gpu_name="T4")], 1 / 8),
        ([tuning([8], memory_limit=4)], 1 / 4),
    ],
)
def test_a_test_costs_the_share_of_a_gpu_that_was_last_measured(tunings, gpu_share):
    assert estimate_suite([1], tunings).gpu_share == gpu_share


@pytest.mark.parametrize(
    ("names", "options", "cost"),
    [
        (["short", "long"], {}, 4.3),  # They share one start, which costs 0.2.
        (["short", "new"], {}, 2.35),
        (["short", "long"], {"isolate": True}, 4.2),
        (["short"], {}, 0.2),
        (["long"], {"gpus": 2}, 8),
    ],
)
def test_work_costs_its_tests_and_their_starts(names, options, cost):
    history = SuiteHistory(seconds={"short": 0.1, "long": 4})
    estimate = estimate_suite(history.seconds.values(), [])
    assert estimate.work_cost(work_of(names, **options), history) == pytest.approx(cost)
