"""Running out of GPU memory beside other processes."""

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.judge.tracker import MAX_HANGS
from standins.bench import CLEAN, DATA, RACE
from standins.in_process import sweep

TOOL_MESSAGE = (
    (DATA / "recordings/more/memcheck.tool_out_of_memory.log").read_text().splitlines()[1]
)
SIGNS = {
    "an API error": "echo @cuda malloc",
    "the sanitizer's own": f'echo "@cuda say {TOOL_MESSAGE.removeprefix("========= ")}"',
    "a failure that says so": "echo CUDA out of memory; false",
}


def neighbour(bench, until="ran_out"):
    """A suite that stays on the GPU until that file exists."""
    waits = f"sh touch busy; until [ -e {until} ]; do sleep 0.05; done; rm busy"
    return bench.gtest({"Other.T": [CLEAN, waits]}, "other")


def once(command):
    waits = "until [ -e busy ]; do sleep 0.05; done"
    return f"sh [ -e ran_out ] || {{ {waits}; touch ran_out; {command}; }}"


@pytest.mark.parametrize("sign", SIGNS)
def test_its_tests_go_back_as_a_batch_and_it_never_shows(bench, sign):
    cases = {f"A.{n}": CLEAN for n in range(30)} | {"A.2": [CLEAN, once(SIGNS[sign])]}
    again = []

    def note_its_next_batch(event):
        started = isinstance(event, events.BatchStarted) and "A.2" in event.tests
        if started and (bench.path / "ran_out").exists():
            again.append(event.tests)
            bench.write("back", "")

    # The neighbour fills the GPU, so that no batch is split before the driver has heard.
    suites = neighbour(bench, until="back"), bench.gtest(cases)
    swept = sweep(bench, *suites, procs_per_gpu=2, until=note_its_next_batch, timeout=120)
    assert (swept.code, swept.not_clean, swept.of(events.FindingSeen)) == (0, {}, [])
    assert not swept.results["A.2"].flaky
    assert len(again[0]) > 1
    assert {tuning.memory_limit for tuning in swept.run.tuning} == {2}


def test_a_test_that_always_asks_for_too_much_shows_it_with_the_gpu_to_itself(bench):
    cases = {f"A.{n}": [CLEAN, "sleep 100"] for n in range(30)} | {"A.2": "@cuda malloc"}
    swept = sweep(bench, bench.gtest(cases), procs_per_gpu=3)
    assert swept.not_clean == {"A.2": ("passed", "findings")}
    # It handled the failed allocation, and then freed a wrong pointer.
    assert ["cudaFree" in row.message for row in swept.findings] == [True]
    assert sum("A.2" in batch for batch in swept.batches) <= 4


def test_a_race_is_kept_although_its_test_speaks_of_memory(bench):
    cases = {"A.T": [CLEAN, once(f"echo out-of-memory; echo {RACE}")]}
    swept = sweep(bench, bench.gtest(cases), neighbour(bench), procs_per_gpu=2, tools=["racecheck"])
    assert (swept.code, swept.not_clean) == (1, {"A.T": ("passed", "findings")})


def test_a_race_before_a_failure_for_memory_is_kept(bench):
    cases = {"A.T": [CLEAN, once(f"echo {RACE}; echo out-of-memory; false")], "A.U": CLEAN}
    swept = sweep(bench, bench.gtest(cases), neighbour(bench), procs_per_gpu=2, tools=["racecheck"])
    assert (swept.code, swept.not_clean) == (1, {"A.T": ("passed", "findings")})


def test_a_time_out_beside_others_is_tried_again_with_the_gpu_to_itself(bench):
    slow = bench.gtest({"A.T": [CLEAN, once("sleep 60")]})
    swept = sweep(bench, slow, neighbour(bench), procs_per_gpu=2, timeout=3)
    assert (swept.not_clean, swept.results["A.T"].flaky) == ({}, False)


def test_a_true_hang_does_not_cost_a_slowed_test_its_second_try(bench):
    slowed = "sh test -e once || { touch once; sleep 60; }"
    swept = sweep(
        bench,
        bench.gtest({"A.Hangs": "hang", "A.Slowed": [CLEAN, "sleep 300", slowed]}),
        procs_per_gpu=2,
        timeout=1.5,
    )
    assert swept.not_clean == {"A.Hangs": ("timeout", "unchecked")}


def test_a_few_true_hangs_end_those_tries(bench):
    suite = bench.gtest({f"A.{n}": [CLEAN, "hang"] for n in range(6)})
    swept = sweep(bench, suite, procs_per_gpu=6, timeout=1)
    assert set(swept.verdicts.values()) == {("timeout", "unchecked")}
    assert len(swept.batches) == 6 + MAX_HANGS
