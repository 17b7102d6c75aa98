"""A run says where its time went."""

import sys
from types import SimpleNamespace

import pytest

from cudasan_batch.orchestrator.reports import notes
from cudasan_batch.orchestrator.runs.progress import cores_without_a_process, seconds_by_part
from cudasan_batch.queries.store.records import TimeSpent
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.process.batch import Ending, ProcessResult
from cudasan_batch.workers.python.overheads import Activity, Overhead
from standins.in_process import sweep

EXITS = "process starts and exits"


@pytest.mark.parametrize(
    ("overheads", "expected"),
    [
        ([], {"tests": 6, EXITS: 4}),
        ([("imports", False, 3), ("imports", True, 1)], {"tests": 5, EXITS: 1, "imports": 4}),
        ([("compiling", True, 2), (EXITS, True, 3)], {"tests": 1, EXITS: 7, "compiling": 2}),
        ([("compiling", True, 8)], {"tests": 0, EXITS: 4, "compiling": 6}),
    ],
)
def test_the_parts_of_a_process_add_up_to_its_time(overheads, expected):
    tests = {"test": Observation(Outcome.PASSED, seconds=6)}
    process = ProcessResult(1, Ending.NORMAL, tests=tests, seconds=10)
    process.overheads = [Overhead(Activity(name), *rest) for name, *rest in overheads]
    assert seconds_by_part(process) == expected


@pytest.mark.parametrize(
    ("processes", "is_our_turn", "expected"),
    [([1, 5], True, 10), ([12, 7], True, 1), ([0, 0], False, 0)],
)
def test_idle_cores_are_those_of_each_gpus_share(processes, is_our_turn, expected):
    worker = SimpleNamespace(cores=16, gpus_on_host=2)
    gpus = [
        SimpleNamespace(worker=worker, batches=range(count), is_our_turn=is_our_turn)
        for count in processes
    ]
    assert cores_without_a_process(gpus) == expected


def test_idle_cores_are_no_share_of_the_processes_time():
    seconds = {"sweep": 10, "imports": 30, "tests": 10, "idle cores": 25}
    timing = [TimeSpent(part=part, seconds=each) for part, each in seconds.items()]
    assert list(notes._timing(timing))[1:] == [
        "In the processes: imports 75%, tests 25%.",
        "Cores without a process: 2.5 on average.",
    ]


def test_a_scripts_imports_and_exit_are_not_taken_for_its_tests(bench):
    # Python deletes the object after its exit handlers have run.
    late = "class Late:\n    def __del__(self, sleep=time.sleep): sleep(0.2)\n"
    bench.write("slow.py", "import time\ntime.sleep(0.2)\n" + late)
    bench.write("script.py", "import slow\nlate = slow.Late()\n")
    swept = sweep(
        bench, settings=f'[[suite]]\nname = "script"\ncommand = ["{sys.executable}", "script.py"]\n'
    )
    seconds = {each.part: each.seconds for each in swept.run.timing}
    (result,) = swept.rows
    assert seconds["imports"] >= 0.2
    assert seconds["tests"] <= result.duration_s - 0.3
    assert "idle cores" in seconds
