"""What a suite full of faults and failures costs, in processes and in names."""

import pytest

from standins.bench import CLEAN, OVERRUN
from standins.in_process import sweep


def faulting(count):
    return {f"A.T{n}": OVERRUN if n % 10 == 9 else CLEAN for n in range(count)}


@pytest.mark.slow
def test_the_names_passed_grow_linearly_with_the_faults(bench):
    swept = sweep(bench, bench.gtest(faulting(600)), procs_per_gpu=2)
    assert len(swept.not_clean) == 60
    # Passing all that is left to each process would take 9,000 or more.
    assert sum(map(len, swept.batches)) < 7 * 600
    # Each fault ends a process, and its test runs once more, past the fault.
    assert len(swept.batches) < 2 * 60 + 25


def test_only_the_tests_that_ended_their_process_run_alone_the_next_night(bench):
    suite = bench.gtest({f"A.T{n}": "@cuda leak lost" for n in range(40)} | {"B.Faults": OVERRUN})
    assert sum(not row.complete for row in sweep(bench, suite).rows) > 10
    bench.gtest({f"A.T{n}": CLEAN for n in range(40)} | {"B.Faults": OVERRUN})
    first, *rest = sweep(bench, suite).batches
    assert first == ["B.Faults"]
    assert len([batch for batch in rest if batch != first]) <= 2


def test_failing_tests_do_not_each_cost_a_canary(bench):
    swept = sweep(bench, bench.gtest({f"A.T{n}": [CLEAN, "fail"] for n in range(40)}))
    assert len(swept.not_clean) == 40
    assert len((bench.state / "canaries").read_text().split()) <= 7
